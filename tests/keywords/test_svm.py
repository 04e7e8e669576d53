import numpy as np
import pytest
from hypothesis import given, strategies
from sklearn.svm import SVC
from support import seeds

from streamspot.keywords.svm import Misclassification, compute_misclassification, fit_svm


def test_misclassification_is_at_chance_for_same_word_and_zero_for_another():
    word = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    same = compute_misclassification(word, word + np.float32(0.001), c=1)
    assert same.overall == pytest.approx(0.5, abs=0.05)
    different = compute_misclassification(word, word + np.float32(10), c=1)
    assert different == Misclassification(query=0, candidate=0, overall=0)


@given(seeds, strategies.sampled_from([0.1, 1, 10]))
def test_fit_svm_equals_scikit_learn(seed, c):
    rng = np.random.default_rng(seed)
    is_positive = np.arange(80) < 30
    row_weights = rng.uniform(0.5, 2, 80)
    rows = (rng.normal(size=(80, 6)) + is_positive[:, None] / 2).astype(np.float32)
    weights, bias = fit_svm(rows, is_positive, c * row_weights)
    reference = SVC(kernel="linear", C=c).fit(rows, is_positive, sample_weight=row_weights)
    np.testing.assert_allclose(rows @ weights + bias, reference.decision_function(rows), atol=0.03)
