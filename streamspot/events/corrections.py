"""Corrections: false alarms that a user marked, and the filter that suppresses similar sounds."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
lazy from scipy.spatial.distance import cdist

from streamspot.audio import synthesis
from streamspot.audio.clips import Clip, ClipLike
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.events.latent import TAIL_S, LatentEncoder
from streamspot.storage.files import list_stored_files, resolve_data_directory
from streamspot.storage.tensors import TensorFormat, compute_checksum
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import ExampleError, StorageError
lazy from streamspot.audio.augmentation import mix_background

MAX_CORRECTIONS = 500
CONTEXT_S = 4.0, 1.2  # before and after a sound, which the encoder compares with earlier audio
_MAX_DURATION_S = 60
_SUFFIX = ".correction.safetensors"
# The distance within which a hop is suppressed. Plain frames have no fixed scale, so their radius
# is a fraction of the corrections' own standard deviation.
_ENCODER_RADIUS = 3.3
_FRAME_RADIUS_RATIO = 0.2
_VARIANT_COUNT = 23  # a prime, so that the variants also start at different offsets in a frame

# A monitor refits its filters at every new correction, and must not encode the old ones again.
_vector_cache: dict[str, Float32Array] = {}


class _Header(msgspec.Struct):
    """The field names are file format."""

    label: str
    start_s: float
    end_s: float
    origin: str


_FORMAT = TensorFormat("correction", 1, _Header)


@dataclass(frozen=True, eq=False)
class Correction:
    """States that the sound from `start_s` to `end_s` of `samples` is not `label`."""

    label: str
    start_s: float
    end_s: float
    origin: str
    samples: Float32Array

    @classmethod
    def of(cls, label: str, source: ClipLike) -> Correction:
        """Create a correction from a file, a segment such as `FILE@12.3-13.1`, or a file's hit."""
        clip = Clip.parse(source)
        samples, segment = clip.read_with_context(CONTEXT_S, max_duration_s=_MAX_DURATION_S)
        return cls(label, segment.start / RATE_HZ, segment.stop / RATE_HZ, str(clip), samples)


class CorrectionFolder:
    """Stores corrections under `data`, by default the user's data directory.

    Iteration goes from the oldest to the newest.
    """

    def __init__(self, data: str | os.PathLike[str] | None = None) -> None:
        self.path = resolve_data_directory(data) / "corrections"

    def __iter__(self) -> Iterator[Correction]:
        return map(_load_correction, self.list_files())

    def list_files(self) -> list[Path]:
        return list_stored_files(self.path, _SUFFIX)

    def add(self, correction: Correction) -> None:
        if len(self.list_files()) >= MAX_CORRECTIONS:
            raise ExampleError(
                f"{self.path} has reached the limit of {MAX_CORRECTIONS} corrections: "
                "undo some, or train a model with this site's sound as its background"
            )
        header = msgspec.convert(correction, _Header, from_attributes=True)
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{_SUFFIX}"
        _FORMAT.save(self.path / name, header, {"samples": correction.samples})

    def undo(self, number: int | None = None) -> Correction:
        """Remove and return correction `number`, counted from 1, or the latest one."""
        paths = self.list_files()
        if number is None:
            number = len(paths)
        if not 1 <= number <= len(paths):
            raise ExampleError(
                f"cannot undo correction {number}: {self.path} has {len(paths)} corrections"
            )
        path = paths[number - 1]
        correction = _load_correction(path)
        try:
            path.unlink()
        except OSError as error:
            raise StorageError(f"cannot remove {path}: {error.strerror}") from None
        return correction


def _load_correction(path: Path) -> Correction:
    header, arrays = _FORMAT.load(path)
    return Correction(**msgspec.structs.asdict(header), samples=arrays["samples"])


@dataclass(frozen=True, eq=False)
class SuppressionFilter:
    """Identifies the hops that are close to one label's corrections.

    It compares feature rows, because the latent space keeps little of what distinguishes two
    sounds of one label.
    """

    negative_vectors: Float32Array  # (n_hops, n_features), from the corrections
    radius: float
    correction_count: int

    @classmethod
    def fit(cls, corrections: Sequence[Correction], latent: LatentEncoder) -> SuppressionFilter:
        space_key = compute_checksum({"basis": latent.space.basis}).encode()
        vectors = np.vstack([_encode_cached(each, latent, space_key) for each in corrections])
        radius = _ENCODER_RADIUS
        if not latent.extractor.encoder:
            radius = _FRAME_RADIUS_RATIO * float(np.linalg.norm(vectors.std(axis=0)))
        return cls(vectors, radius, len(corrections))

    def is_suppressed(self, hop_rows: Float32Array) -> bool:
        """Take the feature rows of one hop."""
        distances = cdist(hop_rows.mean(axis=0, keepdims=True), self.negative_vectors)
        return bool(distances.min(initial=np.inf) < self.radius)


def _encode_cached(correction: Correction, latent: LatentEncoder, space_key: bytes) -> Float32Array:
    span_s = np.array([correction.start_s, correction.end_s])
    key = compute_checksum({"samples": correction.samples, "span": span_s}, space_key)
    if (vectors := _vector_cache.get(key)) is None:
        if len(_vector_cache) > 2 * MAX_CORRECTIONS:
            _vector_cache.clear()
        vectors = _vector_cache[key] = np.vstack(list(_encode_variants(correction, latent)))
    return vectors


def _encode_variants(correction: Correction, latent: LatentEncoder) -> Iterator[Float32Array]:
    """Yield the mean row of each hop during and just after the sound, for several variants.

    The sound will recur at another offset within a hop, after other audio, and over other noise.
    """
    rng = np.random.default_rng(0)
    windows = latent.windows
    max_skipped_hops = max(int((correction.start_s - 1) / windows.hop_s), 1)
    for index in range(_VARIANT_COUNT):
        skipped_hops = index / _VARIANT_COUNT + rng.integers(max_skipped_hops) * (index % 3 > 0)
        skipped_s = min(windows.hop_s * skipped_hops, correction.start_s)
        samples = np.pad(correction.samples[to_samples(skipped_s) :], (0, to_samples(TAIL_S)))
        if index % 4:
            duration_s = len(samples) / RATE_HZ
            if index % 2:
                noise = synthesis.generate_noise(duration_s, rng, slope=rng.uniform(0, 2))
            else:
                noise = synthesis.generate_hum(duration_s, rng)
            samples = mix_background(samples, noise, below_db=rng.uniform(20, 55))
        vectors = windows.split_hops(latent.extractor.compute_rows(samples)).mean(axis=1)
        ends_s = np.arange(1, len(vectors) + 1) * windows.hop_s + skipped_s
        overlaps = (ends_s > correction.start_s) & (ends_s < correction.end_s + windows.window_s)
        yield vectors[overlaps]
