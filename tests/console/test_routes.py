"""The routes of the console's HTTP API."""

import base64
import contextlib
import csv
import json
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx2
import numpy as np
import pytest
from hypothesis import given, strategies
from sites import CAMERA_PASSWORD, run_console, store_hits
from support import COMMAND, ROOT, create_hit, generate_beeps, mix_scene, run_process, wait_until

from streamspot import CorrectionFolder, KeywordFolder, demo, enroll
from streamspot.audio.encoding import to_wav
from streamspot.journal.writer import JournalWriter
from streamspot.monitor.overrides import get_overrides_path, load_overrides
from streamspot.outputs.clips import get_clip_path
from streamspot.storage.files import write_atomically

JSON_HEADERS = {"Content-Type": "application/json"}
EDGE_CASE_TEXT = strategies.text() | strategies.sampled_from(
    [
        *("dog", "gate", "open", "0.5", "nan", "-1", "9" * 30, "\0"),
        *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"),
    ]
)


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with run_console(tmp_path_factory.mktemp("console")) as monitor_and_client:
        yield monitor_and_client


@pytest.fixture(scope="module")
def monitor(console):
    return console[0]


@pytest.fixture(scope="module")
def client(console):
    return console[1]


@pytest.fixture(scope="module")
def siren_keyword():
    return enroll("siren", demo.generate_takes(), verifier=False)


@pytest.fixture
def siren_console(tmp_path, siren_keyword):
    """Run a console that has both a keyword and an event named `siren`."""
    KeywordFolder(tmp_path / "keywords").save(siren_keyword)
    with run_console(tmp_path) as monitor_and_client:
        yield monitor_and_client


def encode_upload(content, name="take"):
    return {"name": name, "content": base64.b64encode(content).decode()}


def post_draft(client, takes, name="word"):
    return client.post("/api/drafts", json={"name": name, "takes": takes, "verifier": False})


def get_siren_thresholds(client):
    """Return the threshold on `gate` for each kind of `siren`, or None where it is off."""
    labels = [label for label in client.get("/api/labels").json() if label["name"] == "siren"]
    return {label["kind"]: label["thresholds"].get("gate") for label in labels}


def patch_siren(client, change, **parameters):
    parameters |= {"label": "siren"}
    client.patch("/api/labels", params=parameters, json={"gate": change}).raise_for_status()


def test_uploads_are_limited_in_duration_and_count(client):
    long_upload = encode_upload(to_wav(np.zeros(16_000 * 400, np.float32)), "long.wav")
    response = post_draft(client, [long_upload])
    assert response.status_code == 400
    assert "long.wav" in response.text
    assert "longer" in response.text
    assert post_draft(client, [encode_upload(b"")] * 21).status_code == 422


