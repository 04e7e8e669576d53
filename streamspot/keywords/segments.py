"""The segment search of Vavrek et al., as published. docs/papers.md lists what the paper omits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
from scipy.spatial.distance import cdist

from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.features.buffer import RingBuffer
from streamspot.features.frontend import FeatureBlock, FrontEnd, get_hop_s
from streamspot.keywords.dtw import compute_global_cost
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.svm import compute_misclassification, fit_unscaled_svm
from streamspot.keywords.takes import MAX_WORD_S
from streamspot.messages import Hit
from streamspot.settings import DEFAULT_THRESHOLD, MIN_THRESHOLD, FrameSettings, SearchSettings
from streamspot.util.arrays import Float32Array

_MIN_WINDOW_MS = 10.0  # one pitch period of a low voice
_MAX_WINDOW_MS = 100


def get_query_frame_settings(search: SearchSettings, query_s: float) -> FrameSettings:
    """Return frame settings with a window proportional to `query_s`, at 50% overlap."""
    window_ms = min(max(1000 * query_s * search.window_share, _MIN_WINDOW_MS), _MAX_WINDOW_MS)
    hop_ms = 1000 * to_samples(window_ms / 2000) / RATE_HZ
    return msgspec.structs.replace(search.frames, window_ms=2 * hop_ms, hop_ms=hop_ms)


def compute_alignment_cost(query: Float32Array, segment: Float32Array) -> float:
    """Return the paper's minimum-cost alignment: the Euclidean distance per query frame."""
    return compute_global_cost(cdist(segment, query).astype(np.float32))


class _Query:
    """One example, and a buffer of the stream's frames at that example's window length."""

    def __init__(self, samples: Float32Array, search: SearchSettings) -> None:
        self.settings = get_query_frame_settings(search, len(samples) / RATE_HZ)
        self.frames = FrontEnd(self.settings).compute_frames(samples)
        self.hop_s = get_hop_s(self.settings)
        self.shift_frames = max(1, round(len(self.frames) * search.shift_share))
        self.buffer = RingBuffer(math.ceil((search.utterance_s + MAX_WORD_S + 2) / self.hop_s))

    def get_segments(self, start_s: float, end_s: float) -> dict[int, Float32Array]:
        """Return the segments that end between the two times, keyed by their first frame."""
        length = len(self.frames)
        shift = self.shift_frames
        min_start = round(start_s / self.hop_s) - length
        first_start = max(0, math.ceil(min_start / shift) * shift)
        stop = min(round(end_s / self.hop_s), self.buffer.count + 1) - length
        starts = range(first_start, stop, shift)
        return {start: self.buffer[start : start + length] for start in starts}


@dataclass
class _KeywordState:
    name: str
    queries: list[_Query]
    last_hit_end_s: float = 0.0


class SegmentDetector:
    """Searches each utterance for each example. Hits come at its end, so up to 10 s late."""

    def __init__(self, keywords: Iterable[Keyword], search: SearchSettings) -> None:
        self._search = search
        self._keywords = [
            _KeywordState(keyword.name, [_Query(take.word, search) for take in keyword.examples])
            for keyword in keywords
        ]
        self._queries = [query for keyword in self._keywords for query in keyword.queries]
        self.frame_settings = [query.settings for query in self._queries]
        self._utterance_count = 0

    def push(self, block: FeatureBlock) -> list[Hit]:
        for query in self._queries:
            query.buffer.push(block.frames[query.settings])
        position_s = min(query.buffer.count * query.hop_s for query in self._queries)
        hits = []
        while (self._utterance_count + 1) * self._search.utterance_s <= position_s:
            hits += self._search_next_utterance()
        return hits

    def flush(self) -> list[Hit]:
        return self._search_next_utterance()

    def _search_next_utterance(self) -> list[Hit]:
        start_s = self._utterance_count * self._search.utterance_s
        self._utterance_count += 1
        return [hit for keyword in self._keywords for hit in self._find_hits(keyword, start_s)]

    def _find_hits(self, keyword: _KeywordState, utterance_start_s: float) -> list[Hit]:
        """Return the keyword's hits in one utterance. Of overlapping hits, the best is kept."""
        candidates = [
            hit
            for query in keyword.queries
            for hit in self._score_candidates(keyword.name, query, utterance_start_s)
        ]
        hits: list[Hit] = []
        for hit in sorted(candidates, key=lambda hit: -hit.score):
            is_separate = all(hit.end <= other.start or other.end <= hit.start for other in hits)
            if is_separate and hit.start >= keyword.last_hit_end_s and hit.score >= MIN_THRESHOLD:
                hits.append(hit)
        ends_s = [hit.end for hit in hits if hit.score >= DEFAULT_THRESHOLD]
        keyword.last_hit_end_s = max([keyword.last_hit_end_s, *ends_s])
        return hits

    def _score_candidates(
        self, label: str, query: _Query, utterance_start_s: float
    ) -> Iterator[Hit]:
        """Yield the lowest-cost segments of one utterance, scored by misclassification."""
        search = self._search
        segments = query.get_segments(utterance_start_s, utterance_start_s + search.utterance_s)
        costs = {
            start: compute_alignment_cost(query.frames, segment)
            for start, segment in segments.items()
        }
        for start in sorted(costs, key=costs.__getitem__)[: search.candidates]:
            rates = compute_misclassification(
                query.frames, segments[start], c=search.svm_c, fit=fit_unscaled_svm
            )
            # This is 1, which scores 0.5, where the candidate just meets both limits of the paper.
            ratio = min(
                min(rates.query, rates.candidate) / search.class_limit,
                rates.overall / search.error_limit,
            )
            start_s = start * query.hop_s
            length_s = len(query.frames) * query.hop_s
            yield Hit(
                kind="keyword",
                label=label,
                score=ratio**2 / (1 + ratio**2),
                start=start_s,
                end=start_s + length_s,
                peak=start_s + length_s / 2,
                evidence={"dtw_cost": costs[start], "misclassification": rates.overall},
            )
