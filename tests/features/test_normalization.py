import numpy as np
import pytest

from streamspot.features.frontend import FrontEnd
from streamspot.features.normalization import TO_LOG_MEL, RelativeLevels
from streamspot.settings import STANDARD_FRAMES


@pytest.fixture
def noise():
    return np.random.default_rng(0).normal(0, 0.01, 70 * 16_000).astype(np.float32)


def compute_levels(samples):
    return RelativeLevels().push(FrontEnd(STANDARD_FRAMES).compute_frames(samples) @ TO_LOG_MEL)


def test_relative_levels_are_independent_of_gain(noise):
    amplified = noise * np.float32(30)
    np.testing.assert_allclose(compute_levels(amplified), compute_levels(noise), atol=0.02)


def test_relative_levels_recover_from_loud_sound_within_a_minute(noise):
    with_burst = np.append(100 * noise[:16_000], noise[16_000:])
    actual = compute_levels(with_burst)[6100:]
    np.testing.assert_allclose(actual, compute_levels(noise)[6100:], atol=1e-4)
