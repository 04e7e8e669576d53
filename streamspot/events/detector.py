"""The event detector: it scores sliding windows, and groups the scores into events.

Times are level indexes, which count the 10 ms steps of the stream's level envelope.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from streamspot.audio.units import LEVELS_PER_SECOND, NATS_PER_DB
from streamspot.events.loudness import LOUD_NOISE, LoudnessScorer
from streamspot.events.model import EventModel
from streamspot.features.buffer import RingBuffer
from streamspot.features.frontend import FeatureBlock
from streamspot.features.normalization import NARROWBAND_BAND_COUNT, TO_LOG_MEL
from streamspot.messages import Hit, generate_id
from streamspot.settings import DEFAULT_THRESHOLD, MIN_THRESHOLD, STANDARD_FRAMES
from streamspot.util.arrays import Float32Array

_LOOKBACK_S = 3.0  # how long before its first window an event may start
# The pause that ends an event is a fraction of the event's duration, within these limits.
_PAUSE_FRACTION = 0.35
_MIN_PAUSE_S = 1.0
_MAX_PAUSE_S = 3.0
# A sound this much louder may mask a long event. Its pause then starts up to `_MAX_PAUSE_S` later.
_MASKING_DB = 3.0


@dataclass
class _OpenEvent:
    id: str = field(default_factory=generate_id)
    score: float = 0.0
    start: int = 0
    end: int = 0
    peak: int = 0
    last_active: int = 0  # the end of the latest window that sustained the event
    pause_start: int = 0
    start_score: float = 0.0  # the score of the window that determined `start`
    loud_db: float = 0.0  # levels from here upward belong to the event
    peak_db: float = 0.0
    is_announced: bool = False


class EventTracker:
    """Groups one label's window scores into events.

    The windows give approximate times, and `levels_db` refines them. Every event's end is returned,
    and its onset too once its score reaches `threshold`. The grouping does not depend on
    `threshold`, so lowering it only adds hits.
    """

    def __init__(
        self, label: str, levels_db: RingBuffer, *, window_s: float, threshold: float
    ) -> None:
        self._label = label
        self._levels_db = levels_db
        self._window_levels = round(window_s * LEVELS_PER_SECOND)
        self._threshold = threshold
        self._event: _OpenEvent | None = None
        self._previous_end = 0

    @property
    def is_idle(self) -> bool:
        return self._event is None

    def push(self, score: float, window_end: int) -> Hit | None:
        """Take the score of the window that ends at `window_end`; return an onset or an end."""
        if self._event is None:
            if score < MIN_THRESHOLD:
                return None
            self._event = _OpenEvent()
        event = self._event
        if score < max(MIN_THRESHOLD, min(event.score, DEFAULT_THRESHOLD) / 2):
            duration_s = (event.end - event.start) / LEVELS_PER_SECOND
            max_pause_s = np.clip(_PAUSE_FRACTION * duration_s, _MIN_PAUSE_S, _MAX_PAUSE_S)
            may_be_masked = window_end - event.last_active <= _MAX_PAUSE_S * LEVELS_PER_SECOND
            if duration_s >= _MAX_PAUSE_S and may_be_masked:
                latest_db = self._levels_db[window_end - self._window_levels : window_end]
                if latest_db.max(initial=-np.inf) > event.peak_db + _MASKING_DB:
                    event.pause_start = window_end
            has_ended = window_end - event.pause_start > max_pause_s * LEVELS_PER_SECOND
            return self.flush() if has_ended else None

        window_start = max(window_end - self._window_levels, self._previous_end)
        window_db = self._levels_db[window_start:window_end]
        if not len(window_db):
            return None
        # A low-scoring lead-in is not the start of the high-scoring sound that follows it.
        is_much_stronger = score >= min(2 * event.start_score, DEFAULT_THRESHOLD)
        if event.start_score < DEFAULT_THRESHOLD and is_much_stronger:
            self._locate_start(event, window_start, window_end)
            event.start_score = score
        if score > event.score:
            event.score = score
            event.peak = window_start + int(window_db.argmax())
            event.peak_db = float(window_db.max())
        if len(loud_offsets := np.flatnonzero(window_db >= event.loud_db)):
            event.end = max(event.end, window_start + int(loud_offsets[-1]) + 1)
        event.last_active = event.pause_start = window_end
        event.end = max(event.end, event.peak + 1, window_end - 2 * self._window_levels)
        if event.is_announced or event.score < self._threshold:
            return None
        event.is_announced = True
        return self._create_hit(event, ongoing=True)

    def flush(self) -> Hit | None:
        """End the open event, if there is one, and return its final hit."""
        event = self._event
        if event is None:
            return None
        self._event = None
        if event.score >= DEFAULT_THRESHOLD:
            self._previous_end = event.end
        return self._create_hit(event, ongoing=False)

    def _locate_start(self, event: _OpenEvent, window_start: int, window_end: int) -> None:
        """Start `event` at the window's first loud level, or earlier if it was loud before too."""
        earliest = max(window_start - round(_LOOKBACK_S * LEVELS_PER_SECOND), self._previous_end)
        recent_db = self._levels_db[earliest:window_end]
        window_offset = window_start - earliest
        peak_db = float(recent_db[window_offset:].max())
        floor_db = float(recent_db.min())
        event.loud_db = peak_db - min(20.0, max(3.0, (peak_db - floor_db) / 2))
        onset = window_offset + int((recent_db[window_offset:] >= event.loud_db).argmax())
        # If a moderately scored sound never fell near the background, this is the same sound.
        quiet_db = event.loud_db
        if event.start_score >= DEFAULT_THRESHOLD / 2:
            quiet_db = (event.loud_db + floor_db) / 2
        quiet_offsets = np.flatnonzero(recent_db[:onset] < quiet_db)
        if len(quiet_offsets):
            event.start = earliest + int(quiet_offsets[-1]) + 1
        else:  # a scene that was loud throughout is no evidence of an earlier start
            event.start = earliest if earliest == self._previous_end else window_start

    def _create_hit(self, event: _OpenEvent, *, ongoing: bool) -> Hit:
        return Hit(
            id=event.id,
            kind="event",
            label=self._label,
            score=event.score,
            start=event.start / LEVELS_PER_SECOND,
            end=event.end / LEVELS_PER_SECOND,
            peak=max(event.peak, event.start) / LEVELS_PER_SECOND,
            ongoing=ongoing,
        )


