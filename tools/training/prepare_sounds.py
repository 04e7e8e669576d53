"""Write the bank that the event models are trained from: labeled sounds, and the teacher."""

import argparse
import csv
import functools
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import tflite
from python_speech_features import get_filterbanks
from safetensors.numpy import save_file

from streamspot.audio.sources import read_segment
from streamspot.audio.synthesis import generate_hum, generate_noise, generate_siren, normalize_peak
from streamspot.audio.units import RATE_HZ, compute_envelope_dbfs
from streamspot.settings import STANDARD_FRAMES
from streamspot.util.errors import AudioError
from tools.training import corpus
from tools.training.clip_bank import Metadata, write_shards
from tools.training.corpus import ALERT_LABELS, CORPUS_DIRECTORY
from tools.training.synthetic_sounds import GENERATORS

type EncodedClip = tuple[Metadata, bytes]

MANIFEST_PATH = Path(__file__).with_name("sounds.csv")
_PIECE_S = 10
_MAX_CLIP_S = {"music": 10, "ambience": 30, "speech": 6}
_MAX_GROUP_S = 90
_SYNTHETIC_COUNT = 80  # of each kind
_STEADY_LABELS = (
    "ambience", "bird", "crowd", "engine", "fire", "frog", "insect", "machine", "rain", "water",
    "wind",
)  # fmt: skip
# The targets that a collected clip may contain, by its label.
_AMBIGUOUS_TARGETS = {
    "alarm": ["siren", "smoke_alarm"],
    "ambience": ["speech"],
    "baby": ["baby_cry", "speech"],
    "crying": ["baby_cry", "scream", "speech"],
    "dog_other": ["dog"],
    "explosion_effect": ["bang"],
    "glass": ["glass_break"],
    "grunt": ["scream", "speech"],
    "horn": ["car_horn"],
    "monster": ["scream", "speech", "dog"],
    "ricochet": ["bang"],
    "scream": ["speech", "baby_cry"],
    "silenced_gunshot": ["bang"],
    "synthetic": ["bang"],
    "wolf": ["dog"],
}


def read_yamnet(path: Path) -> dict[str, np.ndarray]:
    """Return the weights of the TensorFlow Lite model in torch's layout."""
    model = tflite.Model.GetRootAsModel(path.read_bytes(), 0)
    graph = model.Subgraphs(0)

    def read_tensor(index: int) -> np.ndarray:
        tensor = graph.Tensors(index)
        content = model.Buffers(tensor.Buffer()).DataAsNumpy()
        return content.view(np.float32).reshape(tensor.ShapeAsNumpy())

    arrays = {"mel_filters": read_tensor(53).T, "weight": read_tensor(32), "bias": read_tensor(22)}
    axes = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
    index = 0
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        name = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        if name in axes:
            arrays[f"weight.{index}"] = read_tensor(operator.Inputs(1)).transpose(axes[name])
            arrays[f"bias.{index}"] = read_tensor(operator.Inputs(2))
            index += 1
    return {name: np.ascontiguousarray(array, np.float16) for name, array in arrays.items()}


