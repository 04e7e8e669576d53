"""Measures the CPU time, wall time and memory of commands and function calls."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support import COMMAND

JSONL_OPTION = "--format", "jsonl"


class CommandResult(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_megabytes: float  # of the main process only
    output_lines: list[bytes]

    @property
    def hits(self) -> list[dict]:
        return list(map(json.loads, self.output_lines))


def measure_command(*arguments: object) -> CommandResult:
    """Run `streamspot` with `arguments`. Exit if it fails."""
    command = [*COMMAND, *map(str, arguments)]
    start_time = time.monotonic()
    peak_kilobytes = 0
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process,
    ):
        while True:
            exited_pid, wait_status, usage = os.wait4(process.pid, os.WNOHANG)
            if exited_pid:
                break
            # ru_maxrss is unusable, because a child inherits the size of this process.
            with contextlib.suppress(IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_kilobytes = int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
        if wait_status:
            sys.exit(f"command failed: {command}")
        output.seek(0)
        return CommandResult(
            cpu_s=usage.ru_utime + usage.ru_stime,
            wall_s=time.monotonic() - start_time,
            peak_megabytes=peak_kilobytes * 1024 / 1e6,
            output_lines=list(output),
        )


def measure_cpu_s(function: Callable[..., object], *arguments: object) -> float:
    start_s = time.process_time()
    function(*arguments)
    return time.process_time() - start_s


def print_latencies(name: str, latencies_s: Sequence[float]) -> None:
    median_ms, p95_ms, max_ms = 1000 * np.percentile(latencies_s, [50, 95, 100])
    print(
        f"{len(latencies_s):4} × {name:<46} "
        f"median {median_ms:4.0f} 95% {p95_ms:4.0f} max {max_ms:4.0f} ms"
    )
