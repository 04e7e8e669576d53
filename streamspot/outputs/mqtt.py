"""Publishes hits and status changes to an MQTT broker, with Home Assistant discovery."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import override
from urllib.parse import quote

import msgspec

from streamspot.journal.outbox import Cursor
from streamspot.messages import Hit, Message, Status, encode_message, to_wire_fields
from streamspot.outputs.base import StatusChangeDetector, matches_filter
from streamspot.outputs.delivery import CursorOutput, DeliveryError
from streamspot.outputs.mqtt_connection import MqttConnection, MqttMessage
from streamspot.settings import MqttSettings

_DISCOVERY_PREFIX = "homeassistant"


class MqttOutput(CursorOutput):
    """Publishes the hits of the outbox, and keeps the broker's retained topics current.

    Retained topics hold state, so each connection publishes only their latest values. A replay
    publishes none and has no last will, since a live monitor may use the same topics.
    """

    def __init__(
        self,
        name: str,
        settings: MqttSettings,
        cursor: Cursor,
        *,
        instance_name: str = "",
        is_replay: bool = False,
    ) -> None:
        self._settings = settings
        self._is_replay = is_replay
        self._availability_topic = _build_topic(settings.topic, "availability")
        # With a constant client id, a new connection replaces a dead one, even from before a power
        # failure. The last will of the dead one would otherwise overwrite `online`.
        client_id = None if is_replay else f"streamspot{_hash_name(instance_name + settings.topic)}"
        last_will = None if is_replay else self._build_availability(b"offline")
        self._connection = MqttConnection(settings, client_id=client_id, last_will=last_will)
        self._status_changes = StatusChangeDetector()
        self._lock = threading.Lock()  # for the attributes below
        self._retained: dict[str, bytes] = {}  # an empty payload deletes its topic
        self._unsent_topics: set[str] = set()
        self._known_topics: set[str] = set()  # all that the broker may retain
        with contextlib.suppress(msgspec.DecodeError):  # a new cursor has no state
            self._known_topics = msgspec.json.decode(cursor.state.output_state, type=set[str])
        super().__init__(name, settings, cursor)

    def update_streams(self, labels_by_stream: Mapping[str, Sequence[str]]) -> None:
        """Announce these streams to Home Assistant, and delete the topics of all others."""
        if self._is_replay:
            return
        settings = self._settings
        included = {
            stream: [name for name in labels if settings.labels is None or name in settings.labels]
            for stream, labels in labels_by_stream.items()
            if settings.streams is None or stream in settings.streams
        }
        payloads = dict(
            _build_discovery_messages(settings.topic, included if settings.discovery else {})
        )
        topics = {*payloads, *(_build_topic(settings.topic, "status", name) for name in included)}
        with self._lock:
            self._set_retained(dict.fromkeys(self._known_topics - topics, b"") | payloads)
            self._store_known_topics(self._known_topics | topics)

    def update_status(self, status: Status) -> None:
        """Publish `status` as a retained message, if it is a change. Never blocks."""
        if self._is_replay or not matches_filter(status, self._settings):
            return
        if self._status_changes.update(status):
            topic = _build_topic(self._settings.topic, "status", status.stream)
            with self._lock:
                self._set_retained({topic: encode_message(status)})
                if topic not in self._known_topics:  # the last status of a removed stream
                    self._store_known_topics(self._known_topics | {topic})

    @override
    def _accepts(self, message: Message) -> bool:
        return not isinstance(message, Status) and super()._accepts(message)

    @override
    def _maintain_connection(self) -> bool:
        if self._connection.is_open:
            self._connection.poll()
            self._publish_retained()
            return True
        self._connection.open()
        with self._lock:
            self._unsent_topics = set(self._retained)  # a restarted broker may lack them
        self._publish_retained()
        if not self._is_replay:  # last, so that no stale status is shown as available
            self._connection.publish([self._build_availability(b"online")])
        return True

    @override
    def _send(self, message: Message, *, is_update: bool) -> None:
        assert isinstance(message, Hit)
        root = self._settings.topic
        topic = _build_topic(root, "hit", message.kind, message.label, message.stream)
        self._connection.publish([MqttMessage(topic, encode_message(message))])
        if not is_update:  # automations expect one event for each sound
            topic = _build_topic(root, "event", message.stream)
            fields = {"event_type": message.label} | to_wire_fields(message)
            self._connection.publish([MqttMessage(topic, msgspec.json.encode(fields))])

    @override
    def _on_stop(self) -> None:
        if self._connection.is_open and not self._is_replay:
            with contextlib.suppress(DeliveryError):  # a clean disconnect sends no last will
                self._connection.publish([self._build_availability(b"offline")])
        self._connection.close()

    def _build_availability(self, payload: bytes) -> MqttMessage:
        return MqttMessage(self._availability_topic, payload, retain=True)

    def _set_retained(self, payloads: Mapping[str, bytes]) -> None:
        for topic, payload in payloads.items():
            if self._retained.get(topic) != payload:
                self._retained[topic] = payload
                self._unsent_topics.add(topic)
        self._cursor.wakeup.set()

    def _store_known_topics(self, topics: set[str]) -> None:
        if topics != self._known_topics:
            self._known_topics = topics
            self._cursor.store_output_state(msgspec.json.encode(sorted(topics)))

    def _publish_retained(self) -> None:
        with self._lock:
            payloads = {topic: self._retained[topic] for topic in sorted(self._unsent_topics)}
            self._unsent_topics.clear()
        self._connection.publish(
            MqttMessage(topic, payload, retain=True) for topic, payload in payloads.items()
        )
        with self._lock:
            deleted = {topic for topic in payloads if not self._retained[topic]}
            deleted -= self._unsent_topics
            for topic in deleted:
                del self._retained[topic]
            if deleted:
                self._store_known_topics(self._known_topics - deleted)


def _build_topic(root: str, *levels: str) -> str:
    return "/".join([root, *(quote(level, safe="") for level in levels)])


def _build_discovery_messages(
    root: str, labels_by_stream: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, bytes]]:
    """Yield the topic and the payload of each Home Assistant entity."""
    node_id = f"streamspot_{_hash_name(root)}"
    for stream, labels in labels_by_stream.items():
        stream_id = _hash_name(stream)
        status_topic = _build_topic(root, "status", stream)
        entities: dict[str, dict[str, object]] = {
            "binary_sensor": {
                "name": "Hearing",
                "device_class": "problem",
                "state_topic": status_topic,
                "value_template": "{{ 'OFF' if value_json.state == 'up' "
                "and not value_json.warnings else 'ON' }}",
                "json_attributes_topic": status_topic,
            }
        }
        if labels:
            event_topic = _build_topic(root, "event", stream)
            entities["event"] = {"name": "Sound", "state_topic": event_topic, "event_types": labels}
        for component, fields in entities.items():
            fields |= {
                "unique_id": f"{node_id}_{stream_id}_{component}",
                "availability_topic": _build_topic(root, "availability"),
                "device": {"identifiers": [f"{node_id}_{stream_id}"], "name": stream},
            }
            topic = f"{_DISCOVERY_PREFIX}/{component}/{node_id}/{stream_id}/config"
            yield topic, msgspec.json.encode(fields)


def _hash_name(name: str) -> str:
    """Return an id for a discovery topic, which allows only ASCII letters, digits, - and _."""
    return hashlib.sha256(name.encode()).hexdigest()[:12]
