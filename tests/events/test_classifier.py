import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.svm import LinearSVC

from streamspot.events.classifier import IGNORED, NEGATIVE, POSITIVE, Classifier


def test_margins_equal_scikit_learn():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(400, 5)).astype(np.float32)
    targets = np.where(vectors[:, :2] > 0.5, POSITIVE, NEGATIVE)
    targets[:50, 0] = IGNORED
    classifier = Classifier.fit(vectors, targets, c=2, rng=rng)
    features = Nystroem(gamma=classifier.kernel.gamma, n_components=400).fit_transform(
        np.float64(vectors)
    )
    for margins, column in zip(classifier.compute_margins(vectors).T, targets.T, strict=True):
        is_used = column != IGNORED
        reference = LinearSVC(C=2).fit(features[is_used], column[is_used])
        expected = reference.decision_function(features)
        np.testing.assert_allclose(margins, expected, atol=0.05, rtol=0.05)