class _WindowScorer:
    """Scores one stream's windows with one part of a model."""

    def __init__(self, model: EventModel, *, loud_noise: bool) -> None:
        windows = model.latent.windows
        self.model = model
        self.labels = (*model.labels, LOUD_NOISE) if loud_noise else model.labels
        self._fold_in = model.latent.create_rolling_fold_in()
        self._window_count = 0
        self._rows = RingBuffer(windows.window_frames + 2 * windows.hop_frames)
        self._hop_levels = windows.hop_s * LEVELS_PER_SECOND
        self._loudness = None
        if loud_noise:
            hop_levels = round(self._hop_levels)
            row_levels = hop_levels // windows.hop_frames
            self._loudness = LoudnessScorer(hop_levels=hop_levels, row_levels=row_levels)

    def push(self, samples: Float32Array, rows: Float32Array) -> tuple[list[int], Float32Array]:
        """Return the end of each new window, and the scores (n_windows, n_labels)."""
        if self._loudness:
            self._loudness.push(samples, rows)
        if self.model.suppression_filters:  # only corrections read past rows
            self._rows.push(rows)
        vectors = self._fold_in.push(self.model.latent.codebooks.quantize(rows))
        if not len(vectors):
            return [], vectors
        hop_counts = self._window_count + 1 + np.arange(len(vectors))
        window_ends = np.round(hop_counts * self._hop_levels).astype(np.int64)
        self._window_count += len(vectors)
        windows = self.model.latent.windows

        def get_rows(index: int) -> Float32Array:
            return self._rows[windows.locate_rows(int(hop_counts[index]) - 1)]

        scores = self.model.compute_scores(vectors)
        self.model.apply_corrections(scores, get_rows)
        if self._loudness:
            suppression = self.model.suppression_filters.get(LOUD_NOISE)

            def is_suppressed(index: int) -> bool:
                # A rise is scored with a delay, so the latest hop is already inside the sound.
                hop_rows = get_rows(index)[-windows.hop_frames :]
                return bool(suppression and suppression.is_suppressed(hop_rows))

            loud_scores = self._loudness.score_windows(window_ends, is_suppressed)
            scores = np.column_stack((scores, loud_scores))
        return window_ends.tolist(), scores


