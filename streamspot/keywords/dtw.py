"""Dynamic time warping (DTW): online subsequence search, alignment and candidate selection.

A path takes one of three steps: diagonal, "fast" (one stream frame for two query frames) or "slow"
(two stream frames for one query frame, at their mean distance). A cost is the mean distance per
query frame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamspot.nn.dense import Dense
from streamspot.util.arrays import Float32Array, Int64Array
from streamspot.util.jit import jit_kernel

DECISION_DELAY_FRAMES = 8  # a match becomes a candidate if no better one follows within this delay
_FAST_STEP = 1
_SLOW_STEP = 2


@jit_kernel
def _advance_columns(
    distances: Float32Array,
    first_frame: int,
    free_start: bool,
    last_rows: Int64Array,
    totals: Float32Array,
    path_starts: NDArray[np.int32],
    previous_distances: Float32Array,
    costs: Float32Array,
    match_starts: Int64Array,
) -> None:
    """Advance the three DTW columns by each row of `distances`; fill `costs` and `match_starts`.

    The queries are stacked, and each is preceded by two entry rows where its paths begin.
    `path_starts` is int32 and wraps around, so that it fits the same vector lanes as `totals`.
    """
    row_count = distances.shape[1]
    for i in range(len(distances)):
        frame = first_frame + i
        distance = distances[i]
        new_totals = totals[frame % 3]
        old_totals = totals[(frame + 2) % 3]
        older_totals = totals[(frame + 1) % 3]
        new_starts = path_starts[frame % 3]
        old_starts = path_starts[(frame + 2) % 3]
        older_starts = path_starts[(frame + 1) % 3]
        for row in range(row_count - 2):  # all loads come first, so that the loop vectorizes
            best = old_totals[row + 1]
            start = old_starts[row + 1]
            fast = old_totals[row] + distance[row + 1]
            fast_start = old_starts[row]
            slow = older_totals[row + 1] + np.float32(0.5) * (
                previous_distances[row + 2] - distance[row + 2]
            )
            slow_start = older_starts[row + 1]
            start = fast_start if fast < best else start
            best = min(best, fast)
            new_starts[row + 2] = slow_start if slow < best else start
            new_totals[row + 2] = min(best, slow) + distance[row + 2]
        entry_row = 0
        for query, last_row in enumerate(last_rows):
            costs[i, query] = new_totals[last_row] / (last_row - entry_row - 1)
            match_starts[i, query] = frame - ((frame - new_starts[last_row]) & 0xFFFFFFFF)
            new_totals[entry_row] = np.inf
            new_totals[entry_row + 1] = 0.0 if free_start else np.inf
            new_starts[entry_row + 1] = np.int32((frame + 1 + 2**31) % 2**32 - 2**31)
            entry_row = last_row + 1
        for row in range(row_count):
            previous_distances[row] = distance[row]


class OnlineDtw:
    """Subsequence DTW of several queries against one stream, in three columns of memory.

    `lengths` are the queries' frame counts. Without `free_start`, matches start at frame 0.
    """

    def __init__(self, lengths: Sequence[int], *, free_start: bool = True) -> None:
        self._free_start = free_start
        self._last_rows = np.cumsum(np.array(lengths, np.int64) + 2) - 1
        self._entry_rows = self._last_rows - np.array(lengths, np.int64)
        self.reset()

    @staticmethod
    def stack_queries(queries: Sequence[Float32Array]) -> Float32Array:
        """Return the (n_stacked, n_features) rows to which `push` expects distances."""
        return np.concatenate([np.pad(query, ((2, 0), (0, 0))) for query in queries])

    def reset(self) -> None:
        row_count = self._last_rows[-1] + 1
        self._totals = np.full((3, row_count), np.inf, np.float32)
        self._totals[2, self._entry_rows] = 0
        self._path_starts = np.zeros((3, row_count), np.int32)
        self._previous_distances = np.zeros(row_count, np.float32)
        self._frame_count = 0

    def push(self, distances: Float32Array) -> tuple[Float32Array, Int64Array]:
        """Return the cost and start frame of each query's best match that ends at each frame.

        `distances` is (n_frames, n_stacked). Both results are (n_frames, n_queries).
        """
        shape = len(distances), len(self._last_rows)
        costs = np.empty(shape, np.float32)
        match_starts = np.empty(shape, np.int64)
        _advance_columns(
            np.ascontiguousarray(distances, np.float32),
            self._frame_count,
            self._free_start,
            self._last_rows,
            self._totals,
            self._path_starts,
            self._previous_distances,
            costs,
            match_starts,
        )
        self._frame_count += len(distances)
        return costs, match_starts


def compute_global_cost(distances: Float32Array) -> float:
    """Return the cost of aligning all frames with a whole query; take (n_frames, query_length)."""
    dtw = OnlineDtw([distances.shape[1]], free_start=False)
    costs, _ = dtw.push(np.pad(distances, ((0, 0), (2, 0))))
    return float(costs[-1, 0])


@jit_kernel
def _trace_best_path(distances: Float32Array, path: Int64Array) -> float:
    """Fill `path` with the frame index for each query frame, and return the cost."""
    frame_count, query_length = distances.shape
    totals = np.full((frame_count + 2, query_length + 2), np.inf, np.float32)
    totals[1:, 1] = 0
    steps = np.zeros((frame_count, query_length), np.int8)
    for frame in range(frame_count):
        for row in range(query_length):
            best = totals[frame + 1, row + 1]
            fast = totals[frame + 1, row] + distances[frame, row - 1]
            slow = totals[frame, row + 1] + np.float32(0.5) * (
                distances[frame - 1, row] - distances[frame, row]
            )
            if fast < best:
                best = fast
                steps[frame, row] = _FAST_STEP
            if slow < best:
                best = slow
                steps[frame, row] = _SLOW_STEP
            totals[frame + 2, row + 2] = best + distances[frame, row]
    frame = int(totals[2:, -1].argmin())
    row = query_length - 1
    cost = float(totals[frame + 2, -1]) / query_length
    while row >= 0 and frame >= 0:
        path[row] = frame
        step = steps[frame, row]
        if step == _FAST_STEP:
            path[row - 1] = frame
        frame -= 1 + int(step == _SLOW_STEP)
        row -= 1 + int(step == _FAST_STEP)
    return float(cost)


class Alignment(NamedTuple):
    cost: float  # mean cosine distance; infinite if the frames are too few to hold the query
    path: Int64Array  # the frame index for each query frame


def align_query(query: Float32Array, frames: Float32Array) -> Alignment:
    """Return the best match of `query` within a short sequence of `frames`, all unit vectors."""
    path = np.zeros(len(query), np.int64)
    return Alignment(float(_trace_best_path(1 - frames @ query.T, path)), path)


@jit_kernel
def _normalize_rows(frames: Float32Array) -> Float32Array:
    unit_frames = np.empty_like(frames)
    for i in range(len(frames)):
        squared_norm = np.float32(1e-18)
        for j in range(frames.shape[1]):
            squared_norm += frames[i, j] * frames[i, j]
        for j in range(frames.shape[1]):
            unit_frames[i, j] = frames[i, j] / np.sqrt(squared_norm)
    return unit_frames


def normalize_rows(frames: Float32Array) -> Float32Array:
    """Scale each row to unit length. A zero row stays zero."""
    return _normalize_rows(np.ascontiguousarray(frames, np.float32))


class Candidate(NamedTuple):
    query_index: int
    start: int  # frame index
    end: int  # exclusive


@jit_kernel
def _select_candidates(
    costs: Float32Array,
    match_starts: Int64Array,
    first_frame: int,
    cost_limits: Float32Array,
    best_costs: Float32Array,
    best_spans: Int64Array,
    candidates: Int64Array,
) -> int:
    """Update each query's best match; write the final ones to `candidates`; return their count."""
    count = 0
    for i in range(len(costs)):
        position = first_frame + i + 1
        for query in range(len(cost_limits)):
            cost = costs[i, query]
            start = best_spans[query, 0]
            end = best_spans[query, 1]
            is_pending = position - end <= DECISION_DELAY_FRAMES
            is_separate = match_starts[i, query] >= end - (end - start) // 4
            replaces_best = cost < best_costs[query] or (is_separate and not is_pending)
            if cost < cost_limits[query] and replaces_best:
                best_costs[query] = cost
                best_spans[query, 0] = match_starts[i, query]
                best_spans[query, 1] = position
            elif position - end == DECISION_DELAY_FRAMES:
                candidates[count, 0] = query
                candidates[count, 1] = start
                candidates[count, 2] = end
                count += 1
    return count


