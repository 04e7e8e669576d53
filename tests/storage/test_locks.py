import subprocess
import sys

import pytest

from streamspot.storage.locks import DirectoryLockedError, lock_directory

PROGRAM_WITHOUT_FCNTL = """
import pathlib, sys
sys.modules["fcntl"] = None
import streamspot.monitor.diagnostics, streamspot.replay
from streamspot.storage.locks import lock_directory

with lock_directory(pathlib.Path(sys.argv[1])):
    print("running")
"""


def test_directory_is_locked_until_its_block_ends(tmp_path):
    with lock_directory(tmp_path), pytest.raises(DirectoryLockedError), lock_directory(tmp_path):
        pass
    with lock_directory(tmp_path):
        assert list(tmp_path.iterdir()) == []


def test_doctor_and_replay_are_imported_without_fcntl(tmp_path):
    command = [sys.executable, "-c", PROGRAM_WITHOUT_FCNTL, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "running\n", result.stderr
