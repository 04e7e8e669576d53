"""The webhook output and the delivery rules of all cursor outputs, against a real HTTP server."""

import contextlib
import email.utils
import hmac
import json
import threading
import time
from types import SimpleNamespace

import pytest
from servers import run_web_server
from support import create_hit, create_status, wait_until

from streamspot.outputs import delivery
from streamspot.outputs.webhooks import WebhookOutput, parse_retry_after
from streamspot.settings import WebhookSettings
from streamspot.settings.schema import SecretReference
from streamspot.util.errors import SettingsError


def open_webhook(writer, url, **settings):
    return WebhookOutput("a", WebhookSettings(url, **settings), writer.outbox.open_cursor("a"))


@contextlib.contextmanager
def run_receiver(get_status_code):
    """Run a server that replies `get_status_code(body)`. Yield its `url` and `accepted` bodies."""
    accepted = []

    def handle_request(request):
        body = json.loads(request.body)
        status_code = get_status_code(body)
        if status_code == 200:
            accepted.append(body)
        request.reply(status_code)

    with run_web_server(handle_request) as url:
        yield SimpleNamespace(url=url, accepted=accepted)


@pytest.fixture
def immediate_probes(monkeypatch):
    monkeypatch.setattr(delivery, "PROBE_PAST_STATUSES_AFTER_S", 0)
    monkeypatch.setattr(delivery, "PROBE_PAST_ALARMS_AFTER_S", 0)


def store_old_hits(writer, monkeypatch, *, count, age_s):
    writer.outbox.open_cursor("a")
    queued_at = time.time() - age_s
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: queued_at)
        writer.store([create_hit() for _ in range(count)])


def test_messages_are_signed_filtered_and_retried_in_order(writer, tls):
    status_codes = [503, 429, 200, 400, 200, 200]
    received = []

    def handle_request(request):
        header = request.headers["Streamspot-Signature"]
        fields = dict(part.split("=") for part in header.split(","))
        signature = hmac.digest(b"key", f"{fields['t']}.".encode() + request.body, "sha256")
        received.append((json.loads(request.body)["seq"], signature.hex() == fields["v1"]))
        request.reply(status_codes.pop(0))

    with (
        run_web_server(handle_request, tls) as url,
        open_webhook(writer, url, secret="key", ca_file=tls.ca, labels=("help",)) as output,
    ):
        writer.store([create_hit(), create_hit(label="dog"), create_hit()])
        for seq, state in ((4, "up"), (5, "up"), (6, "down")):
            writer.outbox.append(create_status(seq=seq, state=state))
        wait_until(lambda: not output.pending_count)
    assert received == [(seq, True) for seq in (1, 1, 1, 3, 4, 6)]
    assert (output.dropped_count, output.error) == (1, None)
    assert output.warnings == ("messages were dropped (1 in total)",)


@pytest.mark.parametrize("status_code", [302, 401, 403, 404, 405, 410, 500, 502])
def test_a_temporary_error_status_loses_nothing(writer, status_code):
    status_codes = iter([status_code] * 3)
    with (
        run_receiver(lambda _: next(status_codes, 200)) as receiver,
        open_webhook(writer, receiver.url) as output,
    ):
        writer.store([create_hit(), create_hit()])
        wait_until(lambda: not output.pending_count)
    assert [body["seq"] for body in receiver.accepted] == [1, 2]
    assert (output.dropped_count, output.error, output.warnings) == (0, None, ())


def test_a_retry_waits_for_retry_after(writer):
    request_times = []

    def handle_request(request):
        request_times.append(time.monotonic())
        request.reply(429 if len(request_times) == 1 else 200, Retry_After="1")

    with run_web_server(handle_request) as url, open_webhook(writer, url) as output:
        writer.store([create_hit()])
        wait_until(lambda: output.error)
        writer.store([create_hit()])  # a new message must not end the delay
        wait_until(lambda: not output.pending_count)
    assert request_times[1] - request_times[0] >= 1


