"""The soak tests that send SIGKILL to a busy monitor. Run them with tools.benchmarks.soak."""

import contextlib
import json
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import servers
import zmq
from msgspec.structs import replace
from sites import Site, list_descendants
from support import find_free_port, wait_until

from streamspot import Hit, Journal, KeywordFolder, demo, enroll
from streamspot.journal.database import JOURNAL_SCHEMA
from streamspot.messages import decode_message

SCENE_SAMPLES = demo.generate_scene()
WORD_SAMPLES = SCENE_SAMPLES[56_000:88_000]
_WORD_AND_SIREN_SAMPLES = SCENE_SAMPLES[56_000:]
_STREAMS = ("a", "b", "c", "d")


def enroll_demo_word(directory: Path) -> Path:
    keywords = KeywordFolder(directory / "keywords")
    keywords.save(enroll(demo.WORD, demo.generate_takes(), verifier=False))
    return keywords.path


def _read_intact_journal(data_directory: Path) -> list[Hit]:
    """Return all stored messages, and assert that the file is valid and has no gap in `seq`."""
    journal = Journal(data_directory)
    with contextlib.closing(JOURNAL_SCHEMA.connect(journal.path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    hits = []
    while page := journal.list_messages_after(len(hits)):
        hits += [replace(hit, late=False) for hit in page]
    assert [hit.seq for hit in hits] == list(range(1, len(hits) + 1))
    return hits


def _kill_repeatedly(site: Site, kills: int) -> None:
    """Start and kill the monitor, and check each time that every published hit was stored."""
    published = []
    rng = random.Random()
    with zmq.Context.instance().socket(zmq.SUB) as socket:  # a Subscriber would use the journal
        socket.subscribe("hit/")
        socket.connect(site.endpoint)

        def send_and_count_hits() -> int:
            for name in _STREAMS:
                samples = _WORD_AND_SIREN_SAMPLES if name == "a" else WORD_SAMPLES
                site.send(name, samples, speed=80)
            while socket.poll(0):
                published.append(decode_message(socket.recv_multipart()[1]))
            return len(published)

        for kill_index in range(kills):
            hit_count = send_and_count_hits()
            site.start()
            is_during_startup = kill_index % 5 == 4
            if not is_during_startup:
                wait_until(lambda count=hit_count: send_and_count_hits() > count, 120)
            deadline = time.monotonic() + rng.uniform(0, 4 if is_during_startup else 1.5)
            while (remaining_s := deadline - time.monotonic()) > 0.25:
                send_and_count_hits()
            time.sleep(max(remaining_s, 0))
            assert site.process.poll() is None, site.log_path.read_text()
            worker_pids = list_descendants(site.process.pid)
            site.process.kill()
            site.process.wait()
            if kill_index % 2:
                for pid in worker_pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            send_and_count_hits()
            stored = _read_intact_journal(site.data_directory)
            assert all(hit.seq <= len(stored) and stored[hit.seq - 1] == hit for hit in published)
    print(f"{kills} kills: the journal was intact each time")
    print(f"all {len(published)} published messages are among its {len(stored)}")


def check_kills(directory: Path, kills: int) -> None:
    """Kill a monitor with four busy streams, and check that every published hit was stored."""
    with Site(directory, enroll_demo_word(directory), _STREAMS) as site:
        _kill_repeatedly(site, kills)


def _run_with_outages(
    run_server: Callable[[], contextlib.AbstractContextManager[object]],
    outages_enabled: threading.Event,
    finished: threading.Event,
) -> int:
    """Run a server until `finished` is set, with random outages. Return their number."""
    rng = random.Random()
    outage_count = 0
    while True:
        with run_server():
            while not finished.wait(rng.uniform(3, 20)) and not outages_enabled.is_set():
                pass
        if finished.is_set():
            return outage_count
        outage_count += 1
        time.sleep(rng.uniform(3, 20))


def _check_received(name: str, bodies: Sequence[dict], stored: Sequence[Hit]) -> None:
    """Assert that `bodies` include every stored message, and that they first arrived in order."""
    keys = [(body["seq"], body["id"]) for body in bodies]
    late_count = sum("late" in body for body in bodies)
    expected_keys = [(hit.seq, hit.id) for hit in stored]
    print(
        f"{name}: {len(set(expected_keys) - set(keys))} of {len(stored)} lost, "
        f"{len(keys) - len(set(keys))} duplicates, {late_count} late"
    )
    assert list(dict.fromkeys(keys)) == expected_keys


def check_delivery(directory: Path, kills: int) -> None:
    """Kill a monitor while a webhook and a broker have outages, and check that no hit is lost."""
    tls = servers.create_certificates(directory)
    broker_port = find_free_port()
    webhook_port = find_free_port()
    outages_enabled = threading.Event()
    finished = threading.Event()
    posted_hits = []

    def handle_request(request: BaseHTTPRequestHandler) -> None:
        if not request.body:  # the monitor was killed after it sent the headers
            return
        if outages_enabled.is_set() and random.random() < 0.02:
            request.reply(random.choice((404, 500, 503)))
            return
        if (body := json.loads(request.body))["kind"] != "status":
            posted_hits.append(body)
        request.reply()

    def run_receiver() -> contextlib.AbstractContextManager[object]:
        return servers.run_web_server(handle_request, port=webhook_port)

    @contextlib.contextmanager
    def run_broker() -> Generator[None]:
        # At SIGTERM the broker stores the recorder's session, so it loses nothing itself.
        config = f"persistence true\npersistence_location {directory}/\nmax_queued_messages 0\n"
        with servers.run_mosquitto(directory, broker_port, "secret", tls, config) as broker:
            yield
            broker.terminate()
            broker.wait()

    def list_mqtt_bodies(topic_prefix: str) -> list[dict]:
        return [json.loads(data) for topic, data in mqtt_messages if topic.startswith(topic_prefix)]

    tables = (
        f'[mqtt]\nurl = "mqtts://site:secret@127.0.0.1:{broker_port}"\nca_file = "ca.pem"\n'
        f'[webhooks.a]\nurl = "http://127.0.0.1:{webhook_port}"\n'
    )
    with ThreadPoolExecutor() as executor, contextlib.ExitStack() as stack:
        stack.callback(finished.set)
        futures = [
            executor.submit(_run_with_outages, run_server, outages_enabled, finished)
            for run_server in (run_receiver, run_broker)
        ]
        wait_until(lambda: servers.is_listening(broker_port))
        mqtt_messages = stack.enter_context(
            servers.record_mqtt_messages(broker_port, "secret", tls, "recorder")
        )
        site = stack.enter_context(Site(directory, enroll_demo_word(directory), _STREAMS, tables))
        outages_enabled.set()
        _kill_repeatedly(site, kills)
        outages_enabled.clear()
        site.start().wait_until_up("a")

        def has_delivered_last_hit() -> bool:
            last_seq = len(_read_intact_journal(site.data_directory))
            return all(
                any(body["seq"] == last_seq for body in bodies)
                for bodies in (posted_hits, list_mqtt_bodies("streamspot/hit/"))
            )

        wait_until(has_delivered_last_hit, 180)
        time.sleep(1)  # the event topic follows the hit topic
    webhook_outage_count, broker_outage_count = (future.result() for future in futures)
    print(f"outages: {webhook_outage_count} of the webhook, {broker_outage_count} of the broker")
    stored = _read_intact_journal(site.data_directory)
    _check_received("webhook", posted_hits, stored)
    _check_received("MQTT hit topics", list_mqtt_bodies("streamspot/hit/"), stored)
    first_messages = {}
    for hit in stored:
        first_messages.setdefault(hit.id, hit)
    events = list_mqtt_bodies("streamspot/event/")
    _check_received("MQTT event topics", events, list(first_messages.values()))
