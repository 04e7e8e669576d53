"""Store the results of a scan while it runs, so that it can resume after an interruption."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Generator

from streamspot.storage.files import get_cache_directory
from streamspot.storage.sqlite import Schema
from streamspot.util.errors import StorageError

_CHECKPOINT_RETENTION_S = 30 * 86_400
_CHECKPOINT_SCHEMA = Schema(
    "scan checkpoint", b"spor", 2, "CREATE TABLE results (batch PRIMARY KEY, result);", "WAL"
)


class CheckpointStore:
    """Maps packed batches to their packed results, so that an interrupted scan can resume.

    A batch includes the size and modification time of its files, so a changed file has no result.
    Database errors are ignored: a scan must also run if the cache is full or read-only.
    """

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database = database
        self.reused_count = 0

    def load_result(self, packed_batch: bytes) -> bytes | None:
        if self._database:
            with contextlib.suppress(sqlite3.Error):
                query = "SELECT result FROM results WHERE batch = ?"
                if row := self._database.execute(query, [_compute_key(packed_batch)]).fetchone():
                    self.reused_count += 1
                    return bytes(row[0])
        return None

    def save_result(self, packed_batch: bytes, packed_result: bytes) -> None:
        if self._database:
            with contextlib.suppress(sqlite3.Error), self._database:
                query = "INSERT OR IGNORE INTO results VALUES (?, ?)"
                self._database.execute(query, [_compute_key(packed_batch), packed_result])


@contextlib.contextmanager
def open_checkpoints(scan_key: bytes) -> Generator[CheckpointStore]:
    """Open the checkpoints of `scan_key` in the user's cache; delete them if the block succeeds."""
    directory = get_cache_directory() / "scans"
    for path in directory.glob("*.sqlite3*"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _CHECKPOINT_RETENTION_S:
                path.unlink()
    path = directory / f"{_compute_key(scan_key)}.sqlite3"
    with contextlib.ExitStack() as stack:
        database = None
        with contextlib.suppress(StorageError):
            database = _CHECKPOINT_SCHEMA.connect(path, create=True)
            stack.callback(database.close)
            database.execute("PRAGMA synchronous = NORMAL")
        yield CheckpointStore(database)
    with contextlib.suppress(OSError):
        path.unlink()


def _compute_key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
