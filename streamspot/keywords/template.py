"""A keyword's template in one feature space, and the reference speech that it is fitted against.

A template holds the mean of the takes, the DTW costs of ordinary speech, and an SVM that separates
the takes from their near misses in that speech.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamspot.keywords.dtw import OnlineDtw, align_query, normalize_rows
from streamspot.keywords.encoder import ENCODER_FILE
from streamspot.keywords.svm import fit_svm
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.storage.tensors import Arrays, TensorFormat
from streamspot.util.arrays import Float32Array

REFERENCE_FILE = BUNDLED_MODELS_DIRECTORY / "keyword_reference.safetensors"
REFERENCE_FORMAT = TensorFormat("keyword reference", 1, str)
TOLERANCE_FRAMES = 4  # how far a word may extend beyond its estimated boundaries
_NEAR_MISS_COUNT = 150
_SKIPPED_MATCH_COUNT = 2  # the best matches in the reference speech may be the keyword itself
_SYLLABLE_FRAMES = 8


@dataclass(frozen=True, eq=False)
class Reference:
    """Ordinary speech in both feature spaces, and the verifier's projection."""

    _arrays: Arrays

    @cached_property
    def encoder_frames(self) -> Float32Array:
        return normalize_rows(self._arrays["encoder_frames"].astype("float32"))

    @cached_property
    def verifier_frames(self) -> Float32Array:
        return normalize_rows(self._arrays["verifier_frames"].astype("float32"))

    def project_frames(self, whisper_frames: Float32Array) -> Float32Array:
        """Project onto the directions that discriminate words, but not speakers or rooms."""
        return normalize_rows((whisper_frames - self._arrays["mean"]) @ self._arrays["projection"])


@functools.cache
def load_reference() -> Reference:
    return Reference(REFERENCE_FORMAT.load(REFERENCE_FILE)[1])


@functools.cache
def compute_template_fingerprint() -> str:
    """Return a hash of the bundled weights. A template with another fingerprint is refitted."""
    return hashlib.sha256(ENCODER_FILE.read_bytes() + REFERENCE_FILE.read_bytes()).hexdigest()


class EncodedTake(NamedTuple):
    """The frames of one take, with up to `TOLERANCE_FRAMES` of context on each side."""

    frames: Float32Array
    word_slice: slice
    weight: float


class Match(NamedTuple):
    """The result of aligning a template with a candidate."""

    aligned_frames: Float32Array  # the candidate's frame for each template frame
    cost: float
    z_score: float  # standard deviations below the mean cost of ordinary speech
    near_miss_gap: float  # how far the cost is below that of the nearest misses
    worst_cost: float  # of the worst syllable: high if only a part of the word was spoken
    svm_margin: float


