"""Stopwords, the latent space of documents, and the batch and rolling fold-in of new documents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import entr
lazy from sklearn.utils.extmath import randomized_svd

from streamspot.settings import StopwordMeasure, TrainingSettings
from streamspot.util.arrays import BoolArray, Float32Array, Float64Array, Int64Array
from streamspot.util.jit import jit_kernel

_MIN_CONTENT_FRACTION = 0.1  # of a window's words that are not stopwords


def count_words(documents: Sequence[Int64Array], vocabulary_size: int) -> Float32Array:
    """Return the count of each word in each document, (n_documents, vocabulary_size)."""
    counts = [np.bincount(words.ravel(), minlength=vocabulary_size) for words in documents]
    return np.array(counts, np.float32)


def select_stopwords(
    counts: Float32Array, labels: Int64Array, *, measure: StopwordMeasure, gamma: float
) -> BoolArray:
    """Return a mask of the ⌊γ N⌋ least important of the N words."""
    order = np.argsort(compute_word_importance(counts, labels, measure), kind="stable")
    is_stopword = np.zeros(len(order), np.bool_)
    is_stopword[order[: math.floor(round(gamma * len(order), 9))]] = True
    return is_stopword


def compute_word_importance(
    counts: Float32Array, labels: Int64Array, measure: StopwordMeasure
) -> Float64Array:
    """Return `measure` for each word, from `count_words` and each document's label index."""
    document_count = len(counts)
    document_frequencies = np.count_nonzero(counts, axis=0).astype(np.float64)
    match measure:
        case "df":  # lowest for the rarest words
            return np.asarray(document_frequencies)
        case "idf":  # lowest for the most common words
            absent_counts = document_count - document_frequencies
            return np.asarray(np.log((absent_counts + 0.5) / (document_frequencies + 0.5)))
        case "entropy":  # lowest for the words spread most evenly over the documents
            distributions = counts / np.maximum(counts.sum(axis=0), 1)
            return np.asarray(-entr(distributions).sum(axis=0, dtype=float))
        case "information":  # lowest for the words whose presence predicts the label least
            groups = (counts[labels == label] > 0 for label in np.unique(labels))
            conditional = sum(
                len(group) * _compute_binary_entropy(group.mean(axis=0)) for group in groups
            )
            marginal = _compute_binary_entropy(document_frequencies / document_count)
            return np.asarray(marginal - conditional / document_count)


def _compute_binary_entropy(probabilities: Float64Array) -> Float64Array:
    return entr(probabilities) + entr(1 - probabilities)


@dataclass(frozen=True, eq=False)
class LatentSpace:
    """Maps word counts to document vectors.

    With `uses_square_root`, counts are square-rooted and vectors have unit length. Without it, a
    vector is the paper's: the term frequencies times U S⁻¹, which is a row of V.
    """

    basis: Float32Array  # (n_words, rank)
    is_stopword: BoolArray  # (n_words,)
    uses_square_root: bool

    @classmethod
    def fit(
        cls, counts: Float32Array, labels: Int64Array, settings: TrainingSettings
    ) -> LatentSpace:
        """Fit to the result of `count_words` and each document's label index."""
        is_stopword = select_stopwords(
            counts, labels, measure=settings.stopwords, gamma=settings.gamma
        )
        counts = counts * ~is_stopword
        frequencies = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        uses_square_root = settings.term_weight == "root"
        matrix = np.sqrt(frequencies) if uses_square_root else frequencies
        _, singular_values, axes = randomized_svd(matrix, settings.rank, random_state=0)
        # A few documents may span fewer dimensions than `settings.rank`.
        is_significant = singular_values > 1e-5 * singular_values[0]
        basis = axes[is_significant].T
        if not uses_square_root:
            basis = basis / singular_values[is_significant]
        return cls(np.ascontiguousarray(basis, np.float32), is_stopword, uses_square_root)

    def fold_in_document(self, words: Int64Array) -> Float32Array:
        """Return the vector (rank,) of one document's words."""
        return self.fold_in_counts(count_words([words], len(self.basis))).ravel()

    def fold_in_counts(self, counts: Float32Array) -> Float32Array:
        """Take (n_documents, n_words); return (n_documents, rank)."""
        content_counts = counts.astype(np.int64) * ~self.is_stopword
        weights = np.sqrt(content_counts) if self.uses_square_root else content_counts
        sums = np.asarray(weights @ self.basis.astype(np.float64), np.float64)
        return _normalize_sums(sums, content_counts.sum(axis=1), self.uses_square_root)


