"""A directory of keywords, with one file per keyword."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from streamspot.labels.names import validate_name
from streamspot.storage.files import get_user_data_directory, list_stored_files
from streamspot.storage.locks import lock_file
from streamspot.util.errors import StorageError, StreamspotError
lazy from streamspot.keywords.keyword import Keyword

_SUFFIX = ".keyword.safetensors"


class KeywordFolder:
    """Stores keywords in `path`, by default in the user's data directory. Iteration loads all."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path) if path else get_user_data_directory() / "keywords"

    def __iter__(self) -> Iterator[Keyword]:
        # Unlike `map`, this leaves the keyword modules unimported if the directory is empty.
        return (Keyword.load(path) for path in self.list_files())

    def __contains__(self, name: str) -> bool:
        return self._get_path(name).exists()

    def list_files(self) -> list[Path]:
        return list_stored_files(self.path, _SUFFIX)

    def load(self, name: str) -> Keyword:
        return Keyword.load(self._get_existing_path(name))

    def load_readable(
        self, load_file: Callable[[Path], Keyword] | None = None
    ) -> tuple[list[Keyword], list[str]]:
        """Return the keywords that can be loaded, and an error message for each other file."""
        keywords = []
        errors = []
        for path in self.list_files():
            try:
                keywords.append((load_file or Keyword.load)(path))
            except StreamspotError as error:
                if os.path.lexists(path):  # otherwise it was deleted after the listing
                    errors.append(str(error))
        return keywords, errors

    def save(self, keyword: Keyword) -> None:
        """Store `keyword`, replacing any keyword of the same name."""
        self.replace_with(keyword.name, lambda: keyword)

    def update(self, name: str, change: Callable[[Keyword], Keyword]) -> Keyword:
        """Store and return the result of `change` for the stored keyword `name`."""
        self._get_existing_path(name)  # raises before the lock would create the directory
        return self.replace_with(name, lambda: change(self.load(name)))

    def replace_with(self, name: str, build: Callable[[], Keyword]) -> Keyword:
        """Store and return the result of `build`, which may read but not write this directory.

        Other writers wait meanwhile, so what `build` reads is still current when it is replaced.
        """
        with self._lock():
            keyword = build()
            keyword.save(self._get_path(name))
        return keyword

    def remove(self, name: str) -> None:
        path = self._get_existing_path(name)
        try:
            with self._lock():
                path.unlink()
        except OSError as error:
            raise StorageError(f"cannot remove {name!r}: {error.strerror}") from None

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return lock_file(self.path / ".lock", self.path)

    def _get_existing_path(self, name: str) -> Path:
        if name not in self:
            raise StorageError(f"{self.path} has no keyword named {name!r}")
        return self._get_path(name)

    def _get_path(self, name: str) -> Path:
        """Return a path that is readable, safe on any file system, and distinct for each name."""
        name = validate_name(name)
        slug = re.sub(r"\W+", "_", name)[:40]
        digest = hashlib.sha256(name.encode()).hexdigest()[:8]
        return self.path / f"{slug}-{digest}{_SUFFIX}"
