"""Acoustic words: Linde-Buzo-Gray (LBG) codebooks, and the quantization of frames."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
lazy from sklearn.cluster import KMeans
lazy from sklearn.exceptions import ConvergenceWarning

from streamspot.util.arrays import Float32Array, Int64Array
from streamspot.util.errors import ExampleError
from streamspot.util.jit import jit_kernel

_PROJECTED_FEATURE_COUNT = 8
_MAX_FRAMES_PER_WORD = 100  # more would slow training and change little


def fit_codebook(frames: Float32Array, word_count: int, rng: Generator) -> Float32Array:
    """Return (word_count, n_features) words, by repeatedly splitting each word and refining.

    If `word_count` is not a power of two, the last round splits only the most distorted cells.
    """
    words = frames.mean(axis=0, keepdims=True)
    cells = np.zeros(len(frames), np.int64)
    while len(words) < word_count:
        distortions = np.bincount(cells, ((frames - words[cells]) ** 2).sum(axis=1), len(words))
        split_indexes = np.argsort(-distortions)[: word_count - len(words)]
        offsets = rng.normal(0, 0.01, (len(split_indexes), frames.shape[1])) * frames.std(axis=0)
        new_words = words[split_indexes] + offsets
        words[split_indexes] -= offsets
        initial = np.vstack((words, new_words))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            kmeans = KMeans(len(initial), init=initial, n_init=1, max_iter=12).fit(frames)
        words = kmeans.cluster_centers_
        cells = kmeans.labels_
    return np.asarray(words, np.float32)


@jit_kernel
def _find_nearest_words(projected: Float32Array, words: Float32Array, nearest: Int64Array) -> None:
    codebook_count, feature_count, word_count = words.shape
    distances = np.empty(word_count, np.float32)
    distance_bits = distances.view(np.int32)
    for i in range(len(projected)):
        for codebook in range(codebook_count):
            distances[:] = 0
            for feature in range(feature_count):
                value = projected[i, codebook * feature_count + feature]
                for word in range(word_count):
                    distances[word] += (words[codebook, feature, word] - value) ** 2
            # Non-negative floats sort as their bits do, and an integer minimum vectorizes.
            best = np.int64(2**63 - 1)
            for word in range(word_count):
                best = min(best, (np.int64(distance_bits[word]) << 32) | word)
            nearest[i, codebook] = codebook * word_count + (best & 0xFFFFFFFF)


@dataclass(frozen=True, eq=False)
class Codebooks:
    """One codebook over the whole frame, or several, each over a random projection of it."""

    projection: Float32Array  # (n_features, n_codebooks * n_projected)
    words: Float32Array  # (n_codebooks, n_projected, n_words)

    @classmethod
    def fit(
        cls, frames: Float32Array, *, codebook_count: int, word_count: int, rng: Generator
    ) -> Codebooks:
        if len(frames) < word_count:
            raise ExampleError(
                f"too little audio: a codebook of {word_count} words needs at least as many "
                f"frames, but the clips have {len(frames)}"
            )
        frames = frames[rng.permutation(len(frames))[: _MAX_FRAMES_PER_WORD * word_count]]
        feature_count = frames.shape[1]
        if codebook_count > 1:
            shape = feature_count, _PROJECTED_FEATURE_COUNT
            bases = [np.linalg.qr(rng.normal(size=shape)).Q for _ in range(codebook_count)]
        else:
            bases = [np.eye(feature_count)]
        projection = np.hstack(bases).astype(np.float32)
        words = [
            fit_codebook(np.ascontiguousarray(projected), word_count, rng).T
            for projected in np.hsplit(frames @ projection, codebook_count)
        ]
        return cls(projection, np.ascontiguousarray(words))

    @property
    def vocabulary_size(self) -> int:
        return int(self.words.shape[0] * self.words.shape[2])

    def quantize(self, frames: Float32Array) -> Int64Array:
        """Take (n_frames, n_features); return vocabulary indexes (n_frames, n_codebooks)."""
        nearest = np.empty((len(frames), len(self.words)), np.int64)
        _find_nearest_words(frames @ self.projection, self.words, nearest)
        return nearest