@jit_kernel
def _normalize_sums(sums: Float64Array, word_counts: Int64Array, unit_length: bool) -> Float32Array:
    """Convert sums of weighted word vectors to document vectors. An empty document's is zero."""
    vectors = np.zeros(sums.shape, np.float32)
    for i, word_count in enumerate(word_counts):
        squared_norm = 1e-12
        for value in sums[i]:
            squared_norm += value * value
        for axis in range(sums.shape[1] if word_count else 0):
            vectors[i, axis] = sums[i, axis] / (
                np.sqrt(squared_norm) if unit_length else word_count
            )
    return vectors


@jit_kernel
def _advance_window(
    words: Int64Array,
    first_frame: int,
    hop_frames: int,
    window: Int64Array,
    counts: Int64Array,
    running_sum: Float64Array,
    weight_by_count: Float64Array,
    basis: Float32Array,
    is_stopword: BoolArray,
    uses_square_root: bool,
) -> Float32Array:
    """Update `window`, `counts` and `running_sum` in place; return a vector per completed hop.

    `window` is a circular buffer of words, with -1 for a stopword or an empty slot.
    """
    hop_count = (first_frame + len(words)) // hop_frames - first_frame // hop_frames
    sums = np.empty((hop_count, len(running_sum)))
    word_counts = np.empty(hop_count, np.int64)
    hop = 0
    for frame in range(len(words)):
        slot = window[(first_frame + frame) % len(window)]
        for codebook in range(len(slot)):
            leaving = slot[codebook]
            entering = words[frame, codebook]
            slot[codebook] = -1 if is_stopword[entering] else entering
            if leaving == slot[codebook]:
                continue
            for word, change in ((leaving, -1), (slot[codebook], 1)):
                if word >= 0:
                    delta = weight_by_count[counts[word] + change] - weight_by_count[counts[word]]
                    counts[word] += change
                    for axis in range(len(running_sum)):
                        running_sum[axis] += delta * basis[word, axis]
        if (first_frame + frame + 1) % hop_frames == 0:
            content_count = (window >= 0).sum()
            total_count = min(first_frame + frame + 1, len(window)) * len(slot)
            # At unit length, an isolated word among stopwords would look like a sound.
            is_sparse = uses_square_root and content_count < _MIN_CONTENT_FRACTION * total_count
            sums[hop] = running_sum
            word_counts[hop] = 0 if is_sparse else content_count
            hop += 1
    return _normalize_sums(sums, word_counts, uses_square_root)


class RollingFoldIn:
    """Computes a sliding window's vector from only the words that enter and leave the window.

    The running sum is float64, whose drift in a year stays far below float32's precision.
    """

    def __init__(
        self, space: LatentSpace, *, codebook_count: int, window_frames: int, hop_frames: int
    ) -> None:
        self._space = space
        self._hop_frames = hop_frames
        self._window = np.empty((window_frames, codebook_count), np.int64)
        exponent = 0.5 if space.uses_square_root else 1
        self._weight_by_count = np.arange(window_frames + 2.0) ** exponent
        self.reset()

    def reset(self) -> None:
        self._window[:] = -1
        self._counts = np.zeros(len(self._space.basis), np.int64)
        self._running_sum = np.zeros(self._space.basis.shape[1])
        self._frame_count = 0

    def push(self, words: Int64Array) -> Float32Array:
        """Take (n_frames, n_codebooks); return a vector per completed hop, (n_hops, rank)."""
        vectors = _advance_window(
            words,
            self._frame_count,
            self._hop_frames,
            self._window,
            self._counts,
            self._running_sum,
            self._weight_by_count,
            self._space.basis,
            self._space.is_stopword,
            self._space.uses_square_root,
        )
        self._frame_count += len(words)
        return vectors
