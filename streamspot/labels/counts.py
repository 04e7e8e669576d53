"""Precision, recall and F-measure, computed from detection counts."""

import msgspec


class DetectionCounts(msgspec.Struct, frozen=True):
    """The evaluation result for one label. A metric is None if its denominator is 0.

    Model files and JSON output contain the names of the fields and metrics.
    """

    label: str
    found: int  # true positives
    missed: int  # false negatives
    false_alarms: int  # false positives
    hours: float  # the duration of the evaluated audio

    @property
    def precision(self) -> float | None:
        return _compute_ratio(self.found, self.found + self.false_alarms)

    @property
    def recall(self) -> float | None:
        return _compute_ratio(self.found, self.found + self.missed)

    @property
    def f_measure(self) -> float | None:
        return _compute_ratio(2 * self.found, 2 * self.found + self.missed + self.false_alarms)

    @property
    def false_alarms_an_hour(self) -> float | None:
        return _compute_ratio(self.false_alarms, self.hours)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
