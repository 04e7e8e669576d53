"""Combines the tracks of a container, whose packets are interleaved only roughly."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from streamspot.audio.blocks import Block, create_gap


class _TrackQueue:
    """The audio of one track that is not combined yet. An int is a gap of that many samples."""

    def __init__(self) -> None:
        self.items: deque[Block | int] = deque()
        self.audio_count = 0  # the queued samples, without gaps
        self.padding_count = 0  # the samples of silence that replaced it since its last audio
        self.has_started = False

    @property
    def is_ready(self) -> bool:
        """Whether there is nothing to wait for. A declared track may never have any packet."""
        return bool(self.items) or (self.padding_count > 0 and not self.has_started)

    def push(self, item: Block | int) -> None:
        self.has_started = True
        if isinstance(item, int):
            padded_count = min(item, self.padding_count)
            self.padding_count -= padded_count
            if item > padded_count:
                self.items.append(item - padded_count)
        elif len(item.samples):
            self.items.append(item)
            self.audio_count += len(item.samples)
            self.padding_count = 0

    def get_first_length(self) -> int:
        item = self.items[0]
        return item if isinstance(item, int) else len(item.samples)

    def pop(self, sample_count: int) -> Block:
        """Remove up to the length of the first item, or return a gap if the queue is empty."""
        if not self.items:
            self.padding_count += sample_count
            return create_gap(sample_count)
        has_remainder = sample_count < self.get_first_length()
        item = self.items.popleft()
        if isinstance(item, int):
            if has_remainder:
                self.items.appendleft(item - sample_count)
            return create_gap(sample_count)
        self.audio_count -= sample_count
        if not has_remainder:
            return item
        self.items.appendleft(item.slice(sample_count))
        return item.slice(0, sample_count)


class TrackAligner:
    """Yields blocks that contain the same span of every track, up to `max_block_samples` each.

    A track that is `max_skew_samples` behind another is a gap until it has audio again.
    """

    def __init__(
        self, track_numbers: Iterable[int], *, max_block_samples: int, max_skew_samples: int
    ) -> None:
        self._queues = {number: _TrackQueue() for number in track_numbers}
        self._max_block_samples = max_block_samples
        self._max_skew_samples = max_skew_samples

    def push(self, track_number: int, items: Iterable[Block | int]) -> Iterator[Block]:
        """Add blocks, and gaps as sample counts, to a track. Yield what all tracks now have."""
        for item in items:
            self._queues[track_number].push(item)
        return self._pop_blocks(is_final=False)

    def flush(self) -> Iterator[Block]:
        return self._pop_blocks(is_final=True)

    def _pop_blocks(self, *, is_final: bool) -> Iterator[Block]:
        queues = self._queues.values()
        while lengths := [queue.get_first_length() for queue in queues if queue.items]:
            is_complete = all(queue.is_ready for queue in queues)
            is_overdue = any(queue.audio_count > self._max_skew_samples for queue in queues)
            if not (is_complete or is_overdue or is_final):
                return
            sample_count = min(*lengths, self._max_block_samples)
            yield _combine_tracks(
                {number: queue.pop(sample_count) for number, queue in self._queues.items()}
            )


def _combine_tracks(tracks: dict[int, Block]) -> Block:
    blocks = list(tracks.values())
    if len(blocks) == 1:
        return blocks[0]
    return Block(
        np.mean([block.samples for block in blocks], axis=0),
        max(block.clipped_fraction for block in blocks),
        tracks=tracks,
        is_gap=all(block.is_gap for block in blocks),
    )
