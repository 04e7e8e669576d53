"""The classes of the teacher as optional event labels, and how well the student learned them."""

import re
from pathlib import Path

import numpy as np
import torch

from streamspot.labels.counts import DetectionCounts
from streamspot.util.arrays import BoolArray, Float32Array
from tools.training.corpus import ALERT_LABELS, CORPUS_DIRECTORY
from tools.training.event_validation import ValidationStream
from tools.training.yamnet import Yamnet

# These are offered whatever their metrics are, because users ask for them.
REQUIRED_LABELS = (
    "alarm", "car_alarm", "cat", "chainsaw", "cough", "doorbell", "engine", "footsteps",
    "laughter", "music", "running_water", "shout", "speech",
)  # fmt: skip
MIN_CLIP_COUNT = 4
# ESC-50's names for the labels that it has recordings of.
ESC50_LABELS = frozendict(
    applause="clapping",
    breathing="breathing",
    cat="cat",
    cattle="cow",
    chainsaw="chainsaw",
    church_bell="church_bells",
    cough="coughing",
    cricket="crickets",
    crow="crow",
    crowing="rooster",
    footsteps="footsteps",
    frog="frog",
    helicopter="helicopter",
    laughter="laughing",
    pig="pig",
    rain="rain",
    sheep="sheep",
    sneeze="sneezing",
    snoring="snoring",
    thunder="thunderstorm",
    toilet_flush="toilet_flush",
    train="train",
    typing="keyboard_typing",
    vacuum_cleaner="vacuum_cleaner",
)
_POOLED_NAMES = frozendict(
    footsteps=("walk", "run"),
    running_water=("water_tap", "sink", "bathtub", "stream", "pour", "trickle"),
    shout=("shout", "yell", "bellow", "children_shouting"),
    doorbell=("doorbell", "ding_dong"),
)
# These describe a recording or repeat an alert, and are no sound to report.
_EXCLUDED_NAMES = (
    "silence", "sound_effect", "inside", "outside", "field_recording", "screaming", "walk",
    "smoke_detector", "vehicle_horn", *ALERT_LABELS,
)  # fmt: skip
_HOP_FRAMES = 64
_TEACHER_LOG_ODDS_RANGE = -2.2, 0
_TEACHER_CLIP_COUNT = 12
_MIN_F_MEASURE = 0.3


def map_teacher_classes() -> dict[str, list[int]]:
    """Return each candidate label with the teacher's classes, of which the highest counts."""
    lines = (CORPUS_DIRECTORY.parent / "teachers" / "yamnet-labels.txt").read_text("utf-8")
    classes: dict[str, list[int]] = {}
    for index, title in enumerate(lines.splitlines()):
        name = re.sub(r"[^a-z]+", "_", re.split(r",| \(", title.lower())[0])
        classes.setdefault(name, []).append(index)
    for label, names in _POOLED_NAMES.items():
        classes[label] = [index for name in names for index in classes[name]]
    return {name: classes[name] for name in sorted(classes) if name not in _EXCLUDED_NAMES}


def pool_classes(logits: Float32Array, classes: dict[str, list[int]]) -> Float32Array:
    return np.stack([logits[..., indexes].max(axis=-1) for indexes in classes.values()], axis=-1)


@torch.no_grad()
def find_teacher_peaks(stream: ValidationStream, bank_directory: Path) -> Float32Array:
    """Return the teacher's highest logit for each clip and class."""
    teacher = Yamnet(bank_directory)
    logits = teacher.classify_stream(torch.from_numpy(stream.samples), _HOP_FRAMES).numpy()
    return stream.find_peaks(logits, _HOP_FRAMES / 100)


def find_teacher_detections(peak_logits: Float32Array) -> BoolArray:
    """Return the clips in which the teacher detects one label.

    Its scores for rare classes are low even for a clear sound. The threshold therefore falls from
    0.5 toward 0.1 until a dozen clips pass.
    """
    threshold = np.clip(np.sort(peak_logits)[-1 - _TEACHER_CLIP_COUNT], *_TEACHER_LOG_ODDS_RANGE)
    return peak_logits > threshold


def count_detections(
    label: str, is_detected: BoolArray, is_expected: BoolArray, hours: float
) -> DetectionCounts:
    """Compare one flag for each clip."""
    return DetectionCounts(
        label,
        found=int((is_detected & is_expected).sum()),
        missed=int((~is_detected & is_expected).sum()),
        false_alarms=int((is_detected & ~is_expected).sum()),
        hours=round(hours, 2),
    )


def is_learned(counts: DetectionCounts) -> bool:
    has_evidence = counts.found + counts.missed >= MIN_CLIP_COUNT and counts.found > 1
    return has_evidence and counts.f_measure >= _MIN_F_MEASURE