def test_an_upload_cannot_refer_to_a_file_or_url(client, tmp_path):
    take_path = tmp_path / "take.wav"
    take_path.write_bytes(to_wav(demo.generate_takes()[0]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in (take_path, f"http://127.0.0.1:{server.getsockname()[1]}/take.wav"):
            for name, text in {
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST",
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                str(target): "",
            }.items():
                assert post_draft(client, [encode_upload(text.encode(), name)]).status_code == 400
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert post_draft(client, [encode_upload(take_path.read_bytes())]).status_code == 201


@pytest.mark.parametrize(
    ("request_line", "body"),
    [
        ("POST /api/drafts", r'{"name": "a", "text": "\ud800", "verifier": false}'),
        ("POST /api/drafts", r'{"name": "a", "text": "hi", "language": "../\u0000"}'),
        ("POST /api/drafts", r'{"name": "a", "takes": [{"name": "\ud800", "content": ""}]}'),
        ("POST /api/drafts", r'{"name": "a", "\ud800": 1}'),
        ("POST /api/drafts", '{"name": "Siren", "text": "siren"}'),
        ("POST /api/drafts", "["),
        ("POST /api/drafts/none/trials", '{"content": ""}'),
        ("POST /api/keywords", '{"draft": "none", "streams": []}'),
        ("DELETE /api/keywords?name=../site.toml", ""),
        ("PATCH /api/labels?label=dog", r'{"\ud800": {"on": 3}}'),
        ("PATCH /api/labels?label=dog", r'{"\ud800": {"on": true}}'),
        ("PATCH /api/labels?label=dog", '{"gate": {"threshold": NaN}}'),
        ("PATCH /api/labels?label=yeti", "{}"),
        ("PATCH /api/labels?label=dog&kind=keyword", "{}"),
        ("PATCH /api/labels?label=dog&kind=sound", "{}"),
        ("GET /api/hits?count=100000", ""),
        ("GET /api/hits?since=yesterday", ""),
        ("GET /api/hits/..%2Fjournal.sqlite3/clip.wav", ""),
        ("GET /page/%2e%2e/app.py", ""),
    ],
)
def test_invalid_input_gets_a_client_error_with_a_message(client, request_line, body):
    response = client.request(*request_line.split(), content=body, headers=JSON_HEADERS)
    assert 400 <= response.status_code < 500
    assert isinstance(response.json()["detail"], str)


@given(
    parameter=strategies.sampled_from(
        ["since", "until", "stream", "text", "verdict", "least_score", "before"]
    ),
    text=EDGE_CASE_TEXT,
    value=EDGE_CASE_TEXT
    | strategies.floats()
    | strategies.none()
    | strategies.lists(strategies.integers(), max_size=1),
)
def test_no_request_causes_a_server_error(client, parameter, text, value):
    query = {parameter: text, "label": "dog", "threshold": 0.5}
    responses = [client.get(path, params=query) for path in ("/api/hits", "/api/hits/export")]
    responses.append(client.get("/api/labels/preview", params=query | {"label": text}))
    for method, path, body in [
        ("PATCH", "/api/labels?label=none", {text: {"threshold": value}}),
        ("POST", "/api/keywords", {"draft": value, "streams": [text]}),
        ("POST", "/api/drafts", {"name": value, "takes": [{"name": text, "content": value}]}),
        ("POST", "/api/session", {"password": value}),
    ]:
        content = json.dumps(body)
        responses.append(client.request(method, path, content=content, headers=JSON_HEADERS))
    assert all(response.status_code < 500 for response in responses)


def test_pagination_returns_every_hit_once(monitor, client):
    hits = store_hits(monitor, "knock", 7)
    query = {"label": "Knock", "count": 3}
    listed_ids = []
    while page := client.get("/api/hits", params=query).json():
        listed_ids += [item["hit"]["id"] for item in page]
        query["before"] = page[-1]["number"]
    assert listed_ids == [hit.id for hit in reversed(hits)]


def test_a_false_alarm_is_learned_once_and_kept_after_its_clip_is_deleted(monitor, client):
    (hit,) = store_hits(monitor, "siren")
    corrections = CorrectionFolder(monitor.data_directory)
    clip_path = get_clip_path(monitor.data_directory, hit.id)

    def set_verdict(verdict):
        return client.put(f"/api/hits/{hit.id}/verdict", json={"verdict": verdict}).json()

    assert set_verdict("false_alarm")["why_not"] == "it has no clip"
    write_atomically(clip_path, to_wav(demo.generate_scene()[32_000:]))
    assert set_verdict("false_alarm")["learned"]
    clip_path.unlink()
    assert set_verdict("false_alarm")["learned"]
    assert len(corrections.list_files()) == 1
    assert set_verdict("confirmed")["verdict"] == "confirmed"
    assert corrections.list_files() == []


def test_an_early_false_alarm_waits_for_the_complete_clip(monitor, client):
    (hit,) = store_hits(monitor, "siren", end=60)
    samples = mix_scene(9.5, (4, generate_beeps(900)))
    clip_path = get_clip_path(monitor.data_directory, hit.id)
    write_atomically(clip_path, to_wav(samples[:72_000]))
    hit_url = f"/api/hits/{hit.id}"
    with ThreadPoolExecutor() as executor:
        request = executor.submit(client.put, f"{hit_url}/verdict", json={"verdict": "false_alarm"})
        wait_until(lambda: client.get(hit_url).json()["verdict"])
        write_atomically(clip_path, to_wav(samples))
    assert request.result().json()["partly"]
    (correction,) = CorrectionFolder(monitor.data_directory)
    assert correction.end_s - correction.start_s == pytest.approx(5.5)
    client.put(f"{hit_url}/verdict", json={"verdict": None})


def test_an_export_contains_every_matching_hit(monitor, client):
    hits = store_hits(monitor, "car_horn", 1200)
    for text, expected in (("HORN", hits), ("nothing", [])):
        lines = client.get("/api/hits/export", params={"text": text}).text.splitlines()
        assert [row["id"] for row in csv.DictReader(lines)] == [hit.id for hit in expected]


def test_deleting_a_keyword_deletes_its_overrides(monitor, client):
    draft = post_draft(client, [encode_upload(to_wav(take)) for take in demo.generate_takes()])
    client.post("/api/keywords", json={"draft": draft.json()["id"], "streams": ["gate"]})
    labels = client.patch("/api/labels?label=word", json={"gate": {"threshold": 0.9}}).json()
    assert labels[0]["thresholds"] == {"gate": 0.9}
    assert client.delete("/api/keywords?name=word").status_code == 204
    assert load_overrides(monitor.data_directory) == {}


def test_a_keyword_and_an_event_of_one_name_are_overridden_separately(siren_console):
    _, client = siren_console
    patch_siren(client, {"threshold": 0.9}, kind="keyword")
    assert get_siren_thresholds(client) == {"keyword": 0.9, "event": 0.5}
    patch_siren(client, {"on": False}, kind="event")
    assert get_siren_thresholds(client) == {"keyword": 0.9, "event": None}
    patch_siren(client, {"on": True, "threshold": 0.7})
    assert get_siren_thresholds(client) == {"keyword": 0.7, "event": 0.7}
    client.delete("/api/keywords?name=siren").raise_for_status()
    assert get_siren_thresholds(client) == {"event": 0.7}


def test_a_version_1_override_applies_to_both_kinds_until_one_is_changed(siren_console):
    monitor, client = siren_console
    shutil.copy(ROOT / "tests/stored/choices-1.json", get_overrides_path(monitor.data_directory))
    assert monitor.reload() is None
    assert get_siren_thresholds(client) == {"keyword": 0.8, "event": 0.8}
    patch_siren(client, {"threshold": None}, kind="keyword")
    assert get_siren_thresholds(client) == {"keyword": 0.5, "event": 0.8}
    assert load_overrides(monitor.data_directory)["gate"]["dog"].on is False


def test_a_preview_counts_only_the_requested_kind(siren_console):
    monitor, client = siren_console

    def create_sirens(score):
        fields = {"label": "siren", "score": score, "time": datetime.now(UTC)}
        return [create_hit(kind=kind, **fields) for kind in ("keyword", "event", "event")]

    with contextlib.closing(JournalWriter(monitor.data_directory)) as writer:
        writer.store(create_sirens(0.9))
        writer.store_near_misses(create_sirens(0.4))
    for parameters, count in (({"kind": "keyword"}, 1), ({"kind": "event"}, 2), ({}, 3)):
        query = parameters | {"label": "Siren", "threshold": 0.3}
        preview = client.get("/api/labels/preview", params=query).json()
        assert (preview["kept"], preview["gained"]) == ({"open": count}, count)


def test_the_manual_lists_every_route(client):
    manual = (ROOT / "docs" / "console.md").read_text()
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert f"`{method.upper()} {path}" in manual


def test_no_response_contains_the_password_of_a_source(tmp_path):
    with run_console(tmp_path) as (monitor, client):
        thread = threading.Thread(target=monitor.run)
        thread.start()
        try:
            wait_until(lambda: "refused" in client.get("/api/streams").text, 120)
            config = tmp_path / "site.toml"
            config.write_text(config.read_text().replace("rtsp:", "rtsq:"))
            wait_until(lambda: client.get("/api/streams").json()["problems"])
            paths = "/api/streams", "/api/labels", "/api/hits", "/health", "/metrics"
            bodies = [client.get(path).text for path in paths]
            with client.stream("GET", "/api/news") as events:
                bodies.append(next(line for line in events.iter_lines() if "gate" in line))
            bodies.append(client.patch("/api/labels?label=dog", json={"gate": {}}).text)
        finally:
            monitor.stop()
            thread.join()
    assert CAMERA_PASSWORD not in "".join(bodies)


def test_the_demo_serves_hits_and_exits_on_sigint():
    with run_process([*COMMAND, "demo", "--console"], stderr=subprocess.PIPE, text=True) as process:
        url = next(line for line in process.stderr if "console is at" in line).split()[-1]
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
            wait_until(lambda: client.get("/api/hits", params={"label": demo.WORD}).json(), 180)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()
