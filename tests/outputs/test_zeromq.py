"""`Publisher` and `Subscriber` on real sockets: delivery, filters, catch-up and keys."""

import contextlib
import itertools
import json
import threading
import time

import pytest
import zmq
from servers import run_tcp_proxy
from support import (
    assert_refused,
    create_hit,
    create_status,
    find_free_port,
    run_command,
    wait_until,
)

from streamspot import Hit, Publisher, Subscriber
from streamspot.outputs import subscriber as subscriber_module
from streamspot.outputs.sockets import generate_keys
from streamspot.outputs.subscriber import HeartbeatTracker
from streamspot.settings import ZeromqSettings
from streamspot.util.errors import MessageError, StorageError

ANY_PORT = "tcp://127.0.0.1:*"


@pytest.fixture
def connect_socket():
    """Yield a function that connects a plain SUB socket."""
    sockets = []
    with zmq.Context() as context:

        def connect(endpoint, **options):
            socket = context.socket(zmq.SUB)
            sockets.append(socket)
            for name, value in ({"rcvtimeo": 10_000} | options).items():
                setattr(socket, name, value)
            socket.subscribe("")
            socket.connect(endpoint)
            return socket

        yield connect
        context.destroy(0)


def create_history(hits, errors=()):
    """Return a history reader for `hits`. Its first calls raise `errors`."""
    remaining_errors = iter(errors)

    def read_page(after):
        if error := next(remaining_errors, None):
            raise error
        return [hit for hit in hits if hit.seq > after][:500]

    return read_page


@contextlib.contextmanager
def send_heartbeats(publisher, *, seq):
    stopped = threading.Event()

    def send():
        while not stopped.wait(0.1):
            publisher.publish(create_status(seq=seq))

    threading.Thread(target=send).start()
    try:
        yield
    finally:
        stopped.set()


def receive_until_heartbeat(publisher, subscriber, last_seq):
    """Publish heartbeats until one arrives. Return the `seq` of each hit that came before it."""
    received = []
    with send_heartbeats(publisher, seq=last_seq):
        while isinstance(message := subscriber.receive(30), Hit):
            received.append(message.seq)
    assert message, "no heartbeat within 30 s"
    return received


def test_subscribers_that_were_started_first_lose_nothing(connect_socket):
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    sockets = [connect_socket(endpoint), connect_socket(endpoint, reconnect_ivl=200)]
    with Publisher(endpoint) as publisher:
        for seq in range(1, 51):
            publisher.publish(message=create_hit(seq=seq))
    for socket in sockets:
        received = [socket.recv_multipart() for _ in range(50)]
        assert [json.loads(body)["seq"] for _, body in received] == list(range(1, 51))
        assert received[0][0] == b"hit/keyword/help//"


def test_a_subscriber_that_connects_late_loses_nothing(connect_socket):
    with Publisher("tcp://localhost:*") as publisher:
        publisher.publish(create_hit(seq=1))
        time.sleep(1.5)
        _, body = connect_socket(publisher.endpoint).recv_multipart()
    assert json.loads(body)["seq"] == 1


def test_a_stalled_subscriber_does_not_block_others(connect_socket):
    large_hit = create_hit(stream="x" * 2000)
    received_count = 0
    with Publisher(ANY_PORT) as publisher, Subscriber(publisher.endpoint) as subscriber:
        stalled_socket = connect_socket(publisher.endpoint, rcvhwm=1, rcvbuf=1024)
        for _ in range(30):
            for _ in range(500):
                publisher.publish(large_hit)
            received_count += sum(subscriber.receive(timeout_s=10) is not None for _ in range(500))
        assert (received_count, publisher.dropped_count) == (15_000, 0)
        assert stalled_socket.poll(0)


