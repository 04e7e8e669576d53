"""The journal's log of undelivered messages, and the cursor of each output in that log."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Collection, Generator
from itertools import islice
from typing import NamedTuple

import msgspec

from streamspot.journal.database import JournalDatabase
from streamspot.messages import Message, decode_message, encode_message
from streamspot.util.errors import MessageError, StorageError

MAX_CACHED_RECORDS = 10_000  # also the limit of undelivered messages while storage fails
_LATE_AFTER_S = 5.0
_PAGE_RECORDS = 500
_MAX_READ_ATTEMPTS = 3  # limited, because newer messages wait meanwhile
_log = logging.getLogger(__name__)


def is_late(queued_at: float) -> bool:
    """Return whether a message from the Unix time `queued_at` is late if it is sent now."""
    return abs(time.time() - queued_at) > _LATE_AFTER_S  # a restart may have reset the clock


class Record(NamedTuple):
    """One message of any kind in the outbox."""

    position: int  # consecutive from 1; independent of `seq`, which does not count statuses
    queued_at: float  # Unix time
    is_update: bool  # whether an earlier message had the same id
    message: Message


class CursorState(NamedTuple):
    """The stored fields of a cursor."""

    position: int  # of the last record that was delivered, filtered out or dropped
    dropped_count: int = 0
    dropped_at: float = 0.0  # the Unix time of the latest drop
    output_state: bytes = b""  # any data that the output needs after a restart


class Outbox:
    """Keeps each message until every cursor has passed it. Thread-safe.

    The newest records are also cached in memory, so delivery continues while storage fails. They
    are stored by the next transaction that succeeds. Unless `is_persistent`, the outbox exists
    only in memory, and leaves the stored one unchanged.
    """

    def __init__(self, database: JournalDatabase, *, is_persistent: bool = True) -> None:
        self.lock = database.lock
        self.last_position = 0
        self._database = database
        self._is_persistent = is_persistent
        self._cache: deque[Record] = deque(maxlen=MAX_CACHED_RECORDS)
        self._cursors: dict[str, Cursor] = {}
        self._generation: int | None = None  # of the file that the next two attributes describe
        self._stored_position = 0
        self._stored_states: dict[str, CursorState] = {}
        if is_persistent:
            with contextlib.suppress(StorageError):
                self._load()

    def open_cursor(self, output_name: str) -> Cursor:
        """Return the cursor of an output. A new cursor starts after the existing messages."""
        with self.lock:
            if output_name not in self._cursors:
                self._cursors[output_name] = Cursor(self, CursorState(self.last_position))
            return self._cursors[output_name]

    def retain_cursors(self, output_names: Collection[str]) -> None:
        """Delete the cursors of all outputs other than `output_names`."""
        with self.lock:
            for name in self._cursors.keys() - output_names:
                if pending_count := self._cursors.pop(name).pending_count:
                    _log.warning("%s was removed; messages dropped: %d", name, pending_count)
            self.flush()

    def append(self, message: Message, *, is_update: bool = False) -> None:
        """Add `message` for every cursor. The current or the next transaction stores it."""
        with self.lock:
            if not self._cursors:
                return
            self.last_position += 1
            self._cache.append(Record(self.last_position, time.time(), is_update, message))
            for cursor in self._cursors.values():
                cursor.wakeup.set()

    @contextlib.contextmanager
    def begin_transaction(self) -> Generator[sqlite3.Connection]:
        """Run a transaction that also stores the outbox. A failure undoes its `append` calls."""
        with self.lock:
            previous_position = self.last_position
            try:
                with self._synchronize(self._database.begin_transaction()) as connection:
                    yield connection
            except StorageError:
                while self._cache and self._cache[-1].position > previous_position:
                    self._cache.pop()
                self.last_position = previous_position
                raise

    def flush(self) -> None:
        """Store the new records and the changed cursors, if storage works."""
        with self.lock, contextlib.suppress(StorageError):
            if self._is_persistent and self._should_flush():
                with self._synchronize(self._database.begin_fast_transaction()):
                    pass
            min_position = self._get_min_position()
            while self._cache and self._cache[0].position <= min_position:
                self._cache.popleft()

    def read_page(self, after: int, *, cached_only: bool = False) -> list[Record]:
        """Return the next records after the position `after`. Lost records leave gaps."""
        with self.lock:
            uncached_position = self.last_position - len(self._cache)
            start = max(after - uncached_position, 0)
            cached_records = list(islice(self._cache, start, start + _PAGE_RECORDS))
            stored_position = min(uncached_position, self._stored_position)
        if cached_only or after >= stored_position:
            return cached_records
        return self._read_stored_page(after, stored_position) or cached_records

    def drop_before(self, seq: int) -> None:
        """Drop the undelivered messages that precede the hit `seq`, which has been pruned."""
        query = "SELECT position FROM outbox WHERE seq >= ? ORDER BY position LIMIT 1"
        with self.lock, contextlib.suppress(StorageError):
            if not self._stored_states:
                return
            with self._database.begin_fast_transaction() as connection:
                row = connection.execute(query, [seq]).fetchone()
            if row:
                for cursor in self._cursors.values():
                    cursor.drop_through(row[0] - 1)

    def close(self) -> None:
        """Store the last changes, and log the undelivered messages that a restart cannot find."""
        with self.lock:
            if self._cursors:
                with contextlib.suppress(StorageError), self.begin_transaction():
                    pass  # unlike `flush`, this also retries storage that has failed
            for name, cursor in self._cursors.items():
                if count := self.last_position - max(cursor.state.position, self._stored_position):
                    _log.warning("%s: messages dropped at shutdown: %d", name, count)

    def _load(self) -> None:
        with self._database.open_reader() as connection:
            states, last_position = _read_stored_state(connection)
        self._cursors = {name: Cursor(self, state) for name, state in states.items()}
        self.last_position = last_position
        self._stored_position = last_position
        self._stored_states = states
        self._generation = self._database.generation

    def _read_stored_page(self, after: int, until: int) -> list[Record]:
        query = (
            "SELECT position, CAST(queued_at AS REAL), is_update, CAST(body AS BLOB) FROM outbox "
            "WHERE position > ? AND position <= ? ORDER BY position"
        )
        records = []
        with self._database.open_reader() as connection:
            for position, queued_at, is_update, body in connection.execute(query, (after, until)):
                with contextlib.suppress(MessageError):  # a corrupt row becomes a gap
                    if message := decode_message(body):
                        records.append(Record(position, queued_at, bool(is_update), message))
                if len(records) == _PAGE_RECORDS:
                    break
        return records

    def _get_states(self) -> dict[str, CursorState]:
        return {name: cursor.state for name, cursor in self._cursors.items()}

    def _get_min_position(self) -> int:
        positions = (cursor.state.position for cursor in self._cursors.values())
        return min(positions, default=self.last_position)

    def _should_flush(self) -> bool:
        if self._stored_position < self.last_position:
            # On a full disk, each acknowledgment would otherwise encode the whole cache again.
            return not self._database.error
        return self._get_states() != self._stored_states

    @contextlib.contextmanager
    def _synchronize(
        self, transaction: contextlib.AbstractContextManager[sqlite3.Connection]
    ) -> Generator[sqlite3.Connection]:
        """Run `transaction`, and end it with the changes to the records and the cursors."""
        discarded_counts = {}
        with transaction as connection:
            yield connection
            if not self._is_persistent:
                return
            if self._generation != self._database.generation:
                discarded_counts = self._clear_tables(connection)
            self._write_changes(connection)
        self._generation = self._database.generation
        self._stored_position = self.last_position
        self._stored_states = self._get_states()
        for name, count in discarded_counts.items():
            self._cursors[name].count_dropped(count)

    def _clear_tables(self, connection: sqlite3.Connection) -> dict[str, int]:
        """Delete an outbox that was never loaded. Return its undelivered counts by output."""
        states, last_position = _read_stored_state(connection)
        connection.execute("DELETE FROM outbox")
        connection.execute("DELETE FROM cursors")
        self._stored_position = 0
        self._stored_states = {}
        return {
            name: last_position - states[name].position for name in states.keys() & self._cursors
        }

    def _write_changes(self, connection: sqlite3.Connection) -> None:
        min_position = self._get_min_position()
        unstored_count = self.last_position - max(self._stored_position, min_position)
        rows = (
            (position, queued_at, is_update, message.seq, encode_message(message).decode())
            for position, queued_at, is_update, message in islice(
                reversed(self._cache), unstored_count
            )
        )
        connection.executemany("INSERT INTO outbox VALUES (?, ?, ?, ?, ?)", rows)
        states = self._get_states()
        if states == self._stored_states:
            return
        for name, state in states.items():
            if state != self._stored_states.get(name):
                connection.execute("REPLACE INTO cursors VALUES (?, ?, ?, ?, ?)", (name, *state))
        for name in self._stored_states.keys() - states.keys():
            connection.execute("DELETE FROM cursors WHERE output = ?", [name])
        connection.execute("DELETE FROM outbox WHERE position <= ?", [min_position])


class Cursor:
    """One output's progress through the outbox. It never moves backward."""

    def __init__(self, outbox: Outbox, state: CursorState) -> None:
        self.state = state
        self.wakeup = threading.Event()  # set for each new record
        self._outbox = outbox
        self._failed_read_count = 0

    @property
    def pending_count(self) -> int:
        return self._outbox.last_position - self.state.position

    def read_page(self) -> list[Record]:
        """Return the next records, and drop those before them that are no longer available.

        Raises StorageError if the journal cannot be read. After repeated errors it skips to the
        records that are in memory.
        """
        with self._outbox.lock:
            last_position = self._outbox.last_position
        cached_only = self._failed_read_count >= _MAX_READ_ATTEMPTS
        try:
            records = self._outbox.read_page(self.state.position, cached_only=cached_only)
        except StorageError:
            self._failed_read_count += 1
            raise
        self._failed_read_count = 0
        start = records[0].position if records else last_position + 1
        self.drop_through(start - 1)
        # Stop at a gap, so that the next call counts it.
        return [record for index, record in enumerate(records) if record.position == start + index]

    def skip(self, record: Record) -> None:
        """Move past `record`. The next transaction stores the position."""
        with self._outbox.lock:
            self.state = self.state._replace(position=max(self.state.position, record.position))

    def acknowledge(self, record: Record) -> None:
        """Move past a delivered `record`, and store the position now to avoid a duplicate."""
        self.skip(record)
        self._outbox.flush()

    def drop_through(self, position: int) -> None:
        """Move to `position`, and count all records up to it as dropped."""
        with self._outbox.lock:
            if position > self.state.position:
                self.count_dropped(position - self.state.position)
                self.state = self.state._replace(position=position)

    def count_dropped(self, count: int) -> None:
        with self._outbox.lock:
            if count:
                total = self.state.dropped_count + count
                self.state = self.state._replace(dropped_count=total, dropped_at=time.time())

    def store_output_state(self, output_state: bytes) -> None:
        with self._outbox.lock:
            self.state = self.state._replace(output_state=output_state)
            self._outbox.flush()


def _read_stored_state(connection: sqlite3.Connection) -> tuple[dict[str, CursorState], int]:
    """Return the cursors by output name, and the last position that was assigned."""
    rows = connection.execute("SELECT * FROM cursors")
    states = {name: msgspec.convert(fields, CursorState) for name, *fields in rows}
    (last_position,) = connection.execute("SELECT max(position) FROM outbox").fetchone()
    return states, max([last_position or 0, *(state.position for state in states.values())])
