"""The metrics of an evaluation, at any threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamspot.labels.counts import DetectionCounts
from streamspot.util.arrays import Float64Array

MISSED = "missed"  # the last column of the confusion matrix
NO_HIT_SCORE = -1.0  # the score of a labeled clip without a hit
_FALSE_ALARM_COST = 999.9  # NIST's β for spoken term detection, with one trial per second


@dataclass(frozen=True, eq=False)
class LabelScores:
    """One label's scores in `hours` of audio. Both arrays are in ascending order."""

    label: str
    target_scores: Float64Array  # one for each labeled clip
    false_alarm_scores: Float64Array
    hours: float

    def count_detections(self, threshold: float) -> DetectionCounts:
        missed_count = int(np.searchsorted(self.target_scores, threshold))
        detected_count = len(self.target_scores) - missed_count
        false_alarm_count = int(np.count_nonzero(self.false_alarm_scores >= threshold))
        return DetectionCounts(
            self.label, detected_count, missed_count, false_alarm_count, self.hours
        )

    def compute_error_rates(self, thresholds: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the fraction of clips missed, and the false alarms per hour, at each threshold."""
        missed_counts = np.searchsorted(self.target_scores, thresholds)
        rejected_counts = np.searchsorted(self.false_alarm_scores, thresholds)
        false_alarm_counts = len(self.false_alarm_scores) - rejected_counts
        return missed_counts / len(self.target_scores), false_alarm_counts / self.hours


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `evaluate`."""

    threshold: float
    label_scores: Sequence[LabelScores]
    confusion: Mapping[str, Mapping[str, int]]  # by true label, then by reported label
    unknown_labels: Sequence[str]  # in the dataset, but not among the spotter's labels

    @property
    def tallies(self) -> list[DetectionCounts]:
        """Each label's counts at `threshold`."""
        return [scores.count_detections(self.threshold) for scores in self.label_scores]

    @property
    def scores_with_targets(self) -> list[LabelScores]:
        """The scores of the labels that occur in the dataset."""
        return [scores for scores in self.label_scores if len(scores.target_scores)]

    @cached_property
    def thresholds(self) -> Float64Array:
        """Every threshold at which a metric changes, in ascending order."""
        arrays = []
        for scores in self.scores_with_targets:
            arrays += [scores.target_scores, scores.false_alarm_scores]
        all_scores = np.concatenate(arrays)
        return np.unique([*all_scores[all_scores >= 0], self.threshold, 1.0])

    def compute_term_weighted_values(self, thresholds: Float64Array) -> Float64Array:
        """Return NIST's term-weighted value at each threshold: 1 is perfect, and no hits give 0."""
        values = []
        for scores in self.scores_with_targets:
            miss_rates, false_alarms_per_hour = scores.compute_error_rates(thresholds)
            trial_count = max(3600 * scores.hours - len(scores.target_scores), 1)
            penalties = _FALSE_ALARM_COST * false_alarms_per_hour * scores.hours / trial_count
            values.append(1 - miss_rates - penalties)
        return np.asarray(np.mean(values, axis=0))

    @property
    def term_weighted_value(self) -> float:
        return float(self.compute_term_weighted_values(np.array([self.threshold]))[0])

    def find_optimum(self) -> tuple[float, float]:
        """Return the highest term-weighted value, and the threshold that gives it."""
        values = self.compute_term_weighted_values(self.thresholds)
        return float(values.max()), float(self.thresholds[values.argmax()])
