import numpy as np
import pytest
from hypothesis import given
from support import split_blocks, split_fractions

from streamspot.audio.synthesis import normalize_peak
from streamspot.signals.separation import ChannelSeparator


@pytest.fixture(scope="module")
def talkers(corpus):
    return [
        normalize_peak(np.resize(corpus.read_audio(path), 160_000))
        for path in corpus.list_paths("speech")[:2]
    ]


def list_separate_indexes(channels, fractions=()):
    separator = ChannelSeparator(len(channels))
    is_separate = []
    for block in split_blocks(np.float32(channels).T, fractions):
        for stop_index, decision in separator.push(block.T, len(is_separate)):
            is_separate += [decision] * (stop_index - len(is_separate))
    return np.flatnonzero(is_separate)


@pytest.mark.parametrize("gain", [1, -1, 0.5, 0.1, 0])
@pytest.mark.parametrize("delay_samples", [0, 160])
@pytest.mark.parametrize("noise_amplitude", [0, 0.01])
def test_two_microphones_on_one_talker_are_not_separated(
    talkers, gain, delay_samples, noise_amplitude
):
    noise = np.random.default_rng(0).normal(0, noise_amplitude, (2, 160_000))
    channels = noise + np.stack((talkers[0], gain * np.roll(talkers[0], delay_samples)))
    assert len(list_separate_indexes(channels)) == 0


@given(fractions=split_fractions)
def test_two_talkers_are_separated_regardless_of_block_boundaries(talkers, fractions):
    expected = list_separate_indexes(talkers)
    assert len(expected) > 7 * 16_000
    np.testing.assert_array_equal(list_separate_indexes(talkers, fractions), expected)


def test_separation_ends_20_seconds_after_the_overlap(talkers):
    indexes = list_separate_indexes(np.pad(talkers, ((0, 0), (0, 25 * 16_000))))
    assert 27 < indexes[-1] / 16_000 < 30.5
