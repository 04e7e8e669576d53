"""The clip store's limits, and its recovery from a storage error."""

import os

from support import wait_until

from streamspot.messages import generate_id
from streamspot.outputs.clips import ClipData, ClipStore, get_clip_path
from streamspot.settings import ClipSettings


def test_old_clips_are_deleted_and_other_files_are_kept(tmp_path):
    directory = tmp_path / "clips"
    directory.mkdir()
    other_files = [directory / "mine.wav", directory / os.fsdecode(b"\xff\n")]
    expired_clip = get_clip_path(tmp_path, generate_id())
    for path in (*other_files, expired_clip):
        path.touch()
        os.utime(path, (0, 0))
    subdirectory = get_clip_path(tmp_path, generate_id())
    subdirectory.mkdir()
    total_sizes = []

    def record_total_size():
        files = (path for path in directory.iterdir() if path.is_file())
        total_sizes.append(sum(path.stat().st_size for path in files))

    store = ClipStore(tmp_path, ClipSettings(megabytes=1), on_saved=record_total_size)
    hit_ids = [generate_id() for _ in range(12)]
    for hit_id in hit_ids:
        store.save(ClipData(hit_id, bytes(300_000)))
    store.close(None)
    assert 600_000 <= max(total_sizes) <= 1_000_000
    newest_clip = get_clip_path(tmp_path, hit_ids[-1])
    assert all(path.exists() for path in (*other_files, subdirectory, newest_clip))
    assert not expired_clip.exists()


def test_pruning_clears_an_error_without_a_new_hit(tmp_path):
    directory = tmp_path / "clips"
    directory.touch()
    with ClipStore(tmp_path, ClipSettings()) as store:
        store.save(ClipData(generate_id(), b"x"))
        wait_until(lambda: store.error)
        directory.unlink()
        store.prune()
        wait_until(lambda: not store.error)
    assert not list(directory.iterdir())