def test_a_subscriber_that_pauses_with_a_full_queue_receives_every_hit():
    hits = [create_hit(seq=seq) for seq in range(1, 12_501)]
    with (
        Publisher(ANY_PORT, history=create_history(hits)) as publisher,
        Subscriber(publisher.endpoint, after=0) as subscriber,
    ):
        assert receive_until_heartbeat(publisher, subscriber, 0) == []
        for batch in itertools.batched(hits, 2500, strict=True):
            for hit in batch:
                publisher.publish(hit)
            wait_until(lambda: not publisher.pending_count)
        # If a ZMTP heartbeat timed out now, libzmq would abort at the next receive.
        assert subscriber._socket.heartbeat_ivl == 0
        received = []
        with send_heartbeats(publisher, seq=len(hits)):
            while len(received) < len(hits):
                message = subscriber.receive(30)
                if message.kind != "status":
                    received.append(message)
        assert (received, subscriber.lost_count) == (hits, 0)


def test_a_subscriber_replaces_a_connection_that_fails_silently(monkeypatch):
    monkeypatch.setattr(subscriber_module, "RECONNECT_AFTER_S", 0.5)
    with (
        Publisher(ANY_PORT, history=create_history([create_hit(seq=1)])) as publisher,
        run_tcp_proxy(int(publisher.endpoint.rpartition(":")[2])) as proxy,
        Subscriber(f"tcp://127.0.0.1:{proxy.port}") as subscriber,
    ):
        publisher.publish(create_status())
        assert subscriber.receive(30).kind == "status"
        proxy.stall()
        publisher.publish(create_hit(seq=1))
        assert receive_until_heartbeat(publisher, subscriber, 1) == [1]


def test_a_port_in_use_is_rejected():
    with Publisher(ANY_PORT) as first, pytest.raises(MessageError, match="another program"):
        Publisher(first.endpoint)


@pytest.mark.parametrize("socket_owner", [Publisher, Subscriber])
def test_an_invalid_endpoint_is_rejected(socket_owner):
    with pytest.raises(MessageError, match="looks like tcp://"):
        socket_owner("5556")


def test_a_subscriber_catches_up_and_counts_the_hits_that_the_journal_lacks():
    stored = [*range(11, 700), *range(705, 1300)]
    history = create_history([create_hit(seq=seq) for seq in stored])
    with (
        Publisher(ANY_PORT, history=history) as publisher,
        Subscriber(publisher.endpoint, after=3) as subscriber,
    ):
        assert receive_until_heartbeat(publisher, subscriber, 1301) == stored
        assert subscriber.lost_count == 7 + 5 + 2


def test_a_filter_applies_to_catch_up_and_counts_as_no_loss():
    hits = [
        create_hit(seq=1),
        create_hit(seq=2, label="dog"),
        create_hit(seq=3, label="dog", stream="yard"),
    ]
    settings = ZeromqSettings(labels=("dog",), streams=("", "gate"))
    with (
        Publisher(ANY_PORT, settings, create_history(hits)) as publisher,
        Subscriber(publisher.endpoint, after=0) as subscriber,
    ):
        assert receive_until_heartbeat(publisher, subscriber, 3) == [2]
        assert subscriber.lost_count == 0


def test_without_a_journal_only_a_real_gap_counts_as_loss():
    with (
        Publisher(ANY_PORT, ZeromqSettings(labels=("dog",))) as publisher,
        Subscriber(publisher.endpoint, after=0) as subscriber,
    ):
        for seq, label in ((1, "help"), (2, "dog"), (4, "dog"), (5, "help")):
            publisher.publish(create_hit(seq=seq, label=label))
        assert receive_until_heartbeat(publisher, subscriber, 5) == [1, 3]
        assert subscriber.lost_count == 1


def test_a_catch_up_error_is_retried():
    history = create_history([create_hit(seq=1), create_hit(seq=2)], [StorageError("locked")] * 2)
    with (
        Publisher(ANY_PORT, history=history) as publisher,
        Subscriber(publisher.endpoint, after=0) as subscriber,
    ):
        assert receive_until_heartbeat(publisher, subscriber, 2) == [1, 2]
        assert subscriber.lost_count == 0


