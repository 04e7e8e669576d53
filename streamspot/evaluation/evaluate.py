"""Scans labeled audio, and matches the hits to the labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamspot.audio.clips import Clip
from streamspot.evaluation.metrics import MISSED, NO_HIT_SCORE, LabelScores, Report
from streamspot.events.loudness import LOUD_NOISE
from streamspot.labels.dataset import BACKGROUND, DatasetLike, load_dataset
from streamspot.labels.names import normalize_label
from streamspot.messages import Hit
from streamspot.spotter import Spotter, scan
from streamspot.util.errors import ExampleError
from streamspot.util.threads import ProgressCallback, ignore_progress, map_in_threads

_TOLERANCE_S = 0.5  # labeled times are approximate


class Matching(NamedTuple):
    target_scores: list[float]  # for each target, its best hit's score or `NO_HIT_SCORE`
    false_alarms: list[Hit]


def match_hits(hits: Sequence[Hit], targets: Sequence[Clip]) -> Matching:
    """Match one label's hits in one recording to the labeled clips that they overlap.

    A keyword clip with times matches at most one hit. An event may match several clips, and a clip
    several events, because labelers segment a series of barks in different ways.
    """
    hits = sorted(hits, key=lambda hit: hit.start)
    starts_s = np.array([hit.start for hit in hits])
    max_ends_s = np.maximum.accumulate([hit.end for hit in hits])
    matched: set[int] = set()
    target_scores = []
    for clip in sorted(targets, key=lambda clip: clip.start_s):
        earliest_s = clip.start_s - _TOLERANCE_S
        first = int(np.searchsorted(max_ends_s, earliest_s))
        stop = int(np.searchsorted(starts_s, clip.end_s + _TOLERANCE_S))
        indexes = [index for index in range(first, stop) if hits[index].end >= earliest_s]
        if clip.span_s and hits and hits[0].kind == "keyword":
            indexes = [index for index in indexes if index not in matched]
            indexes.sort(key=lambda index: (not _overlaps(hits[index], clip), -hits[index].score))
            indexes = indexes[:1]
        matched.update(indexes)
        target_scores.append(max((hits[index].score for index in indexes), default=NO_HIT_SCORE))
    return Matching(target_scores, [hit for index, hit in enumerate(hits) if index not in matched])


def _overlaps(hit: Hit, clip: Clip) -> bool:
    return hit.start < clip.end_s and hit.end > clip.start_s


def evaluate(
    clips: DatasetLike,
    spotter: Spotter | None = None,
    *,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Scan every recording of `clips` in full, and compare the hits with the labels.

    Unlabeled audio counts as background. `progress` counts recordings.
    """
    if spotter is None:
        spotter = Spotter()
    dataset = load_dataset(clips)
    dataset_labels = frozenset().union(*dataset.values())
    spotter = _enable_optional_labels(spotter, set(map(normalize_label, dataset_labels)))
    known_labels = {normalize_label(label): label for label in spotter.labels}
    unknown_labels = sorted(
        label for label in dataset_labels if normalize_label(label) not in known_labels
    )
    if len(unknown_labels) == len(dataset_labels):
        raise ExampleError(f"no clip has one of the detected labels: {', '.join(spotter.labels)}")
    # Most sounds are loud, but datasets seldom label them as such.
    if LOUD_NOISE not in map(normalize_label, dataset_labels):
        known_labels.pop(LOUD_NOISE, None)

    targets: dict[Path, dict[str, list[Clip]]] = {clip.path: defaultdict(list) for clip in dataset}
    for clip, labels in dataset.items():
        for label in labels:
            targets[clip.path][known_labels.get(normalize_label(label), label)].append(clip)
    unfiltered_spotter = spotter.with_threshold(0)
    scan_recording = partial(_scan_recording, spotter=unfiltered_spotter)
    builder = _ReportBuilder(sorted(known_labels.values()), spotter.config.default_threshold)
    with map_in_threads(scan_recording, targets, progress=progress) as results:
        for recording_targets, (hits, duration_s) in zip(targets.values(), results, strict=True):
            builder.add_recording(hits, recording_targets, duration_s)
    return builder.build_report(unknown_labels)


def _enable_optional_labels(spotter: Spotter, names: set[str]) -> Spotter:
    """Return a spotter that also detects the optional labels among `names`."""
    config = spotter.config
    taken_names = set(map(normalize_label, spotter.labels))
    added = {
        label: config.default_threshold
        for label in spotter.models.optional_labels
        if label.name in names - taken_names
    }
    thresholds = added | config.thresholds
    return Spotter.from_config(spotter.models, replace(config, thresholds=thresholds))


def _scan_recording(path: Path, spotter: Spotter) -> tuple[list[Hit], float]:
    """Return a recording's hits and its decoded duration in seconds."""
    duration_s = 0.0

    def update_duration(position_s: float, _total_s: float | None) -> None:
        nonlocal duration_s
        duration_s = position_s

    hits = list(scan(path, spotter, progress=update_duration))
    return hits, duration_s


class _ReportBuilder:
    """Accumulates the scores and the confusion matrix over recordings."""

    def __init__(self, labels: Sequence[str], threshold: float) -> None:
        self._labels = labels
        self._threshold = threshold
        self._duration_s = 0.0
        self._target_scores: dict[str, list[float]] = defaultdict(list)
        self._false_alarm_scores: dict[str, list[float]] = defaultdict(list)
        self._confusion: dict[str, Counter[str]] = defaultdict(Counter)

    def add_recording(
        self, hits: list[Hit], targets: Mapping[str, list[Clip]], duration_s: float
    ) -> None:
        self._duration_s += duration_s
        labeled_clips = [(label, clip) for label, clips in targets.items() for clip in clips]
        for _, clip in labeled_clips:
            if clip.start_s >= duration_s:
                raise ExampleError(
                    f"{clip} starts past the recording's end: are the times in seconds?"
                )
        starts_s = np.array([clip.start_s for _, clip in labeled_clips]) - _TOLERANCE_S
        ends_s = np.array([clip.end_s for _, clip in labeled_clips]) + _TOLERANCE_S
        for label in self._labels:
            label_hits = [hit for hit in hits if hit.label == label]
            target_scores, false_alarms = match_hits(label_hits, targets.get(label, []))
            self._target_scores[label] += target_scores
            self._false_alarm_scores[label] += (hit.score for hit in false_alarms)
            for score in target_scores:
                self._confusion[label][label if score >= self._threshold else MISSED] += 1
            for hit in false_alarms:
                if hit.score >= self._threshold:
                    indexes = np.flatnonzero((starts_s <= hit.peak) & (hit.peak <= ends_s))
                    true_labels = (labeled_clips[index][0] for index in indexes)
                    true_label = next((name for name in true_labels if name != label), BACKGROUND)
                    self._confusion[true_label][label] += 1

    def build_report(self, unknown_labels: Sequence[str]) -> Report:
        """Return the report, without the labels that have neither targets nor false alarms."""
        label_scores = []
        for label in self._labels:
            targets = np.sort(self._target_scores[label])
            false_alarms = np.sort(self._false_alarm_scores[label])
            if len(targets) or (false_alarms >= self._threshold).any():
                hours = self._duration_s / 3600
                label_scores.append(LabelScores(label, targets, false_alarms, hours))
        columns = [*(scores.label for scores in label_scores), MISSED]
        rows = [label for label in (*self._labels, *unknown_labels) if label in self._confusion]
        confusion = {
            row: {column: self._confusion[row][column] for column in columns}
            for row in (*rows, BACKGROUND)
        }
        return Report(self._threshold, label_scores, confusion, unknown_labels)
