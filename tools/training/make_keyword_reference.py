"""Make the keyword reference: the verifier's projection, and 20 minutes of encoded speech.

Run it after train_keyword_encoder. The verifier's weights must be installed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.keywords.dtw import normalize_rows
from streamspot.keywords.encoder import FRAME_S, encode_samples
from streamspot.keywords.template import REFERENCE_FILE, REFERENCE_FORMAT
from streamspot.keywords.verifier import MARGIN_S, compute_whisper_frames, extract_window
from streamspot.util.arrays import Float32Array
from tools.training.corpus import list_training_rows
from tools.training.discriminants import SpokenWord, fit_projection, pair_takes
from tools.training.speech import (
    Utterance,
    load_recorded_speech,
    simulate_room,
    synthesize_utterances,
)

VERIFIER_FEATURE_COUNT = 80
SPEECH_S = 1200
_SEGMENT_S = 1.6
_TAKES_PER_WORD = 6


def encode_recurring_words(
    utterances: list[Utterance], backgrounds: list[Float32Array], rng: Generator
) -> Iterator[SpokenWord]:
    """Yield words of several speakers, as the verifier gets them: short, often noisy windows."""
    occurrences_by_word = defaultdict(list)
    for utterance in utterances:
        for word, start_s, end_s in utterance.words:
            if end_s - start_s >= 0.3:
                occurrences_by_word[word].append((utterance, start_s, end_s))
    margin_samples = to_samples(MARGIN_S)
    margin_frames = round(MARGIN_S / FRAME_S)
    for word, occurrences in occurrences_by_word.items():
        if len({utterance.speaker for utterance, _, _ in occurrences}) < 2:
            continue
        take_count = _TAKES_PER_WORD * (3 if word.startswith("ar:") else 1)
        for index in rng.permutation(len(occurrences))[:take_count]:
            utterance, start_s, end_s = occurrences[index]
            duration_s = end_s - start_s
            window = extract_window(utterance.samples, start_s, end_s)
            if rng.random() < 0.3:  # with silent margins, as a tightly trimmed example has
                window = extract_window(window[margin_samples:-margin_samples], 0, duration_s)
            if rng.random() < 0.5:
                window = simulate_room(window, backgrounds, rng)
            frames = compute_whisper_frames(window)[margin_frames:][: round(duration_s / FRAME_S)]
            yield word, utterance.speaker, frames.astype(np.float16)


def _get_max_uses(word: str) -> int:
    if len(word) > 4:
        return 1
    return 2 if len(word) == 4 else 999


def select_segments(utterances: list[Utterance], rng: Generator) -> list[Float32Array]:
    """Return segments in which no long word repeats, so no keyword dominates the near misses."""
    segments: list[Float32Array] = []
    use_counts: Counter[str] = Counter()
    word_starts = [
        (utterance, start_s)
        for utterance in utterances
        if utterance.origin == "recorded"
        for _, start_s, _ in utterance.words
    ]
    for index in rng.permutation(len(word_starts)):
        utterance, start_s = word_starts[index]
        end_s = start_s + _SEGMENT_S
        words = [
            word
            for word, word_start_s, word_end_s in utterance.words
            if word_end_s > start_s and word_start_s < end_s
        ]
        segment = utterance.samples[to_samples(start_s) : to_samples(end_s)]
        is_new = all(use_counts[word] < _get_max_uses(word) for word in words)
        if is_new and len(segment) == to_samples(_SEGMENT_S):
            use_counts.update(words)
            segments.append(segment)
        if len(segments) * _SEGMENT_S >= SPEECH_S:
            break
    return segments


def quantize_frames(unit_frames: Float32Array) -> np.ndarray:
    """Scale each frame to the full int8 range. Loading restores its unit length."""
    peaks = np.abs(unit_frames).max(axis=1, keepdims=True)
    return np.round(127 * unit_frames / peaks).astype(np.int8)


def main() -> None:
    rng = np.random.default_rng(0)
    recorded = load_recorded_speech()
    utterances = recorded + synthesize_utterances(recorded, count=600)
    utterances = [utterance for utterance in utterances if not utterance.is_held_out]
    backgrounds = [
        row.read_audio() for row in list_training_rows() if row.is_steady and not row.is_held_out
    ]
    pairs = pair_takes(encode_recurring_words(utterances, backgrounds, rng))
    mean, projection = fit_projection(pairs, VERIFIER_FEATURE_COUNT)
    segments = [
        simulate_room(segment, backgrounds, rng) if index % 3 == 0 else segment
        for index, segment in enumerate(select_segments(utterances, rng))
    ]
    whisper_frames = np.concatenate([compute_whisper_frames(segment) for segment in segments])
    samples = np.concatenate([segment / np.abs(segment).max() / 2 for segment in segments])
    arrays = {
        "mean": mean,
        "projection": projection,
        "encoder_frames": quantize_frames(encode_samples(samples)),
        "verifier_frames": quantize_frames(normalize_rows((whisper_frames - mean) @ projection)),
    }
    REFERENCE_FORMAT.save(REFERENCE_FILE, "LibriSpeech, CC BY 4.0", arrays)
    print(f"{len(pairs)} pairs; {len(samples) / RATE_HZ:.0f} s of speech")


if __name__ == "__main__":
    main()
