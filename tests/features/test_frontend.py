import tracemalloc

import numpy as np
import pytest
import python_speech_features
from hypothesis import given, strategies
from support import PAPER, seeds, split_blocks, split_fractions

from streamspot import load_settings
from streamspot.features.frontend import FrontEnd
from streamspot.settings import STANDARD_FRAMES, FrameSettings

LIBRARY_DEFAULTS = FrameSettings(
    taper="rectangular", bands=26, coefficients=12, c0="energy", lifter=22
)
FRAME_SETTINGS = [STANDARD_FRAMES, LIBRARY_DEFAULTS, load_settings(PAPER).training.frames]


def compute_reference_mfcc(samples, settings):
    coefficients = python_speech_features.mfcc(
        samples.astype(np.float64),
        winlen=settings.window_ms / 1000,
        winstep=settings.hop_ms / 1000,
        numcep=settings.coefficients + 1,
        nfilt=settings.bands,
        ceplifter=settings.lifter,
        appendEnergy=settings.c0 == "energy",
        winfunc=np.hamming if settings.taper == "hamming" else np.ones,
    )
    return coefficients[:, 1:] if settings.c0 == "drop" else coefficients


def stream_blocks(front_end, blocks):
    return np.concatenate([*map(front_end.push, blocks), front_end.flush()])


@given(
    seeds, strategies.integers(1, 5000), split_fractions, strategies.sampled_from(FRAME_SETTINGS)
)
def test_mfcc_equals_reference_for_any_split(seed, length, fractions, settings):
    samples = np.random.default_rng(seed).uniform(-1, 1, length).astype(np.float32)
    front_end = FrontEnd(settings)
    for _ in range(2):  # a flush resets the front end
        actual = stream_blocks(front_end, split_blocks(samples, fractions))
        np.testing.assert_allclose(actual, compute_reference_mfcc(samples, settings), atol=1e-3)


@pytest.mark.parametrize("length", [399, 400, 401, 560, 561, 16_000])
def test_mfcc_of_tone_and_silence_equals_reference_sample_by_sample(length):
    samples = (np.sin(np.arange(length) * 0.3) * (np.arange(length) < 9000)).astype(np.float32)
    actual = stream_blocks(FrontEnd(LIBRARY_DEFAULTS), samples[:, None])
    np.testing.assert_allclose(actual, python_speech_features.mfcc(np.float64(samples)), atol=1e-3)


@pytest.mark.parametrize("settings", FRAME_SETTINGS)
def test_mfcc_of_real_speech_equals_reference(corpus, settings):
    samples = corpus.read_audio(corpus.list_paths("speech")[0])
    actual = FrontEnd(settings).compute_frames(samples)
    np.testing.assert_allclose(actual, compute_reference_mfcc(samples, settings), atol=1e-3)


def test_front_end_state_is_bounded():
    front_end = FrontEnd(STANDARD_FRAMES)
    block = np.ones(1234, np.float32)
    front_end.push(block)
    tracemalloc.start()
    for _ in range(2000):
        front_end.push(block)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 30_000


def test_descriptors_have_theoretical_values_for_tone_and_noise():
    front_end = FrontEnd(FrameSettings(("zcr", "centroid", "spread", "flatness", "envelope")))
    tone = np.sin(2 * np.pi * 2500 * np.arange(8000) / 16_000 + 0.1).astype(np.float32)
    zcr, centroid, spread, *bands = front_end.compute_frames(tone)[10]
    assert zcr == pytest.approx(2 * 2500 / 16_000, abs=0.005)
    assert centroid == pytest.approx(np.log2(2.5), abs=0.01)
    assert spread < 0.05
    assert bands[3] < 0.01  # the flatness from 2 to 4 kHz
    assert np.argmax(bands[5:]) == 6  # the envelope of the same band
    noise = np.random.default_rng(0).normal(size=80_000).astype(np.float32)
    zcr, _, spread, *bands = front_end.compute_frames(noise).mean(axis=0)
    assert zcr == pytest.approx(0.5, abs=0.01)
    assert spread > 1
    assert bands[4] == pytest.approx(np.exp(-np.euler_gamma), abs=0.02)


@given(seeds, split_fractions)
def test_mfcc_with_descriptors_is_same_for_any_split(seed, fractions):
    samples = np.random.default_rng(seed).normal(size=3000).astype(np.float32)
    samples[1000:2000] = 0
    front_end = FrontEnd(FrameSettings(("mfcc", "zcr", "flatness")))
    actual = stream_blocks(front_end, split_blocks(samples, fractions))
    assert actual.shape == (18, 40 + 1 + 5)
    np.testing.assert_allclose(actual, front_end.compute_frames(samples), atol=1e-4)
