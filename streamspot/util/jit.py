"""The decorator that compiles numeric kernels with numba."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, cast

lazy from numba import config, njit

# fastmath=True would also assume that no value is infinite, but DTW uses infinite costs.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz"}


def jit_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` to run without the GIL, and cache the machine code where possible.

    A kernel must not call a kernel in another file: numba's cache misses edits to that file.
    """

    def compile_kernel(*, cache: bool) -> Callable[P, R]:
        decorate = njit(cache=cache, nogil=True, fastmath=_FASTMATH_FLAGS)
        return cast(Callable[P, R], decorate(function))

    # numba raises RuntimeError if neither the package nor the home directory is writable.
    with contextlib.suppress(RuntimeError):
        return compile_kernel(cache=True)
    with contextlib.suppress(RuntimeError, OSError), _use_temporary_cache():
        return compile_kernel(cache=True)
    return compile_kernel(cache=False)


@contextlib.contextmanager
def _use_temporary_cache() -> Generator[None]:
    """Point numba's cache at a private directory in the system's temporary directory."""
    directory = Path(tempfile.gettempdir(), f"streamspot-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    # numba executes the files in its cache, so no other user may have access.
    metadata = directory.lstat()
    if metadata.st_uid != os.getuid() or metadata.st_mode & 0o077:
        raise PermissionError(directory)
    numba_config: Any = config  # its attributes are created at import, so mypy cannot see them
    previous_directory = numba_config.CACHE_DIR
    numba_config.CACHE_DIR = str(directory)
    try:
        yield
    finally:
        numba_config.CACHE_DIR = previous_directory
