"""Calibration trials: keywords, a stream of held-out speech, and the true word times."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from streamspot.audio.synthesis import normalize_peak
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.keywords.takes import Take
from streamspot.keywords.voices import synthesize_takes
from streamspot.util.arrays import Float32Array
from tools.training.corpus import list_training_rows
from tools.training.speech import TimedWord, Utterance, load_recorded_speech, simulate_room

type WordSegments = dict[str, list[Float32Array]]

_WORD_COUNT = 160
_PHRASE_COUNT = 50
_OCCURRENCES_PER_PHRASE = 3
_EXAMPLE_COUNTS = (1, 3, 5, 0, 1, 3, 5, 10)  # 0 stands for a typed keyword


@dataclass(frozen=True)
class Trials:
    takes: dict[str, list[Take]]  # by keyword name
    blocks: list[Float32Array]  # the stream
    occurrences: list[TimedWord]  # with times in the whole stream

    @property
    def hours(self) -> float:
        return sum(map(len, self.blocks)) / RATE_HZ / 3600


def _extract_words(utterances: list[Utterance]) -> WordSegments:
    segments = defaultdict(list)
    for utterance in utterances:
        for word, start_s, end_s in utterance.words:
            if end_s - start_s >= 0.3 and len(word) >= 4:
                segments[word].append(utterance.samples[to_samples(start_s) : to_samples(end_s)])
    for word_segments in segments.values():
        np.random.default_rng(0).shuffle(word_segments)
    return segments


def _splice_phrase(phrase: str, segments: WordSegments, variant: int) -> Float32Array:
    """Join single words, because the recorded speech repeats few long phrases."""
    words = [segments[word][variant % len(segments[word])] for word in phrase.split()]
    return np.concatenate([normalize_peak(word) / 2 for word in words])


def _create_takes(name: str, count: int, segments: WordSegments) -> list[Take]:
    if not count and name.startswith("ar:"):  # only English words can be typed
        count = 5
    if not count:
        return synthesize_takes(name, "en")
    available_count = max(len(segments[word]) for word in name.split())
    clips = [_splice_phrase(name, segments, index) for index in range(min(count, available_count))]
    return [Take(samples, 0, len(samples) / RATE_HZ, name) for samples in clips]


def create_trials() -> Trials:
    rng = np.random.default_rng(3)
    utterances = load_recorded_speech()
    held_out = [utterance for utterance in utterances if utterance.is_held_out and utterance.words]
    training = [utterance for utterance in utterances if not utterance.is_held_out]
    training_words = _extract_words(training)
    held_out_words = _extract_words(held_out)
    common = sorted(word for word in held_out_words if len(training_words[word]) >= 3)
    weights = np.array(
        [min(len(word), 9) ** 3 * len(held_out_words[word]) for word in common], float
    )
    sample_size = _WORD_COUNT + 2 * _PHRASE_COUNT
    sampled = rng.choice(common, sample_size, replace=False, p=weights / weights.sum()).tolist()
    words = sampled[:_WORD_COUNT]
    english = [word for word in sampled[_WORD_COUNT:] if word.isalpha()]
    phrases = [" ".join(pair) for pair in zip(english[::2], english[1::2], strict=False)]
    takes = {
        name: _create_takes(name, count, training_words)
        for name, count in zip(words + phrases, itertools.cycle(_EXAMPLE_COUNTS))
    }

    clips = [(utterance.samples, utterance.words) for utterance in held_out]
    # The Arabic recordings already are isolated words.
    isolated = [(word, 0) for word in words if not word.startswith("ar:")]
    for phrase, variant in (*isolated, *itertools.product(phrases, range(_OCCURRENCES_PER_PHRASE))):
        samples = _splice_phrase(phrase, held_out_words, variant)
        clips.append((np.pad(samples, RATE_HZ // 2), [(phrase, 0.5, 0.5 + len(samples) / RATE_HZ)]))
    sound_rows = [
        row for row in list_training_rows() if row.is_held_out and row.set in ("esc50", "everyday")
    ]
    clips += [(row.read_audio(), []) for row in sound_rows[::5] if row.label != "speech"]
    backgrounds = [row.read_audio() for row in sound_rows if row.is_steady]

    blocks = []
    occurrences = []
    offset_s = 0.0
    for is_noisy in (False, True):
        for index in rng.permutation(len(clips)):
            samples, timed_words = clips[index]
            if is_noisy:
                blocks.append(simulate_room(samples, backgrounds, rng))
            else:
                blocks.append(normalize_peak(samples) / 3)
            for word, start_s, end_s in timed_words:
                occurrences.append((word, offset_s + start_s, offset_s + end_s))
            offset_s += len(samples) / RATE_HZ
    return Trials(takes, blocks, occurrences)
