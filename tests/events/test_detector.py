import numpy as np
import pytest
from hypothesis import given, strategies
from support import seeds

from streamspot.events.detector import EventTracker
from streamspot.features.buffer import RingBuffer


def track_events(scores, levels_db, threshold):
    """Return the onsets and ends that reach `threshold`, for one score every 16 levels."""
    buffer = RingBuffer(len(levels_db))
    buffer.push(np.float32(levels_db))
    tracker = EventTracker("x", buffer, window_s=0.96, threshold=threshold)
    hits = [tracker.push(score, 16 * (index + 1)) for index, score in enumerate(scores)]
    return [hit for hit in [*hits, tracker.flush()] if hit and hit.score >= threshold]


def test_event_takes_its_times_from_levels_and_is_announced_once():
    levels_db = np.full(800, -60.0)
    levels_db[203:310] = -20
    levels_db[220] = -15
    scores = [0] * 14 + [0.3, 0.7, 0.9, 0.1, 0.8, 0.8, 0.6] + [0] * 29
    onset, final = track_events(scores, levels_db, 0.5)
    assert (onset.ongoing, onset.start, onset.score) == (True, 2.03, 0.7)
    assert (final.ongoing, final.start, final.peak, final.end) == (False, 2.03, 2.2, 3.1)
    assert (final.id, final.score) == (onset.id, 0.9)


@pytest.mark.parametrize(("dip_db", "expected_start_s"), [(-38, 2.0), (-60, 4.0)])
def test_moderately_scored_sound_keeps_its_start_unless_it_fell_silent(dip_db, expected_start_s):
    levels_db = np.full(800, -60.0)
    levels_db[200:300] = -22
    levels_db[300:400] = dip_db
    levels_db[400:560] = -14
    scores = [0] * 14 + [0.4] * 4 + [0.21] * 9 + [0.9] * 6 + [0] * 17
    assert track_events(scores, levels_db, 0.5)[-1].start == expected_start_s


def test_event_starts_with_its_window_in_constantly_loud_scene():
    onset, _ = track_events([0] * 39 + [0.9] * 5, np.full(800, -20.0), 0.5)
    assert onset.start == 6.4 - 0.96


@given(seeds, strategies.floats(0, 1), strategies.floats(0, 1))
def test_lower_threshold_only_adds_events(seed, first_threshold, second_threshold):
    rng = np.random.default_rng(seed)
    scores = np.repeat(rng.random(80) ** 5, 4).round(4).tolist()
    levels_db = np.repeat(rng.uniform(-60, -10, 320), 16)

    def list_events(threshold):
        hits = track_events(scores, levels_db, threshold)
        assert all(hit.start <= hit.peak <= hit.end for hit in hits)
        # Hits are sorted by their ends, and an event's final hit must not precede its onset.
        pairs = zip(hits[::2], hits[1::2], strict=True)
        assert all(onset.end <= final.end for onset, final in pairs)
        return [(hit.score, hit.start, hit.end) for hit in hits if not hit.ongoing]

    low, high = sorted((first_threshold, second_threshold))
    assert list_events(high) == [event for event in list_events(low) if event[0] >= high]


def test_event_end_never_decreases():
    levels_db = np.full(800, -29.0)
    levels_db[:10] = -80
    levels_db[340:345] = -10
    # Only the first window's lookback reaches the quiet start, so it treats -29 dB as loud.
    onset, final = track_events([0] * 24 + [0.06, 0.9] + [0] * 20, levels_db, 0.05)
    assert (onset.end, final.end) == (4.0, 4.0)
