"""The online keyword detector: DTW proposes candidates, and SVMs and the verifier score them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from streamspot.audio.units import to_samples
from streamspot.features.buffer import RingBuffer
from streamspot.features.frontend import FeatureBlock
from streamspot.keywords.dtw import DECISION_DELAY_FRAMES, Candidate, CandidateSearch, align_query
from streamspot.keywords.encoder import DELAY_FRAMES, FRAME_S, EncoderStream, get_non_speech_scores
from streamspot.keywords.keyword import Keyword, encode_take
from streamspot.keywords.scoring import (
    Evidence,
    LogisticModel,
    compute_keyword_evidence,
    compute_quality_evidence,
    get_match_evidence,
    load_scoring_models,
)
from streamspot.keywords.svm import compute_aligned_misclassification
from streamspot.keywords.template import TOLERANCE_FRAMES, Match
from streamspot.keywords.verifier import (
    MARGIN_S,
    compute_verifier_frames,
    extract_window,
    load_verifier,
)
from streamspot.messages import Hit
from streamspot.settings import DEFAULT_THRESHOLD, MIN_THRESHOLD, STANDARD_FRAMES, SearchSettings
from streamspot.util.arrays import Float32Array

_PUBLISHED_EVIDENCE = ("dtw_cost", "misclassification", "svm_margin", "verifier_dtw_cost")
# A wrong take rejects a candidate if its cost is below this fraction of the nearest example's.
_WRONG_TAKE_COST_RATIO = 0.7
# The limits of the non-speech score around an isolated word, and within it.
_MIN_PAUSE_SCORE = 0.5
_MAX_MUFFLED_SCORE = 0.2


@dataclass(frozen=True, eq=False, slots=True)
class ScoredCandidate:
    """A candidate, in encoder frames. Each stage adds to its `evidence`."""

    keyword: Keyword
    start: int
    end: int
    evidence: Evidence

    @property
    def span_s(self) -> tuple[float, float]:
        return self.start * FRAME_S, self.end * FRAME_S

    @property
    def score(self) -> float:
        models = load_scoring_models()
        model = models.verifier if "verifier_dtw_cost" in self.evidence else models.encoder
        return model.compute_score(self.evidence)

    def passes_screen(self, screen: LogisticModel) -> bool:
        """Return whether the candidate is worth the expensive stages.

        A clear word between pauses is rare in speech, so the verifier can check all of those.
        """
        is_isolated = self.evidence["alone"] > _MIN_PAUSE_SCORE
        is_clear = self.evidence["muffled"] <= _MAX_MUFFLED_SCORE
        if is_isolated and is_clear and self.keyword.verified:
            return True
        return screen.compute_log_odds(self.evidence) >= 0

    def run_verifier(self, read_samples: Callable[[float, float], Float32Array]) -> bool:
        """Add the verifier's evidence. Return False if the verifier finds no match.

        `read_samples(start_s, end_s)` returns that part of the stream, or less at the stream's end.
        """
        assert self.keyword.verifier_template
        start_s, end_s = self.span_s
        offset_s = max(start_s - MARGIN_S, 0)
        samples = read_samples(offset_s, end_s + MARGIN_S)
        window = extract_window(samples, start_s - offset_s, end_s - offset_s)
        match = self.keyword.verifier_template.find_match(compute_verifier_frames(window))
        if match:
            self.evidence.update(get_match_evidence(match, "verifier_"))
        return match is not None


class KeywordQuery:
    """A keyword with the data that a search computes once for it."""

    def __init__(self, keyword: Keyword) -> None:
        self.keyword = keyword
        self.evidence = compute_keyword_evidence(keyword)

    @cached_property
    def _example_and_wrong_frames(self) -> tuple[list[Float32Array], list[Float32Array]]:
        examples = [self.keyword.template.frames]
        wrong_takes: list[Float32Array] = []
        for take in self.keyword.takes:
            encoded = encode_take(take)
            group = wrong_takes if take.is_wrong else examples
            group.append(encoded.frames[encoded.word_slice])
        return examples, wrong_takes

    def matches_wrong_take(self, frames: Float32Array) -> bool:
        """Return whether `frames` are much closer to a wrong take than to any example."""
        if len(self.keyword.examples) == len(self.keyword.takes):
            return False
        example_cost, wrong_cost = (
            min(align_query(word, frames).cost for word in words)
            for words in self._example_and_wrong_frames
        )
        return wrong_cost < _WRONG_TAKE_COST_RATIO * example_cost


class CandidateScreener:
    """Searches a stream of encoder frames, and yields the candidates that pass the screen."""

    def __init__(self, queries: Sequence[KeywordQuery], *, svm_c: float) -> None:
        self._queries = list(queries)
        self._queries_by_keyword = {query.keyword: query for query in queries}
        self._svm_c = svm_c
        templates = [query.keyword.template for query in queries]
        self._search = CandidateSearch(
            [template.frames for template in templates],
            [template.cost_limit.item() for template in templates],
        )
        max_match_frames = 2 * max(len(template.frames) for template in templates)
        # How far behind the stream's position a new candidate can start.
        self.lookback_frames = max_match_frames + DECISION_DELAY_FRAMES
        self._frames = RingBuffer(self.lookback_frames + DECISION_DELAY_FRAMES)

    def push(self, frames: Float32Array) -> Iterator[ScoredCandidate]:
        """Take encoder frames; yield candidates with all evidence except the verifier's."""
        for candidate, match in self.propose_candidates(frames):
            if candidate.passes_screen(load_scoring_models().screen):
                span = slice(candidate.start - TOLERANCE_FRAMES, candidate.end + TOLERANCE_FRAMES)
                query = self._queries_by_keyword[candidate.keyword]
                if not query.matches_wrong_take(self._frames[span]):
                    self.add_misclassification(candidate, match)
                    yield candidate

    def propose_candidates(self, frames: Float32Array) -> Iterator[tuple[ScoredCandidate, Match]]:
        """Take encoder frames; yield every DTW candidate, with the inexpensive evidence."""
        self._frames.push(frames)
        for candidate in self._search.push(frames):
            query = self._queries[candidate.query_index]
            keyword = query.keyword
            word_frames = self._frames[candidate.start : candidate.end]
            if match := keyword.template.find_match(word_frames):
                evidence = query.evidence | get_match_evidence(match)
                evidence |= compute_quality_evidence(keyword, match, len(word_frames))
                evidence["alone"] = self._compute_pause_score(candidate)
                yield ScoredCandidate(keyword, candidate.start, candidate.end, evidence), match

    def add_misclassification(self, candidate: ScoredCandidate, match: Match) -> None:
        candidate.evidence["misclassification"] = compute_aligned_misclassification(
            candidate.keyword.template.unit_frames, match.aligned_frames, c=self._svm_c
        )

    def _compute_pause_score(self, candidate: Candidate) -> float:
        """Return the mean non-speech score before or after `candidate`, whichever is lower."""
        _, start, end = candidate
        before = self._frames[start - DECISION_DELAY_FRAMES : start - TOLERANCE_FRAMES]
        after = self._frames[end + TOLERANCE_FRAMES : end + DECISION_DELAY_FRAMES]
        sides = (get_non_speech_scores(frames).tolist() for frames in (before, after))
        return min(sum(scores) / len(scores) if scores else 1.0 for scores in sides)


