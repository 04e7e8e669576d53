"""Stores a few seconds of audio around each hit, as WAV files named by the hit's id."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, override

import msgspec

from streamspot.audio.units import to_samples
from streamspot.settings import ClipSettings
from streamspot.storage.files import write_atomically
from streamspot.util.errors import StorageError
from streamspot.util.queues import BackgroundQueue

PRE_ROLL_S = 4.0  # before the hit's start
MAX_HIT_S = 4.0  # of the hit itself
POST_ROLL_S = 1.5
MAX_CLIP_S = PRE_ROLL_S + MAX_HIT_S + POST_ROLL_S

_MAX_CLIP_BYTES = 2 * to_samples(MAX_CLIP_S)
_CLIP_FILE_NAME = re.compile(r"[0-9a-f]{32}\.wav|\.[0-9a-f]{32}\.part")


class ClipData(msgspec.Struct, tag=True):
    hit_id: str
    wav: bytes


class _ClipFile(NamedTuple):
    modified_at: float
    size: int
    path: str


def get_clip_path(data_directory: Path, hit_id: str) -> Path:
    file_name = f"{hit_id}.wav"
    if not _CLIP_FILE_NAME.fullmatch(file_name):
        raise StorageError(f"{hit_id!r} is not a hit id, which has 32 hexadecimal digits")
    return data_directory / "clips" / file_name


class ClipStore(BackgroundQueue[Callable[[], None]]):
    """Writes and deletes clips on its own thread, within the limits of age and size."""

    def __init__(
        self,
        data_directory: Path,
        settings: ClipSettings,
        on_saved: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings = settings
        self._on_saved = on_saved
        self._data_directory = data_directory
        self._free_bytes = 0.0  # may be written before the directory is measured again
        super().__init__("clips", max_size=200)

    def save(self, clip: ClipData) -> None:
        self._enqueue(partial(self._save_clip, clip))

    def prune(self) -> None:
        """Delete the clips past the limits. After an error, test whether writing works again."""
        self._enqueue(self._prune_and_probe)

    @override
    def _process(self, task: Callable[[], None]) -> None:
        task()

    def _save_clip(self, clip: ClipData) -> None:
        if len(clip.wav) > self._free_bytes:
            self._delete_old_clips(reserved_bytes=len(clip.wav))
        self._free_bytes -= len(clip.wav)
        self._write_file(clip)
        self._on_saved()

    def _prune_and_probe(self) -> None:
        self._delete_old_clips(reserved_bytes=0)
        if self.error:  # the next hit, which would clear it, may be days away
            with contextlib.suppress(StorageError):
                self._write_file(ClipData("0" * 32, bytes(_MAX_CLIP_BYTES))).unlink()

    def _write_file(self, clip: ClipData) -> Path:
        path = get_clip_path(self._data_directory, clip.hit_id)
        try:
            write_atomically(path, clip.wav)
        except StorageError as error:  # with the file name, each clip would log a new error
            raise StorageError(str(error).replace(str(path), f"in {path.parent}")) from None
        self.error = None
        return path

    def _delete_old_clips(self, *, reserved_bytes: int) -> None:
        """Delete down to 90% of the size limit, so that the directory is seldom listed."""
        min_modified_at = time.time() - 86_400 * self.settings.days
        max_bytes = 1e6 * self.settings.megabytes
        remaining_bytes = 0.9 * max_bytes - reserved_bytes
        is_past_limit = False
        for file in sorted(self._list_files(), reverse=True):
            if file.modified_at < min_modified_at or file.size > remaining_bytes:
                is_past_limit = True
            if is_past_limit:
                with contextlib.suppress(OSError):
                    Path(file.path).unlink()
            else:
                remaining_bytes -= file.size
        self._free_bytes = remaining_bytes + 0.1 * max_bytes + reserved_bytes

    def _list_files(self) -> list[_ClipFile]:
        files = []
        with contextlib.suppress(OSError), os.scandir(self._data_directory / "clips") as entries:
            for entry in entries:
                if not _CLIP_FILE_NAME.fullmatch(entry.name):
                    continue
                with contextlib.suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        stat = entry.stat()
                        files.append(_ClipFile(stat.st_mtime, stat.st_size, entry.path))
        return files
