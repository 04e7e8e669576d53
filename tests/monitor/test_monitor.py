"""`streamspot monitor` in its own process. Tests that share `site` leave it healthy."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import numpy as np
import pytest
import servers
from prometheus_client.parser import text_string_to_metric_families
from sites import Site, has_state, list_descendants
from support import (
    COMMAND,
    ROOT,
    assert_refused,
    find_free_port,
    mix_scene,
    parse_json_lines,
    run_command,
    run_process,
    wait_until,
)

from streamspot import Hit, Journal, KeywordFolder, Spotter, Status, demo, read_audio
from streamspot.outputs.clips import get_clip_path

SCENE = demo.generate_scene()
WORD = np.concatenate((SCENE[56_000:88_000], mix_scene(2)))  # the keyword starts at 0.5 s
UNFINISHED_SIREN = SCENE[88_000 : 9 * 16_000]


def create_site(directory, keyword, extra=""):
    KeywordFolder(directory / "keywords").save(keyword)
    return Site(directory, directory / "keywords", extra=extra, top="loud_noise = false")


def format_outputs(broker_port, webhook_url):
    return (
        f'[mqtt]\nurl = "mqtts://site:secret@127.0.0.1:{broker_port}"\nca_file = "ca.pem"\n'
        f'[webhooks.a]\nurl = "{webhook_url}"\nlabels = ["Marina"]'
    )


def trigger_hit(site, samples, label=demo.WORD):
    """Send `samples` to `gate`, and return the next hit message with `label`."""
    site.send("gate", samples)
    return site.wait_for_message(
        lambda message: (
            isinstance(message, Hit) and (message.stream, message.label) == ("gate", label)
        )
    )


def wait_for_status(site, condition):
    site.wait_for_message(lambda message: isinstance(message, Status) and condition(message))


def wait_for_next_message_of(site, hit):
    return site.wait_for_message(lambda message: isinstance(message, Hit) and message.id == hit.id)


def request_path(site, path):
    return httpx2.get(f"{site.url}/{path}", trust_env=False, timeout=60)


def read_metric(site, name, **labels):
    """Return the value of a sample, or None if it does not exist."""
    for family in text_string_to_metric_families(request_path(site, "metrics").text):
        for sample in family.samples:
            if (sample.name, sample.labels) == (f"streamspot_{name}", labels):
                return sample.value
    return None


def edit_config(site, old, new):
    text = site.config.read_text()
    assert old in text
    site.config.write_text(text.replace(old, new, 1))


@pytest.fixture(scope="module")
def running_site(tmp_path_factory, synthetic_keyword):
    with create_site(tmp_path_factory.mktemp("site"), synthetic_keyword) as site:
        yield site.start()


@pytest.fixture
def site(running_site):
    running_site.wait_until_up("gate")
    return running_site


def test_a_hit_is_stored_before_it_is_published_and_has_a_clip_and_metrics(site, synthetic_keyword):
    previous_count = read_metric(site, "hits_total", stream="gate", label=demo.WORD)
    site.send("gate", mix_scene(4))  # keeps the audio of other tests out of the clip
    hit = trigger_hit(site, WORD)
    assert hit.stored
    assert Journal(site.data_directory).find_entry(hit.id).hit == hit
    assert abs(hit.time.timestamp() - time.time()) < 30
    clip_path = get_clip_path(site.data_directory, hit.id)
    wait_until(lambda: clip_path.exists() and len(read_audio(clip_path)) > 6 * 16_000)
    clip_hits = Spotter([synthetic_keyword]).push(read_audio(clip_path))
    (word,) = (clip_hit for clip_hit in clip_hits if clip_hit.kind == "keyword")
    assert word.start == pytest.approx(4, abs=0.1)
    assert read_metric(site, "hits_total", stream="gate", label=demo.WORD) == previous_count + 1
    assert read_metric(site, "hits_total", stream="gate", label="dog") == 0
    assert read_metric(site, "output_up", output="journal") == 1
    site.wait_until_up("gate")
    health = request_path(site, "health").json()
    assert (health["ok"], health["streams"], health["hearing"], health["problems"]) == (
        True,
        1,
        1,
        0,
    )


def test_a_second_monitor_on_the_same_data_is_rejected(site):
    assert_refused(run_command("monitor", "--config", site.config), "another monitor is using")


def test_keywords_and_streams_are_added_and_removed_while_others_run(site, jarvis, real_scene):
    yard_table = site.format_camera_table("yard")
    KeywordFolder(site.directory / "keywords").save(jarvis)
    edit_config(site, "[streams", f"{yard_table}\n[streams")
    site.wait_until_up("yard")  # the same assignment brought the new keyword
    site.wait_until_up("gate")
    trigger_hit(site, real_scene[:64_000], "jarvis")
    edit_config(site, yard_table, "")
    site.wait_for_message(has_state("yard", "ended"))
    assert not any(map(has_state("gate", "ended"), site.received))


@pytest.mark.parametrize(
    ("invalid_text", "cause"),
    [
        ("data = ", "not valid TOML"),
        ('data = "other"', "requires a restart"),
        ('data = "data"\nzeromq.labels = ["sirene"]', "there is no label 'sirene'"),
        ('data = "data"\nzeromq.key = "none"', "cannot read a key"),
    ],
)
def test_an_invalid_edit_is_reported_and_the_previous_settings_remain(site, invalid_text, cause):
    edit_config(site, 'data = "data"', invalid_text)
    wait_for_status(site, lambda status: cause in "".join(status.problems))
    assert request_path(site, "health").status_code == 503
    site.wait_until_up("gate")
    trigger_hit(site, WORD)
    edit_config(site, invalid_text, 'data = "data"')
    site.process.send_signal(signal.SIGHUP)
    wait_for_status(site, lambda status: not status.problems)
    assert cause in site.log_path.read_text()


def test_silence_is_a_warning_and_fails_the_health_check(site):
    site.send("gate", np.zeros(11 * 16_000), speed=100)
    wait_for_status(site, lambda status: "silence" in status.warnings)
    assert request_path(site, "health").status_code == 503


def test_hits_are_published_while_nothing_can_be_written(site):
    """Limit the file size. The soak tool fills a real disk, which needs more privileges."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        unstored = trigger_hit(site, WORD)
        wait_for_status(site, lambda status: len(status.problems) == 2)
        assert request_path(site, "").is_success
    finally:
        resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, original_limits)
    site.wait_until_up("gate")
    stored = trigger_hit(site, WORD)
    assert (unstored.stored, stored.stored, stored.seq) == (False, True, unstored.seq + 1)
    wait_for_status(site, lambda status: not status.problems)


