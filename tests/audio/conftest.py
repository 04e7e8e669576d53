import numpy as np
import pytest
from support import write_wav

from streamspot import open_source


@pytest.fixture(scope="session")
def generate_sine():
    """Return a function that generates a 440 Hz sine with an amplitude of 0.5."""

    def generate(duration_s=1.0, rate_hz=16_000):
        phase = 2 * np.pi * 440 * np.arange(duration_s * rate_hz) / rate_hz
        return np.sin(phase, dtype=np.float32) / 2

    return generate


@pytest.fixture(scope="session")
def noise_wav(tmp_path_factory):
    """Return the path of 8 s of white noise, which compresses at a constant rate."""
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, 8 * 16_000)
    return write_wav(tmp_path_factory.mktemp("noise") / "noise.wav", samples)


@pytest.fixture(scope="session")
def measure_source():
    """Return a function that reads a source to its end, and returns (decoded_s, lost_s)."""

    def measure(location):
        source = open_source(location)
        sample_count = sum(len(block.samples) for block in source.blocks())
        return sample_count / 16_000, source.lost_s

    return measure
