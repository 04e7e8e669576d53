"""Detection of enrolled keywords, by the online detector and by the paper's segment search."""

import msgspec
import numpy as np
import pytest
from support import PAPER, assert_same_hits, detect, mix_scene, require_programs, write_wav

from streamspot import Spotter, add_takes, demo, drop_take, enroll, load_settings, scan
from streamspot.audio.synthesis import generate_speech
from streamspot.keywords import detector
from streamspot.keywords.segments import get_query_frame_settings


def detect_keyword(keyword, samples, **options):
    return [hit for hit in detect(Spotter([keyword], **options), samples) if hit.kind == "keyword"]


def measure_recall(keyword, corpus, paths):
    return np.mean([len(detect_keyword(keyword, corpus.read_audio(path))) == 1 for path in paths])


def test_other_speakers_are_detected_and_other_words_are_not(corpus, jarvis):
    assert measure_recall(jarvis, corpus, corpus.list_paths("wake", "jarvis")[20:60]) >= 0.8
    other_paths = corpus.list_paths("wake", "alexa")[:20] + corpus.list_paths("speech")[:20]
    other_words = np.concatenate([corpus.read_audio(path) for path in other_paths])
    assert detect_keyword(jarvis, other_words) == []


@pytest.mark.usefixtures("verifier")
def test_verifier_raises_recall_and_is_independent_of_block_size(corpus, real_scene):
    keyword = enroll("jarvis", corpus.list_paths("wake", "jarvis")[:5])
    assert measure_recall(keyword, corpus, corpus.list_paths("wake", "jarvis")[20:60]) >= 0.95
    (hit,) = detect_keyword(keyword, real_scene)
    assert 0 < hit.evidence["verifier_dtw_cost"] < 0.5
    spotter = Spotter([keyword])
    assert_same_hits(
        detect(spotter, real_scene, 700), detect(spotter, real_scene), score_tolerance=0.001
    )


def test_higher_misclassification_rate_raises_score(monkeypatch, synthetic_keyword):
    scene = mix_scene(3, (1, generate_speech("mariino")))

    def compute_score(rate):
        monkeypatch.setattr(detector, "compute_aligned_misclassification", lambda *_, c: rate)
        return detect_keyword(synthetic_keyword, scene, threshold=0.05)[0].score

    assert compute_score(0.5) > compute_score(0)


@pytest.mark.usefixtures("verifier")
def test_typed_phrase_detects_real_speakers(corpus):
    require_programs("espeak-ng")
    keyword = enroll("mirror", text="smart mirror")
    assert measure_recall(keyword, corpus, corpus.list_paths("wake", "smart_mirror")[:30]) >= 0.8


@pytest.mark.usefixtures("verifier")
def test_prolonged_word_gives_only_one_hit(corpus):
    paths = corpus.list_paths("wake", "computer")
    keyword = enroll("computer", paths[:5])
    assert max(len(detect_keyword(keyword, corpus.read_audio(path))) for path in paths[5:150]) == 1


@pytest.mark.parametrize("with_verifier", [False, True])
def test_hit_marked_wrong_is_suppressed_until_undone(request, tmp_path, with_verifier):
    if with_verifier:
        request.getfixturevalue("verifier")
    keyword = enroll("marina", demo.generate_takes(), verifier=with_verifier)
    near_miss = generate_speech("mariino")
    word = generate_speech("mariina", pitch_hz=128)
    path = write_wav(tmp_path / "a.wav", mix_scene(6, (1, near_miss), (4, word)))

    def scan_starts(keyword):
        return [round(hit.start) for hit in scan(path, Spotter([keyword]))]

    assert scan_starts(keyword) == [1, 4]
    corrected = add_takes(keyword, [next(scan(path, Spotter([keyword])))], wrong=True)
    assert scan_starts(corrected) == [4]
    assert all(detect_keyword(corrected, take) for take in demo.generate_takes())
    restored = drop_take(corrected)
    np.testing.assert_array_equal(restored.template.frames, keyword.template.frames)
    assert scan_starts(restored) == [1, 4]


def test_hit_added_as_example_scores_higher(corpus):
    first_path, *other_paths = corpus.list_paths("wake", "alexa")[:12]
    keyword = enroll("alexa", first_path, verifier=False)
    spotter = Spotter([keyword], threshold=0.05)
    hits = [hit for path in other_paths for hit in scan(path, spotter)]
    weakest_hit = min(hits, key=lambda hit: hit.score)
    extended = add_takes(keyword, [weakest_hit])
    assert len(extended.examples) == 2
    assert next(scan(weakest_hit.stream, Spotter([extended]))).score > weakest_hit.score


def test_segment_search_window_is_one_percent_of_query_and_at_least_10_ms():
    search = load_settings(PAPER).search
    settings = [get_query_frame_settings(search, query_s) for query_s in (0.4, 1.5)]
    assert [(frames.window_ms, frames.hop_ms) for frames in settings] == [(10, 5), (15, 7.5)]


def test_segment_search_detects_its_query_at_any_block_size(corpus):
    keyword = enroll("jarvis", corpus.list_paths("wake", "jarvis")[0], verifier=False)
    word = keyword.takes[0].word
    scene = mix_scene(25, (3, word), (9.7, word), (22, word), (15, generate_speech("uloro")))
    search = load_settings(PAPER).search
    spotter = Spotter([keyword], search=search)
    hits = detect(spotter, scene)
    assert [hit.start for hit in hits] == pytest.approx([3, 9.7, 22], abs=0.25)
    assert all(hit.evidence["misclassification"] >= 0.18 for hit in hits)
    assert_same_hits(detect(spotter, scene, 3000), hits)
    stricter_search = msgspec.structs.replace(search, error_limit=0.6)
    assert detect_keyword(keyword, scene, search=stricter_search) == []
