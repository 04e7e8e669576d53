"""Linear SVMs, and the misclassification rate between two sequences of frames.

The rate is high if both sequences hold the same word, because the SVM cannot separate them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from sklearn.svm import LinearSVC

from streamspot.util.arrays import BoolArray, Float32Array, Float64Array
from streamspot.util.jit import jit_kernel

type FitFunction = Callable[[Float32Array, BoolArray, float], tuple[Float64Array, float]]

_TOLERANCE = 1e-3
_MAX_ITERATIONS = 100_000
_SYLLABLE_FRAMES = 8


@jit_kernel
def _solve_dual(
    gram: Float64Array, lower_bounds: Float64Array, upper_bounds: Float64Array, dual: Float64Array
) -> float:
    """Solve for the signed `dual` coefficients in place, and return the bias.

    This is sequential minimal optimization: each step moves weight between the pair of rows with
    the largest gain, until no pair gains.
    """
    biases = np.sign(lower_bounds + upper_bounds)  # for each row, the bias that puts it on a margin
    max_bias = min_bias = 0.0
    for _ in range(_MAX_ITERATIONS):
        up_row = down_row = 0
        max_bias = -np.inf
        min_bias = np.inf
        best_gain = best_step = 0.0
        for i in range(len(dual)):
            if dual[i] < upper_bounds[i] and biases[i] > max_bias:
                up_row = i
                max_bias = biases[i]
        for i in range(len(dual)):
            if dual[i] > lower_bounds[i]:
                min_bias = min(min_bias, biases[i])
                gap = max_bias - biases[i]
                step = gap / max(gram[up_row, up_row] + gram[i, i] - 2 * gram[up_row, i], 1e-12)
                if gap > 0 and gap * step > best_gain:
                    down_row = i
                    best_gain = gap * step
                    best_step = step
        if max_bias - min_bias < _TOLERANCE:
            break
        step = min(
            best_step, upper_bounds[up_row] - dual[up_row], dual[down_row] - lower_bounds[down_row]
        )
        dual[up_row] = min(dual[up_row] + step, upper_bounds[up_row])
        dual[down_row] = max(dual[down_row] - step, lower_bounds[down_row])
        for i in range(len(dual)):
            biases[i] -= step * (gram[up_row, i] - gram[down_row, i])
    return (max_bias + min_bias) / 2


def fit_svm(
    rows: Float32Array, is_positive: BoolArray, penalties: Float64Array | float
) -> tuple[Float64Array, float]:
    """Return the weights (n_features,) and the bias. `penalties` is C, for all rows or for each."""
    rows64 = rows.astype(np.float64)
    dual = np.zeros(len(rows))
    bounds = np.where(is_positive, 1.0, -1.0) * penalties
    bias = _solve_dual(rows64 @ rows64.T, np.minimum(bounds, 0), np.maximum(bounds, 0), dual)
    return dual @ rows64, bias


def fit_unscaled_svm(
    rows: Float32Array, is_positive: BoolArray, c: float
) -> tuple[Float64Array, float]:
    """Fit with liblinear's squared hinge loss, for raw MFCC on which `fit_svm` barely converges."""
    mean = rows.mean(axis=0, dtype=np.float64)  # centered, because liblinear penalizes the bias
    svm = LinearSVC(C=c, dual=False, random_state=0).fit(rows - mean, is_positive)
    return svm.coef_[0], svm.intercept_[0] - svm.coef_[0] @ mean


@dataclass(frozen=True)
class Misclassification:
    """The fractions of its training frames that an SVM misclassifies."""

    query: float
    candidate: float
    overall: float


def compute_misclassification(
    query: Float32Array, candidate: Float32Array, *, c: float, fit: FitFunction = fit_svm
) -> Misclassification:
    """Fit an SVM that separates two (n_frames, n_features) sequences; return its error rates."""
    frames = np.vstack((query, candidate))
    is_candidate = np.arange(len(frames)) >= len(query)
    weights, bias = fit(frames, is_candidate, c)
    errors = (frames @ weights + bias > 0) != is_candidate
    query_errors = errors[: len(query)]
    candidate_errors = errors[len(query) :]
    return Misclassification(query_errors.mean(), candidate_errors.mean(), errors.mean())


def compute_aligned_misclassification(
    query: Float32Array, aligned: Float32Array, *, c: float
) -> float:
    """Return the lowest overall rate among segments of about one syllable.

    The paper uses the whole word, but there an SVM sees the mean of the frames and not their order.
    """
    segments = np.array_split(np.arange(len(query)), max(1, len(query) // _SYLLABLE_FRAMES))
    return min(
        compute_misclassification(query[segment], aligned[segment], c=c).overall
        for segment in segments
    )
