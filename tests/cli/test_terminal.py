import contextlib
import json
import logging
import os
import pty
import subprocess
import sys
import threading

import numpy as np
from support import COMMAND, exclude_loud_noise, run_process, write_wav

from streamspot import demo
from streamspot.cli import terminal

# Logs more than a pipe can hold.
LOGGING_PROGRAM = """
import logging
from streamspot.cli.terminal import log_in_background

with log_in_background():
    for number in range(5000):
        logging.getLogger("streamspot").info("%0200d", number)
print("finished")
"""


def run_on_terminal(*arguments):
    """Run a command whose stderr is a terminal; return its stdout and the terminal's output."""
    primary_fd, secondary_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    command = [*COMMAND, *arguments]
    with run_process(
        command, stdout=subprocess.PIPE, stderr=secondary_fd, env=environment
    ) as process:
        os.close(secondary_fd)
        terminal_output = b""
        with contextlib.suppress(OSError):  # Linux reports a closed terminal as EIO
            while data := os.read(primary_fd, 4096):
                terminal_output += data
        os.close(primary_fd)
        return process.stdout.read().decode(), terminal_output.decode()


def test_progress_bar_is_not_written_to_stdout(scene_path):
    stdout, terminal_output = run_on_terminal("scan", scene_path, "--format", "jsonl")
    hits = exclude_loud_noise(map(json.loads, stdout.splitlines()))
    assert [hit["label"] for hit in hits] == [demo.SOUND]
    assert "Scanning" in terminal_output
    assert "100%" in terminal_output


def test_level_meter_is_not_written_to_stdout(tmp_path):
    path = write_wav(tmp_path / "tone.wav", np.sin(np.arange(24_000) / 4) / 100)
    stdout, terminal_output = run_on_terminal("listen", path, "--publish", "tcp://127.0.0.1:*")
    assert stdout == ""
    assert "-43 dBFS" in terminal_output


def test_background_log_keeps_the_newest_records_and_survives_a_write_error(monkeypatch):
    write_started = threading.Event()
    disk_available = threading.Event()
    lines = []

    def print_to_full_disk(text):
        if not write_started.is_set():
            write_started.set()
            disk_available.wait(60)
            raise OSError("no space left on device")
        lines.append(text)

    monkeypatch.setattr(terminal, "print_message", print_to_full_disk)
    logger = logging.getLogger("streamspot")
    with terminal.log_in_background():
        logger.info("first")
        assert write_started.wait(60)
        for number in range(1500):
            logger.info("%d", number)
        disk_available.set()
    numbers = [int(line.split()[-1]) for line in lines]
    # The listener's stop signal may take the position of one record.
    assert numbers in (list(range(500, 1500)), list(range(501, 1500)))


def test_process_exits_although_nobody_reads_its_log():
    command = [sys.executable, "-c", LOGGING_PROGRAM]
    with run_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert process.stdout.read() == b"finished\n"
