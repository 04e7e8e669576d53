"""Training audio on disk as Opus shards, and in memory as one tensor."""

import io
import json
import random
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RATE_HZ = 16_000
HOP_SAMPLES = 160
_MAX_SHARD_BYTES = 20_000_000

type Metadata = dict[str, Any]
type BankClip = tuple[Metadata, np.ndarray]


def write_shards(directory: Path, name: str, clips: Iterable[tuple[Metadata, bytes]]) -> None:
    """Write `name`-N.zip files, in which each clip's metadata is its entry's comment."""
    remaining = iter(clips)
    clip = next(remaining, None)
    shard_index = 0
    while clip:
        with zipfile.ZipFile(directory / f"{name}-{shard_index:02}.zip", "w") as shard:
            while clip and shard.fp.tell() < _MAX_SHARD_BYTES:
                entry = zipfile.ZipInfo(f"{len(shard.filelist)}.opus")
                entry.comment = json.dumps(clip[0]).encode()
                shard.writestr(entry, clip[1])
                clip = next(remaining, None)
        shard_index += 1


def read_shards(paths: Iterable[Path]) -> list[BankClip]:
    """Decode every clip as float16, scaled so that its loudest 10 ms have a power of 1."""

    def decode_clip(clip: tuple[bytes, bytes]) -> BankClip:
        metadata = json.loads(clip[0])
        samples = soundfile.read(io.BytesIO(clip[1]), dtype="float32")[0]
        samples = samples[slice(*metadata.get("span", [None]))]
        samples = np.pad(samples, (0, -len(samples) % HOP_SAMPLES))
        peak_power = np.square(samples).reshape(-1, HOP_SAMPLES).mean(axis=1).max()
        return metadata, (samples / np.sqrt(peak_power + 1e-12)).astype(np.float16)

    encoded = []
    for path in sorted(paths):
        with zipfile.ZipFile(path) as shard:
            encoded += [(entry.comment, shard.read(entry)) for entry in shard.filelist]
    with ThreadPoolExecutor() as executor:
        return list(executor.map(decode_clip, encoded))


class ClipBank:
    """Clips laid end to end on the training device."""

    def __init__(self, clips: list[BankClip]) -> None:
        self.metadata = [metadata for metadata, _ in clips]
        self.lengths = torch.tensor([len(samples) for _, samples in clips], device=DEVICE)
        self.offsets = self.lengths.cumsum(0) - self.lengths
        self.samples = torch.from_numpy(np.concatenate([clip[1] for clip in clips])).to(DEVICE)

    def __len__(self) -> int:
        return len(self.metadata)

    def get_samples(self, clip: int) -> Tensor:
        return self.samples[self.offsets[clip] :][: self.lengths[clip]]

    def place_segments(self, clips: Tensor, segments: Tensor, sample_count: int) -> Tensor:
        """Return a silent signal for each clip, with one segment of the clip in it.

        A row of `segments` holds the offset in the signal, the offset in the clip, and the length.
        """
        signals = torch.zeros(len(clips), sample_count, device=DEVICE)
        for signal, clip, (start, skipped, length) in zip(
            signals, clips.tolist(), segments.tolist(), strict=True
        ):
            segment = self.get_samples(clip)[skipped:][:length]
            signal[start:][: len(segment)] = segment
        return signals

    def loop_clips(self, clips: Tensor, sample_count: int) -> Tensor:
        """Return `sample_count` samples of each clip, from a random offset and looped."""
        signals = []
        for samples in map(self.get_samples, clips.tolist()):
            looped = samples.repeat(sample_count // len(samples) + 2)
            signals.append(looped[random.randrange(len(samples)) :][:sample_count])
        return torch.stack(signals).float()