def list_event_labels(model: EventModel, *, loud_noise: bool) -> list[str]:
    """Return the labels that a detector can report with `model`, the optional ones last."""
    labels = model.default_labels
    if loud_noise and _find_loudness_part(model):
        labels.append(LOUD_NOISE)
    return list(dict.fromkeys(labels + model.all_labels))


def _find_loudness_part(model: EventModel) -> EventModel | None:
    """Return the first part with an encoder, which `loud_noise` needs to exclude speech.

    Return None if there is none, or if a trained label of that name replaces the built-in one.
    """
    if LOUD_NOISE in model.all_labels:
        return None
    return next((part for part in model.parts if part.latent.extractor.encoder), None)


class EventDetector:
    """Detects events in one stream.

    `thresholds` maps each label to track to the score at which its onset is announced.
    """

    def __init__(self, model: EventModel, thresholds: Mapping[str, float]) -> None:
        loudness_part = _find_loudness_part(model) if LOUD_NOISE in thresholds else None
        self._scorers = [
            _WindowScorer(part.select_labels(thresholds), loud_noise=part is loudness_part)
            for part in model.parts
        ]
        extractors = [part.latent.extractor for part in model.parts]
        self._row_streams = {extractor: extractor.create_stream() for extractor in extractors}
        windows_s = {
            label: scorer.model.latent.windows.window_s
            for scorer in self._scorers
            for label in scorer.labels
        }
        history_s = _LOOKBACK_S + max(windows_s.values(), default=0) + 1
        self._levels_db = RingBuffer(round(history_s * LEVELS_PER_SECOND))
        self._trackers = {
            label: EventTracker(
                label, self._levels_db, window_s=windows_s[label], threshold=threshold
            )
            for label, threshold in thresholds.items()
            if label in windows_s
        }
        self.frame_settings = (
            *(extractor.frame_settings for extractor in self._row_streams),
            STANDARD_FRAMES,
        )

    def push(self, block: FeatureBlock) -> list[Hit]:
        hits = []
        for label, window_ends, scores in self.score_block(block):
            tracker = self._trackers[label]
            if tracker.is_idle and max(scores) < MIN_THRESHOLD:
                continue
            for score, window_end in zip(scores, window_ends, strict=True):
                if hit := tracker.push(score, window_end):
                    hits.append(hit)
        return hits

    def score_block(self, block: FeatureBlock) -> Iterator[tuple[str, list[int], list[float]]]:
        """Yield (label, window ends, scores) for each tracked label that has new windows."""
        # Only bands that every source has, so that a sound's times do not depend on its rate.
        bands = np.exp(block.frames[STANDARD_FRAMES] @ TO_LOG_MEL[:, :NARROWBAND_BAND_COUNT])
        self._levels_db.push((np.log(bands.sum(axis=1)) / NATS_PER_DB).astype(np.float32))
        rows = {
            extractor: extract_rows(block.frames[extractor.frame_settings])
            for extractor, extract_rows in self._row_streams.items()
        }
        for scorer in self._scorers:
            window_ends, scores = scorer.push(block.samples, rows[scorer.model.latent.extractor])
            if window_ends:
                for label, column in zip(scorer.labels, scores.T.tolist(), strict=True):
                    if label in self._trackers:
                        yield label, window_ends, column

    def flush(self) -> list[Hit]:
        return [hit for tracker in self._trackers.values() if (hit := tracker.flush())]
