"""The unit of audio that every source yields, and a buffer of the latest ones."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from streamspot.util.arrays import Float32Array


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Consecutive 16 kHz audio. `samples` is the mono mix of all its tracks and channels."""

    samples: Float32Array
    clipped_fraction: float = 0.0  # of the source's original samples
    channels: Float32Array | None = None  # (n_channels, n_samples), if there are several
    tracks: Mapping[int, Block] = frozendict()  # by track number, if there are several
    is_gap: bool = False  # the source has no audio for this time, and `samples` are zeros

    def slice(self, start: int, stop: int | None = None) -> Block:
        """Return a view of the samples from index `start` to index `stop`."""
        return Block(
            self.samples[start:stop],
            self.clipped_fraction,
            None if self.channels is None else self.channels[:, start:stop],
            {number: track.slice(start, stop) for number, track in self.tracks.items()},
            self.is_gap,
        )

    def split(self, max_samples: int) -> Iterator[Block]:
        """Yield consecutive slices of up to `max_samples` samples."""
        for start in range(0, len(self.samples), max_samples):
            yield self.slice(start, start + max_samples)


def create_gap(sample_count: int) -> Block:
    return Block(np.zeros(sample_count, np.float32), is_gap=True)


def merge_blocks(blocks: Iterable[Block]) -> list[Block]:
    """Concatenate each run of consecutive blocks that have the same tracks, channels and gaps."""
    return [_concatenate(list(run)) for _, run in itertools.groupby(blocks, _get_layout)]


def _get_layout(block: Block) -> Hashable:
    channel_count = 1 if block.channels is None else len(block.channels)
    tracks = tuple((number, _get_layout(track)) for number, track in block.tracks.items())
    return block.is_gap, channel_count, tracks


def _concatenate(blocks: list[Block]) -> Block:
    first_block = blocks[0]
    if len(blocks) == 1:
        return first_block
    channels = [block.channels for block in blocks if block.channels is not None]
    return Block(
        np.concatenate([block.samples for block in blocks]),
        max(block.clipped_fraction for block in blocks),
        np.concatenate(channels, axis=1) if channels else None,
        {
            number: _concatenate([block.tracks[number] for block in blocks])
            for number in first_block.tracks
        },
        first_block.is_gap,
    )


class BlockHistory:
    """Holds the latest block of a stream, and at least `history_samples` samples before it."""

    def __init__(self, history_samples: int, start_index: int = 0) -> None:
        self.start_index = start_index  # of the oldest sample that is kept
        self.count = start_index  # the index of the next sample
        self._history_samples = history_samples
        self._blocks: deque[Block] = deque()

    def push(self, block: Block) -> None:
        while self._blocks:
            next_index = self.start_index + len(self._blocks[0].samples)
            if next_index > self.count - self._history_samples:
                break
            self._blocks.popleft()
            self.start_index = next_index
        self._blocks.append(block)
        self.count += len(block.samples)

    def read_blocks(self, start: int, stop: int) -> list[Block]:
        """Return the audio that is kept from index `start` to index `stop`."""
        blocks = []
        block_stop = self.count
        for block in reversed(self._blocks):
            if block_stop <= start:
                break
            block_start = block_stop - len(block.samples)
            if start <= block_start and block_stop <= stop:
                blocks.append(block)
            elif block_start < stop:
                blocks.append(block.slice(max(start - block_start, 0), stop - block_start))
            block_stop = block_start
        return blocks[::-1]

    def read_samples(self, start: int, stop: int, channel: int | None = None) -> Float32Array:
        """Return the mix, or `channel` (from 1) where it exists, up to `min(stop, count)`.

        Samples that were discarded, or that precede the stream, are zeros.
        """
        segments = [_select_channel(block, channel) for block in self.read_blocks(start, stop)]
        missing_count = max(min(self.start_index, stop) - start, 0)
        if len(segments) == 1 and not missing_count:
            return segments[0]
        return np.concatenate((np.zeros(missing_count, np.float32), *segments))


def _select_channel(block: Block, channel: int | None) -> Float32Array:
    if channel is None or block.channels is None or channel > len(block.channels):
        return block.samples
    return np.asarray(block.channels[channel - 1])
