"""The corpus rows that bundled models may be trained on, and their held-out subset."""

import csv
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from streamspot.audio.sources import read_audio
from streamspot.util.arrays import Float32Array

CORPUS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "corpus"
ALERT_LABELS = (
    "baby_cry",
    "bang",
    "car_horn",
    "dog",
    "glass_break",
    "knock",
    "scream",
    "siren",
    "smoke_alarm",
)
LABEL_ALIASES = frozendict(
    gun_shot="bang",
    dog_bark="dog",
    gunshot="bang",
    explosion="bang",
    fireworks="bang",
    glass_breaking="glass_break",
    crying_baby="baby_cry",
    door_wood_knock="knock",
)
_UNSEEN_COLLECTIONS = ("everyday/antum/", "everyday/soundmonster/", "everyday/stayfordogs/")
_STEADY_LABEL_PREFIXES = (
    "rain", "wind", "sea_waves", "waves", "engine", "environment", "stream", "fan", "room_tone",
    "ambien", "washing_machine", "vacuum_cleaner", "airplane", "helicopter", "crowd",
    "street_noise", "background", "boat", "radiator", "crickets",
)  # fmt: skip
# For each target, the corpus labels that a listener could confuse with it. Their clips are neither
# positive nor negative examples of that target.
_AMBIGUOUS_PATTERNS = frozendict(
    bang=r"slam|bang|^balloon$|^hits?(_|$)|smash|shot|^misc_hit",
    glass_break=r"smash|glass_rattle",
    knock=r"smash_fail_(door|wood)",
    car_horn=r"^siren$|street_noise|honk",  # fire engines honk
    scream=r"^baby_cry$|crowd|children",
    smoke_alarm=r"clock_alarm",
    speech=r"speech|voc|voice|crowd|talk|chatter|laugh|sing",
)


@dataclass(frozen=True)
class Row:
    """One clip of the corpus manifest."""

    path: str
    set: str
    label: str
    recording: str  # clips of one recording are always on the same side of a split
    duration_s: float

    @property
    def is_unseen(self) -> bool:
        """Whether the clip's entire collection is excluded from training."""
        return self.path.startswith(_UNSEEN_COLLECTIONS)

    @property
    def is_held_out(self) -> bool:
        """Whether the clip is only for validation and calibration.

        A seventh of the recordings are held out, except those of the scarce alert labels.
        """
        is_scarce = self.label in ALERT_LABELS and self.set != "sesa"
        return self.is_unseen or (zlib.crc32(self.recording.encode()) % 7 == 0 and not is_scarce)

    @property
    def is_steady(self) -> bool:
        """Whether the clip can be the background of other sounds."""
        is_ambient = self.set == "noise" or self.label.startswith(_STEADY_LABEL_PREFIXES)
        return self.duration_s >= 4 and is_ambient

    def read_audio(self) -> Float32Array:
        return read_audio(CORPUS_DIRECTORY / self.path)


def find_ambiguous_labels(label: str) -> frozenset[str]:
    """Return the targets that a clip with the corpus label `label` could be confused with."""
    return frozenset(
        target for target, pattern in _AMBIGUOUS_PATTERNS.items() if re.search(pattern, label)
    )


def read_table(name: str) -> list[dict[str, str]]:
    with (CORPUS_DIRECTORY / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_training_rows() -> list[Row]:
    """Return the CC0 and CC-BY rows of the train split, without duplicates and mixed labels."""
    return [
        Row(
            path=row["path"],
            set=row["set"],
            label=LABEL_ALIASES.get(row["label"], row["label"]),
            recording=_get_recording_id(row),
            duration_s=float(row["seconds"]),
        )
        for row in read_table("manifest.csv")
        if row["split"] == "train" and row["licence"] in ("CC0", "CC-BY")
        # esc10 duplicates recordings of esc50, and sesa's "casual" contains some fireworks.
        if row["set"] != "esc10" and row["label"] != "casual"
    ]


def _get_recording_id(row: dict[str, str]) -> str:
    if row["set"] == "esc50":
        return Path(row["path"]).stem.split("-")[1]
    return row["speaker"] or row["path"]
