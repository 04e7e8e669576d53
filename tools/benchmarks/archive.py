"""Benchmarks archives: CPU time, index size, memory, and the gain from a second core."""

from pathlib import Path

from streamspot import ArchiveIndex, KeywordFolder, enroll, search_word
from streamspot.audio.units import RATE_HZ
from tools.benchmarks.context import (
    WAKE_WORDS,
    BenchmarkContext,
    generate_hour,
    list_take_paths,
    list_test_paths,
)
from tools.benchmarks.measurement import JSONL_OPTION, measure_command, measure_cpu_s


def _reset_index(context: BenchmarkContext) -> Path:
    """Delete any earlier index, and return its path."""
    for path in context.temporary_directory.glob("index.sqlite3*"):
        path.unlink()
    return context.temporary_directory / "index.sqlite3"


def _is_same_hit(first: dict, second: dict) -> bool:
    has_same_names = (first["stream"], first["label"]) == (second["stream"], second["label"])
    return has_same_names and abs(first["start"] - second["start"]) <= 0.1


def measure_search(context: BenchmarkContext) -> None:
    """Time `index` and `search` on a long input, and compare the hits with those of `scan`."""
    paths = context.write_hour_files(context.hours)
    index_path = _reset_index(context)
    search_options = "--index", index_path, *JSONL_OPTION

    def print_speed(name: str, cpu_s: float) -> None:
        print(f"{name}: {cpu_s:.1f} CPU s, {context.format_speed(context.hours * 3600, cpu_s)}")

    print_speed("index", measure_command("index", *paths, "--index", index_path, "--jobs", 1).cpu_s)
    print(f"index: {index_path.stat().st_size / 1e6 / context.hours:.2f} MB per hour")
    result = measure_command("search", "--like", list_test_paths("urban")[0], *search_options)
    print_speed("search --like", result.cpu_s)
    for verifier in (False, True):
        directory = context.enroll_wake_words(verifier=verifier)
        scan = measure_command("scan", *paths, "--keywords", directory, "--jobs", 1, *JSONL_OPTION)
        print_speed(f"scan, events and four words, {directory.name}", scan.cpu_s)
        for word in WAKE_WORDS:
            result = measure_command("search", word, "--keywords", directory, *search_options)
            search_hits = result.hits
            scan_hits = [hit for hit in scan.hits if hit["label"] == word]
            common_count = sum(
                any(_is_same_hit(scan_hit, hit) for hit in search_hits) for scan_hit in scan_hits
            )
            print_speed(f"search {word}, {directory.name}", result.cpu_s)
            print(
                f"    hits: search {len(search_hits)}, scan {len(scan_hits)}, both {common_count}"
            )
        keywords = list(KeywordFolder(directory))
        with ArchiveIndex(index_path) as index:
            search_word(index, keywords[0])  # compiles the kernels
            total_cpu_s = sum(measure_cpu_s(search_word, index, keyword) for keyword in keywords)
        print_speed("search without start-up", total_cpu_s / len(keywords))


def measure_memory(context: BenchmarkContext) -> None:
    """Measure the memory of `scan`, `index` and `search` on an hour, a day and 10,000 files."""
    keywords = KeywordFolder(context.temporary_directory / "jarvis")
    keywords.save(enroll("jarvis", list_take_paths("jarvis"), verifier=False))
    samples = generate_hour(0)
    for number in range(10_000):
        offset = number * RATE_HZ // 3
        context.write_wav(f"short/{number:05}.wav", [samples[offset : offset + 2 * RATE_HZ]])
    inputs = {
        "one file of an hour": context.write_hour_files(1)[0],
        "10,000 files of 2 s": context.audio_directory / "short",
        "one file of 24 hours": context.write_wav("day.wav", [samples] * 24),
    }
    for name, path in inputs.items():
        index_option = "--index", _reset_index(context)
        for command, *arguments in (
            ("scan", path, "--keywords", keywords.path, "--jobs", 1, *JSONL_OPTION),
            ("index", path, *index_option, "--jobs", 1),
            ("search", "jarvis", "--keywords", keywords.path, *index_option, *JSONL_OPTION),
        ):
            result = measure_command(command, *arguments)
            print(
                f"{command}, {name}: peak {result.peak_megabytes:.0f} MB, {result.cpu_s:.0f} CPU s"
            )


def measure_parallel_scan(context: BenchmarkContext) -> None:
    """Scan one long file with one job and with two."""
    path = context.write_wav(f"{context.hours}-hours.wav", map(generate_hour, range(context.hours)))
    arguments = "scan", path, "--keywords", context.enroll_wake_words(), *JSONL_OPTION
    measure_command(*arguments, "--to", 60)  # compiles the kernels
    serial = measure_command(*arguments, "--jobs", 1)
    parallel = measure_command(*arguments, "--jobs", 2)
    has_same_hits = len(serial.hits) == len(parallel.hits) and all(
        map(_is_same_hit, serial.hits, parallel.hits, strict=True)
    )
    speedup = serial.wall_s / parallel.wall_s
    print(f"one job {serial.wall_s:.1f} s, two jobs {parallel.wall_s:.1f} s: {speedup:.2f}×")
    print(f"hits: {len(serial.hits)}, {'the same' if has_same_hits else 'NOT the same'}")


BENCHMARKS = {"search": measure_search, "memory": measure_memory, "cores": measure_parallel_scan}
