"""One support vector machine per label, all fitted together and stored as plain arrays.

The kernel is the RBF on a bounded set of landmarks (Nyström's method), so that the cost of
inference does not grow with the training data. If the documents are few, all are landmarks.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
lazy from scipy.linalg import block_diag, eigh
lazy from scipy.optimize import minimize

from streamspot.nn.dense import Dense
from streamspot.util.arrays import Float32Array, Float64Array, Int64Array

# The values of a training target.
POSITIVE = 1
NEGATIVE = -1
IGNORED = 0

_MAX_LANDMARKS = 1024
_MAX_EXAMPLES = 30_000  # in the first pass; the second adds at most as many hard examples
_MAX_BATCH_SIZE = 256


@dataclass(frozen=True, eq=False)
class RbfKernel:
    """Compares latent vectors with the landmarks."""

    landmarks: Float32Array  # (n_landmarks, rank)
    gamma: float

    @classmethod
    def fit(cls, vectors: Float32Array, order: Int64Array) -> RbfKernel:
        """Take the landmarks from the start of `order`, and the width from all `vectors`."""
        gamma = 1 / max(float(vectors.var(axis=0).sum()), 1e-12)
        return cls(vectors[order[:_MAX_LANDMARKS]], gamma)

    def compute_similarities(self, vectors: Float32Array) -> Float32Array:
        """Take (n_vectors, rank); return (n_vectors, n_landmarks)."""
        squared_norms = np.vecdot(vectors, vectors)[:, None]
        exponents = self._exponent_layer(np.concatenate((vectors, squared_norms), axis=1))
        return np.exp(exponents, out=exponents)

    def compute_features(self, vectors: Float32Array) -> Float32Array:
        """Return the similarities, and a last column of ones for the intercept."""
        return np.pad(self.compute_similarities(vectors), ((0, 0), (0, 1)), constant_values=1)

    def compute_penalty(self) -> Float64Array:
        """Return the matrix whose quadratic form is the squared norm of an SVM's weights."""
        ridge = 1e-4 * np.eye(len(self.landmarks))
        return np.asarray(block_diag(self.compute_similarities(self.landmarks) + ridge, [[1.0]]))

    @cached_property
    def _exponent_layer(self) -> Dense:
        """The map from [x, |x|²] to -γ|x - s|² for every landmark s."""
        squared_norms = (self.landmarks**2).sum(axis=1)
        weights = np.vstack((2 * self.landmarks.T, -np.ones_like(squared_norms)))
        return Dense(self.gamma * weights, -self.gamma * squared_norms)


@dataclass(frozen=True, eq=False)
class Classifier:
    """Maps latent vectors to one SVM margin per label."""

    kernel: RbfKernel
    weights: Float32Array  # (n_landmarks, n_labels)
    intercepts: Float32Array  # (n_labels,)

    @classmethod
    def fit(
        cls, vectors: Float32Array, targets: Int64Array, *, c: float, rng: Generator
    ) -> Classifier:
        """Fit to `targets` (n_vectors, n_labels), each POSITIVE, NEGATIVE or IGNORED."""
        order = _shuffle_balanced(targets, rng)
        kernel = RbfKernel.fit(vectors, order)
        unfitted = cls(kernel, np.empty(0, np.float32), np.empty(0, np.float32))
        selected = order[:_MAX_EXAMPLES]
        remaining = order[_MAX_EXAMPLES:]
        first_pass = unfitted._fit_weights(vectors[selected], targets[selected], c)
        if not len(remaining):
            return first_pass
        # Only examples inside the margin affect an SVM, so the others need not be in memory.
        hinge_losses = []
        for batch in np.array_split(remaining, len(remaining) // _MAX_EXAMPLES + 1):
            signs = targets[batch]
            margins = first_pass.compute_margins(vectors[batch])
            hinge_losses.append((signs**2 - signs * margins).max(axis=1))
        hard_examples = remaining[np.concatenate(hinge_losses) > 0.3]
        selected = np.append(selected, hard_examples[:_MAX_EXAMPLES])
        return unfitted._fit_weights(vectors[selected], targets[selected], c)

    def compute_margins(self, vectors: Float32Array) -> Float32Array:
        """Take (n_vectors, rank); return (n_vectors, n_labels), positive where a label applies."""
        if len(vectors) <= _MAX_BATCH_SIZE:
            return self.kernel.compute_similarities(vectors) @ self.weights + self.intercepts
        return np.vstack([self.compute_margins(half) for half in np.array_split(vectors, 2)])

    def select_labels(self, columns: slice | list[int]) -> Classifier:
        weights = np.ascontiguousarray(self.weights[:, columns])
        return replace(self, weights=weights, intercepts=self.intercepts[columns])

    def shift_margins(self, offsets: Float32Array | float) -> Classifier:
        """Return a classifier whose margins are higher by `offsets`."""
        return replace(self, intercepts=np.add(self.intercepts, offsets, dtype=np.float32))

    def _fit_weights(self, vectors: Float32Array, targets: Int64Array, c: float) -> Classifier:
        """Minimize liblinear's squared hinge loss by L-BFGS, with each pass serving all labels."""
        features = self.kernel.compute_features(vectors)
        signs = targets.astype(np.float32)
        feature_count = features.shape[1]
        penalty = self.kernel.compute_penalty()
        # Preconditioning: in this basis the loss is nearly isotropic, so few steps are needed.
        sample = features[:: len(features) // 4000 + 1].astype(np.float64)
        eigenvalues, eigenvectors = eigh(sample.T @ sample * (len(features) / len(sample)), penalty)
        scales = (1 + 0.2 * c * np.maximum(eigenvalues, 0))[:, None] ** -0.5
        basis = (eigenvectors * scales.T).astype(np.float32)

        def compute_loss(parameters: Float64Array) -> tuple[float, Float64Array]:
            point = parameters.reshape(feature_count, -1)
            hinge = np.maximum(signs**2 - signs * (features @ (basis @ np.float32(point))), 0)
            loss = ((scales * point) ** 2).sum() / 2 + c * (hinge**2).sum(dtype=np.float64)
            gradient = scales**2 * point - 2 * c * (basis.T @ (features.T @ (hinge * signs)))
            return float(loss), gradient.ravel()

        initial = np.zeros(feature_count * signs.shape[1])
        result = minimize(
            compute_loss, initial, jac=True, method="L-BFGS-B", tol=1e-4, options={"maxiter": 60}
        )
        solution = basis @ result.x.reshape(feature_count, -1).astype(np.float32)
        return replace(self, weights=solution[:-1], intercepts=solution[-1])


def _shuffle_balanced(targets: Int64Array, rng: Generator) -> Int64Array:
    """Return the indexes of the usable rows in a weighted random order.

    Its start is half background, and the other half is divided equally among the labels.
    """
    is_positive = targets == POSITIVE
    is_background = ~is_positive.any(axis=1)
    usable = np.flatnonzero((targets != IGNORED).any(axis=1))
    label_weights = 1 / np.maximum(is_positive.sum(axis=0), 1) / is_positive.shape[1]
    background_weights = is_background / max(is_background.sum(), 1)
    weights = np.einsum("ij,j->i", is_positive, label_weights.astype(np.float32))
    weights = weights + background_weights
    return usable.take(np.argsort(rng.exponential(size=len(usable)) / weights[usable]))
