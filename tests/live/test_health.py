"""The level and the warnings of a stream."""

import numpy as np
import pytest

from streamspot.audio.conversion import Converter
from streamspot.live.health import Health

TONE = np.sin(np.arange(12 * 48_000) / 10)


def measure_health(samples, gain_db=0.0, lost_s=0.0):
    """Push 48 kHz `samples` as the second of two channels."""
    health = Health()
    converter = Converter(
        "x",
        rate_hz=48_000,
        channels=2,
        channel=None,
        get_gain_db=lambda: gain_db,
        on_invalid=pytest.fail,
    )
    for block in np.array_split(np.outer(samples, [0, 1]).astype(np.float32), 200):
        health.push(converter.push(block), lost_s=lost_s)
    return health


def test_the_level_includes_the_gain_and_raises_no_warning():
    # -6 dB for the amplitude, -3 dB for a sine, and -6 dB for one channel of two.
    for gain_db, expected_dbfs in ((0, -15), (20, 5)):
        health = measure_health(TONE / 2, gain_db=gain_db)
        assert (health.warnings, round(health.level_dbfs)) == ((), expected_dbfs)


def test_only_sustained_clipping_is_a_warning():
    assert measure_health(np.clip(3 * TONE, -1, 1), gain_db=-20).warnings == ("clipping",)
    short_burst = np.concatenate((TONE[:480_000] / 100, np.clip(5 * TONE[480_000:-60_000], -1, 1)))
    assert measure_health(short_burst).warnings == ()


def test_only_ten_seconds_of_digital_silence_are_a_warning():
    health = measure_health(0 * TONE)
    assert (health.warnings, round(health.level_dbfs)) == (("silence",), -120)
    assert measure_health(0 * TONE[:400_000]).warnings == ()
    assert measure_health(TONE * 1e-4).warnings == ()


def test_lost_audio_is_a_warning():
    assert measure_health(TONE[:48_000] / 2, lost_s=0.1).warnings == ("audio_lost",)
