"""Replaying recordings through a monitor."""

import json
import math
import signal
import subprocess
import time
from datetime import UTC, datetime

import httpx2
import msgspec
import pytest
import servers
from sites import Site, has_state
from support import COMMAND, find_free_port, run_ffmpeg, run_process, wait_until, write_wav

from streamspot import Archive, Hit, Journal, KeywordFolder, Status, demo, read_audio
from streamspot.audio.sources.file import RealTimeFile
from streamspot.live import rules
from streamspot.outputs.clips import get_clip_path
from streamspot.replay import Replay
from streamspot.settings import MqttSettings, Settings, StreamSettings
from streamspot.util.errors import SettingsError


@pytest.fixture
def keywords(tmp_path, synthetic_keyword):
    KeywordFolder(tmp_path / "keywords").save(synthetic_keyword)
    return tmp_path / "keywords"


@pytest.fixture
def create_settings(tmp_path, keywords):
    return lambda **streams: Settings(
        keywords,
        loud_noise=False,
        publish="tcp://127.0.0.1:*",
        data=tmp_path / "data",
        timezone="UTC",
        streams=streams,
    )


def write_recordings(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_wav(directory / name, demo.generate_scene())
    return directory


def run_replay(directory, settings, **options):
    """Replay without a speed limit. Return the problems and the published messages."""
    replay = Replay(Archive([directory], settings), speed=math.inf, **options)
    messages = []
    with replay.monitor as monitor:
        monitor.on_message.append(messages.append)
        monitor.run()
    return replay.problems, messages


def test_the_rules_of_a_site_apply_at_the_times_of_the_recordings(tmp_path, create_settings):
    directory = write_recordings(
        tmp_path / "in",
        "gate/2020-01-04 22.16.00.wav",
        "gate/2020-01-04 22.15.00.wav",
        "gate/2020-01-04 22.30.00.wav",
        "yard_20200104_120000.wav",
        "yard_20200104_230000.wav",
    )
    settings = create_settings(
        gate=StreamSettings("rtsp://127.0.0.1:1/", labels=(), cool_down_s=300),
        yard=StreamSettings("rtsp://127.0.0.1:1/", keywords=(), hours=("22:00-06:00",)),
    )
    problems, messages = run_replay(directory, settings)
    hits = [entry.hit for entry in Journal(settings.data)]
    assert sorted((hit.stream, hit.label, f"{hit.time:%F %R}") for hit in hits) == [
        ("gate", demo.WORD, "2020-01-04 22:15"),
        ("gate", demo.WORD, "2020-01-04 22:30"),
        ("yard", demo.SOUND, "2020-01-04 23:00"),
    ]
    assert not problems
    for hit in hits:
        assert (hit.replay, hit.ongoing) == (True, False)
        assert 3 <= hit.time.second <= 6
        assert len(read_audio(get_clip_path(settings.data, hit.id))) > 80_000
    yard_statuses = [
        message
        for message in messages
        if isinstance(message, Status)
        and message.stream == "yard"
        and message.state in ("up", "ended")
    ]
    assert (yard_statuses[0].active, yard_statuses[-1].state) == (False, "ended")
    assert all(status.replay for status in yard_statuses)


def test_a_cool_down_uses_only_the_times_of_the_recordings(tmp_path, create_settings, monkeypatch):
    monkeypatch.setattr(rules, "time", None)  # reading the real clock would raise
    directory = write_recordings(
        tmp_path / "in", "2020-01-04 22.15.00.wav", "2020-01-04 22.16.00.wav"
    )
    settings = create_settings(gate=StreamSettings("a", cool_down_s=300))
    _, messages = run_replay(directory, settings)
    assert [message.kind for message in messages].count("keyword") == 1


def test_corrupt_recordings_are_reported_and_the_others_are_played(tmp_path, create_settings):
    directory = write_recordings(tmp_path / "in", "b.wav", "c.wav")
    (directory / "a.wav").write_text("no audio")
    flac_path = run_ffmpeg("-i", directory / "b.wav", directory / "d.flac")
    content = bytearray(flac_path.read_bytes())
    content[-30_000:-20_000] = bytes(10_000)
    flac_path.write_bytes(content)
    started_at = datetime.now(UTC)
    problems, messages = run_replay(directory, create_settings())
    assert ["is corrupt" in problem for problem in problems] == [True, True]
    words = [message for message in messages if message.kind == "keyword"]
    assert [round((hit.time - words[0].time).total_seconds()) for hit in words] == [0, 12, 24]
    assert words[0].time > started_at


def test_a_recording_must_belong_to_a_stream(tmp_path, create_settings):
    directory = write_recordings(tmp_path / "in", "gateway.wav")
    settings = create_settings(gate=StreamSettings("a"), yard=StreamSettings("b"))
    with pytest.raises(SettingsError, match="--stream to one of gate, yard"):
        run_replay(directory, settings)
    with pytest.raises(SettingsError, match="gaet"):
        run_replay(directory, settings, stream="gaet")
    _, messages = run_replay(directory, settings, stream="yard")
    assert {message.stream for message in messages if message.kind == "event"} == {"yard"}


def test_a_replay_changes_no_retained_topic_of_a_live_monitor(tmp_path, create_settings, tls):
    directory = write_recordings(tmp_path / "in", "2020-01-04 22.15.00.wav")
    port = find_free_port()
    mqtt = MqttSettings(f"mqtts://site:secret@127.0.0.1:{port}", ca_file=tls.ca)
    settings = msgspec.structs.replace(create_settings(gate=StreamSettings("a")), mqtt=mqtt)
    with (
        servers.run_mosquitto(tmp_path, port, "secret", tls),
        servers.record_mqtt_messages(port, "secret", tls) as received,
    ):
        _, messages = run_replay(directory, settings)
        wait_until(lambda: len(received) >= 5)
    assert {topic.split("/")[1] for topic, _ in received} == {"hit", "event"}
    assert all(message.replay for message in messages)


def test_a_file_plays_no_faster_than_its_speed(tmp_path):
    path = write_recordings(tmp_path, "a.wav") / "a.wav"
    started_at = time.monotonic()
    source = RealTimeFile(StreamSettings(str(path)), speed=24)
    assert sum(len(block.samples) for block in source.blocks()) == demo.SCENE_DURATION_S * 16_000
    assert time.monotonic() - started_at >= demo.SCENE_DURATION_S / 24


def test_the_command_publishes_and_serves_the_console(tmp_path, keywords):
    directory = write_recordings(tmp_path / "in", "2020-01-04T22-15-00Z.wav")
    with Site(tmp_path, keywords, top="loud_noise = false") as site:
        command = [*COMMAND, "replay", directory, "--config", site.config, "--speed", 4, "--stay"]
        with run_process(command, stderr=subprocess.PIPE, text=True) as process:
            site.wait_for_message(has_state("gate", "ended"), 180)
            listed = json.dumps(httpx2.get(f"{site.url}/api/hits", trust_env=False).json())
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0, process.stderr.read()
    hits = [item for item in site.received if isinstance(item, Hit) and not item.ongoing]
    assert [(hit.label, hit.replay) for hit in hits] == [(demo.WORD, True), (demo.SOUND, True)]
    assert (listed.count('"replay": true'), listed.count("2020-01-04T22:15:0")) == (2, 2)


def test_a_word_across_two_files_is_reported_once_in_the_first(tmp_path, create_settings):
    (tmp_path / "in").mkdir()
    samples = demo.generate_scene()
    write_wav(tmp_path / "in" / "gate_20200104_221500.wav", samples[:68_800])
    write_wav(tmp_path / "in" / "gate_20200104_221504.wav", samples[68_800:])
    settings = create_settings(gate=StreamSettings("a"))
    problems, messages = run_replay(tmp_path / "in", settings)
    word, onset, end = (message for message in messages if isinstance(message, Hit))
    assert not problems
    assert (word.label, onset.label, end.id) == (demo.WORD, demo.SOUND, onset.id)
    assert word.start < 4.3 < word.end
    assert (word.time.second, onset.time.second) == (int(word.start), int(4 + onset.start))
    assert onset.start < 3
