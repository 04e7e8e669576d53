"""The MQTT output, against a real broker."""

import contextlib
import json

import pytest
import servers
from sites import open_writer
from support import create_hit, create_status, find_free_port, wait_until

from streamspot.outputs import mqtt_connection
from streamspot.outputs.mqtt import MqttOutput
from streamspot.outputs.mqtt_connection import MqttConnection, MqttMessage
from streamspot.settings import MqttSettings
from streamspot.util.errors import MessageError

AVAILABILITY = "streamspot/availability"


def create_settings(port, tls, **changes):
    defaults = {"user": "site", "password": "secret", "ca_file": tls.ca}
    return MqttSettings(f"mqtts://127.0.0.1:{port}", **defaults | changes)


def open_output(writer, settings):
    return MqttOutput("MQTT", settings, writer.outbox.open_cursor("MQTT"))


def read_retained(port, tls):
    """Return the retained payloads by topic, which a new subscriber receives before all else."""
    with (
        servers.record_mqtt_messages(port, "secret", tls) as received,
        contextlib.closing(MqttConnection(create_settings(port, tls))) as connection,
    ):
        connection.open()
        connection.publish([MqttMessage("end", b"")])
        wait_until(lambda: "end" in dict(received))
    return dict(received[:-1])


@pytest.fixture
def broker_port(tmp_path, tls):
    port = find_free_port()
    with servers.run_mosquitto(tmp_path, port, "secret", tls):
        yield port


def test_messages_reach_a_broker_that_starts_late_and_restarts(tmp_path, tls, writer):
    port = find_free_port()
    with open_output(writer, create_settings(port, tls, labels=("dog",))) as output:
        output.update_streams({"a/+": ["dog", "help"], "old": []})
        output.update_status(create_status(stream="a/+"))
        wait_until(lambda: output.error)
        assert "refused" in output.error
        for _ in range(2):
            with (
                servers.run_mosquitto(tmp_path, port, "secret", tls),
                servers.record_mqtt_messages(port, "secret", tls) as received,
            ):
                onset = create_hit(kind="event", label="dog", stream="a/+", ongoing=True)
                end = create_hit(kind="event", label="dog", stream="a/+", id=onset.id)
                writer.store([create_hit(stream="a/+"), onset, end])
                wait_until(lambda: len(received) >= 8, 60)
                topics = [topic for topic, _ in received]
                assert topics.count("streamspot/hit/event/dog/a%2F%2B") == 2
                assert topics.count("streamspot/event/a%2F%2B") == 1
                payloads = dict(received)
                assert payloads[AVAILABILITY] == b"online"
                (entity_topic,) = (topic for topic in payloads if "assistant/event/" in topic)
                entity = json.loads(payloads[entity_topic])
                assert entity["event_types"] == ["dog"]
                assert json.loads(payloads[entity["state_topic"]])["event_type"] == "dog"
                assert json.loads(payloads["streamspot/status/a%2F%2B"])["state"] == "up"
                output.update_streams({"a/+": ["dog"]})
                wait_until(lambda: b"" in dict(received).values())
                output.update_streams({"a/+": ["dog"], "old": []})


def test_the_latest_status_is_retained_after_a_silent_link_failure(
    broker_port, tls, writer, monkeypatch
):
    with (
        servers.run_tcp_proxy(broker_port) as proxy,
        servers.record_mqtt_messages(broker_port, "secret", tls) as received,
        open_output(writer, create_settings(proxy.port, tls)) as output,
    ):
        wait_until(lambda: AVAILABILITY in dict(received))
        monkeypatch.setattr(mqtt_connection, "RESPONSE_TIMEOUT_S", 2)
        proxy.stall()
        output.update_status(create_status(state="up"))
        (hit,) = writer.store([create_hit(stream="gate")])
        wait_until(lambda: output.error)
        output.update_status(create_status(state="down"))
        wait_until(lambda: "streamspot/event/gate" in dict(received))
        assert json.loads(dict(received)["streamspot/event/gate"])["id"] == hit.id
        wait_until(lambda: b'"down"' in dict(received)["streamspot/status/gate"])
        retained = read_retained(broker_port, tls)
    assert json.loads(retained["streamspot/status/gate"])["state"] == "down"
    assert retained[AVAILABILITY] == b"online"


def test_a_long_backlog_is_delivered_in_order_after_online(broker_port, tls, writer):
    writer.outbox.open_cursor("MQTT")
    hits = [create_hit(stream="gate") for _ in range(5100)]
    writer.store(hits, open_ids=[hit.id for hit in hits])
    with (
        servers.record_mqtt_messages(broker_port, "secret", tls) as received,
        open_output(writer, create_settings(broker_port, tls)),
    ):
        wait_until(lambda: len(received) > len(hits), 120)
        assert received[0] == (AVAILABILITY, b"online")
        assert [json.loads(payload)["id"] for _, payload in received[1:]] == [
            hit.id for hit in hits
        ]


@pytest.mark.parametrize("changes", [{}, {"topic": "new"}, {"discovery": False}])
def test_topics_that_became_obsolete_between_runs_are_deleted(tmp_path, broker_port, tls, changes):
    def run_output(streams, **settings):
        with (
            open_writer(tmp_path) as writer,
            open_output(writer, create_settings(broker_port, tls, **settings)) as output,
        ):
            output.update_streams({stream: ["dog"] for stream in streams})
            for stream in streams:
                output.update_status(create_status(stream=stream))
        retained = read_retained(broker_port, tls)
        return [payload for topic, payload in retained.items() if "availability" not in topic]

    assert len(run_output(["gate", "yard"])) == 6
    payloads = run_output(["gate"], **changes)
    assert len(payloads) == (1 if "discovery" in changes else 3)
    assert all(b'"gate"' in payload for payload in payloads)


def test_a_failed_connection_reports_its_cause(broker_port, tls):
    for settings, cause in (
        (create_settings(broker_port, tls, password="wrong"), "not authorized"),
        (create_settings(broker_port, tls, ca_file=None), "certificate is not trusted"),
        (MqttSettings(f"mqtt://127.0.0.1:{broker_port}"), "requires TLS"),
    ):
        with pytest.raises(MessageError, match=cause):
            MqttConnection(settings).open()
