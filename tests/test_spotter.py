"""Detection in one stream: no duplicates, no hits from silence, at any level and sample rate."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import resample_poly
from support import (
    DOG,
    GLASS,
    SIREN,
    assert_same_hits,
    create_hit,
    detect,
    detect_all,
    exclude_loud_noise,
    get_labels,
    mix_scene,
    run_ffmpeg,
    write_wav,
)

from streamspot import Spotter, demo, enroll, scan
from streamspot.audio import synthesis
from streamspot.audio.blocks import Block
from streamspot.settings import StreamSettings
from streamspot.spotter import collect_hits
from streamspot.util.errors import AudioError


@pytest.fixture
def spotter(jarvis):
    return Spotter([jarvis])


@pytest.fixture
def real_hits(spotter, real_scene):
    return detect(spotter, real_scene)


def assert_scan_matches(path, spotter, expected, *, score_tolerance):
    """Compare a scan of altered samples with `expected`. `loud_noise` depends on their level."""
    actual = exclude_loud_noise(scan(path, spotter))
    assert_same_hits(actual, expected, score_tolerance=score_tolerance, time_tolerance_s=0.1)


def test_detects_a_recorded_keyword_and_a_recorded_event(real_hits):
    word, dog = real_hits
    assert (word.kind, word.label, dog.kind, dog.label) == ("keyword", "jarvis", "event", "dog")
    assert 1 < word.start < word.peak < word.end < 2.7
    assert 4.5 <= dog.start <= dog.peak < dog.end < 7.1
    assert 0 < word.evidence["dtw_cost"] < 0.5
    assert 0 <= word.evidence["misclassification"] <= 0.5


def test_detects_the_keyword_and_the_event_of_the_demo_scene(synthetic_keyword):
    word, siren = detect(Spotter([synthetic_keyword]), demo.generate_scene())
    assert (word.label, siren.label) == (demo.WORD, demo.SOUND)
    assert (word.start, siren.start, siren.end) == pytest.approx((4, 6, 10), abs=0.15)


@pytest.mark.parametrize("block_samples", [7, 160, 1279, 4801, 16_000])
def test_block_size_does_not_change_the_hits(spotter, real_scene, block_samples):
    expected = detect_all(spotter, real_scene)
    assert spotter.push(real_scene[:0]) == []
    assert_same_hits(detect_all(spotter, real_scene, block_samples), expected)


def test_hits_are_reported_within_a_second(spotter, real_scene):
    latencies_s = {}
    for block in np.split(real_scene, len(real_scene) // 640):
        for hit in spotter.push(block):
            reference_s = hit.end if hit.kind == "keyword" else hit.start
            latencies_s.setdefault(hit.label, spotter.audio_s - reference_s)
    assert latencies_s["jarvis"] < 0.55
    assert latencies_s["dog"] < 0.9


@pytest.mark.parametrize("take_count", [1, 3, 10])
def test_two_utterances_give_two_hits_for_any_take_count(corpus, take_count):
    paths = corpus.list_paths("wake", "smart_mirror")
    keyword = enroll("m", paths[:take_count], verifier=False)
    word = corpus.read_audio(paths[0])
    first, second = detect(Spotter([keyword]), mix_scene(8, (1, word), (4, word)))
    assert (first.label, second.label) == ("m", "m")
    assert second.start - first.start == pytest.approx(3, abs=0.1)


def test_two_sounds_three_seconds_apart_give_two_events(corpus):
    glass = corpus.read_audio(GLASS)[:16_000]
    first, second = detect(Spotter(), mix_scene(8, (1, glass), (4, glass)))
    assert (first.label, second.label) == ("glass_break", "glass_break")
    assert second.start - first.start == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("pattern", ["recorded", "wail", "yelp", "two-tone"])
def test_a_minute_of_siren_is_one_event(request, pattern):
    if pattern == "recorded":
        sound = np.resize(request.getfixturevalue("corpus").read_audio(SIREN), 60 * 16_000)
    else:
        period_s = {"wail": 5, "yelp": 0.3, "two-tone": 1.2}[pattern]
        rng = np.random.default_rng(1)
        sound = synthesis.generate_siren(60, rng, period_s=period_s, two_tone=pattern == "two-tone")
    spotter = Spotter(loud_noise=False)
    onset, final = spotter.push(mix_scene(72, (5, sound))) + spotter.flush()
    assert (onset.label, onset.ongoing, final.ongoing, final.id) == ("siren", True, False, onset.id)
    assert onset.end < (8 if pattern == "recorded" else 6.5)  # the recording fades in slowly
    assert (final.start, final.end) == pytest.approx((5, 65), abs=0.5)


def test_one_label_does_not_suppress_another(corpus, jarvis):
    twin = enroll("twin", jarvis.takes, verifier=False)
    word = corpus.read_audio(corpus.list_paths("wake", "jarvis")[0])
    scene = mix_scene(
        8,
        (1, corpus.read_audio(GLASS)[:16_000]),
        (1.9, word),
        (3.5, corpus.read_audio(DOG)[:40_000]),
    )
    labels = get_labels(detect(Spotter([jarvis, twin]), scene))
    assert labels == ["glass_break", "jarvis", "twin", "dog"]


def test_a_dog_during_a_siren_gives_both_events(corpus):
    siren = np.resize(corpus.read_audio(SIREN), 10 * 16_000)
    dog = corpus.read_audio(DOG)[:40_000]
    scene = mix_scene(14, (1, siren)) / 3 + mix_scene(14, (5, dog))
    siren_hit, dog_hit = detect(Spotter(), scene)
    assert (siren_hit.label, dog_hit.label) == ("siren", "dog")
    assert siren_hit.start < dog_hit.start < dog_hit.end < siren_hit.end


def test_detects_a_keyword_that_fills_the_whole_recording(spotter, jarvis):
    word = jarvis.takes[0].word
    (hit,) = detect(spotter, word)
    assert (hit.start, hit.end) == pytest.approx((0, len(word) / 16_000), abs=0.1)


def test_detects_a_sound_in_the_first_and_the_last_second(corpus):
    glass = corpus.read_audio(GLASS)[:12_000]
    first, last = detect(Spotter(), mix_scene(6, (0, glass), (5.25, glass)))
    assert (first.label, last.label) == ("glass_break", "glass_break")
    assert first.start < 0.5
    assert last.end <= 6


@pytest.mark.parametrize("background", ["zeros", "hiss", "hum"])
def test_an_hour_of_an_empty_room_gives_no_hits(synthetic_keyword, background):
    spotter = Spotter([synthetic_keyword], threshold=0.3)
    rng = np.random.default_rng(0)
    hum = synthesis.generate_hum(60, rng) * np.float32(0.02)
    for _ in range(60):  # a NaN would raise, since warnings are errors
        hiss = rng.standard_normal(len(hum), np.float32) * np.float32(1e-4)
        samples = {"zeros": 0 * hiss, "hiss": hiss, "hum": hum + hiss / 10}[background]
        assert spotter.push(samples) == []
    assert spotter.flush() == []


def test_read_speech_gives_no_events(corpus):
    speech = np.concatenate([corpus.read_audio(path) for path in corpus.list_paths("speech")[::12]])
    assert detect_all(Spotter(), speech) == []


def test_thirty_decibels_quieter_gives_the_same_hits(tmp_path, spotter, real_scene, real_hits):
    path = write_wav(tmp_path / "quiet.wav", real_scene * 10 ** (-30 / 20))
    assert_scan_matches(path, spotter, real_hits, score_tolerance=0.1)


def test_gain_on_room_noise_gives_no_hits(tmp_path, corpus, spotter):
    room = synthesis.normalize_peak(corpus.read_audio("noise/boiler.opus")) / 100
    path = str(write_wav(tmp_path / "room.wav", room))
    for gain_db in (0, 50):
        assert list(scan(StreamSettings(path, gain_db=gain_db), spotter)) == []


@pytest.mark.parametrize("rate_hz", [8000, 44_100, 48_000])
def test_any_sample_rate_gives_the_same_hits(tmp_path, spotter, real_scene, real_hits, rate_hz):
    path = write_wav(tmp_path / "a.wav", resample_poly(real_scene, rate_hz, 16_000), rate_hz)
    assert_scan_matches(path, spotter, real_hits, score_tolerance=0.25 if rate_hz == 8000 else 0.05)


@pytest.mark.parametrize(
    ("codec", "name"),
    [("pcm_alaw", "a.wav"), ("pcm_mulaw", "a.wav"), ("g726", "a.wav"), ("aac", "a.m4a")],
)
def test_camera_codecs_give_the_same_hits(tmp_path, spotter, real_scene, real_hits, codec, name):
    original = write_wav(tmp_path / "original.wav", real_scene)
    encoded = run_ffmpeg("-i", original, "-ar", 8000, "-c:a", codec, tmp_path / name)
    assert_scan_matches(encoded, spotter, real_hits, score_tolerance=0.3)


@pytest.mark.parametrize("gains", [(1, 0), (0, 1), (1, -1)])
def test_any_stereo_mix_gives_the_same_hits(tmp_path, spotter, real_scene, real_hits, gains):
    path = write_wav(tmp_path / "a.wav", np.outer(real_scene, gains))
    assert_scan_matches(path, spotter, real_hits, score_tolerance=0.05)


def test_a_lower_threshold_only_adds_hits(corpus, jarvis):
    paths = corpus.list_paths("wake", "jarvis")[5:15] + corpus.list_paths("urban")[::16]
    samples = np.concatenate([corpus.read_audio(path) for path in paths])

    def detect_at(threshold):
        hits = detect(Spotter([jarvis], threshold=threshold), samples)
        return [(hit.score, hit.label, hit.start, hit.end) for hit in hits]

    all_hits = detect_at(0.05)
    for threshold in (0.3, 0.5, 0.9):
        hits = detect_at(threshold)
        assert len(all_hits) > len(hits) > 0
        assert hits == [hit for hit in all_hits if hit[0] >= threshold]


def test_audio_older_than_a_minute_does_not_change_the_hits(spotter, real_scene):
    recent = np.append(mix_scene(60), real_scene)
    earlier = np.resize(2 * real_scene, 16 * 16_000)
    hits = [hit for hit in detect_all(spotter, np.append(earlier, recent)) if hit.start > 70]
    assert_same_hits(hits, detect_all(spotter, recent), shift_s=-16)


def test_hits_with_the_same_start_and_label_are_ordered_by_end():
    hits = [create_hit(id="a", end=3), create_hit(id="b", end=2)]
    spotter = SimpleNamespace(
        push_unfiltered=lambda _: [], flush=lambda: hits, meets_threshold=lambda _: True
    )
    assert [hit.end for hit in collect_hits([Block(np.zeros(1))], spotter)] == [2, 3]


def test_for_stream_names_the_hits_and_leaves_the_original_unchanged():
    spotter = Spotter(loud_noise=False, stream="gate")
    (hit,) = detect_all(spotter.for_stream(name="yard"), demo.generate_scene())
    assert (hit.stream, spotter.config.name, spotter.audio_s) == ("yard", "gate", 0)


def test_memory_does_not_grow(synthetic_keyword):
    spotter = Spotter([synthetic_keyword])
    scene = demo.generate_scene()
    spotter.push(scene)
    tracemalloc.start()
    allocated_bytes = []
    for _ in range(2):
        assert sum(len(exclude_loud_noise(spotter.push(scene))) for _ in range(25)) == 75
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 50_000


def test_accepts_int16_and_float64_samples(synthetic_keyword):
    spotter = Spotter([synthetic_keyword])
    quantized = np.int16(demo.generate_scene() * 32768)
    expected = detect_all(spotter, np.float32(quantized / 32768))
    for samples in (quantized, np.float64(quantized / 32768)):
        assert_same_hits(detect_all(spotter, samples), expected)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.zeros((9, 2)), "mono"), (np.zeros(9, int), "floats or int16"), ([0.0, np.nan], "NaN")],
)
def test_invalid_samples_raise_an_error_that_names_the_cause(samples, cause):
    with pytest.raises(AudioError, match=cause):
        Spotter().push(samples)
