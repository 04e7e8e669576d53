"""The projection of Whisper's frames that discriminates words but not speakers.

Takes of one word by different speakers are aligned by DTW. Linear discriminant analysis then keeps
the directions in which aligned frames differ least, relative to the variance of all frames.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.linalg import eigh

from streamspot.keywords.dtw import align_query, normalize_rows
from streamspot.util.arrays import Float32Array

type SpokenWord = tuple[str, str, Float32Array]  # the word, its speaker, its frames
type TakePair = tuple[Float32Array, Float32Array]

_MAX_TAKES_PER_WORD = 12
_SHRINKAGE = 0.05


def pair_takes(words: Iterable[SpokenWord]) -> list[TakePair]:
    """Return random pairs of takes of the same word by different speakers."""
    rng = np.random.default_rng(0)
    takes_by_word = defaultdict(list)
    for word, speaker, frames in words:
        if len(frames) >= 10:
            takes_by_word[word].append((speaker, frames))
    pairs = []
    for takes in takes_by_word.values():
        sampled = [takes[index] for index in rng.permutation(len(takes))[:_MAX_TAKES_PER_WORD]]
        rotated = sampled[1:] + sampled[:1]
        for (speaker, frames), (other_speaker, other_frames) in zip(sampled, rotated, strict=True):
            if speaker != other_speaker:
                pairs.append((frames, other_frames))
    return pairs


def fit_projection(pairs: list[TakePair], output_count: int) -> tuple[Float32Array, Float32Array]:
    """Return the mean to subtract, and the projection matrix (n_features, output_count)."""
    frames = np.concatenate([first[::2] for first, _ in pairs], dtype=np.float32)
    mean = frames.mean(axis=0)
    frames -= mean
    total_covariance = frames.T @ frames / len(frames)
    size = len(total_covariance)
    variances, axes = eigh(total_covariance, subset_by_index=(size - 200, size - 1))
    projection = axes / variances**0.25
    for _ in range(2):  # the second alignment uses the projection from the first
        pair_differences = []
        for pair in pairs:
            first, second = (take - mean for take in pair)
            cost, path = align_query(
                normalize_rows(first @ projection), normalize_rows(second @ projection)
            )
            if np.isfinite(cost):
                pair_differences.append((first - second[path])[::2])
        differences = np.concatenate(pair_differences)
        within_covariance = differences.T @ differences / (2 * len(differences))
        mean_variance = within_covariance.diagonal().mean()
        within_covariance += np.eye(size, dtype=np.float32) * _SHRINKAGE * mean_variance
        ratios, axes = eigh(
            total_covariance, within_covariance, subset_by_index=(size - output_count, size - 1)
        )
        projection = (axes / ratios**0.25)[:, ::-1]
    return mean, np.ascontiguousarray(projection, np.float32)