@dataclass(frozen=True, eq=False)
class Template:
    """What a candidate is compared with. The field names are file format."""

    frames: Float32Array  # (length, n_features); each row's norm is its weight
    svm_weights: Float32Array  # (length, n_features)
    # Each remaining field holds one number.
    svm_intercept: Float32Array
    usual_cost: Float32Array  # the mean cost of ordinary speech
    usual_spread: Float32Array  # its standard deviation
    nearest_cost: Float32Array  # the mean cost of the ten nearest misses
    cost_limit: Float32Array  # the cost of the farthest near miss

    @classmethod
    def fit(
        cls,
        examples: Sequence[EncodedTake],
        wrong_takes: Sequence[EncodedTake],
        speech: Float32Array,
    ) -> Template:
        """Fit a template. `speech` is a long sequence of ordinary speech, for the near misses."""
        frames = _weight_frames(_average_takes(examples))
        distances = 1 - speech @ OnlineDtw.stack_queries([frames]).T
        costs, starts = OnlineDtw([len(frames)]).push(distances)
        costs = costs[:, 0]
        starts = starts[:, 0]
        ends = _find_near_miss_ends(costs, len(frames))
        near_misses = [EncodedTake(speech[starts[end] : end + 1], slice(None), 1) for end in ends]
        weights, intercept = _fit_near_miss_svm(frames, examples, [*near_misses, *wrong_takes])
        finite_costs = costs[np.isfinite(costs)]
        return cls(
            frames,
            weights,
            svm_intercept=np.array([intercept], np.float32),
            usual_cost=np.array([finite_costs.mean()], np.float32),
            usual_spread=np.array([finite_costs.std()], np.float32),
            nearest_cost=np.array([costs[ends[:10]].mean()], np.float32),
            cost_limit=np.array([costs[ends[-1]]], np.float32),
        )

    @cached_property
    def unit_frames(self) -> Float32Array:
        return normalize_rows(self.frames)

    def find_match(self, frames: Float32Array) -> Match | None:
        """Return the best match within a short sequence, or None if `frames` are too few."""
        cost, path = align_query(self.frames, frames)
        if not np.isfinite(cost):
            return None
        aligned = frames[path]
        similarities = np.einsum("ij,ij->i", aligned, self.unit_frames)
        window = np.ones(min(_SYLLABLE_FRAMES, len(similarities)))
        return Match(
            aligned,
            cost,
            z_score=(self.usual_cost.item() - cost) / self.usual_spread.item(),
            near_miss_gap=self.nearest_cost.item() - cost,
            worst_cost=1 - np.convolve(similarities, window, "valid").min() / len(window),
            svm_margin=float(np.vdot(self.svm_weights, aligned)) + self.svm_intercept.item(),
        )

    def to_arrays(self, prefix: str) -> Arrays:
        return {f"{prefix}.{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, prefix: str, arrays: Arrays) -> Template:
        return cls(*(arrays[f"{prefix}.{field.name}"] for field in fields(cls)))


def _average_takes(takes: Sequence[EncodedTake]) -> Float32Array:
    """Return the DTW barycenter average, starting from the take most similar to the others."""
    words = [take.frames[take.word_slice] for take in takes]
    length = round(float(np.median([len(word) for word in words])))
    resampled = [word[np.linspace(0, len(word) - 1, length).round().astype(int)] for word in words]

    def sum_costs(word: Float32Array) -> float:
        return sum(min(align_query(word, take.frames).cost, 1) for take in takes)

    mean: Float32Array = min(resampled[:12], key=sum_costs)
    for _ in range(3):
        total = mean * np.float32(1e-3)
        for take in takes:
            cost, path = align_query(mean, take.frames)
            if np.isfinite(cost):
                total += np.float32(take.weight) * take.frames[path]
        mean = normalize_rows(total)
    return mean


def _weight_frames(frames: Float32Array) -> Float32Array:
    """Scale down frames that repeat, so that a long vowel does not outweigh the rest of the word.

    The weights have a mean of 1, which keeps the cost of a perfect match at 0.
    """
    weights = 1 / (np.maximum(frames @ frames.T, 0) ** 2).sum(axis=1, keepdims=True)
    return np.asarray(frames * weights / weights.mean(), np.float32)


def _find_near_miss_ends(costs: Float32Array, template_length: int) -> list[int]:
    """Return the last frames of the lowest-cost matches, at least half a template apart."""
    ends: list[int] = []
    is_suppressed = np.zeros(len(costs), np.bool_)
    radius = template_length // 2
    for end in np.argsort(costs)[: 40 * _NEAR_MISS_COUNT].tolist():
        if not is_suppressed[end] and len(ends) < _NEAR_MISS_COUNT + _SKIPPED_MATCH_COUNT:
            ends.append(end)
            is_suppressed[max(end - radius, 0) : end + radius] = True
    return ends[_SKIPPED_MATCH_COUNT:]


def _fit_near_miss_svm(
    frames: Float32Array, positives: Sequence[EncodedTake], negatives: Sequence[EncodedTake]
) -> tuple[Float32Array, float]:
    """Fit a linear SVM on all aligned frames at once, so it learns where the near misses differ."""
    takes = [*positives, *negatives]
    scale = len(frames) ** -0.5
    rows = np.array(
        [take.frames[align_query(frames, take.frames).path].ravel() * scale for take in takes]
    )
    penalties = np.array([float(take.weight) for take in takes])
    is_positive = np.arange(len(takes)) < len(positives)
    penalties[is_positive] *= _NEAR_MISS_COUNT / penalties[is_positive].sum()  # balance the classes
    weights, bias = fit_svm(rows, is_positive, penalties)
    return (weights * scale).reshape(frames.shape).astype(np.float32), bias
