import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from archives import (
    CHUNK_DURATION_S,
    assert_scans_agree,
    flatten_hits,
    scan_in_one_pass,
    scan_paths,
)
from sites import list_descendants
from support import get_labels, parse_json_lines, run_process, write_wav

from streamspot import Archive, Effort, Hit, Settings, demo, scan_archive
from streamspot.audio.units import RATE_HZ
from streamspot.util.errors import SettingsError

# Runs the command line. If STALL is set, it waits for a line of input after the second checkpoint.
STALLING_PROGRAM = f"""
import itertools, os, sys
from streamspot.archive import scheduler

scheduler.CHUNK_DURATION_S = {CHUNK_DURATION_S}
save_result = scheduler.CheckpointStore.save_result
checkpoint_numbers = itertools.count(1)

def save_and_stall(*arguments):
    save_result(*arguments)
    if "STALL" in os.environ and next(checkpoint_numbers) == 2:
        print("stalled", file=sys.stderr, flush=True)
        input()

scheduler.CheckpointStore.save_result = save_and_stall
import streamspot.__main__
"""


def build_scan_command(settings, *paths):
    options = ("--keywords", settings.keywords, "--jobs", "2", "--format", "jsonl")
    return [sys.executable, "-c", STALLING_PROGRAM, "scan", *paths, *options]


def start_stalling_scan(command):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    return run_process(command, env=os.environ | {"STALL": ""}, **pipes)


def test_effort_rejects_zero_jobs():
    with pytest.raises(SettingsError, match="jobs must be at least 1"):
        Effort(0)


def test_threads_agree_with_one_pass_and_report_full_progress(
    long_scene_path, scene_path, settings
):
    paths = [long_scene_path, scene_path]
    fractions = []
    effort = Effort(3, progress=lambda processed, total: fractions.append(processed / total))
    with ThreadPoolExecutor(1) as executor:  # a scan does not fork if another thread is running
        results = executor.submit(scan_paths, paths, settings, effort).result()
    expected = [hit for path in paths for hit in scan_in_one_pass(path, settings)]
    assert_scans_agree(flatten_hits(results), expected)
    assert len(fractions) == 5
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_resumed_scan_processes_only_missing_and_changed_chunks(
    long_scene_path, scene_path, settings, processed_chunks, interrupt_after_three_chunks
):
    paths = [scene_path, long_scene_path]
    with pytest.raises(KeyboardInterrupt):
        scan_paths(paths, settings, Effort(1, progress=interrupt_after_three_chunks))
    write_wav(scene_path, demo.generate_scene()[RATE_HZ:])

    resumed_hits = flatten_hits(scan_paths(paths, settings))
    assert [chunk.start_s for chunk in processed_chunks[3:]] == [0, 80, 120]
    assert_scans_agree(resumed_hits, flatten_hits(scan_paths(paths, settings)))
    assert len(processed_chunks) == 11
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.sqlite3*"))


def test_checkpoints_are_not_reused_with_other_settings(long_scene_path, settings):
    results = scan_archive(Archive([long_scene_path], settings), Effort(1))
    next(results)
    results.close()
    assert demo.WORD not in get_labels(flatten_hits(scan_paths([long_scene_path], Settings())))


def test_killed_scan_leaves_no_worker_and_resumes(long_scene_path, settings):
    command = build_scan_command(settings, long_scene_path)
    with start_stalling_scan(command) as process:
        assert process.stderr.readline() == b"stalled\n"
        assert len(list_descendants(process.pid)) == 2
        process.send_signal(signal.SIGKILL)
        assert process.stderr.read() == b""  # the pipe closes when the last worker has exited

    resumed = subprocess.run(command, capture_output=True, text=True)
    assert "chunks reused: 2" in resumed.stderr
    hits = [Hit(**fields) for fields in parse_json_lines(resumed)]
    assert_scans_agree(hits, scan_in_one_pass(long_scene_path, settings))
    assert [hit.seq for hit in hits] == list(range(1, len(hits) + 1))


def test_killed_worker_process_gives_one_error_line(tmp_path, long_scene_path, settings):
    # There are more chunks than the queue holds, so some are submitted after the worker has died.
    paths = [long_scene_path.copy(tmp_path / f"{number}.wav") for number in range(5)]
    with start_stalling_scan(build_scan_command(settings, *paths)) as process:
        assert process.stderr.readline() == b"stalled\n"
        os.kill(list_descendants(process.pid)[0], signal.SIGKILL)
        _, stderr = process.communicate(b"\n", timeout=120)
    assert process.returncode == 1
    assert stderr == b"streamspot: a worker process died: run the command again to resume\n"