def test_a_persistent_catch_up_error_is_logged_and_does_not_block_new_hits(caplog):
    history = create_history([], [StorageError("the journal is corrupt")] * 100)
    with (
        Publisher(ANY_PORT, history=history) as publisher,
        Subscriber(publisher.endpoint, after=0) as subscriber,
    ):
        publisher.publish(create_hit(seq=3))
        with send_heartbeats(publisher, seq=3):
            assert subscriber.receive(30).seq == 3
        assert subscriber.lost_count == 2
    assert caplog.messages == ["cannot fetch the hits with seq 1 to 2: the journal is corrupt"]


def test_a_heartbeat_from_before_a_restart_loses_nothing():
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    history = create_history([create_hit(seq=1), create_hit(seq=2)])
    with Subscriber(endpoint, after=0) as subscriber:
        with Publisher(endpoint, history=history) as old_publisher:
            old_publisher.publish(create_status(seq=2))
        with Publisher(endpoint, history=history) as publisher:
            assert receive_until_heartbeat(publisher, subscriber, 2) == [1, 2]
            assert subscriber.lost_count == 0


def test_only_listed_clients_receive_or_catch_up(tmp_path):
    site_public, site_secret = generate_keys(tmp_path / "site")
    client_public, client_secret = generate_keys(tmp_path / "client")
    _, other_secret = generate_keys(tmp_path / "other")
    site_settings = ZeromqSettings(key=site_secret, clients=(client_public,))
    history = create_history([create_hit(seq=1)])
    with Publisher(ANY_PORT, site_settings, history) as publisher, contextlib.ExitStack() as stack:

        def subscribe(settings):
            return stack.enter_context(Subscriber(publisher.endpoint, after=0, settings=settings))

        unlisted = subscribe(ZeromqSettings(key=other_secret, server=site_public))
        without_key = subscribe(None)
        with_site_key = subscribe(site_settings)
        listed = subscribe(ZeromqSettings(key=client_secret, server=site_public))
        assert receive_until_heartbeat(publisher, listed, 1) == [1]
        assert receive_until_heartbeat(publisher, with_site_key, 1) == [1]
        assert unlisted.receive(0.3) is None
        assert without_key.receive(0.3) is None


def test_a_secret_key_is_private_required_and_never_overwritten(tmp_path):
    public_path, secret_path = generate_keys(tmp_path / "site")
    assert secret_path.stat().st_mode & 0o077 == 0
    with pytest.raises(MessageError, match="is a public key"):
        Publisher(ANY_PORT, ZeromqSettings(key=public_path))
    assert_refused(run_command("keys", tmp_path / "site"), "exists already")


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]"])
def test_an_endpoint_beyond_loopback_requires_keys(host):
    with pytest.raises(MessageError, match="other machines could reach"):
        Publisher(f"tcp://{host}:*")


def test_the_heartbeat_tracker_reports_changes_losses_and_timeouts():
    now = 0.0
    tracker = HeartbeatTracker(lambda: now)

    def update(message, after_s=1, lost_count=0):
        nonlocal now
        now += after_s
        return list(tracker.update(message, lost_count))

    assert update(create_status(seq=7)) == ["gate: up"]
    for message in (create_status(seq=7), create_hit(seq=8), None):
        assert update(message) == []
    assert update(create_hit(seq=11), lost_count=2) == ["Hits lost in transit: 2."]
    clipping = create_status(seq=12, warnings=("clipping",))
    assert update(clipping, lost_count=2) == ["gate: up, clipping"]
    assert "No heartbeat" in update(None, after_s=6)[0]
    assert update(None, after_s=6) == []
    with_problem = create_status(problems=("MQTT: down",))
    assert update(with_problem, lost_count=2) == ["MQTT: down", "gate: up"]
