"""`Listener`: numbered hits, heartbeats, and clock times."""

import time
from datetime import UTC, datetime

import pytest
from support import ScriptedSource, assert_same_hits, detect_all

from streamspot import Hit, Listener, Spotter, Status, demo
from streamspot.live import stream
from streamspot.util.errors import AudioError


def test_hits_are_numbered_and_an_event_keeps_its_id_and_time(synthetic_keyword):
    spotter = Spotter([synthetic_keyword], loud_noise=False)
    scene = demo.generate_scene()
    messages = list(Listener(ScriptedSource(scene), spotter, name="gate"))
    hits = [message for message in messages if isinstance(message, Hit)]
    assert [(hit.seq, hit.stream) for hit in hits] == [(1, "gate"), (2, "gate"), (3, "gate")]
    word, onset, end = hits
    assert (onset.ongoing, onset.id, onset.time) == (True, end.id, end.time)
    assert word.time < datetime.now(UTC)
    assert_same_hits([word, end], detect_all(spotter, scene))
    states = [message.state for message in messages if isinstance(message, Status)]
    assert list(dict.fromkeys(states)) == ["starting", "up", "ended"]
    assert (messages[-1].seq, messages[-1].audio_s) == (3, 12)


def test_a_failing_source_ends_its_event_and_reports_the_error():
    source = ScriptedSource(demo.generate_scene()[: 9 * 16_000], AudioError("unplugged"))
    messages = []
    with pytest.raises(AudioError, match="unplugged"):
        messages += Listener(source, Spotter(loud_noise=False))
    *_, siren, status = messages
    assert (siren.label, siren.ongoing, siren.end) == ("siren", False, pytest.approx(9, abs=0.1))
    assert (status.state, status.error) == ("down", "unplugged")


def test_heartbeats_continue_during_a_stall_and_report_it(monkeypatch, caplog):
    monkeypatch.setattr(ScriptedSource, "stall_timeout_s", 0.5)
    monkeypatch.setattr(stream, "HEARTBEAT_INTERVAL_S", 0.1)
    noise = demo.generate_scene()[:8000]
    states = [status.state for status in Listener(ScriptedSource(noise, 2.0, noise))]
    assert states.count("down") > 2
    assert states[-2:] == ["up", "ended"]
    assert [line.split(": ")[1] for line in caplog.messages] == ["down", "up again"]


def test_clock_times_are_correct_after_a_pause(synthetic_keyword):
    scene = demo.generate_scene()
    started_at = time.time()
    word_audio = scene[56_000:88_000]  # the word starts 1.5 s before the end
    messages = Listener(ScriptedSource(scene[:8000], 3.0, word_audio), Spotter([synthetic_keyword]))
    (word,) = (message for message in messages if message.kind == "keyword")
    assert started_at + 1.3 < word.time.timestamp() < time.time() - 0.5
    assert word.start == pytest.approx(1, abs=0.1)
