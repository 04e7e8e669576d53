import numpy as np
import pytest
from hypothesis import given
from support import seeds

from streamspot.audio.timeline import Gap, Timeline

FRAME_S = 0.02
EXACT_TIMESTAMPS_S = 100 + FRAME_S * np.arange(3000)


def find_gaps(timestamps_s, lookahead_s=10):
    """Return the duration of each gap by the index of the frame after it."""
    timeline = Timeline(timestamps_s[0], lookahead_s=lookahead_s, max_gap_s=3600)
    items = []
    for index, timestamp_s in enumerate(timestamps_s):
        items += timeline.push(index, timestamp_s, FRAME_S)
    items += timeline.flush()
    assert [item for item in items if not isinstance(item, Gap)] == list(range(len(timestamps_s)))
    return {
        items[index + 1]: item.duration_s
        for index, item in enumerate(items)
        if isinstance(item, Gap)
    }


def stamp_in_bursts(timestamps_s, period_s):
    return np.ceil(timestamps_s / period_s) * period_s


@given(seed=seeds)
def test_each_lost_frame_is_a_gap_at_its_index(seed):
    rng = np.random.default_rng(seed)
    kept_indexes = np.flatnonzero(rng.random(500) > rng.uniform(0, 0.9))
    lost_counts = np.diff(kept_indexes) - 1
    expected = {index + 1: count * FRAME_S for index, count in enumerate(lost_counts) if count}
    assert find_gaps(EXACT_TIMESTAMPS_S[kept_indexes].round(3)) == pytest.approx(expected)


@pytest.mark.parametrize("lookahead_s", [0.3, 10])
@pytest.mark.parametrize("period_s", [0.05, 0.3, 1, 4, 25])
def test_bursts_are_not_gaps(period_s, lookahead_s):
    timestamps_s = stamp_in_bursts(EXACT_TIMESTAMPS_S[:2501], period_s)
    assert find_gaps(timestamps_s, lookahead_s) == {}


@given(seed=seeds)
def test_random_arrival_delays_are_not_gaps(seed):
    delays_s = np.random.default_rng(seed).exponential(0.1, 1000)
    arrivals_s = np.maximum.accumulate(EXACT_TIMESTAMPS_S[:1000] + delays_s)
    assert find_gaps(arrivals_s) == {}


def test_a_gap_between_bursts_is_found():
    timestamps_s = stamp_in_bursts(np.delete(EXACT_TIMESTAMPS_S, range(1500, 1650)), 0.3)
    gaps = find_gaps(timestamps_s)
    assert sum(gaps.values()) == pytest.approx(3, abs=0.1)
    assert all(abs(index - 1500) <= 15 for index in gaps)  # within one burst


@pytest.mark.parametrize("error_s", [-5000, -3, -0.5, 0.5, 3, 5000])
def test_corrupt_timestamps_are_not_gaps(error_s):
    timestamps_s = EXACT_TIMESTAMPS_S.copy()
    timestamps_s[100:110] += error_s
    assert find_gaps(timestamps_s) == {}


@pytest.mark.parametrize("jump_s", [-100, -2, 4000])
def test_the_timeline_continues_after_a_reset(jump_s):
    timestamps_s = EXACT_TIMESTAMPS_S.copy()
    timestamps_s[100:] += jump_s
    timestamps_s[300:] += 1.5
    assert find_gaps(timestamps_s) == pytest.approx({300: 1.5})


@pytest.mark.parametrize("clock_rate", [0.995, 1.005])
def test_clock_drift_is_not_a_gap_and_hides_none(clock_rate):
    timestamps_s = EXACT_TIMESTAMPS_S * clock_rate
    timestamps_s[2900:] += 0.3
    assert find_gaps(timestamps_s) == pytest.approx({2900: 0.3}, abs=0.02)
