"""Search an index for a keyword, or for sounds that are similar to a clip."""

import bisect
import dataclasses
import heapq
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits
lazy from scipy.ndimage import maximum_filter1d

from streamspot.archive.embeddings import EmbeddingKind, dequantize_rows
from streamspot.archive.index import ArchiveIndex
from streamspot.archive.joins import group_consecutive
from streamspot.archive.recordings import Recording, SegmentReader, Span
from streamspot.archive.scheduler import Effort
from streamspot.audio.clips import Clip, ClipLike
from streamspot.events.latent import Windows
from streamspot.events.retrieval import compute_query_vector
from streamspot.keywords.detector import (
    CandidateScreener,
    HitDeduplicator,
    KeywordQuery,
    ScoredCandidate,
)
from streamspot.keywords.encoder import FEATURE_COUNT, FRAME_S
from streamspot.keywords.keyword import Keyword
from streamspot.messages import Hit, shift_hit
from streamspot.settings import DEFAULT_THRESHOLD, SearchSettings
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError, SettingsError

DEFAULT_SOUND_COUNT = 20
MAX_CANDIDATES = 100_000

_BLOCK_ROWS = 2000  # small enough to stay in the CPU cache as floats
_MIN_BATCH_SIZE = 16
_MAX_BATCH_COUNT = 40  # each batch decodes an unseekable recording from its start
_MAX_BATCHES_WITHOUT_HIT = 2
_MIN_SOUND_DISTANCE_S = 2.0  # between two matches in one recording

_log = logging.getLogger(__name__)


class SearchResult(NamedTuple):
    recording: Recording
    hit: Hit


class _Sequence:
    """Consecutive recordings, whose rows form one stream."""

    def __init__(self, index: ArchiveIndex, entries: list[tuple[int, Recording]]) -> None:
        self._index = index
        self._entries = entries
        self._first_rows: list[int] = []

    def iter_rows(self, kind: EmbeddingKind, column_count: int) -> Iterator[Float32Array]:
        """Yield blocks of shape (n_rows, column_count)."""
        block_bytes = _BLOCK_ROWS * column_count
        row_count = 0
        for recording_id, _ in self._entries:
            self._first_rows.append(row_count)
            for content in self._index.iter_embeddings(recording_id, kind):
                row_count += len(content) // column_count
                for offset in range(0, len(content), block_bytes):
                    yield dequantize_rows(content[offset : offset + block_bytes], column_count)

    def locate_row(self, row_index: float) -> tuple[Recording, int]:
        """Return the recording of a row that was yielded, and the index of its first row."""
        position = max(bisect.bisect(self._first_rows, row_index) - 1, 0)
        return self._entries[position][1], self._first_rows[position]


class _WordMatch(NamedTuple):
    sequence_index: int
    recording: Recording  # in which the candidate starts
    first_frame: int  # of `recording` in its sequence
    candidate: ScoredCandidate  # with frames that count from the start of the sequence


class _SoundMatch(NamedTuple):
    """Compares by similarity. Of two equal matches, the earlier one is greater."""

    similarity: float
    negated_position: tuple[int, int]  # the indexes of the sequence and of the window
    end_s: float
    recording: Recording


def search_word(
    index: ArchiveIndex,
    keyword: Keyword,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    span: Span | None = None,
    search: SearchSettings | None = None,
    effort: Effort | None = None,
) -> list[SearchResult]:
    """Return the occurrences of `keyword` in `index`, highest score first.

    Only the verifier reads the recordings: about one second for each likely candidate.
    `effort` applies if recordings must be indexed again because their encoder is outdated.
    """
    search = search or SearchSettings()
    span = span or Span()
    sequences = _select_sequences(index, "words", span, effort)
    with threadpool_limits(1):
        all_matches = _find_word_matches(sequences, KeywordQuery(keyword), span, search)
        matches = heapq.nlargest(MAX_CANDIDATES, all_matches, lambda match: match.candidate.score)
        if keyword.verified:
            matches = list(_verify_matches(matches, threshold))
    results = []
    for _, group in itertools.groupby(_sort_by_time(matches), lambda match: match.sequence_index):
        deduplicator = HitDeduplicator()
        for match in group:
            hit = deduplicator.create_hit(match.candidate)
            if hit and hit.score >= threshold:
                hit = shift_hit(hit, -match.first_frame * FRAME_S)
                hit = replace(hit, end=_limit_to_audio(hit.end, match.recording))
                results.append(SearchResult(match.recording, match.recording.locate_hit(hit)))
    if len(results) > MAX_CANDIDATES / 2:
        _log.warning(
            "only the best %d candidates were checked: narrow the search with --from and --to",
            MAX_CANDIDATES,
        )
    _warn_about_changed_recordings(results)
    return sorted(results, key=lambda result: -result.hit.score)