def encode_opus(samples: np.ndarray) -> bytes:
    """Encode like the corpus, so that the codec says nothing about a clip's label."""
    samples = np.pad(normalize_peak(samples) * 0.7, (0, max(RATE_HZ // 4 - len(samples), 320)))
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = RATE_HZ
    content = io.BytesIO()
    # libsndfile rejects a file whose audio fits on one page.
    page_microseconds = min(len(samples) * 10**6 // RATE_HZ // 3, 10**6)
    with av.open(content, "w", "ogg", {"page_duration": str(page_microseconds)}) as container:
        options = {"b": "24000", "compression_level": "1"}
        stream = container.add_stream("libopus", RATE_HZ, options, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def find_span(samples: np.ndarray) -> tuple[int, int]:
    """Return the range from just before a clip's onset to the end of its decay."""
    levels = compute_envelope_dbfs(samples, 80)
    first = np.argmax(levels > levels.max() - 30)
    last = np.flatnonzero(levels > levels.max() - 60)[-1]
    return int(max(first - 1, 0) * 80), int((last + 2) * 80)


def describe_clip(label: str, pool: str, group: str, *, is_steady: bool) -> Metadata:
    ambiguous = {*corpus.find_ambiguous_labels(label), *_AMBIGUOUS_TARGETS.get(label, ())}
    if label.startswith(("slam", "hit", "misc_hit", "door")):
        ambiguous.discard("bang")  # an operator takes these for false alarms
    return {
        "label": label,
        "pool": label if label in (*ALERT_LABELS, "speech") and pool != "synthetic" else pool,
        "ambiguous": sorted(ambiguous - {label}),
        "steady": is_steady,
        "group": group,
        "class": -1,
        "held_out": False,
    }


def list_corpus_clips() -> Iterator[EncodedClip]:
    rows = corpus.list_training_rows()
    classes = sorted({row.label for row in rows if row.set == "esc50"})
    for row in rows:
        if row.set in ("speech", "arabic") and zlib.crc32(row.path.encode()) % 12:
            continue  # speech is all much alike
        label = "speech" if row.set == "arabic" else row.label
        is_steady = row.is_steady or (label == "music" and row.duration_s >= 8)
        pool = "esc50" if row.set == "esc50" else "other"
        metadata = describe_clip(label, pool, row.recording, is_steady=is_steady)
        metadata["class"] = classes.index(label) if row.set == "esc50" else -1
        metadata["held_out"] = row.is_held_out
        samples = row.read_audio()
        if np.ptp(samples) > 1e-4:
            metadata["span"] = find_span(samples)
            yield metadata, (CORPUS_DIRECTORY / row.path).read_bytes()


def list_collected_clips(clones: Path) -> Iterator[EncodedClip]:
    """Yield the clips of MANIFEST_PATH, of which a seventh of the groups are held out."""
    with MANIFEST_PATH.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    group_durations_s = Counter()
    for row in rows:
        label = row["label"]
        group = row["group"]
        if group_durations_s[group, label] > _MAX_GROUP_S:
            continue
        path = clones / row["repository"].replace("/", "+") / row["path"]
        try:
            samples = read_segment(path, 0, _MAX_CLIP_S.get(label, _PIECE_S))
        except AudioError as error:
            print(error)
            continue
        if len(samples) < RATE_HZ // 10 or np.ptp(samples) < 1e-4:
            continue
        samples = samples[slice(*find_span(samples))]
        group_durations_s[group, label] += len(samples) / RATE_HZ
        is_steady = label in _STEADY_LABELS and len(samples) > 5 * RATE_HZ
        metadata = describe_clip(label, "other", group, is_steady=is_steady)
        metadata["held_out"] = zlib.crc32(group.encode()) % 7 == 0
        metadata["path"] = f"{row['repository']}/{row['path']}"
        for piece in np.array_split(samples, max(round(len(samples) / RATE_HZ / _PIECE_S), 1)):
            if np.ptp(piece) > 1e-4:
                yield metadata, encode_opus(piece)


def list_synthetic_clips() -> Iterator[EncodedClip]:
    rng = np.random.default_rng(0)
    for index in range(_SYNTHETIC_COUNT):
        noise = generate_noise(4, rng, slope=rng.uniform(0, 2.5))
        if index % 4 == 0:
            noise = noise * np.float32(10 ** rng.uniform(-4, 0)) + generate_hum(4, rng)
        sounds = {name: generate(rng) for name, generate in GENERATORS.items()} | {"noise": noise}
        for name, samples in sounds.items():
            is_steady = name == "noise" or (name in ("machine", "chimes") and index % 4 == 0)
            metadata = describe_clip(name, "synthetic", f"{name}:{index}", is_steady=is_steady)
            yield metadata, encode_opus(samples[: 5 * RATE_HZ])


def list_two_tone_sirens() -> Iterator[EncodedClip]:
    """Yield high-low sirens, which are common in Europe and rare in the recordings."""
    rng = np.random.default_rng(100)
    for index in range(2 * _SYNTHETIC_COUNT):
        samples = generate_siren(6, rng, period_s=rng.uniform(0.7, 2.2), two_tone=True)
        metadata = describe_clip("siren", "synthetic", f"two_tone:{index}", is_steady=False)
        yield metadata | {"pool": "two_tone"}, encode_opus(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="holds OWNER+NAME for each listed repository")
    parser.add_argument("bank", type=Path, help="the output directory; finished parts are kept")
    arguments = parser.parse_args()
    bank = arguments.bank
    bank.mkdir(parents=True, exist_ok=True)
    teacher = read_yamnet(CORPUS_DIRECTORY.parent / "teachers" / "yamnet.tflite")
    save_file(teacher, bank / "yamnet.safetensors")
    filters = np.ascontiguousarray(get_filterbanks(STANDARD_FRAMES.bands, 512, RATE_HZ).T, "f")
    save_file({"filters": filters}, bank / "frontend.safetensors")
    parts = {
        "corpus": list_corpus_clips,
        "synthetic": list_synthetic_clips,
        "two-tone": list_two_tone_sirens,
        "collected": functools.partial(list_collected_clips, arguments.clones),
    }
    for name, list_clips in parts.items():
        if not (bank / f"sounds-{name}-00.zip").exists():
            clips = list(list_clips())
            write_shards(bank, f"held-out-{name}", (clip for clip in clips if clip[0]["held_out"]))
            write_shards(bank, f"sounds-{name}", (c for c in clips if not c[0]["held_out"]))


if __name__ == "__main__":
    main()
