import numpy as np
import pytest
from hypothesis import given, strategies
from support import seeds, split_blocks, split_fractions

from streamspot.events.lpi import LatentSpace, RollingFoldIn, count_words, select_stopwords
from streamspot.settings import TrainingSettings


def fit_small_space(rng, term_weight):
    """Return a space over 40 words, and the random documents that it was fitted to."""
    documents = [rng.integers(rng.integers(20), 40, (30, 1)) for _ in range(60)]
    settings = TrainingSettings(gamma=0.2, rank=6, term_weight=term_weight)
    return LatentSpace.fit(count_words(documents, 40), np.zeros(60, int), settings), documents


@pytest.mark.parametrize(
    ("measure", "gamma", "expected"),
    [
        ("df", 0.4, [3, 4]),
        ("idf", 0.4, [0, 1]),
        ("idf", 0.39, [0]),
        ("idf", 0, []),
        ("entropy", 0.4, [1, 2]),
        ("information", 0.6, [0, 1, 4]),
    ],
)
def test_each_measure_selects_least_important_words(measure, gamma, expected):
    counts = np.array([[90, 1, 1, 1, 0], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0], [1, 1, 0, 0, 0]], float)
    is_stopword = select_stopwords(counts, np.array([0, 0, 1, 1]), measure=measure, gamma=gamma)
    assert np.flatnonzero(is_stopword).tolist() == expected


def test_fold_in_of_training_documents_equals_right_singular_vectors():
    space, documents = fit_small_space(np.random.default_rng(0), "frequency")
    counts = np.array([np.bincount(words.ravel(), minlength=40) for words in documents])
    counts = counts[:, ~space.is_stopword]
    assert counts.shape[1] == 32
    expected = np.linalg.svd((counts / counts.sum(axis=1, keepdims=True)).T).Vh[:6].T
    actual = np.array([space.fold_in_document(words) for words in documents])
    np.testing.assert_allclose(np.abs(actual), np.abs(expected), atol=2e-3)


@given(seeds, split_fractions, strategies.sampled_from(["root", "frequency"]))
def test_rolling_fold_in_equals_batch_for_any_split(seed, fractions, term_weight):
    rng = np.random.default_rng(seed)
    space, _ = fit_small_space(rng, term_weight)
    words = rng.integers(0, 20, (100, 2)) + np.array([0, 20])
    words[40:70] = np.flatnonzero(space.is_stopword)[0]  # some windows have only stopwords
    min_content_fraction = 0.1 if term_weight == "root" else 0
    expected = []
    for end in range(5, 101, 5):
        window = words[max(end - 12, 0) : end]
        has_content = (~space.is_stopword[window]).sum() >= min_content_fraction * window.size
        expected.append(space.fold_in_document(window) * has_content)
    rolling = RollingFoldIn(space, codebook_count=2, window_frames=12, hop_frames=5)
    for _ in range(2):
        actual = np.concatenate([rolling.push(block) for block in split_blocks(words, fractions)])
        np.testing.assert_allclose(actual, expected, atol=1e-6)
        rolling.reset()
    assert not actual[12].any()


@pytest.mark.parametrize("term_weight", ["root", "frequency"])
def test_rolling_fold_in_equals_batch_after_a_day(term_weight):
    rng = np.random.default_rng(0)
    space, _ = fit_small_space(rng, term_weight)
    rolling = RollingFoldIn(space, codebook_count=1, window_frames=200, hop_frames=16)
    for _ in range(24):
        words = rng.integers(0, 40, (360_000, 1))
        last_vector = rolling.push(words)[-1]
    np.testing.assert_allclose(last_vector, space.fold_in_document(words[-200:]), atol=1e-7)