def search_sound(
    index: ArchiveIndex,
    clip: ClipLike,
    *,
    count: int = DEFAULT_SOUND_COUNT,
    span: Span | None = None,
    effort: Effort | None = None,
) -> list[SearchResult]:
    """Return the `count` windows in `index` that are most similar to `clip`, best first.

    A hit's score is a cosine similarity in the latent space, not a probability. `effort` applies
    if recordings must be indexed again because their encoder is outdated.
    """
    if count < 1:
        raise SettingsError(f"count must be at least 1, not {count}")
    clip = Clip.parse(clip)
    query = _encode_clip(index, clip)
    span = span or Span()
    windows = index.latent_encoder.windows
    index.relocate_recording(clip.path)
    sequences = _select_sequences(index, "sounds", span, effort)
    results = []
    for match in _find_sound_matches(sequences, windows, query, span, count):
        start_s = max(match.end_s - windows.window_s, 0)
        end_s = _limit_to_audio(match.end_s, match.recording)
        hit = Hit(
            kind="event",
            label=f"like {clip.path.stem}",
            score=min(match.similarity, 1),
            start=start_s,
            end=end_s,
            peak=(start_s + end_s) / 2,
        )
        results.append(SearchResult(match.recording, match.recording.locate_hit(hit)))
    _warn_about_changed_recordings(results)
    return results


def _limit_to_audio(end_s: float, recording: Recording) -> float:
    return end_s if recording.next_paths else min(end_s, recording.duration_s)


def _select_sequences(
    index: ArchiveIndex, kind: EmbeddingKind, span: Span, effort: Effort | None
) -> list[_Sequence]:
    """Return the recordings that overlap `span`, and the adjacent ones, which a hit may reach."""
    entries = index.prepare_search(kind, span, effort)
    ids_by_path = {recording.path: recording_id for recording_id, recording in entries}
    sequences = []
    for recordings in group_consecutive(recording for _, recording in entries):
        selected_positions = []
        for position, recording in enumerate(recordings):
            if error := span.find_error(recording.name, recording.start):
                _log.warning("%s, so it is skipped", error)
            elif span.overlaps(recording.start, recording.duration_s):
                selected_positions.append(position)
        if selected_positions:
            selected = recordings[max(selected_positions[0] - 1, 0) : selected_positions[-1] + 2]
            sequences.append(
                _Sequence(index, [(ids_by_path[item.path], item) for item in selected])
            )
    return sequences


def _overlaps_span(span: Span, recording: Recording, start_s: float, end_s: float) -> bool:
    since_s, until_s = span.to_offsets(recording.start)
    return end_s > since_s and start_s < until_s


def _warn_about_changed_recordings(results: Iterable[SearchResult]) -> None:
    for recording in dict.fromkeys(result.recording for result in results):
        if not recording.is_unchanged():
            _log.warning(
                "%s was changed or deleted after indexing: its hits come from the index only",
                recording.name,
            )


def _encode_clip(index: ArchiveIndex, clip: Clip) -> Float32Array:
    """Return the query vector of `clip`. Seek to it if the index shows that seeking is safe."""
    recording = index.find_recording(clip.path)
    if not (recording and recording.is_unchanged()):
        return compute_query_vector(clip, index.latent_encoder)
    with SegmentReader(recording) as reader:
        return compute_query_vector(
            clip, index.latent_encoder, lambda _, start_s, end_s: reader.read(start_s, end_s)
        )


