"""A blocking MQTT connection that never queues or resends a message."""

import secrets
import time
from collections.abc import Callable, Iterable
from itertools import batched
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from streamspot.outputs.delivery import DeliveryError
from streamspot.settings import MqttSettings, read_secret
from streamspot.util.errors import SettingsError
from streamspot.util.net import describe_error
from streamspot.util.tls import create_ssl_context

RESPONSE_TIMEOUT_S = 10.0
_KEEP_ALIVE_S = 15
_MAX_IN_FLIGHT = 20


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = False


class MqttConnection:
    """A connection for one thread. Any failure closes it and raises DeliveryError.

    Each `open` creates a new paho client, because a reused one resends its unacknowledged messages
    after newer ones.
    """

    def __init__(
        self,
        settings: MqttSettings,
        *,
        client_id: str | None = None,
        last_will: MqttMessage | None = None,
    ) -> None:
        try:
            url = urlsplit(settings.url)
            uses_tls = url.scheme == "mqtts"
            self._host = url.hostname or ""
            self._port = url.port or (8883 if uses_tls else 1883)
            Client(CallbackAPIVersion.VERSION2).connect_async(self._host, self._port)  # validates
        except ValueError:
            raise SettingsError("mqtt.url must have the form mqtts://broker.example:8883") from None
        self._ssl_context = create_ssl_context(settings.ca_file) if uses_tls else None
        self._user = settings.user or unquote(url.username or "")
        self._password = settings.password
        if self._password is None:
            self._password = unquote(url.password or "")
        if self._user:
            read_secret(self._password)  # report a missing secret now, not at the first alarm
        self._client_id = client_id or f"streamspot{secrets.token_hex(6)}"
        self._last_will = last_will
        self._client: Client | None = None
        self._refusal: str | None = None

    @property
    def is_open(self) -> bool:
        return self._client is not None

    def open(self) -> None:
        """Connect, and wait until the broker accepts the connection."""
        client = Client(CallbackAPIVersion.VERSION2, self._client_id, reconnect_on_failure=False)
        client.max_inflight_messages = _MAX_IN_FLIGHT
        client.on_connect = self._on_connect
        if self._ssl_context:
            client.tls_set_context(self._ssl_context)
        if self._user:
            client.username_pw_set(self._user, read_secret(self._password or ""))
        if will := self._last_will:
            client.will_set(will.topic, will.payload, qos=1, retain=will.retain)
        self._refusal = None
        try:
            client.connect(self._host, self._port, _KEEP_ALIVE_S)
        except OSError as error:
            raise DeliveryError(describe_error(error)) from None
        self._client = client
        self._wait_until(client.is_connected)

    def publish(self, messages: Iterable[MqttMessage]) -> None:
        """Publish `messages` with QoS 1, and wait until the broker acknowledges all of them."""
        for batch in batched(messages, _MAX_IN_FLIGHT, strict=False):
            client = self._get_client()
            results = [client.publish(topic, data, 1, retain) for topic, data, retain in batch]
            for result in results:
                if result.rc != MQTTErrorCode.MQTT_ERR_SUCCESS:
                    raise self._abort("the broker closed the connection")
                self._wait_until(result.is_published)

    def poll(self, timeout_s: float = 0) -> None:
        """Process network events. Call it every few seconds, for the keep-alive."""
        client = self._get_client()
        was_connected = client.is_connected()
        if client.loop(timeout_s) != MQTTErrorCode.MQTT_ERR_SUCCESS:
            if was_connected:
                raise self._abort("the connection to the broker was lost")
            raise self._abort(self._refusal or "the broker closed the connection, or requires TLS")

    def close(self) -> None:
        if self._client:
            self._client.disconnect()
            self._close_socket()

    def _get_client(self) -> Client:
        if not self._client:
            raise DeliveryError("there is no connection to the broker")
        return self._client

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + RESPONSE_TIMEOUT_S
        while not condition():
            remaining_s = deadline - time.monotonic()
            if remaining_s <= 0:
                raise self._abort("the broker does not respond")
            self.poll(min(remaining_s, 1))

    def _abort(self, cause: str) -> DeliveryError:
        """Close the connection without a DISCONNECT packet, and return the error to raise."""
        self._close_socket()
        return DeliveryError(cause)

    def _close_socket(self) -> None:
        if socket := self._get_client().socket():
            socket.close()
        self._client = None

    def _on_connect(self, _: Any, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            self._refusal = f"the broker refused the connection: {str(reason).lower()}"
