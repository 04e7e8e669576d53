"""A stream of the held-out sounds, on which event thresholds are set and labels are measured."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter1d

from streamspot.audio.augmentation import mix_background
from streamspot.audio.synthesis import normalize_peak
from streamspot.audio.units import RATE_HZ
from streamspot.util.arrays import BoolArray, Float32Array
from tools.training.clip_bank import Metadata, read_shards
from tools.training.corpus import ALERT_LABELS

_ALERT_SNRS_DB = (25, 25, 10)  # each alert clip occurs once at each of these
_UNSPECIFIC_LABELS = ("animal", "monster", "other", "synthetic")
_MAX_EVENT_S = 6
_DELAY_S = 1.5  # a score this long after a clip still belongs to it
_MIN_ALARM_INTERVAL_S = 4


@dataclass(frozen=True)
class ValidationStream:
    samples: Float32Array
    clips: list[Metadata]
    spans_s: np.ndarray  # (n_clips, 2): where each clip plays

    @property
    def hours(self) -> float:
        return len(self.samples) / RATE_HZ / 3600

    def find_peaks(self, scores: Float32Array, step_s: float) -> Float32Array:
        """Take (n_steps, n_labels); return each clip's highest scores, (n_clips, n_labels)."""
        starts = (self.spans_s[:, 0] / step_s).astype(int).clip(max=len(scores) - 1)
        return np.maximum.reduceat(scores, starts + (starts < len(scores) - 1))

    def find_negatives(self, label: str) -> BoolArray:
        """Return the clips whose own label shows that they are not `label`."""
        return np.array(
            [
                label not in (clip["label"], *clip["ambiguous"])
                and clip["label"] not in _UNSPECIFIC_LABELS
                for clip in self.clips
            ]
        )

    def mask_steps(self, is_selected: BoolArray, step_count: int, step_s: float) -> BoolArray:
        """Return which steps lie in a selected clip, or just after one."""
        mask = np.zeros(step_count, bool)
        for start_s, end_s in self.spans_s[is_selected]:
            mask[int(start_s / step_s) : int((end_s + _DELAY_S) / step_s) + 1] = True
        return mask

    def list_false_alarms(
        self, scores: Float32Array, step_s: float, is_negative: BoolArray
    ) -> Float32Array:
        """Return the local maxima of `scores` in the negative clips, the highest first."""
        is_counted = ~self.mask_steps(~is_negative, len(scores), step_s)
        counted = np.where(is_counted, scores, -np.inf)
        is_peak = counted == maximum_filter1d(counted, round(_MIN_ALARM_INTERVAL_S / step_s))
        return -np.sort(-counted[is_peak & is_counted])


def build_validation_stream(bank_directory: Path) -> ValidationStream:
    """Lay the held-out clips end to end, each over one of the held-out backgrounds."""
    rng = np.random.default_rng(0)
    clips = read_shards(bank_directory.glob("held-out-*.zip"))
    backgrounds = [
        samples.astype(np.float32)
        for clip, samples in clips
        if clip["steady"] and clip["label"] != "music" and set(clip["ambiguous"]) <= {"speech"}
    ]
    occurrences = [
        (clip, samples, snr_db)
        for clip, samples in clips
        for snr_db in (_ALERT_SNRS_DB if clip["label"] in ALERT_LABELS else _ALERT_SNRS_DB[:1])
    ]
    parts = []
    spans = []
    ordered_clips = []
    position = 0
    for index in rng.permutation(len(occurrences)):
        clip, samples, snr_db = occurrences[index]
        sound = normalize_peak(samples[: None if clip["steady"] else _MAX_EVENT_S * RATE_HZ])
        lead_in = 0 if clip["steady"] else RATE_HZ // 2
        padded = np.pad(sound, (lead_in, round(_DELAY_S * RATE_HZ) * (not clip["steady"])))
        background = backgrounds[rng.integers(len(backgrounds))]
        parts.append(mix_background(padded, background, below_db=snr_db) * rng.uniform(0.1, 0.4))
        spans.append((position + lead_in, position + lead_in + len(sound)))
        ordered_clips.append(clip)
        position += len(padded)
    return ValidationStream(np.concatenate(parts), ordered_clips, np.array(spans) / RATE_HZ)
