"""Benchmarks the latency of detection, false alarms, and the effect of codecs."""

import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
from support import COMMAND

from streamspot import Hit, KeywordFolder, Spotter, Subscriber, read_audio
from streamspot.audio import synthesis
from streamspot.audio.augmentation import apply_codec
from streamspot.audio.units import RATE_HZ, compute_envelope_dbfs
from streamspot.util.arrays import Float32Array
from tools.benchmarks.context import BenchmarkContext, list_test_paths, read_concatenated
from tools.benchmarks.measurement import print_latencies
from tools.training.corpus import (
    ALERT_LABELS,
    CORPUS_DIRECTORY,
    LABEL_ALIASES,
    list_training_rows,
    read_table,
)

_ALL_ALERTS = "all alert labels"


def measure_keyword_latency(context: BenchmarkContext) -> None:
    """Measure the time from a word's end, as the corpus gives it, to a subscriber."""
    rows = [row for row in read_table("manifest.csv") if row["set"] == "wake"][10::25]
    clips = [read_audio(CORPUS_DIRECTORY / row["path"]) for row in rows]
    clip_starts_s = np.cumsum([0, *map(len, clips[:-1])]) / RATE_HZ
    word_ends_s = clip_starts_s + [float(row["end"]) for row in rows]
    endpoint = f"ipc://{context.temporary_directory}/hits"
    command = [*COMMAND, "listen", context.write_wav("words.wav", clips)]
    command += ["--keywords", context.enroll_wake_words(), "--publish", endpoint]
    latencies_s = []
    with Subscriber(endpoint) as subscriber, subprocess.Popen(command, stdout=subprocess.DEVNULL):
        while isinstance(message := subscriber.receive(), Hit) or message.state != "ended":
            if message.kind == "keyword":
                arrival_s = message.start + (datetime.now(UTC) - message.time).total_seconds()
                clip_index = np.searchsorted(clip_starts_s, message.peak) - 1
                latencies_s.append(arrival_s - word_ends_s[clip_index])
    print_latencies("keyword", latencies_s)


def count_false_alarms(context: BenchmarkContext) -> None:
    """List the hits in read speech and in held-out music."""
    spotter = Spotter(KeywordFolder(context.enroll_wake_words()))
    music_paths = [
        CORPUS_DIRECTORY / row.path
        for row in list_training_rows()
        if row.is_held_out and row.label == "music"
    ]
    for name, paths in (("speech", list_test_paths("speech")), ("music", music_paths)):
        samples = read_concatenated(paths)
        labels = [hit.label for hit in spotter.push(samples) + spotter.flush() if not hit.ongoing]
        print(f"{len(samples) / RATE_HZ / 60:.0f} minutes of {name}: {labels}")


def count_quiet_hits(context: BenchmarkContext) -> None:
    """List the hits in one hour each of silence, hiss and hum."""
    rng = np.random.default_rng(0)
    spotter = Spotter(KeywordFolder(context.enroll_wake_words()))

    def print_hits(name: str, minutes: Iterable[Float32Array]) -> None:
        hits = [hit for samples in minutes for hit in spotter.push(samples)] + spotter.flush()
        print(f"one hour of {name}: {[hit.label for hit in hits]}")

    print_hits("silence", [np.zeros(60 * RATE_HZ, np.float32)] * 60)
    print_hits("hiss", (synthesis.generate_noise(60, rng, slope=0) / 300 for _ in range(60)))
    print_hits("hum", [synthesis.generate_hum(60, rng) / 30] * 60)


def compare_codecs(_: BenchmarkContext) -> None:
    """Count the events in the street recordings that are still detected after a codec."""
    spotter = Spotter(loud_noise=False)
    original_clips = [read_audio(path) / 2 for path in list_test_paths("urban")]

    def detect_events(clips: Iterable[Float32Array]) -> set[tuple[int, str]]:
        return {
            (index, hit.label)
            for index, clip in enumerate(clips)
            for hit in spotter.push(clip) + spotter.flush()
        }

    original = detect_events(original_clips)
    for codec in ("g711", "aac"):
        encoded = detect_events(apply_codec(clip, codec) for clip in original_clips)
        kept_count = len(original & encoded)
        print(f"{codec}: {kept_count} of {len(original)} kept, {len(encoded - original)} added")


def measure_onset_latency(_: BenchmarkContext) -> None:
    """Measure the time from a clip's first loud moment to its onset hit, in the library.

    The blocks last 0.1 s, and have faint noise added. If only a later sound of the clip is
    detected, the time is measured from the start of that hit.
    """
    spotter = Spotter()
    rng = np.random.default_rng(0)
    block_samples = RATE_HZ // 10
    latencies_s = defaultdict(list)
    clip_counts = Counter()
    for row in read_table("manifest.csv"):
        label = LABEL_ALIASES.get(row["label"], row["label"])
        if row["split"] != "test" or row["set"] == "esc10" or label not in ALERT_LABELS:
            continue
        sound = synthesis.normalize_peak(read_audio(CORPUS_DIRECTORY / row["path"])[: 5 * RATE_HZ])
        clip = np.pad(sound, (3 * RATE_HZ, RATE_HZ))
        levels_dbfs = compute_envelope_dbfs(clip, RATE_HZ // 100)
        first_loud_s = np.argmax(levels_dbfs > levels_dbfs.max() - 10) / 100
        samples = clip / 2 + synthesis.generate_noise(10, rng, slope=1)[: len(clip)] / 300
        pending_labels = {label, "loud_noise"}
        clip_counts.update([*pending_labels, _ALL_ALERTS])
        for offset in range(0, len(samples), block_samples):
            for hit in spotter.push(samples[offset : offset + block_samples]):
                if hit.ongoing and hit.label in pending_labels:
                    pending_labels.remove(hit.label)
                    latencies_s[hit.label].append(spotter.audio_s - max(first_loud_s, hit.start))
        spotter.reset()
    latencies_s[_ALL_ALERTS] = [
        value for label, values in latencies_s.items() if label != "loud_noise" for value in values
    ]
    for label, values in latencies_s.items():
        fast_count = sum(value <= 1 for value in values)
        print_latencies(f"{label}, of {clip_counts[label]}; {fast_count} within 1 s", values)


BENCHMARKS = {
    "latency": measure_keyword_latency,
    "onsets": measure_onset_latency,
    "false_alarms": count_false_alarms,
    "quiet": count_quiet_hits,
    "codecs": compare_codecs,
}
