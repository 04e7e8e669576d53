import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from archives import read_embeddings, update_index
from support import ROOT, run_ffmpeg, write_wav

from streamspot import (
    Archive,
    ArchiveIndex,
    Effort,
    Settings,
    Span,
    demo,
    search_word,
)
from streamspot.archive import scheduler
from streamspot.audio.units import RATE_HZ
from streamspot.util.errors import StorageError

# Updates the index argv[1] with the recording argv[2], and kills itself after a third of it.
KILLED_UPDATE_PROGRAM = """
import os, signal, sys
from streamspot import Archive, ArchiveIndex, Effort
from streamspot.archive import scheduler

def kill_process(processed_bytes, total_bytes):
    if processed_bytes > total_bytes / 3:
        os.kill(os.getpid(), signal.SIGKILL)

scheduler.CHUNK_DURATION_S = 40
index = ArchiveIndex(sys.argv[1])
index._store._database.execute("PRAGMA cache_size = 1")  # write the uncommitted pages to disk
index.update(Archive([sys.argv[2]]), Effort(1, progress=kill_process))
"""


def find_keyword(index, keyword):
    """Return the file name and the rounded start of each hit."""
    results = search_word(index, keyword)
    return sorted((recording.path.name, round(hit.start)) for recording, hit in results)


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute(statement)


def test_chunks_store_the_embeddings_of_one_pass_within_15_mb_per_hour(
    tmp_path, index, long_scene_path, monkeypatch
):
    update_index(index, long_scene_path)
    monkeypatch.setattr(scheduler, "CHUNK_DURATION_S", 1000)
    with ArchiveIndex(tmp_path / "one-pass.db", create=True) as one_pass_index:
        update_index(one_pass_index, long_scene_path)
        for kind in ("words", "sounds"):
            differences = read_embeddings(index, kind) - read_embeddings(one_pass_index, kind)
            assert np.abs(differences).mean() < 0.05
    assert one_pass_index.path.stat().st_size / 170 * 3600 < 15e6


@pytest.mark.parametrize("modified_s", [1_800_000_000, 0])
def test_reopened_index_skips_an_unchanged_recording(
    index, scene_path, processed_chunks, modified_s
):
    os.utime(scene_path, (modified_s, modified_s))
    assert update_index(index, scene_path) == (1, 0, 0, 0)
    with ArchiveIndex(index.path) as reopened_index:
        assert update_index(reopened_index, scene_path) == (0, 1, 0, 0)
    assert len(processed_chunks) == 1


def test_update_processes_only_added_changed_and_deleted_files(
    tmp_path, index, processed_chunks, synthetic_keyword
):
    directory = tmp_path / "recordings"
    directory.mkdir()
    for name in ("a.wav", "b.wav", "c.wav"):
        write_wav(directory / name, demo.generate_scene())
    assert update_index(index, directory) == (3, 0, 0, 0)
    assert update_index(index, directory) == (0, 3, 0, 0)

    (directory / "a.wav").rename(directory / "d.wav")
    write_wav(directory / "b.wav", demo.generate_scene()[2 * RATE_HZ :])
    assert update_index(index, directory) == (2, 1, 1, 0)
    assert [chunk.recording.path.name for chunk in processed_chunks[3:]] == ["b.wav", "d.wav"]
    assert find_keyword(index, synthetic_keyword) == [("b.wav", 2), ("c.wav", 4), ("d.wav", 4)]

    (directory / "b.wav").write_text("no longer audio")
    assert update_index(index, directory) == (0, 2, 0, 1)
    assert find_keyword(index, synthetic_keyword) == [("c.wav", 4), ("d.wav", 4)]


@pytest.mark.parametrize("span", [Span(3.0), Span(None, 2.0), Span(6.0, 8.0)])
def test_update_with_a_span_indexes_the_whole_recording(index, scene_path, synthetic_keyword, span):
    assert update_index(index, scene_path, span=span) == (1, 0, 0, 0)
    assert update_index(index, scene_path) == (0, 1, 0, 0)
    assert find_keyword(index, synthetic_keyword) == [("scene.wav", 4)]


