"""The journal's schema, and the connection that all threads of a monitor write through."""

import contextlib
import sqlite3
import threading
from collections.abc import Generator
from datetime import datetime
from pathlib import Path

from streamspot.storage.sqlite import IncompatibleDatabaseError, Schema, translate_errors
from streamspot.util.errors import StorageError

# `hits` has one narrow row for each sound, so that a filter can scan a million rows quickly.
# `near_misses.label` is KIND:NAME. In rows that release 0.1.0 wrote it is NAME, of either kind.
_TABLES = """
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, stored_ms INTEGER NOT NULL, body TEXT NOT NULL
);
CREATE TABLE hits (
    seq INTEGER PRIMARY KEY,  -- of its first message
    time_ms INTEGER, stream TEXT NOT NULL, label TEXT NOT NULL, score REAL NOT NULL,
    verdict TEXT, ongoing INTEGER NOT NULL, last_seq INTEGER NOT NULL, id TEXT NOT NULL UNIQUE
);
CREATE INDEX by_time ON hits (time_ms);
CREATE INDEX unfinished ON hits (seq) WHERE ongoing;
CREATE TABLE names (kind TEXT, name TEXT, PRIMARY KEY (kind, name)) WITHOUT ROWID;
CREATE TABLE near_misses (time_ms INTEGER, stream TEXT, label TEXT, score REAL);
"""
# Only a monitor uses these tables, and adds them to any journal that lacks them. They change the
# meaning of no other table, so the format version stays the same.
_OUTBOX_TABLES = """
BEGIN;
CREATE TABLE IF NOT EXISTS outbox (
    position INTEGER PRIMARY KEY, queued_at REAL NOT NULL, is_update INTEGER NOT NULL,
    seq INTEGER NOT NULL, body TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS cursors (
    output TEXT PRIMARY KEY, position INTEGER NOT NULL, dropped_count INTEGER NOT NULL,
    dropped_at REAL NOT NULL, output_state BLOB NOT NULL
);
COMMIT;
"""
JOURNAL_SCHEMA = Schema("journal", b"spot", 1, _TABLES, journal_mode="WAL")


def get_journal_path(data_directory: Path) -> Path:
    return data_directory / "journal.sqlite3"


def to_epoch_ms(time: datetime | None) -> int | None:
    return None if time is None else int(time.timestamp() * 1000)


class JournalDatabase:
    """A connection that reopens after a failure, or when its file is replaced. Thread-safe."""

    def __init__(self, data_directory: Path) -> None:
        self.lock = threading.RLock()
        self.error: str | None = None  # why the latest transaction failed
        self.generation = 0  # incremented when the path refers to a different file
        self._path = get_journal_path(data_directory)
        self._connection: sqlite3.Connection | None = None
        self._inode = _read_inode(self._path)
        try:
            self._open()
        except IncompatibleDatabaseError:
            raise
        except StorageError as error:
            self.error = str(error)

    @contextlib.contextmanager
    def begin_transaction(self) -> Generator[sqlite3.Connection]:
        """Run a transaction that survives a power failure. Its outcome sets or clears `error`."""
        with self.lock:
            if self._inode != _read_inode(self._path):  # readers cannot see a replaced file
                self.close()
                self.generation += 1
            try:
                with translate_errors(self._path), self._connection or self._open() as connection:
                    connection.executescript("PRAGMA synchronous = 2; PRAGMA busy_timeout = 1000")
                    yield connection
            except StorageError as error:
                self.error = str(error)
                raise
            self.error = None

    @contextlib.contextmanager
    def begin_fast_transaction(self) -> Generator[sqlite3.Connection]:
        """Run a transaction that survives SIGKILL, without an fsync or a wait for other writers.

        It neither opens the file nor changes `error`.
        """
        with self.lock:
            if not self._connection:
                raise StorageError(f"{self._path} is not open")
            with translate_errors(self._path), self._connection as connection:
                connection.executescript("PRAGMA synchronous = 1; PRAGMA busy_timeout = 0")
                yield connection

    @contextlib.contextmanager
    def open_reader(self) -> Generator[sqlite3.Connection]:
        """Open a separate connection for queries. This also works on a full disk."""
        try:
            connection = JOURNAL_SCHEMA.connect(self._path)
        except StorageError:
            connection = JOURNAL_SCHEMA.connect(self._path, exclusive=True)
        with contextlib.closing(connection), translate_errors(self._path):
            yield connection

    def close(self) -> None:
        with self.lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        try:
            with translate_errors(self._path), contextlib.ExitStack() as on_failure:
                connection = JOURNAL_SCHEMA.connect(self._path, create=True)
                on_failure.callback(connection.close)
                connection.executescript(_OUTBOX_TABLES)
                on_failure.pop_all()
        finally:
            self._inode = _read_inode(self._path)
        self._connection = connection
        return connection


def _read_inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
