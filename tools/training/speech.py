"""The recorded, spliced and synthetic speech that keyword models train on, with word times."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from streamspot.audio.augmentation import augment, mix_background, to_narrowband
from streamspot.audio.synthesis import normalize_peak
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.keywords.voices import VARIANTS, synthesize_speech
from streamspot.util.arrays import Float32Array
from tools.training.corpus import Row, list_training_rows, read_table
from tools.training.parallel import map_in_processes

type TimedWord = tuple[str, float, float]  # text, start_s, end_s

_ENGLISH_ACCENTS = ("en-us", "en-us", "en-gb", "en-gb-x-rp", "en-gb-scotland", "en-029")
_LANGUAGES = (
    "de", "fr", "es", "it", "pt", "pl", "cs", "nl", "sv", "fi", "hu", "tr", "ro", "id", "sw", "cy",
    "lt", "sk", "hr", "mt",
)  # fmt: skip
_ONSETS = [*"bcdfghjklmnprstvzwxqy", "", "", "ch", "sh", "st", "tr", "kl", "sk", "pr", "ts"]
_RHYMES = [*"aeiouaeiouäöü", "ai", "au", "ei", "an", "en", "on", "ar", "er", "il", "us", "ek", "am"]


@dataclass(frozen=True, eq=False)
class Utterance:
    samples: Float32Array
    speaker: str
    words: list[TimedWord]
    is_held_out: bool = False  # only for validation and calibration
    origin: Literal["recorded", "spliced", "synthetic"] = "recorded"


@functools.cache
def _read_word_times() -> dict[str, list[TimedWord]]:
    times = defaultdict(list)
    for row in read_table("words.csv"):
        times[row["path"]].append((row["word"], float(row["start"]), float(row["end"])))
    return times


def load_recorded_speech() -> list[Utterance]:
    """Return the corpus's English and Arabic utterances. Arabic words have the prefix `ar:`."""
    times = _read_word_times()
    for row in read_table("manifest.csv"):
        if row["set"] == "arabic":
            times[row["path"]] = [(f"ar:{row['label']}", float(row["start"]), float(row["end"]))]
    rows = [row for row in list_training_rows() if row.set in ("speech", "arabic")]
    return [
        Utterance(samples, row.recording, times[row.path], row.is_held_out)
        for row, samples in zip(rows, map_in_processes(Row.read_audio, rows), strict=True)
    ]


def splice_utterance(utterance: Utterance, rng: Generator) -> Utterance:
    """Return unnamed pseudowords in a real voice: shuffled syllables, some of them reversed."""
    fade = np.linspace(0, 1, 240, dtype=np.float32)
    spans = np.array([span_s for _, *span_s in utterance.words]) * RATE_HZ
    probabilities = np.diff(spans)[:, 0] / np.diff(spans).sum()
    samples = np.zeros(len(utterance.samples) + 3 * RATE_HZ, np.float32)
    words = []
    offset = 1600
    while offset < len(utterance.samples):
        word_offset = offset
        direction = rng.choice([1, -1], p=[0.8, 0.2])
        indexes = rng.choice(len(spans), rng.integers(2, 5), p=probabilities)
        for first, last in spans[indexes].astype(int):
            length = min(last - first, to_samples(rng.uniform(0.12, 0.35)))
            start = rng.choice([first, last - length, rng.integers(first, last - length + 1)])
            syllable = utterance.samples[start : start + length][::direction].copy()
            if len(syllable) > 2 * len(fade):
                syllable[: len(fade)] *= fade
                syllable[-len(fade) :] *= fade[::-1]
                samples[offset : offset + len(syllable)] += syllable
                offset += len(syllable) - len(fade)
        if offset > word_offset:
            words.append(("", word_offset / RATE_HZ, offset / RATE_HZ))
        offset += rng.choice([0, 1]) * to_samples(rng.uniform(0.05, 0.3))
    samples = samples[: offset + 1600]
    samples += rng.standard_normal(len(samples), np.float32) * samples.std() / 300
    return Utterance(samples, utterance.speaker, words, origin="spliced")


def synthesize_utterances(recorded: list[Utterance], *, count: int) -> list[Utterance]:
    """Return lists of the recorded English words, and pseudowords in twenty other languages."""
    word_counts = Counter(
        word
        for utterance in recorded
        if not utterance.is_held_out
        for word, _, _ in utterance.words
        if word.isalpha()
    )
    words = sorted(word_counts)
    weights = np.sqrt([word_counts[word] for word in words])
    rng = np.random.default_rng(0)

    def synthesize_english() -> Utterance:
        phrases = [
            " ".join(rng.choice(words, rng.choice([1, 1, 2, 3]), p=weights / weights.sum()))
            for _ in range(8)
        ]
        return _synthesize_phrases(phrases, rng.choice(_ENGLISH_ACCENTS), rng)

    def generate_pseudoword() -> str:
        return "".join(rng.choice(_ONSETS) + rng.choice(_RHYMES) for _ in range(rng.integers(1, 4)))

    def synthesize_foreign() -> Utterance:
        phrases = [" ".join(generate_pseudoword() for _ in range(3)) for _ in range(5)]
        return _synthesize_phrases(phrases, rng.choice(_LANGUAGES), rng)

    return [synthesize_english() if index % 3 else synthesize_foreign() for index in range(count)]


def _synthesize_phrases(phrases: list[str], language: str, rng: Generator) -> Utterance:
    voice = f"{language}+{rng.choice(VARIANTS)}"
    words_per_minute = int(rng.integers(130, 190))
    pitch = int(rng.integers(25, 75))
    segments = []
    words = []
    offset_s = 0.0
    for phrase in phrases:
        samples = synthesize_speech(
            phrase, voice=voice, words_per_minute=words_per_minute, pitch=pitch
        )
        words.append((phrase, offset_s + 0.2, offset_s + 0.2 + len(samples) / RATE_HZ))
        segments.append(np.pad(samples, (to_samples(0.2), to_samples(0.05))))
        offset_s += len(segments[-1]) / RATE_HZ
    return Utterance(normalize_peak(np.concatenate(segments)), voice, words, origin="synthetic")


def simulate_room(
    samples: Float32Array, backgrounds: list[Float32Array], rng: Generator
) -> Float32Array:
    """Add reverberation, noise and sometimes a camera's bandwidth limit. Times are unchanged."""
    augmented = augment(samples, rng)[: len(samples)]
    background = backgrounds[rng.integers(len(backgrounds))]
    background = np.roll(background, rng.integers(len(background)))
    mixture = mix_background(augmented, background, below_db=rng.uniform(8, 25))
    if rng.random() < 0.3:
        mixture = np.resize(to_narrowband(mixture), len(samples))
    return mixture / 2
