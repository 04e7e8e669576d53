"""Numbers, stores and prunes hits."""

import contextlib
import sqlite3
import time
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from streamspot.journal.database import JournalDatabase, to_epoch_ms
from streamspot.journal.outbox import Outbox
from streamspot.messages import Hit, encode_message
from streamspot.settings import JournalSettings
from streamspot.util.errors import StorageError

_MAX_NEAR_MISSES = 100_000
_PRUNE_BATCH_ROWS = 500  # new hits wait while a batch is deleted


class JournalWriter:
    """Numbers and stores hits. When storage fails, it sets `error` and continues to number them.

    A replay's `outbox` is not stored, so a replay and a live monitor never send each other's
    messages.
    """

    def __init__(self, data_directory: Path, *, is_replay: bool = False) -> None:
        self.seq = 0
        self.unstored_count = 0
        self._database = JournalDatabase(data_directory)
        self.outbox = Outbox(self._database, is_persistent=not is_replay)
        with contextlib.suppress(StorageError), self._database.open_reader() as database:
            self._update_seq(database)

    @property
    def error(self) -> str | None:
        return self._database.error

    def store(self, hits: Sequence[Hit], open_ids: Collection[str] = ()) -> list[Hit]:
        """Store `hits` and add them to the outbox, in one transaction.

        Return them with `seq` and `stored` set. `open_ids` are the events that have started.
        """
        try:
            with self.outbox.begin_transaction() as database:
                self._update_seq(database)
                numbered_hits = self._enqueue_hits(hits, open_ids, stored=True)
                for hit in numbered_hits:
                    _insert_hit(database, hit)
        except StorageError:
            numbered_hits = self._enqueue_hits(hits, open_ids, stored=False)
            self.unstored_count += len(hits)
        self.seq += len(hits)
        return numbered_hits

    def store_near_misses(self, hits: Sequence[Hit]) -> None:
        rows = [
            (to_epoch_ms(hit.time), hit.stream, f"{hit.kind}:{hit.label}", hit.score)
            for hit in hits
        ]
        with contextlib.suppress(StorageError), self._database.begin_transaction() as database:
            database.executemany("INSERT INTO near_misses VALUES (?, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM near_misses WHERE rowid <= (SELECT max(rowid) FROM near_misses) - ?",
                [_MAX_NEAR_MISSES],
            )

    def prune(self, limits: JournalSettings) -> bool:
        """Delete one batch of the rows past `limits`. Return whether there may be more."""
        if self.error:
            self._probe_storage()
        with contextlib.suppress(StorageError):
            with self._database.begin_fast_transaction() as database:
                has_deleted = _delete_oldest_rows(database, limits)
                (first_seq,) = database.execute("SELECT min(seq) FROM messages").fetchone()
            if has_deleted:
                self.outbox.drop_before((first_seq or self.seq + 1) - 1)
                self.outbox.flush()
            return has_deleted
        return False

    def close(self) -> None:
        self.outbox.close()
        self._database.close()

    def _update_seq(self, database: sqlite3.Connection) -> None:
        (stored_seq,) = database.execute("SELECT max(seq) FROM sqlite_sequence").fetchone()
        self.seq = max(self.seq, stored_seq or 0)

    def _enqueue_hits(
        self, hits: Sequence[Hit], open_ids: Collection[str], *, stored: bool
    ) -> list[Hit]:
        """Number `hits`, add them to the outbox, and return them."""
        numbered_hits = [
            replace(hit, seq=seq, stored=stored) for seq, hit in enumerate(hits, self.seq + 1)
        ]
        known_ids = set(open_ids)
        for hit in numbered_hits:
            self.outbox.append(hit, is_update=hit.id in known_ids)
            known_ids.add(hit.id)
        return numbered_hits

    def _probe_storage(self) -> None:
        """Write the current `seq` and the outbox, which clears `error` if storage works again."""
        with contextlib.suppress(StorageError), self.outbox.begin_transaction() as database:
            self._update_seq(database)
            database.execute("DELETE FROM sqlite_sequence")
            database.execute("INSERT INTO sqlite_sequence VALUES ('messages', ?)", [self.seq])


def _insert_hit(database: sqlite3.Connection, hit: Hit) -> None:
    database.execute(
        "INSERT INTO messages VALUES (?, ?, ?)",
        (hit.seq, round(1000 * time.time()), encode_message(hit).decode()),
    )
    time_ms = to_epoch_ms(hit.time)
    database.execute(
        """INSERT INTO hits VALUES (?, ?, ?, ?, ?, NULL, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        (time_ms, score, ongoing, last_seq)
        = (excluded.time_ms, excluded.score, excluded.ongoing, excluded.last_seq)""",
        (hit.seq, time_ms, hit.stream, hit.label, hit.score, hit.ongoing, hit.seq, hit.id),
    )
    database.executemany(
        "INSERT OR IGNORE INTO names VALUES (?, ?)", [("stream", hit.stream), ("label", hit.label)]
    )


def _delete_oldest_rows(database: sqlite3.Connection, limits: JournalSettings) -> bool:
    """Delete one batch of the rows past `limits`. Return whether any row was deleted."""
    page_count, free_page_count, page_bytes = database.execute(
        "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    is_too_large = (page_count - free_page_count) * page_bytes > 1e6 * limits.megabytes
    min_time_ms = 1000 * (time.time() - 86_400 * limits.days)
    # Near misses go first, since they matter least.
    for table, time_column in (("near_misses", "time_ms"), ("messages", "stored_ms")):
        rows = database.execute(
            f"SELECT rowid, {time_column} FROM {table} ORDER BY rowid LIMIT {_PRUNE_BATCH_ROWS}"
        ).fetchall()
        # Only a prefix, so that a row stored under a wrong clock causes no other deletions.
        expired = list(takewhile(lambda row: is_too_large or (row[1] or 0) < min_time_ms, rows))
        if expired:
            last_rowid, _ = expired[-1]
            database.execute(f"DELETE FROM {table} WHERE rowid <= ?", [last_rowid])
            if table == "messages":
                database.execute("DELETE FROM hits WHERE seq <= ?", [last_rowid])
            database.executescript("PRAGMA incremental_vacuum")
            return True
    return False
