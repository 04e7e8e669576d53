import numpy as np
import pytest
from support import detect_all, get_labels, mix_scene

from streamspot import Spotter
from streamspot.audio import synthesis


def generate_hiss(duration_s):
    return synthesis.generate_noise(duration_s, np.random.default_rng(1), slope=1)


def detect_loud_noise(samples, block_samples=None, **options):
    hits = detect_all(Spotter(**options), np.float32(samples), block_samples)
    return [hit for hit in hits if hit.label == "loud_noise"]


@pytest.mark.parametrize("gain", [1, 0.03])
@pytest.mark.parametrize("block_samples", [None, 333])
def test_sudden_rise_is_detected_at_any_gain_and_block_size(gain, block_samples):
    scene = mix_scene(12, (4, generate_hiss(0.5)), (8, generate_hiss(0.2)))
    first, second = detect_loud_noise(gain * scene, block_samples)
    assert (first.start, first.end, second.start) == pytest.approx((4, 4.5, 8), abs=0.1)


@pytest.mark.parametrize("rise_s", [4, 30])
def test_slow_rise_is_ignored(rise_s):
    gains_db = np.interp(np.arange(40 * 16_000) / 16_000, [5, 5 + rise_s], [-50, -6])
    assert detect_loud_noise(generate_hiss(40) * 10 ** (gains_db / 20)) == []


def test_stream_that_starts_loud_is_ignored():
    assert detect_loud_noise(generate_hiss(5) / 2) == []


def test_muting_of_quiet_stream_is_ignored():
    assert detect_loud_noise(np.pad(generate_hiss(5) / 3000, (0, 48_000)), threshold=0.05) == []


def test_small_rise_is_ignored():
    gains = np.where(np.arange(160_000) < 80_000, 0.05, 0.2)
    assert detect_loud_noise(generate_hiss(10) * gains) == []


def test_persistent_noise_becomes_background():
    (hit,) = detect_loud_noise(mix_scene(70, (25, generate_hiss(45))))
    assert hit.start == pytest.approx(25, abs=0.1)
    assert hit.end < 50


def test_speech_in_quiet_room_is_never_loud_noise(corpus):
    paths = corpus.list_paths("wake")[::150] + corpus.list_paths("commands")[::150]
    scenes = {path: mix_scene(8, (4, corpus.read_audio(path)[:60_000])) for path in paths}
    assert [path for path, scene in scenes.items() if detect_loud_noise(scene)] == []


@pytest.mark.parametrize("block_samples", [None, 1280])
def test_sound_that_is_usual_in_the_last_minute_is_not_sudden(block_samples):
    quiet = [(start_s, generate_hiss(0.2)) for start_s in (*range(3, 40, 4), 110)]
    scene = mix_scene(115, *quiet) / 6
    scene[45 * 16_000 :][:3200] += generate_hiss(0.2)
    starts = [hit.start for hit in detect_loud_noise(scene, block_samples)]
    assert starts == pytest.approx([3, 7, 45, 110], abs=0.1)


@pytest.mark.parametrize(("start_s", "duration_s"), [(0, 0.3), (5, 3)], ids=["lead-in", "gap"])
def test_return_from_digital_silence_is_not_sudden(start_s, duration_s):
    scene = generate_hiss(12) / 4
    scene[start_s * 16_000 :][: round(duration_s * 16_000)] = 0
    assert detect_loud_noise(scene) == []


def test_onset_is_announced_within_a_second():
    hits = Spotter().push(mix_scene(4.7, (4, generate_hiss(0.5))))
    assert "loud_noise" in get_labels(hits)


def test_loud_noise_can_be_disabled():
    assert detect_loud_noise(mix_scene(8, (4, generate_hiss(0.5))), loud_noise=False) == []
