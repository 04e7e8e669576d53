import numpy as np

from streamspot.events.codebook import Codebooks, fit_codebook


def test_fit_codebook_finds_clusters_when_size_is_not_power_of_two():
    rng = np.random.default_rng(0)
    centers = np.array([[0, 0], [10, 0], [0, 12], [30, 30], [38, 30]], np.float32)
    frames = np.repeat(centers, 200, axis=0) + rng.normal(0, 0.3, (1000, 2)).astype(np.float32)
    words = fit_codebook(frames, 5, rng)
    assert np.linalg.norm(centers[:, None] - words, axis=2).min(axis=1).max() < 0.1


def test_each_frame_gets_nearest_word_of_each_codebook():
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(500, 12)).astype(np.float32)
    codebooks = Codebooks.fit(frames, codebook_count=3, word_count=16, rng=rng)
    words = codebooks.quantize(frames)
    for index, projected in enumerate(np.hsplit(frames @ codebooks.projection, 3)):
        distances = np.linalg.norm(projected[:, :, None] - codebooks.words[index], axis=1)
        np.testing.assert_array_equal(words[:, index], 16 * index + distances.argmin(axis=1))
