import os
import signal
import subprocess
import sys

import pytest

from streamspot.storage.files import get_user_data_directory, list_stored_files, write_atomically
from streamspot.util.errors import StorageError

# The kernel kills this program with SIGXFSZ after it has written 1000 bytes.
INTERRUPTED_WRITE_PROGRAM = """
import pathlib, resource, signal, sys
from streamspot.storage.files import write_atomically

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_atomically(pathlib.Path(sys.argv[1]), bytes(100_000))
"""


def test_a_writer_that_is_killed_preserves_the_old_file(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, b"old content")
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_WRITE_PROGRAM, path], check=False)
    assert result.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"old content"
    assert list_stored_files(tmp_path, "") == [path]


def test_write_atomically_never_replaces_a_special_file(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(StorageError, match="not a regular file"):
        write_atomically(pipe, b"")
    assert pipe.is_fifo()


def test_any_first_write_makes_the_user_data_directory_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    write_atomically(get_user_data_directory() / "keywords" / "word", b"")
    assert get_user_data_directory().stat().st_mode & 0o777 == 0o700
