"""Benchmarks the speed of the library and of the commands."""

import numpy as np

from streamspot import Spotter
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.util.arrays import Float32Array
from tools.benchmarks.context import (
    WAKE_WORDS,
    BenchmarkContext,
    enroll_corpus_words,
    list_take_paths,
    list_test_paths,
    read_concatenated,
)
from tools.benchmarks.measurement import JSONL_OPTION, measure_command, measure_cpu_s

_DURATION_S = 300


def _push_blocks(spotter: Spotter, samples: Float32Array, block_s: float) -> None:
    block_samples = to_samples(block_s)
    for offset in range(0, len(samples), block_samples):
        spotter.push(samples[offset : offset + block_samples])
    spotter.flush()


def measure_library(context: BenchmarkContext) -> None:
    """Time `Spotter.push` on silence, speech and street noise, with up to 100 keywords."""
    sample_count = _DURATION_S * RATE_HZ
    signals = {
        "silence": np.zeros(sample_count, np.float32),
        "speech": read_concatenated(list_test_paths("speech")[1::12])[:sample_count],
        "street": read_concatenated(list_test_paths("urban")[1::6])[:sample_count],
    }
    keywords = enroll_corpus_words(100)
    for keyword_count in (0, 1, 10, 100):
        spotter = Spotter(keywords[:keyword_count])
        spotter.warm_up()
        for block_s in (10, 0.08):
            speeds = []
            for name, samples in signals.items():
                cpu_s = measure_cpu_s(_push_blocks, spotter, samples, block_s)
                speeds.append(
                    f"{name} {context.format_speed(_DURATION_S, cpu_s, live=block_s < 1)}"
                )
            print(f"{keyword_count} keywords, blocks of {block_s} s:", ", ".join(speeds))


def measure_commands(context: BenchmarkContext) -> None:
    """Time each command on a small input, and `scan` on a long one."""
    speech = read_concatenated(list_test_paths("speech")[:3])
    clip_path = context.write_wav("clip.wav", [speech[: 10 * RATE_HZ]])
    dataset_path = context.temporary_directory / "classes"
    for label in ("cat", "rooster", "chainsaw", "toilet_flush"):
        (dataset_path / label).mkdir(parents=True)
        for path in list_test_paths("esc50", label):
            (dataset_path / label / path.name).symlink_to(path)
    enroll_options = "--keywords", context.temporary_directory / "new", "--replace"
    commands = {
        "--help": ["--help"],
        "scan of 10 s, no keywords": ["scan", clip_path, "--keywords", dataset_path],
        "scan of 10 s, four keywords": [
            "scan",
            clip_path,
            "--keywords",
            context.enroll_wake_words(),
        ],
        "classify of 10 s": ["classify", clip_path],
        "enroll from five takes": ["enroll", "a", *list_take_paths(WAKE_WORDS[0]), *enroll_options],
        "enroll from text": ["enroll", "b", "--text", "open the gate", *enroll_options],
        "train on 32 clips": ["train", dataset_path, "--output", context.temporary_directory / "m"],
        "similar among 32 clips": ["similar", clip_path, dataset_path],
    }
    for name, arguments in commands.items():
        result = min(measure_command(*arguments) for _ in range(2))
        print(
            f"{name}: {result.cpu_s:.2f} CPU s, {result.wall_s:.2f} s, "
            f"{result.peak_megabytes:.0f} MB"
        )
    paths = context.write_hour_files(context.hours)
    for verifier in (True, False):
        keywords = context.enroll_wake_words(verifier=verifier)
        result = measure_command("scan", *paths, "--keywords", keywords, "--jobs", 1, *JSONL_OPTION)
        speed = context.format_speed(context.hours * 3600, result.cpu_s)
        print(f"scan of {context.hours} h, {keywords.name}: {speed}")


BENCHMARKS = {"library": measure_library, "commands": measure_commands}
