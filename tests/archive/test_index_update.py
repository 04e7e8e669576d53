"""Migration of an index from other encoders, and concurrent updates."""

import contextlib
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest
from archives import read_embeddings, update_index
from support import ROOT, write_wav

from streamspot import ArchiveIndex, Effort, Span, demo, search_sound, search_word
from streamspot.archive.embeddings import Fingerprints
from streamspot.util.errors import StorageError

RELEASE_DIRECTORY = ROOT / "tests" / "stored" / "release-0.1.0"
START = datetime(2026, 1, 4, 10, tzinfo=UTC)


def make_outdated(index, kind):
    """Give all rows of `kind` another fingerprint, and a content that no search could use."""
    fingerprints = Fingerprints.compute(index.latent_encoder)._replace(**{kind: "another"})
    with contextlib.closing(sqlite3.connect(index.path, autocommit=True)) as database:
        database.execute("UPDATE recordings SET encoder = ?", [str(fingerprints)])
        database.execute("UPDATE parts SET content = x'01' WHERE kind LIKE ?", [f"{kind}%"])


def list_names(results):
    return sorted({recording.path.name for recording, _ in results})


@pytest.fixture
def released_index(tmp_path, monkeypatch):
    """Open the released index as if only the sound encoder had changed since."""
    compute = Fingerprints.compute
    monkeypatch.setattr(
        Fingerprints, "compute", lambda latent: compute(latent)._replace(sounds="2")
    )
    with ArchiveIndex((RELEASE_DIRECTORY / "index.sqlite3").copy_into(tmp_path)) as index:
        yield index


@pytest.fixture
def moved_path(tmp_path):
    """The recording of the released index, at another path."""
    (clip_path,) = (RELEASE_DIRECTORY / "clips").iterdir()
    path = clip_path.copy(tmp_path / "2027-01-04 10.00.00.wav")
    os.utime(path, (1_800_000_000, 1_800_000_000))
    return path


@pytest.mark.parametrize("command", ["search", "index", "index another file"])
def test_migration_keeps_the_start_time_channel_and_gain(tmp_path, index, command):
    samples = demo.generate_scene()
    path = write_wav(tmp_path / "a.wav", np.column_stack([samples[::-1], samples]))
    update_index(index, path, start=START, channel=2, gain_db=-6)
    ((_, expected_recording),) = index.iter_recordings()
    expected_rows = read_embeddings(index, "sounds")
    make_outdated(index, "sounds")
    if command == "search":
        assert list_names(search_sound(index, f"{path}@7-9")) == ["a.wav"]
    elif command == "index":
        assert update_index(index, path) == (1, 0, 0, 0)
    else:
        assert update_index(index, tmp_path / "missing.wav") == (1, 0, 0, 1)
    assert [recording for _, recording in index.iter_recordings()] == [expected_recording]
    np.testing.assert_array_equal(read_embeddings(index, "sounds"), expected_rows)


def test_only_a_search_that_needs_the_outdated_rows_migrates_them(
    index, scene_path, synthetic_keyword, processed_chunks
):
    update_index(index, scene_path, start=START)
    make_outdated(index, "sounds")
    assert search_word(index, synthetic_keyword)
    assert search_sound(index, scene_path, span=Span(None, START)) == []
    assert len(processed_chunks) == 1
    make_outdated(index, "words")
    assert search_word(index, synthetic_keyword)
    assert search_sound(index, scene_path)
    assert len(processed_chunks) == 2


def test_missing_and_unreadable_recordings_are_kept_and_named(
    tmp_path, index, scene_path, synthetic_keyword, caplog
):
    missing_path = scene_path.copy(tmp_path / "missing.wav")
    unreadable_path = scene_path.copy(tmp_path / "unreadable.wav")
    update_index(index, scene_path, missing_path, unreadable_path)
    make_outdated(index, "sounds")
    backup_path = missing_path.rename(tmp_path / "backup")
    status = unreadable_path.stat()
    unreadable_path.write_bytes(bytes(status.st_size))
    os.utime(unreadable_path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert list_names(search_sound(index, scene_path, effort=Effort(1))) == ["scene.wav"]
    assert f"unreadable: {missing_path}, {unreadable_path}." in caplog.text
    caplog.clear()
    assert update_index(index, scene_path) == (0, 1, 0, 1)
    assert f"unreadable: {missing_path}, {unreadable_path}." in caplog.text
    assert len(list_names(search_word(index, synthetic_keyword))) == 3

    backup_path.rename(missing_path)
    assert list_names(search_sound(index, scene_path, effort=Effort(1))) == [
        "missing.wav",
        "scene.wav",
    ]


def test_released_word_rows_are_searched_without_their_recording(released_index, synthetic_keyword):
    content = released_index.path.read_bytes()
    assert list_names(search_word(released_index, synthetic_keyword)) == ["2027-01-04 10.00.00.wav"]
    assert released_index.path.read_bytes() == content


def test_released_index_migrates_a_moved_recording_that_is_the_query(released_index, moved_path):
    (recording, hit), *_ = search_sound(released_index, f"{moved_path}@5-7")
    assert recording.path == moved_path
    assert recording.start == datetime(2027, 1, 4, 10, tzinfo=UTC)
    assert 4 < hit.peak < 8


def test_other_audio_with_the_same_name_size_and_time_does_not_replace_an_entry(
    released_index, moved_path
):
    other_path = write_wav(moved_path.with_name("other.wav"), demo.generate_scene()[:152_000])
    shutil.copystat(moved_path, other_path)
    assert other_path.stat().st_size == moved_path.stat().st_size
    other_path.replace(moved_path)
    with pytest.raises(StorageError, match="another encoder"):
        search_sound(released_index, f"{moved_path}@5-7")


def test_simultaneous_first_updates_index_each_recording_once(tmp_path, scene_path):
    barrier = threading.Barrier(3)

    def create_and_update(_):
        barrier.wait()
        with ArchiveIndex(tmp_path / "new" / "index", create=True) as index:
            return update_index(index, scene_path)

    with ThreadPoolExecutor(3) as executor:
        counts = sorted(executor.map(create_and_update, range(3)))
    assert counts == [(0, 1, 0, 0), (0, 1, 0, 0), (1, 0, 0, 0)]
