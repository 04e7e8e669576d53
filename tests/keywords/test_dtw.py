import numpy as np
import pytest
from hypothesis import given, strategies
from support import seeds, split_blocks, split_fractions

from streamspot.keywords.dtw import (
    Candidate,
    CandidateSearch,
    OnlineDtw,
    align_query,
    compute_global_cost,
    normalize_rows,
)


def compute_naive_dtw(distances, *, free_start=True):
    """Fill the whole DTW table. Return the best cost and start frame for each end frame."""
    frame_count, length = distances.shape
    entry_frames = range(-1, frame_count if free_start else 0)
    table = {(frame, -1): (0.0, frame + 1) for frame in entry_frames}
    for frame in range(frame_count):
        for row in range(length):
            distance = distances[frame, row]
            step_costs = {
                (frame - 1, row - 1): distance,
                (frame - 1, row - 2): distance + distances[frame, row - 1],
                (frame - 2, row - 1): (distance + distances[frame - 1, row]) / 2,
            }
            paths = [
                (table[cell][0] + cost, table[cell][1])
                for cell, cost in step_costs.items()
                if cell in table
            ]
            if paths:
                table[frame, row] = min(paths)
    ends = [table.get((frame, length - 1), (np.inf, 0)) for frame in range(frame_count)]
    return np.array([total / length for total, _ in ends]), np.array([start for _, start in ends])


def generate_frames(rng, count):
    return normalize_rows(rng.normal(size=(count, 16)).astype(np.float32))


def test_online_dtw_matches_worked_example():
    query = np.array([1.0, 2, 3])
    stream = np.array([9.0, 1, 2, 2.5, 3, 9])
    distances = np.abs(stream[:, None] - OnlineDtw.stack_queries([query[:, None]]).T)
    costs, starts = OnlineDtw([3]).push(distances)
    # The query's 2 is aligned with 2 and 2.5, and costs their mean distance.
    assert costs[4, 0] == pytest.approx(0.25 / 3)
    assert starts[4, 0] == 1
    assert costs[0, 0] == np.inf  # one frame cannot match three


@given(seeds, strategies.lists(strategies.integers(2, 9), min_size=1, max_size=3), split_fractions)
def test_online_dtw_equals_naive_dtw_for_any_split(seed, lengths, fractions):
    rng = np.random.default_rng(seed)
    queries = [generate_frames(rng, length) for length in lengths]
    stream = generate_frames(rng, 50)
    distances = 1 - stream @ OnlineDtw.stack_queries(queries).T
    dtw = OnlineDtw(lengths)
    for _ in range(2):
        results = [dtw.push(block) for block in split_blocks(distances, fractions)]
        costs, starts = map(np.concatenate, zip(*results, strict=True))
        for index, query in enumerate(queries):
            expected_costs, expected_starts = compute_naive_dtw(1 - stream @ query.T)
            np.testing.assert_allclose(costs[:, index], expected_costs, atol=1e-5)
            has_path = np.isfinite(expected_costs)
            np.testing.assert_array_equal(starts[has_path, index], expected_starts[has_path])
        dtw.reset()


@given(seeds, strategies.integers(2, 12), strategies.integers(1, 20))
def test_global_and_traced_alignments_equal_naive_dtw(seed, query_length, frame_count):
    rng = np.random.default_rng(seed)
    query = generate_frames(rng, query_length)
    frames = generate_frames(rng, frame_count)
    distances = 1 - frames @ query.T
    global_costs, _ = compute_naive_dtw(distances, free_start=False)
    assert compute_global_cost(distances) == pytest.approx(global_costs[-1], abs=1e-5)
    subsequence_costs, _ = compute_naive_dtw(distances)
    cost, path = align_query(query, frames)
    assert cost == pytest.approx(subsequence_costs.min(), abs=1e-5)
    assert np.isinf(cost) or set(np.diff(path)) <= {0, 1, 2}


def test_online_dtw_memory_is_constant():
    dtw = OnlineDtw([30, 40])

    def count_bytes():
        return sum(value.nbytes for value in vars(dtw).values() if isinstance(value, np.ndarray))

    initial_bytes = count_bytes()
    dtw.push(np.ones((50_000, 74), np.float32))
    assert count_bytes() == initial_bytes < 4000


@pytest.mark.parametrize("frame_offset", [2**31 - 20, 2**32 - 20, 5 * 2**32 - 20])
def test_match_starts_are_correct_when_frame_index_overflows_32_bits(frame_offset):
    distances = np.random.default_rng(0).random((90, 8), np.float32)
    _, expected = OnlineDtw([6]).push(distances)
    dtw = OnlineDtw([6])
    dtw._frame_count = frame_offset
    _, actual = dtw.push(distances)
    np.testing.assert_array_equal(actual[30:] - frame_offset, expected[30:])


@given(seeds, split_fractions)
def test_each_occurrence_of_query_gives_one_candidate(seed, fractions):
    rng = np.random.default_rng(seed)
    query = generate_frames(rng, 20)
    stream = generate_frames(rng, 200)
    stream[30:50] = query
    stream[100:130] = query[np.arange(30) * 2 // 3]
    search = CandidateSearch([query], [0.3])
    blocks = split_blocks(stream, fractions)
    exact, stretched = [candidate for block in blocks for candidate in search.push(block)]
    assert exact == Candidate(0, 30, 50)
    assert (stretched.start // 5, stretched.end) == (20, 130)
