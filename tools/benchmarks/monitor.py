"""Benchmarks a monitor's CPU time, memory and latency on real-time RTSP streams."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Generator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import servers
from sites import format_stream_table, list_descendants
from support import COMMAND, run_ffmpeg, run_process

from streamspot import Hit, Status, Subscriber
from tools.benchmarks.context import BenchmarkContext, list_test_paths, read_concatenated
from tools.benchmarks.measurement import print_latencies

_CAMERA_COUNT = 24
_CLIPS_PER_CAMERA = frozendict(speech=6, urban=12, wake=3)
_WARM_UP_S = 18
_MEASUREMENT_S = 60


@contextlib.contextmanager
def _run_cameras(context: BenchmarkContext) -> Generator[list[str]]:
    """Yield the URLs of cameras that send speech, street sounds and wake words as 16 kHz AAC."""
    rng = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(servers.run_mediamtx(context.temporary_directory, "secret"))
        urls = []
        for number in range(_CAMERA_COUNT):
            paths = []
            for set_name, count in _CLIPS_PER_CAMERA.items():
                paths.extend(rng.choice(list_test_paths(set_name), count))
            samples = read_concatenated(rng.permutation(paths))
            wav_path = context.write_wav(f"cameras/{number}.wav", [samples])
            aac_path = run_ffmpeg("-i", wav_path, f"{wav_path}.m4a")
            output = servers.build_rtsp_arguments(server, number)
            stack.enter_context(servers.run_camera(aac_path, "-c", "copy", "-muxdelay", 0, *output))
            urls.append(f"rtsp://cam:secret@127.0.0.1:{server.rtsp}/{number}")
        yield urls


def _read_usage(pid: int) -> tuple[float, float]:
    """Return the CPU seconds and the megabytes of a process and its descendants."""
    ticks = 0
    kilobytes = 0
    for process_id in (pid, *list_descendants(pid)):
        directory = Path(f"/proc/{process_id}")
        ticks += sum(map(int, (directory / "stat").read_text().rpartition(")")[2].split()[11:13]))
        kilobytes += int((directory / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return ticks / os.sysconf("SC_CLK_TCK"), kilobytes / 1024


def _measure_load(
    context: BenchmarkContext, urls: list[str], stream_count: int, worker_count: int
) -> None:
    endpoint = f"ipc://{context.temporary_directory}/hits"
    stream_tables = "".join(
        format_stream_table(f"s{number}", urls[number % len(urls)])
        for number in range(stream_count)
    )
    config_path = context.temporary_directory / "site.toml"
    config_path.write_text(
        f'keywords = "{context.enroll_wake_words()}"\ndata = "data"\npublish = "{endpoint}"\n'
        f"workers = {worker_count}\n{stream_tables}"
    )
    latencies_s = defaultdict(list)
    statuses: dict[str, Status] = {}
    with (
        Subscriber(endpoint) as subscriber,
        run_process([*COMMAND, "monitor", "--config", config_path], **servers.NO_STDIO) as process,
    ):

        def receive_messages(duration_s: float) -> None:
            deadline = time.monotonic() + duration_s
            while time.monotonic() < deadline:
                match message := subscriber.receive(1):
                    case Status():
                        statuses[message.stream] = message
                    case Hit() if message.kind == "keyword" or message.ongoing:
                        latency_s = (datetime.now(UTC) - message.time).total_seconds()
                        if message.kind == "keyword":
                            latency_s -= message.end - message.start
                        group = "loud_noise" if message.label == "loud_noise" else message.kind
                        latencies_s[group].append(latency_s)

        while sum(status.state == "up" for status in statuses.values()) < stream_count:
            receive_messages(1)
        receive_messages(_WARM_UP_S)
        latencies_s.clear()
        start_cpu_s, _ = _read_usage(process.pid)
        start_time = time.monotonic()
        receive_messages(_MEASUREMENT_S)
        end_cpu_s, megabytes = _read_usage(process.pid)
        cores = (end_cpu_s - start_cpu_s) / (time.monotonic() - start_time)
        process.terminate()
        process.wait()
    lost_s = sum(status.lost_s for status in statuses.values())
    print(
        f"{stream_count} streams, {worker_count} workers: {cores:.2f} cores, "
        f"so {context.format_speed(stream_count, cores, live=True)} streams per core; "
        f"{megabytes:.0f} MB; {lost_s:.0f} s lost"
    )
    for group, values in latencies_s.items():
        print_latencies(group, values)


def measure_monitor(context: BenchmarkContext) -> None:
    """Measure a monitor with events and four keywords, at each of --loads."""
    _ = context.peer_speeds  # measure them now, while the machine is idle
    with _run_cameras(context) as urls:
        for load in context.loads:
            stream_count, _, worker_count = load.partition(":")
            _measure_load(context, urls, int(stream_count), int(worker_count or 1))


BENCHMARKS = {"monitor": measure_monitor}
