"""Versioned SQLite databases."""

import contextlib
import sqlite3
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from streamspot.util.errors import StorageError

_CREATION_TIMEOUT_S = 10.0


class IncompatibleDatabaseError(StorageError):
    """The application_id or user_version is unsupported. Not retryable."""


@contextlib.contextmanager
def translate_errors(path: Path) -> Generator[None]:
    """Convert the errors of accessing the database at `path` to `StorageError`."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StorageError(f"cannot use {path}: {cause}") from None
    except msgspec.DecodeError, UnicodeDecodeError:  # SQLite does not verify the content of rows
        raise StorageError(f"{path} is corrupt: one of its rows cannot be decoded") from None


@dataclass(frozen=True)
class Schema:
    """Defines one kind of database. Increment `version` when the meaning of its data changes."""

    kind: str  # its name in error messages
    application_id: bytes  # four bytes, stored in the file's header
    version: int
    tables: str  # the SQL statements that create them
    journal_mode: str = "DELETE"

    def connect(
        self, path: Path, *, create: bool = False, exclusive: bool = False
    ) -> sqlite3.Connection:
        """Open the database at `path` and check its kind and version.

        `exclusive` locks out other connections. In return SQLite needs no shared-memory file, so
        the database also opens on a full disk.
        """
        with translate_errors(path), contextlib.ExitStack() as on_failure:
            if create:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not path.is_file():
                raise StorageError(f"there is no {self.kind} at {path}")
            database = sqlite3.connect(path, timeout=1, check_same_thread=False)
            on_failure.callback(database.close)
            database.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if exclusive else 'NORMAL'}")
            if create:
                self._initialize_if_empty(database)
            self._check_compatibility(database, path)
            database.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 4000000")
            on_failure.pop_all()
        return database

    def _initialize_if_empty(self, database: sqlite3.Connection) -> None:
        """Create the tables, unless they exist or another process creates them first."""
        deadline = time.monotonic() + _CREATION_TIMEOUT_S
        while not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
            try:
                self._create_tables(database)
            except sqlite3.OperationalError as error:
                database.rollback()
                is_conflict = error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_ERROR"))
                if not is_conflict or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)  # a change of the journal mode ignores the connection's timeout

    def _create_tables(self, database: sqlite3.Connection) -> None:
        database.executescript(f"""
            PRAGMA auto_vacuum = INCREMENTAL;
            PRAGMA journal_mode = {self.journal_mode};
            BEGIN IMMEDIATE;
            {self.tables}
            PRAGMA application_id = {int.from_bytes(self.application_id)};
            PRAGMA user_version = {self.version};
            COMMIT;
        """)

    def _check_compatibility(self, database: sqlite3.Connection, path: Path) -> None:
        query = "SELECT * FROM pragma_application_id, pragma_user_version"
        application_id, version = database.execute(query).fetchone()
        if application_id != int.from_bytes(self.application_id):
            raise IncompatibleDatabaseError(f"{path} is not a streamspot {self.kind}")
        if version != self.version:
            raise IncompatibleDatabaseError(
                f"{path} has {self.kind} format {version}: upgrade streamspot"
            )