class CandidateSearch:
    """Proposes each local minimum of a query's cosine cost that is below its cost limit."""

    def __init__(self, queries: Sequence[Float32Array], cost_limits: Sequence[float]) -> None:
        self._dtw = OnlineDtw([len(query) for query in queries])
        stacked = OnlineDtw.stack_queries(queries)
        self._compute_distances = Dense(-stacked.T, np.ones(len(stacked), np.float32))
        self._cost_limits = np.array(cost_limits, np.float32)
        self._best_costs = np.full(len(queries), np.inf, np.float32)
        self._best_spans = np.full((len(queries), 2), -2 * DECISION_DELAY_FRAMES, np.int64)
        self._frame_count = 0

    def push(self, frames: Float32Array) -> list[Candidate]:
        """Take unit vectors (n_frames, n_features); return the candidates that are now final."""
        costs, match_starts = self._dtw.push(self._compute_distances(frames))
        capacity = (len(frames) // DECISION_DELAY_FRAMES + 1) * len(self._cost_limits)
        candidates = np.empty((capacity, 3), np.int64)
        count = _select_candidates(
            costs,
            match_starts,
            self._frame_count,
            self._cost_limits,
            self._best_costs,
            self._best_spans,
            candidates,
        )
        self._frame_count += len(frames)
        return [Candidate(*row) for row in candidates[:count].tolist()]