def test_update_with_a_span_skips_recordings_outside_it(tmp_path, index, synthetic_keyword):
    names = ["20260104T100000Z.wav", "20260104T110000Z.wav", "undated.wav"]
    paths = [write_wav(tmp_path / name, demo.generate_scene()) for name in names]
    span = Span(datetime(2026, 1, 4, 11, 0, 3, tzinfo=UTC))
    assert update_index(index, *paths, span=span) == (1, 0, 0, 1)  # the undated file is an error
    assert find_keyword(index, synthetic_keyword) == [(names[1], 4)]
    assert update_index(index, *paths) == (2, 1, 0, 0)


def test_recordings_of_a_missing_directory_are_kept(tmp_path, index, synthetic_keyword, caplog):
    directory = tmp_path / "disk"
    directory.mkdir()
    path = write_wav(directory / "a.wav", demo.generate_scene())
    update_index(index, directory)
    shutil.rmtree(directory)
    assert update_index(index, directory) == (0, 0, 0, 1)
    assert update_index(index, path) == (0, 0, 0, 1)
    assert find_keyword(index, synthetic_keyword) == [("a.wav", 4)]
    assert "changed or deleted" in caplog.text


def test_corruption_is_reported_again_without_decoding_again(
    tmp_path, index, scene_path, processed_chunks
):
    path = run_ffmpeg("-i", scene_path, tmp_path / "a.flac")
    os.truncate(path, path.stat().st_size // 2)
    assert update_index(index, path) == (1, 0, 0, 1)
    assert update_index(index, path) == (0, 1, 0, 1)
    assert len(processed_chunks) == 1


def test_interrupted_update_keeps_only_complete_recordings(
    index, scene_path, long_scene_path, interrupt_after_three_chunks
):
    effort = Effort(1, progress=interrupt_after_three_chunks)
    with pytest.raises(KeyboardInterrupt):
        index.update(Archive([scene_path, long_scene_path]), effort)
    assert [recording.path for _, recording in index.iter_recordings()] == [scene_path]
    assert update_index(index, scene_path, long_scene_path) == (1, 1, 0, 0)


def test_killed_update_keeps_the_previous_embeddings(index, scene_path, long_scene_path):
    update_index(index, scene_path)
    expected = read_embeddings(index, "words")
    long_scene_path.copy(scene_path)
    command = [sys.executable, "-c", KILLED_UPDATE_PROGRAM, index.path, scene_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    np.testing.assert_array_equal(read_embeddings(index, "words"), expected)
    assert update_index(index, scene_path) == (1, 0, 0, 0)


def test_start_time_is_updated_without_decoding_again(
    tmp_path, index, scene_path, synthetic_keyword
):
    path = scene_path.rename(tmp_path / "03-04-2026 10.00.wav")
    update_index(index, path)
    assert search_word(index, synthetic_keyword)[0].hit.time is None
    settings = Settings(timezone="UTC", date_order="dmy")
    assert update_index(index, path, settings=settings) == (0, 1, 0, 0)
    for day, expected_count in ((3, 1), (4, 0)):
        span = Span(datetime(2026, 4, day, 10, tzinfo=UTC))
        assert len(search_word(index, synthetic_keyword, span=span)) == expected_count


def test_released_index_accepts_a_new_recording(tmp_path, scene_path, synthetic_keyword):
    path = (ROOT / "tests" / "stored" / "release-0.1.0" / "index.sqlite3").copy_into(tmp_path)
    with ArchiveIndex(path) as index:
        assert update_index(index, scene_path) == (1, 0, 0, 0)
        hits = find_keyword(index, synthetic_keyword)
    assert hits == [("2027-01-04 10.00.00.wav", 2), ("scene.wav", 4)]


def test_corrupt_metadata_raises_storage_error(index, scene_path):
    update_index(index, scene_path)
    execute_sql(index.path, "UPDATE recordings SET about = x'c1'")
    with pytest.raises(StorageError, match="is corrupt"):
        list(index.iter_recordings())


def test_newer_foreign_and_missing_files_are_rejected(tmp_path, index, scene_path):
    execute_sql(index.path, "PRAGMA user_version = 2")
    for path, message in (
        (index.path, "upgrade"),
        (scene_path, "not a database"),
        (tmp_path / "missing", "no index"),
    ):
        with pytest.raises(StorageError, match=message):
            ArchiveIndex(path)
