"""Helpers that several test files share."""

import contextlib
import csv
import json
import shutil
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies
from scipy.io import wavfile

from streamspot import Hit, Status, read_audio
from streamspot.audio import synthesis
from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import Source
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.settings import StreamSettings

ROOT = Path(__file__).resolve().parents[1]
PAPER = ROOT / "configs" / "paper.toml"
COMMAND = [sys.executable, "-m", "streamspot"]
DOG = "esc50/dog/5-203128-B.opus"
GLASS = "esc50/glass_breaking/5-260434-A.opus"
SIREN = "esc50/siren/5-160551-A.opus"

# Split points of a signal, as fractions of its length. Equal fractions give empty blocks.
split_fractions = strategies.lists(strategies.floats(0, 1), max_size=12)
seeds = strategies.integers(0, 2**32 - 1)


def split_blocks(items, fractions):
    return np.split(items, sorted(round(fraction * len(items)) for fraction in fractions))


class Corpus:
    """The recordings listed in `root/manifest.csv`."""

    def __init__(self, root):
        self.root = root
        with (root / "manifest.csv").open(encoding="utf-8") as file:
            self.rows = list(csv.DictReader(file))

    def list_paths(self, name, label=None, split="test"):
        return [
            self.root / row["path"]
            for row in self.rows
            if (row["set"], row["split"]) == (name, split) and label in (None, row["label"])
        ]

    def read_audio(self, path):
        return read_audio(self.root / path)


def mix_scene(duration_s, *sounds):
    """Mix (start_s, samples) pairs over the noise of a quiet room."""
    noise = synthesis.generate_noise(duration_s, np.random.default_rng(0), slope=1)
    samples = noise * np.float32(0.003)
    for start_s, sound in sounds:
        samples[to_samples(start_s) :][: len(sound)] += synthesis.normalize_peak(sound) * 0.4
    return samples


def generate_beeps(pitch_hz):
    """Return one second with four beeps."""
    tone = synthesis.generate_tone(np.full(16_000, float(pitch_hz)), [1])
    return tone * (np.arange(16_000) % 4000 < 2000)


def write_wav(path, samples, rate_hz=RATE_HZ):
    wavfile.write(path, rate_hz, np.round(np.clip(samples, -1, 1) * 32767).astype(np.int16))
    return path


def exclude_loud_noise(hits):
    """Drop `loud_noise`, which most sounds in a quiet scene also trigger. Hits may be dicts."""
    return [
        hit
        for hit in hits
        if (hit["label"] if isinstance(hit, dict) else hit.label) != "loud_noise"
    ]


def detect(spotter, samples, block_samples=None):
    """Return the result of `detect_all` without `loud_noise`."""
    return exclude_loud_noise(detect_all(spotter, samples, block_samples))


def detect_all(spotter, samples, block_samples=None):
    """Push `samples` in blocks, flush, and return the finished hits ordered by start."""
    block_samples = block_samples or max(len(samples), 1)
    hits = []
    for offset in range(0, len(samples), block_samples):
        hits += spotter.push(samples[offset : offset + block_samples])
    hits += spotter.flush()
    return sorted((hit for hit in hits if not hit.ongoing), key=lambda hit: (hit.start, hit.label))


def get_labels(hits):
    return [hit.label for hit in hits]


def assert_same_hits(actual, expected, *, score_tolerance=0.001, time_tolerance_s=0, shift_s=0):
    """Assert that two non-empty lists of hits agree in kind, label, times and score.

    The defaults are for identical samples, where only float32 rounding may change a score. A
    caller whose samples differ states its tolerances. `shift_s` is added to the actual times.
    """
    assert expected
    assert [(hit.kind, hit.label) for hit in actual] == [(hit.kind, hit.label) for hit in expected]
    for actual_hit, expected_hit in zip(actual, expected, strict=True):
        actual_times = (actual_hit.start + shift_s, actual_hit.end + shift_s)
        expected_times = (expected_hit.start, expected_hit.end)
        assert actual_times == pytest.approx(expected_times, abs=time_tolerance_s + 1e-9)
        assert actual_hit.score == pytest.approx(expected_hit.score, abs=score_tolerance)


def create_hit(**fields):
    defaults = {"kind": "keyword", "label": "help", "score": 0.93}
    return Hit(**defaults | {"start": 1, "end": 2, "peak": 1.5} | fields)


def create_status(**fields):
    defaults = {"stream": "gate", "state": "up", "audio_s": 1.0, "level_dbfs": -40.0}
    return Status(time=datetime(2027, 1, 4, tzinfo=UTC), **defaults | fields)


class ScriptedSource(Source):
    """Plays a list of steps: yields arrays at once, sleeps for floats and raises exceptions."""

    def __init__(self, *steps):
        super().__init__("script", StreamSettings())
        self._steps = steps

    def blocks(self):
        for step in self._steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, float):
                time.sleep(step)
            else:
                for offset in range(0, len(step), 1600):
                    yield Block(step[offset : offset + 1600])


def require_programs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def run_ffmpeg(*arguments):
    """Run ffmpeg and return its last argument, which is the output path."""
    require_programs("ffmpeg")
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True)
    return arguments[-1]


def run_command(*arguments, **options):
    """Run `streamspot` in a new process, and return its `CompletedProcess`."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 180} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], check=False, **options)


def parse_json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_refused(result, *phrases):
    """Assert that a command failed with no output and one error line that has every phrase."""
    assert result.returncode != 0
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr


@contextlib.contextmanager
def run_process(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition was false for {timeout_s} s"
        time.sleep(0.05)