class HitDeduplicator:
    """Converts one stream's candidates, in time order, to one hit per utterance."""

    def __init__(self) -> None:
        self._suppressed_until_frame: dict[Keyword, float] = {}

    def is_duplicate(self, candidate: ScoredCandidate) -> bool:
        return candidate.start < self._suppressed_until_frame.get(candidate.keyword, 0)

    def create_hit(self, candidate: ScoredCandidate) -> Hit | None:
        """Return the hit, or None for a duplicate or a score below `MIN_THRESHOLD`."""
        if self.is_duplicate(candidate) or (score := candidate.score) < MIN_THRESHOLD:
            return None
        if score >= DEFAULT_THRESHOLD:  # not the user's threshold: lowering it must only add hits
            overlap = (candidate.end - candidate.start) / 4
            self._suppressed_until_frame[candidate.keyword] = candidate.end - overlap
        start_s, end_s = candidate.span_s
        evidence = candidate.evidence
        return Hit(
            kind="keyword",
            label=candidate.keyword.name,
            score=score,
            start=start_s,
            end=end_s,
            peak=(start_s + end_s) / 2,
            evidence={name: evidence[name] for name in _PUBLISHED_EVIDENCE if name in evidence},
        )


class KeywordDetector:
    """Detects keywords in one stream: it encodes, screens, verifies and deduplicates."""

    frame_settings = (STANDARD_FRAMES,)

    def __init__(self, keywords: Sequence[Keyword], search: SearchSettings) -> None:
        self.screener = CandidateScreener(list(map(KeywordQuery, keywords)), svm_c=search.svm_c)
        self._encoder = EncoderStream()
        self._deduplicator = HitDeduplicator()
        history_s = (self.screener.lookback_frames + DELAY_FRAMES) * FRAME_S + 1
        self._samples = RingBuffer(to_samples(history_s))
        if any(keyword.verified for keyword in keywords):
            load_verifier()  # missing weights are an error now, not at the first candidate

    def push(self, block: FeatureBlock) -> list[Hit]:
        hits = []
        for candidate in self.screener.push(self.encode_block(block)):
            if self._deduplicator.is_duplicate(candidate) or not self.verify_candidate(candidate):
                continue
            if hit := self._deduplicator.create_hit(candidate):
                hits.append(hit)
        return hits

    def flush(self) -> list[Hit]:
        return []  # the silence that pads the end of a stream has finalized every candidate

    def encode_block(self, block: FeatureBlock) -> Float32Array:
        """Buffer the block's samples for the verifier, and return its encoder frames."""
        self._samples.push(block.samples)
        return self._encoder.push(block.frames[STANDARD_FRAMES])

    def verify_candidate(self, candidate: ScoredCandidate) -> bool:
        """Run the verifier if the keyword uses it. Return False if it finds no match."""
        if not candidate.keyword.verified:
            return True
        return candidate.run_verifier(self._read_samples)

    def _read_samples(self, start_s: float, end_s: float) -> Float32Array:
        return self._samples[to_samples(start_s) : to_samples(end_s)]