def test_a_killed_worker_is_replaced_and_its_event_is_ended(site):
    onset = trigger_hit(site, UNFINISHED_SIREN, "siren")
    (worker_pid,) = list_descendants(site.process.pid)
    os.kill(worker_pid, signal.SIGKILL)
    assert not wait_for_next_message_of(site, onset).ongoing
    assert "worker" in site.wait_for_message(has_state("gate", "down")).error
    site.wait_until_up("gate")
    trigger_hit(site, WORD)
    assert read_metric(site, "worker_restarts_total") == 1


def test_sigterm_ends_open_events_and_every_process(tmp_path, synthetic_keyword):
    with create_site(tmp_path, synthetic_keyword) as site:
        site.start().wait_until_up("gate")
        onset = trigger_hit(site, UNFINISHED_SIREN, "siren")
        (worker_pid,) = list_descendants(site.process.pid)
        for pid in (worker_pid, site.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert not wait_for_next_message_of(site, onset).ongoing
        site.wait_for_message(has_state("gate", "ended"))
        assert site.process.wait(30) == 0
        assert "Traceback" not in site.log_path.read_text()
        wait_until(lambda: not Path(f"/proc/{worker_pid}/fd/0").exists())


def test_after_sigkill_the_last_will_is_sent_and_watch_catches_up(tmp_path, tls, synthetic_keyword):
    port = find_free_port()
    posted = []

    def handle_request(request):
        posted.append(json.loads(request.body))
        request.reply()

    def count_messages(expected_topic):
        return [topic for topic, _ in mqtt_messages].count(expected_topic)

    with (
        servers.run_mosquitto(tmp_path, port, "secret", tls),
        servers.record_mqtt_messages(port, "secret", tls) as mqtt_messages,
        servers.run_web_server(handle_request) as url,
        create_site(tmp_path, synthetic_keyword, format_outputs(port, url)) as site,
    ):
        site.start().wait_until_up("gate")
        word = trigger_hit(site, WORD)
        onset = trigger_hit(site, UNFINISHED_SIREN, "siren")
        wait_until(lambda: "streamspot/hit/event/siren/gate" in dict(mqtt_messages))
        wait_until(lambda: word.id in [body.get("id") for body in posted])
        wait_until(lambda: not read_metric(site, "pending_messages", output="MQTT"))
        site.process.kill()
        wait_until(lambda: dict(mqtt_messages)["streamspot/availability"] == b"offline")
        command = [*COMMAND, "watch", "--config", site.config, "--after", 0, "--format", "jsonl"]
        with run_process(command, stdout=subprocess.PIPE) as watcher:
            site.start()
            fetched = [json.loads(watcher.stdout.readline()) for _ in range(3)]
        assert [(hit["seq"], hit["id"], hit["ongoing"]) for hit in fetched] == [
            (1, word.id, False),
            (2, onset.id, True),
            (3, onset.id, False),
        ]
        wait_until(lambda: dict(mqtt_messages)["streamspot/availability"] == b"online")
        wait_until(lambda: count_messages("streamspot/hit/event/siren/gate") >= 2)
        assert count_messages("streamspot/event/gate") == 2  # the word and the siren
        assert "siren" not in [body.get("label") for body in posted]
    stored = parse_json_lines(run_command("hits", "--config", site.config, "--format", "jsonl"))
    assert [hit["id"] for hit in stored] == [word.id, onset.id]


def test_a_hit_survives_an_outage_and_sigkill_and_drops_are_reported(
    tmp_path, tls, synthetic_keyword
):
    port = find_free_port()
    status_code = 404
    accepted = []

    def handle_request(request):
        body = json.loads(request.body)
        if status_code == 200:
            accepted.append(body)
        is_ignored = status_code == 422 and body["kind"] == "status"
        request.reply(200 if is_ignored else status_code)

    with (
        servers.run_web_server(handle_request) as url,
        create_site(tmp_path, synthetic_keyword, format_outputs(port, url)) as site,
    ):
        site.start().wait_until_up("gate")
        word = trigger_hit(site, WORD)
        late_at = time.monotonic() + 5
        assert request_path(site, "health").status_code == 503
        assert read_metric(site, "pending_messages", output="webhook a") >= 2
        site.process.kill()
        site.process.wait()
        status_code = 200
        with (
            servers.run_mosquitto(tmp_path, port, "secret", tls),
            servers.record_mqtt_messages(port, "secret", tls) as mqtt_messages,
        ):
            time.sleep(max(late_at - time.monotonic(), 0))
            site.start().wait_until_up("gate")
            wait_until(lambda: "streamspot/event/gate" in dict(mqtt_messages))
            event = json.loads(dict(mqtt_messages)["streamspot/event/gate"])
            assert (event["id"], event["late"]) == (word.id, True)
            wait_until(lambda: len(accepted) >= 3)
            assert [
                (body.get("state"), body.get("id"), "late" in body) for body in accepted[:3]
            ] == [
                ("up", None, True),
                (None, word.id, True),
                ("up", None, False),
            ]
            assert request_path(site, "health").json()["problems"] == 0

            status_code = 422
            site.wait_until_up("gate")
            trigger_hit(site, WORD)
            wait_for_status(site, lambda status: "(1 in total)" in "".join(status.problems))
            health = request_path(site, "health")
            assert (health.status_code, health.json()["dropped"]) == (503, 1)
            assert read_metric(site, "dropped_total", output="webhook a") == 1


def test_no_password_appears_in_any_output():
    command = [sys.executable, "-m", "tools.benchmarks.soak", "password"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
