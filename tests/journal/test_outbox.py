"""The outbox and its cursors, across restarts and storage failures."""

import contextlib
import random
import resource
import shutil
import sqlite3

import pytest
from sites import open_writer
from support import ROOT, create_hit, create_status

from streamspot import Journal
from streamspot.journal import outbox
from streamspot.journal.database import get_journal_path
from streamspot.settings import JournalSettings
from streamspot.util.errors import StorageError


@contextlib.contextmanager
def forbid_file_writes():
    """Make every write to a regular file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def open_database(directory):
    return contextlib.closing(sqlite3.connect(get_journal_path(directory), autocommit=True))


def store_hits(writer, count):
    return writer.store([create_hit() for _ in range(count)])


def store_backlog(directory, count):
    """Run a writer whose output `a` acknowledges none of `count` hits, and return the hits."""
    with open_writer(directory) as writer:
        writer.outbox.open_cursor("a")
        return store_hits(writer, count)


def drain_cursor(cursor):
    messages = []
    while records := cursor.read_page():
        messages += [record.message for record in records]
        cursor.acknowledge(records[-1])
    return messages


@pytest.mark.parametrize("seed", range(5))
def test_each_cursor_reads_every_message_once_and_in_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(outbox, "MAX_CACHED_RECORDS", 8)
    rng = random.Random(seed)
    expected = []
    received = {"a": [], "b": []}
    for _ in range(6):
        with open_writer(tmp_path) as writer:
            cursors = {name: writer.outbox.open_cursor(name) for name in received}
            for _ in range(rng.randrange(8)):
                is_disk_full = rng.random() < 0.3
                with forbid_file_writes() if is_disk_full else contextlib.nullcontext():
                    expected += store_hits(writer, rng.randrange(1, 6))
                    expected.append(create_status(seq=writer.seq))
                    writer.outbox.append(expected[-1])
                    name = rng.choice("aaab")
                    for record in cursors[name].read_page()[: rng.randrange(8)]:
                        received[name].append(record.message)
                        cursors[name].acknowledge(record)
                writer.prune(JournalSettings())
                writer.outbox.flush()
    with open_writer(tmp_path) as writer:
        for name, messages in received.items():
            assert messages + drain_cursor(writer.outbox.open_cursor(name)) == expected
    with open_database(tmp_path) as database:
        assert database.execute("SELECT * FROM outbox").fetchall() == []


@pytest.mark.parametrize("sample", ["journal-1.sqlite3", "release-0.1.0/journal.sqlite3"])
def test_a_journal_without_an_outbox_does_not_resend_its_history(tmp_path, sample):
    shutil.copy(ROOT / "tests/stored" / sample, get_journal_path(tmp_path))
    history = list(Journal(tmp_path))
    new_hits = store_backlog(tmp_path, 1)
    with open_writer(tmp_path) as writer:
        assert drain_cursor(writer.outbox.open_cursor("a")) == new_hits
    assert list(Journal(tmp_path))[:-1] == history


def test_a_new_or_removed_output_has_no_backlog(tmp_path, caplog):
    store_backlog(tmp_path, 2)
    with open_writer(tmp_path) as writer:
        assert writer.outbox.open_cursor("b").pending_count == 0
        writer.outbox.retain_cursors(["b"])
    assert caplog.messages == ["a was removed; messages dropped: 2"]
    with open_writer(tmp_path) as writer:
        assert writer.outbox.open_cursor("a").pending_count == 0


def test_a_replay_and_a_live_monitor_do_not_share_an_outbox(tmp_path):
    live_hits = store_backlog(tmp_path, 2)
    with open_writer(tmp_path, is_replay=True) as writer:
        cursor = writer.outbox.open_cursor("a")
        replayed_hits = store_hits(writer, 1)
        assert drain_cursor(cursor) == replayed_hits
        store_hits(writer, 1)
    with open_writer(tmp_path) as writer:
        assert drain_cursor(writer.outbox.open_cursor("a")) == live_hits


def test_a_start_on_a_full_disk_delivers_the_backlog_and_new_hits(tmp_path):
    backlog = store_backlog(tmp_path, 2)
    with forbid_file_writes(), open_writer(tmp_path) as writer:
        (hit,) = store_hits(writer, 1)
        messages = drain_cursor(writer.outbox.open_cursor("a"))
    assert (hit.seq, hit.stored) == (3, False)
    assert messages == [*backlog, hit]


def test_an_overflow_on_a_full_disk_drops_the_oldest_unstored_messages(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_CACHED_RECORDS", 3)
    backlog = store_backlog(tmp_path, 2)
    with open_writer(tmp_path) as writer:
        with forbid_file_writes():
            unstored = store_hits(writer, 7)
        assert drain_cursor(writer.outbox.open_cursor("a")) == backlog + unstored[4:]
    with open_writer(tmp_path) as writer:
        assert writer.outbox.open_cursor("a").state.dropped_count == 4


def test_messages_past_the_journal_limit_are_dropped_and_counted(tmp_path):
    hits = store_backlog(tmp_path, 4000)
    with open_writer(tmp_path) as writer:
        while writer.prune(JournalSettings(megabytes=1)):
            pass
        cursor = writer.outbox.open_cursor("a")
        dropped_count = cursor.state.dropped_count
        assert 0 < dropped_count < 3500
        assert drain_cursor(cursor) == hits[dropped_count:]


def test_a_corrupt_row_is_dropped_and_counted(tmp_path):
    first, _, third = store_backlog(tmp_path, 3)
    with open_database(tmp_path) as database:
        database.execute("UPDATE outbox SET body = x'ff' WHERE position = 2")
    with open_writer(tmp_path) as writer:
        cursor = writer.outbox.open_cursor("a")
        assert (drain_cursor(cursor), cursor.state.dropped_count) == ([first, third], 1)


def test_a_corrupt_cursor_does_not_stop_delivery(tmp_path):
    store_backlog(tmp_path, 1)
    with open_database(tmp_path) as database:
        database.execute("UPDATE cursors SET position = 'text'")
    with open_writer(tmp_path) as writer:
        cursor = writer.outbox.open_cursor("a")
        new_hits = store_hits(writer, 1)
        assert drain_cursor(cursor) == new_hits
        assert "is corrupt" in writer.error


def test_an_unreadable_backlog_does_not_block_new_messages(tmp_path):
    store_backlog(tmp_path, 2)
    with open_writer(tmp_path) as writer:
        cursor = writer.outbox.open_cursor("a")
        new_hits = store_hits(writer, 1)
        get_journal_path(tmp_path).unlink()
        for _ in range(3):
            with pytest.raises(StorageError):
                cursor.read_page()
        assert (drain_cursor(cursor), cursor.state.dropped_count) == (new_hits, 2)


def test_undelivered_messages_are_copied_to_a_new_journal_file(tmp_path):
    with open_writer(tmp_path) as writer:
        writer.outbox.open_cursor("a")
        hits = store_hits(writer, 1)
        get_journal_path(tmp_path).rename(tmp_path / "old")
        hits += store_hits(writer, 1)
    with open_writer(tmp_path) as writer:
        assert drain_cursor(writer.outbox.open_cursor("a")) == hits


def test_a_backlog_that_was_unreadable_at_the_start_is_counted_as_dropped(tmp_path):
    store_backlog(tmp_path, 2)
    path = get_journal_path(tmp_path)
    content = path.read_bytes()
    path.write_bytes(b"no database" * 1000)
    with open_writer(tmp_path) as writer:
        cursor = writer.outbox.open_cursor("a")
        path.write_bytes(content)
        new_hits = store_hits(writer, 1)
        assert (drain_cursor(cursor), cursor.state.dropped_count) == (new_hits, 2)
