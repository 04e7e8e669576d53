import numpy as np
import pytest
from archives import OPUS_OPTIONS, WORD_STARTS_S, update_index
from support import assert_same_hits, mix_scene, run_ffmpeg, write_wav

from streamspot import Span, Spotter, demo, enroll, scan, search_sound, search_word
from streamspot.audio import synthesis
from streamspot.util.errors import SettingsError


def assert_sorted_by_score(hits):
    assert hits == sorted(hits, key=lambda hit: -hit.score)


@pytest.mark.parametrize("use_verifier", [False, True])
def test_search_word_agrees_with_a_scan(request, tmp_path, index, long_scene_path, use_verifier):
    if use_verifier:
        request.getfixturevalue("verifier")
    keyword = enroll(demo.WORD, demo.generate_takes(), verifier=use_verifier)
    path = run_ffmpeg("-i", long_scene_path, *OPUS_OPTIONS, tmp_path / "a.opus")
    assert update_index(index, path) == (1, 0, 0, 0)
    hits = [hit for _, hit in search_word(index, keyword)]
    assert_sorted_by_score(hits)

    expected = [hit for hit in scan(path, Spotter([keyword])) if hit.kind == "keyword"]
    assert len(expected) >= len(WORD_STARTS_S) - 1
    hits.sort(key=lambda hit: hit.start)
    # The index quantizes its embeddings, which changes the scores slightly.
    assert_same_hits(hits, expected, score_tolerance=0.05, time_tolerance_s=0.1)


def test_search_sound_accepts_a_file_or_a_segment(tmp_path, index, long_scene_path):
    update_index(index, long_scene_path)
    siren = synthesis.generate_siren(3, np.random.default_rng(7), period_s=2.5)
    siren_path = write_wav(tmp_path / "siren.wav", mix_scene(4, (0.5, siren)))
    segment = f"{long_scene_path}@117-120"
    for clip in (siren_path, segment):
        hits = [hit for _, hit in search_sound(index, clip=clip, count=3)]
        assert len(hits) == 3
        assert all(19 < hit.peak < 25 or 114 < hit.peak < 128 for hit in hits)
        assert_sorted_by_score(hits)
    ((_, early_hit),) = search_sound(index, segment, count=1, span=Span(None, 100.0))
    assert 19 < early_hit.peak < 25


def test_search_sound_rejects_zero_count(index, scene_path):
    with pytest.raises(SettingsError, match="count must be at least 1"):
        search_sound(index, scene_path, count=0)