def test_retry_after_is_seconds_or_a_date_and_has_a_limit():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert parse_retry_after(date) == pytest.approx(100, abs=10)
    expected_delays = {"120": 120, "1.5": 1.5, "9" * 500: 3600, "Sun Nov  6 08:49:37 1994": 0}
    expected_delays |= dict.fromkeys(("", "-5", "nan", "soon"), 0)
    assert {header: parse_retry_after(header) for header in expected_delays} == expected_delays


def test_statuses_that_make_the_receiver_fail_do_not_block_alarms(writer, monkeypatch):
    monkeypatch.setattr(delivery, "PROBE_PAST_STATUSES_AFTER_S", 0)
    with (
        run_receiver(lambda body: 500 if body["kind"] == "status" else 200) as receiver,
        open_webhook(writer, receiver.url) as output,
    ):
        for stream in "abcde":
            writer.outbox.append(create_status(stream=stream))
        writer.store([create_hit(), create_hit()])
        wait_until(lambda: not output.pending_count)
    assert [body["seq"] for body in receiver.accepted] == [1, 2]
    assert (output.dropped_count, output.error) == (5, None)


@pytest.mark.usefixtures("immediate_probes")
def test_hits_that_make_the_receiver_fail_do_not_block_later_hits(writer):
    with (
        run_receiver(lambda body: 500 if body["seq"] <= 2 else 200) as receiver,
        open_webhook(writer, receiver.url) as output,
    ):
        writer.store([create_hit() for _ in range(4)])
        wait_until(lambda: not output.pending_count)
    assert [body["seq"] for body in receiver.accepted] == [3, 4]
    assert output.dropped_count == 2


@pytest.mark.usefixtures("immediate_probes")
def test_probes_lose_nothing_while_the_receiver_fails_for_all_hits(writer):
    writer.outbox.open_cursor("a")
    writer.store([create_hit() for _ in range(3)])
    writer.outbox.append(create_status(seq=4))
    status_codes = iter([500] * 7)  # the receiver recovers during the third round of probes

    def get_status_code(body):
        return 200 if body["kind"] == "status" else next(status_codes, 200)

    with run_receiver(get_status_code) as receiver, open_webhook(writer, receiver.url) as output:
        wait_until(lambda: not output.pending_count)
    assert [body["seq"] for body in receiver.accepted] == [2, 1, 3, 4]


def test_old_messages_are_late_and_outlast_a_short_failure(writer, monkeypatch):
    store_old_hits(writer, monkeypatch, count=2, age_s=3 * 86_400)
    status_codes = iter([503])
    with (
        run_receiver(lambda _: next(status_codes, 200)) as receiver,
        open_webhook(writer, receiver.url) as output,
    ):
        writer.store([create_hit()])
        wait_until(lambda: not output.pending_count)
    assert [body.get("late") for body in receiver.accepted] == [True, True, None]


def test_messages_are_dropped_and_counted_after_retry_s(writer, monkeypatch):
    store_old_hits(writer, monkeypatch, count=600, age_s=100)
    with (
        run_receiver(lambda _: 503) as receiver,
        open_webhook(writer, receiver.url, retry_s=0.2) as output,
    ):
        writer.store([create_hit()])
        wait_until(lambda: not output.pending_count)
    assert (output.dropped_count, output.error) == (601, "the server returned HTTP status 503")


def test_an_unresponsive_server_neither_blocks_nor_loses_messages(writer):
    released = threading.Event()
    with (
        run_web_server(lambda _: released.wait(60)) as url,
        open_webhook(writer, f"{url}/s3cret", timeout_s=0.2) as output,
    ):
        writer.store([create_hit()])
        wait_until(lambda: output.error)
        writer.store([create_hit() for _ in range(1500)])
        assert (output.pending_count, output.dropped_count) == (1501, 0)
        assert output.error == "the server did not answer in time"
        released.set()


def test_a_missing_secret_is_an_error_at_startup(writer):
    with pytest.raises(SettingsError, match="STREAMSPOT_UNSET is not set"):
        open_webhook(writer, "http://127.0.0.1:1/", secret=SecretReference(env="STREAMSPOT_UNSET"))
