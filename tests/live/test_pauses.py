import time

import pytest
from support import ScriptedSource

from streamspot import Hit, Listener, Spotter, demo
from streamspot.live.pauses import PauseDetector


def list_pauses(arrivals):
    """Return the time of each pause, for (time, duration of audio) pairs in seconds."""
    detector = PauseDetector()
    pauses = []
    for now, duration_s in arrivals:
        deadline = detector.deadline
        if detector.pop_pause(min(deadline, now)):
            pauses.append(deadline)
        detector.push(duration_s, now)
    return pauses


def test_each_transmission_is_followed_by_one_pause():
    arrivals = [(start_s + index / 10, 0.1) for start_s in (0, 30, 90) for index in range(20)]
    assert list_pauses(arrivals) == pytest.approx([2.4, 32.5])


def test_regular_bursts_are_not_pauses_after_the_first():
    assert list_pauses([(6 * index + index % 2 / 5, 6) for index in range(10)]) == [0.5]


def test_a_word_before_a_pause_is_reported_during_it_with_its_time(synthetic_keyword):
    scene = demo.generate_scene()
    spotter = Spotter([synthetic_keyword], loud_noise=False)
    (word,) = (hit for hit in spotter.push(scene) if hit.kind == "keyword")
    transmission = scene[: round(word.end * 16_000)]
    listener = Listener(ScriptedSource(transmission, 4.0, scene[:32_000]), spotter)
    hits = []
    for message in listener:
        if isinstance(message, Hit):
            hits.append(message)
        elif message.state == "starting":
            transmitted_at = time.time()
        elif not hits:
            assert message.audio_s <= word.end  # the next transmission has not started
    (hit,) = hits
    expected_time = transmitted_at - (word.end - word.start)
    assert hit.time.timestamp() == pytest.approx(expected_time, abs=1)
