"""The journal's writer, reader and limits, and `streamspot hits`."""

import contextlib
import csv
import shutil
import sqlite3
import time
from datetime import UTC, datetime

import pytest
from sites import open_writer
from support import ROOT, assert_refused, create_hit, parse_json_lines, run_command

from streamspot import Filter, Journal
from streamspot.journal.database import get_journal_path
from streamspot.journal.writer import JournalWriter
from streamspot.settings import JournalSettings
from streamspot.storage.sqlite import IncompatibleDatabaseError
from streamspot.util.errors import StorageError


@pytest.fixture
def stored_config(tmp_path):
    """Copy the version 1 sample journal to `tmp_path`, and return a configuration that uses it."""
    shutil.copy(ROOT / "tests/stored/journal-1.sqlite3", get_journal_path(tmp_path))
    config = tmp_path / "site.toml"
    config.write_text('data = "."\ntimezone = "Europe/Berlin"')
    return config


@pytest.fixture
def writer(tmp_path):
    with open_writer(tmp_path) as writer:
        yield writer


def open_database(directory):
    return contextlib.closing(sqlite3.connect(get_journal_path(directory), autocommit=True))


def prune_all(writer, **limits):
    while writer.prune(JournalSettings(**limits)):
        pass


def store_hit(writer):
    (hit,) = writer.store([create_hit()])
    return hit


def list_numbers(directory):
    return [entry.number for entry in Journal(directory)]


def test_a_version_1_journal_is_read_and_continued(tmp_path, stored_config, writer):
    journal = Journal(tmp_path)
    word, siren = journal
    assert (word.hit.label, word.verdict) == ("help", "confirmed")
    assert word.hit.evidence == {"dtw_cost": 0.21}
    assert word.hit.time == datetime(2027, 1, 4, 22, 16, 18, 420_000, UTC)
    assert (siren.number, siren.hit.stream, siren.hit.end) == (2, "Hof ü", 70)
    assert [hit.ongoing for hit in journal.list_messages_after(1)] == [True, False]
    assert journal.list_near_miss_scores(Filter()) == [0.3]
    assert store_hit(writer).seq == 4


def test_a_near_miss_stored_without_a_kind_counts_for_both_kinds(tmp_path, stored_config):
    with open_database(tmp_path) as database:
        (label,) = database.execute("SELECT label FROM near_misses").fetchone()
    for kind in ("keyword", "event"):
        assert Journal(tmp_path).list_near_miss_scores(Filter(labels=[label], kind=kind)) == [0.3]


def test_near_misses_are_found_for_a_label_and_stream_without_hits(tmp_path, writer):
    writer.store_near_misses([create_hit(stream="gate", score=0.3)])
    entry_filter = Filter(labels=["help"], streams=["gate"])
    assert Journal(tmp_path).list_near_miss_scores(entry_filter) == [0.3]


@pytest.mark.parametrize(
    ("options", "expected_labels"),
    [
        ((), ["help", "siren"]),
        (("--since", "2027-01-05"), ["siren"]),
        (("--until", "2027-01-04 23:17"), ["help"]),
        (("--stream", "hof ü", "--stream", "yard"), ["siren"]),
        (("--label", "Help", "--stream", "Hof ü"), []),
    ],
)
def test_hits_filters_by_name_and_by_local_time(stored_config, options, expected_labels):
    result = run_command("hits", "--config", stored_config, "--format", "jsonl", *options)
    assert [hit["label"] for hit in parse_json_lines(result)] == expected_labels


def test_hits_prints_local_times_in_csv_and_in_a_table(stored_config):
    result = run_command("hits", "--config", stored_config, "--format", "csv", encoding="utf-8-sig")
    first, _ = csv.DictReader(result.stdout.splitlines())
    assert (first["time"], first["verdict"]) == ("2027-01-04 23:16:18.420+01:00", "confirmed")
    assert "2027-01-05 01:16:18 CET" in run_command("hits", "--config", stored_config).stdout


def test_csv_distinguishes_replayed_hits(tmp_path, stored_config, writer):
    writer.store([create_hit(replay=True)])
    result = run_command("hits", "--config", stored_config, "--format", "csv", encoding="utf-8-sig")
    rows = csv.DictReader(result.stdout.splitlines())
    assert [row["replay"] for row in rows] == ["false", "false", "true"]


def test_a_message_that_is_fetched_after_a_delay_is_late(tmp_path, stored_config, writer):
    store_hit(writer)
    assert [hit.late for hit in Journal(tmp_path).list_messages_after(2)] == [True, False]


def test_hits_reports_a_missing_journal(tmp_path, stored_config):
    get_journal_path(tmp_path).unlink()
    assert_refused(run_command("hits", "--config", stored_config), "there is no journal")


def test_a_newer_version_is_rejected(tmp_path, stored_config):
    with open_database(tmp_path) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(IncompatibleDatabaseError, match="upgrade streamspot"):
        JournalWriter(tmp_path)


def test_the_size_limit_keeps_the_newest_hits(tmp_path, writer):
    writer.store([create_hit() for _ in range(8000)])
    prune_all(writer, megabytes=1)
    writer.close()
    numbers = list_numbers(tmp_path)
    assert len(numbers) > 1000
    assert numbers == list(range(numbers[0], 8001))
    assert get_journal_path(tmp_path).stat().st_size <= 1_000_000


def test_near_misses_are_pruned_before_hits(tmp_path, writer):
    store_hit(writer)
    writer.store_near_misses([create_hit(time=datetime.now(UTC))] * 60_000)
    prune_all(writer, megabytes=1)
    assert list_numbers(tmp_path) == [1]


def test_the_age_limit_tolerates_a_wrong_clock_and_seq_never_repeats(tmp_path, writer, monkeypatch):
    now = time.time()

    def shift_clock(days):
        monkeypatch.setattr(time, "time", lambda: now + 86_400 * days)

    for days in (-40, 0, -20_000, 0):
        shift_clock(days)
        store_hit(writer)
    prune_all(writer, days=30)
    assert list_numbers(tmp_path) == [2, 3, 4]
    shift_clock(31)
    prune_all(writer, days=30)
    assert list_numbers(tmp_path) == []
    with open_writer(tmp_path) as next_writer:
        assert store_hit(next_writer).seq == 5


def test_a_hit_that_cannot_be_stored_is_marked_and_keeps_its_seq(tmp_path, writer):
    with open_database(tmp_path) as database:
        database.execute("BEGIN IMMEDIATE")
        hit = store_hit(writer)
    assert (hit.seq, hit.stored) == (1, False)
    assert "locked" in writer.error
    prune_all(writer)
    assert (writer.error, writer.unstored_count) == (None, 1)
    with open_writer(tmp_path) as next_writer:
        hit = store_hit(next_writer)
    assert (hit.seq, hit.stored) == (2, True)


def test_a_journal_that_is_moved_away_is_created_again(tmp_path, writer):
    store_hit(writer)
    get_journal_path(tmp_path).rename(tmp_path / "old")
    assert store_hit(writer).stored
    assert list_numbers(tmp_path) == [2]


def test_a_corrupt_journal_still_returns_hits_to_publish(tmp_path):
    get_journal_path(tmp_path).write_bytes(b"no database" * 1000)
    writer = JournalWriter(tmp_path)
    assert store_hit(writer).stored is False
    assert "not a database" in writer.error


def test_a_corrupt_row_raises_a_storage_error(tmp_path, stored_config):
    with open_database(tmp_path) as database:
        database.execute("UPDATE messages SET body = substr(body, 1, 50)")
    with pytest.raises(StorageError, match="is corrupt"):
        list(Journal(tmp_path))
