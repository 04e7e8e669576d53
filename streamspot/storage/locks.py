"""Locks between processes. The operating system releases them when their process ends."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Generator
from pathlib import Path

lazy import filelock

from streamspot.storage.files import create_parent_directory
from streamspot.util.errors import StorageError

# The disk is full or read-only, or its file system has no locks.
_UNAVAILABLE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOSYS, errno.ENOLCK)

_log = logging.getLogger(__name__)


class DirectoryLockedError(StorageError):
    """Another process holds the lock on a data directory."""


@contextlib.contextmanager
def lock_directory(directory: Path) -> Generator[None]:
    """Create and lock a data directory, so that two monitors never assign the same hit numbers.

    The lock is on the directory itself, so it needs no disk space.
    """
    with contextlib.ExitStack() as stack:
        with _translate_errors(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if sys.platform == "win32":  # which cannot open a directory
                descriptor = _open_lock_file(directory / ".lock")
            else:
                descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if not filelock.lock_descriptor(descriptor, blocking=False):
                raise DirectoryLockedError(
                    f"another monitor is using {directory}: "
                    "set a different `data` directory for each"
                )
        yield


@contextlib.contextmanager
def lock_file(lock_path: Path, path: Path) -> Generator[None]:
    """Wait for the lock on `lock_path`, which all writers of `path` take. It is not reentrant."""
    with contextlib.ExitStack() as stack:
        with _translate_errors(path):
            create_parent_directory(lock_path)
            descriptor = _open_lock_file(lock_path)
            stack.callback(os.close, descriptor)
            if not filelock.lock_descriptor(descriptor, blocking=False):
                _log.warning("waiting for another command that is changing %s", path)
                filelock.lock_descriptor(descriptor)
        yield


def _open_lock_file(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only a writable file
    except PermissionError:
        # Another user may have created it, such as root in the directory of a service.
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)


@contextlib.contextmanager
def _translate_errors(path: Path) -> Generator[None]:
    """Convert `OSError` to `StorageError`, but continue without a lock where none is possible."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNAVAILABLE_ERRNOS:
            raise StorageError(f"cannot use {path}: {error.strerror}") from None
