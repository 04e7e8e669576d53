import numpy as np
from support import run_command, write_wav

from streamspot import demo, similar


def test_similar_ranks_clips_of_same_class_first(corpus):
    paths = corpus.list_paths("esc10")
    is_same_class = [
        clip.path.parent == query.parent
        for query in paths[::8]
        for clip, _ in similar(query, paths).clips[:3]
    ]
    assert np.mean(is_same_class) > 0.7  # chance is 0.09


def test_similar_excludes_query_and_continues_after_corrupt_file(tmp_path):
    scene = demo.generate_scene()
    write_wav(tmp_path / "a.wav", scene[96_000:128_000])
    write_wav(tmp_path / "b.wav", scene[:80_000])
    write_wav(tmp_path / "c.wav", scene[128_000:])
    (tmp_path / "d.wav").write_bytes(b"RIFF")
    result = run_command("similar", tmp_path / "a.wav", tmp_path)
    assert [line[-5:] for line in result.stdout.splitlines()] == ["c.wav", "b.wav"]
    assert result.returncode == 1
    assert "d.wav" in result.stderr