def _find_sound_matches(
    sequences: list[_Sequence], windows: Windows, query: Float32Array, span: Span, count: int
) -> list[_SoundMatch]:
    """Return the `count` highest local maxima of the similarity to `query`, best first."""
    filter_size = 2 * round(_MIN_SOUND_DISTANCE_S / windows.hop_s) + 1
    heap: list[_SoundMatch] = []
    for sequence_index, sequence in enumerate(sequences):
        row_blocks = sequence.iter_rows("sounds", len(query))
        similarities = np.concatenate([rows @ query for rows in row_blocks])
        min_similarity = heap[0].similarity if len(heap) == count else 0
        is_peak = similarities == maximum_filter1d(similarities, filter_size)
        is_peak &= similarities > min_similarity
        is_peak[1:] &= similarities[1:] != similarities[:-1]  # keep one window of a plateau
        for window_index in np.flatnonzero(is_peak).tolist():
            start_row = window_index + 1 - windows.window_frames / windows.hop_frames
            recording, first_row = sequence.locate_row(start_row)
            end_s = (window_index + 1 - first_row) * windows.hop_s
            if not _overlaps_span(span, recording, end_s - windows.window_s, end_s):
                continue
            similarity = float(similarities[window_index])
            match = _SoundMatch(similarity, (-sequence_index, -window_index), end_s, recording)
            if len(heap) < count:
                heapq.heappush(heap, match)
            else:
                heapq.heappushpop(heap, match)
    return sorted(heap, reverse=True)


def _find_word_matches(
    sequences: list[_Sequence], query: KeywordQuery, span: Span, search: SearchSettings
) -> Iterator[_WordMatch]:
    for sequence_index, sequence in enumerate(sequences):
        screener = CandidateScreener([query], svm_c=search.svm_c)
        for rows in sequence.iter_rows("words", FEATURE_COUNT):
            for candidate in screener.push(rows):
                match = _WordMatch(sequence_index, *sequence.locate_row(candidate.start), candidate)
                if _overlaps_span(span, match.recording, *_to_recording_frames(match).span_s):
                    yield match


def _to_recording_frames(match: _WordMatch) -> ScoredCandidate:
    """Return the candidate with frames that count from its recording. It shares its evidence."""
    candidate = match.candidate
    return dataclasses.replace(
        candidate, start=candidate.start - match.first_frame, end=candidate.end - match.first_frame
    )


def _sort_by_time(matches: Iterable[_WordMatch]) -> list[_WordMatch]:
    return sorted(matches, key=lambda match: (match.sequence_index, match.candidate.end))


def _verify_matches(ranked_matches: list[_WordMatch], threshold: float) -> Iterator[_WordMatch]:
    """Verify batches of matches, best first, and stop when consecutive batches have no hit."""
    batch_size = _MIN_BATCH_SIZE + len(ranked_matches) // _MAX_BATCH_COUNT
    batches_without_hit = 0
    for batch in itertools.batched(ranked_matches, batch_size, strict=False):
        matches = list(_verify_batch(batch))
        yield from matches
        if any(match.candidate.score >= threshold for match in matches):
            batches_without_hit = 0
        else:
            batches_without_hit += 1
        if batches_without_hit == _MAX_BATCHES_WITHOUT_HIT:
            return


def _verify_batch(batch: Iterable[_WordMatch]) -> Iterator[_WordMatch]:
    """Yield the matches that the verifier accepts, and those whose audio is unavailable."""
    for recording, matches in itertools.groupby(_sort_by_time(batch), lambda item: item.recording):
        if not recording.is_unchanged():
            yield from matches
            continue
        with SegmentReader(recording) as reader:
            for match in matches:
                try:
                    is_accepted = _to_recording_frames(match).run_verifier(reader.read)
                except AudioError as error:
                    _log.warning("cannot verify a candidate: %s", error)
                    is_accepted = True
                if is_accepted:
                    yield match
