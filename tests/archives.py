"""Test data and helpers for scans and indexes of recordings."""

import functools
import os

import numpy as np
from support import assert_same_hits, mix_scene

from streamspot import Archive, Effort, Spotter, scan, scan_archive
from streamspot.audio import synthesis

CHUNK_DURATION_S = 45  # the long scene then has chunk boundaries at 40, 80 and 120 s
WORD_STARTS_S = (3, 39.6, 60, 79.1, 80.9, 110, 150, 168.5)
UNUSUAL_FILE_NAMES = [
    "a b.wav",
    "12:30:00.wav",
    'it\'s "so".wav',
    "-dash.wav",
    "звук.wav",
    "=1+1.wav",
    "<b>.wav",
    "a%02d.wav",
    "two\nlines.wav",
    "u:p@x.wav",
    "long" * 60 + ".wav",
    os.fsdecode(b"caf\xe9.wav"),
]
AAC_OPTIONS = ("-c:a", "aac", "-aac_coder", "fast")
OPUS_OPTIONS = ("-c:a", "libopus", "-compression_level", 0)


@functools.cache
def mix_long_scene():
    """Return 170 s with words on, before and after chunk boundaries, and a siren across one."""
    rng = np.random.default_rng(0)
    word = synthesis.generate_speech("mariina", pitch_hz=130, phone_s=0.115)
    words = [(start_s, word) for start_s in WORD_STARTS_S]
    sirens = [
        (start_s, synthesis.generate_siren(duration_s, rng, period_s=2.5))
        for start_s, duration_s in ((20, 4), (115, 12))
    ]
    return mix_scene(170, *words, *sirens)


def scan_paths(paths, settings, effort=None, **archive_options):
    return list(scan_archive(Archive(paths, settings, **archive_options), effort or Effort(1)))


def scan_in_one_pass(path, settings):
    return list(scan(path, Spotter.from_settings(settings)))


def flatten_hits(results):
    return [hit for _, hits in results for hit in hits]


def assert_scans_agree(actual, expected):
    """Compare all hits, including `loud_noise`, which depends on the oldest audio."""
    assert_same_hits(actual, expected, score_tolerance=0.02, time_tolerance_s=0.1)
    assert [hit.stream for hit in actual] == [hit.stream for hit in expected]


def update_index(index, *paths, **archive_options):
    """Return the numbers of indexed, unchanged and removed recordings, and of errors."""
    summary = index.update(Archive(paths, **archive_options), Effort(1))
    return (
        summary.indexed_count,
        summary.unchanged_count,
        summary.removed_count,
        len(summary.errors),
    )


def read_embeddings(index, kind):
    """Return the stored values of all recordings as one flat integer array."""
    content = b"".join(
        chunk_content
        for recording_id, _ in index.iter_recordings()
        for chunk_content in index.iter_embeddings(recording_id, kind)
    )
    return np.frombuffer(content, np.int8).astype(int)
