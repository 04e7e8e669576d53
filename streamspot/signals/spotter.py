"""Turns the blocks of a source into one sequence of hits."""

from streamspot.audio.blocks import Block
from streamspot.audio.units import RATE_HZ
from streamspot.messages import Hit
from streamspot.signals.merging import Detection, HitMerger
from streamspot.signals.track import SampleSpotter, SpotterPool, TrackSpotter

_MERGE_DELAY_S = 0.15  # for the hits that other signals give for the same sound


class BlockSpotter:
    """Detects on every track, and on each channel where the channels differ in content.

    It owns `spotter`, and uses copies of it for further signals. Like `Spotter.push_unfiltered`,
    its methods also return finished hits that are below their threshold.
    """

    def __init__(self, spotter: SampleSpotter) -> None:
        self._pool = SpotterPool(spotter)
        self._merger = HitMerger(spotter.meets_threshold)
        self._tracks: dict[int | None, TrackSpotter] = {}
        self._sample_count = 0

    @property
    def audio_s(self) -> float:
        return self._sample_count / RATE_HZ

    def push(self, block: Block) -> list[Hit]:
        if not len(block.samples):
            return []
        track_blocks: dict[int | None, Block] = {None: block}
        if block.tracks:
            track_blocks = dict(block.tracks.items())
        detections: list[Detection] = []
        for number in self._tracks.keys() - track_blocks:
            detections += self._tracks.pop(number).flush()
        for number, track_block in track_blocks.items():
            if number not in self._tracks:
                self._tracks[number] = TrackSpotter(self._pool, number, self._sample_count)
            detections += self._tracks[number].push(track_block)
        self._sample_count += len(block.samples)
        signal_count = sum(track.signal_count for track in self._tracks.values())
        delay_s = _MERGE_DELAY_S if signal_count > 1 else 0.0
        return self._merger.push(detections, self.audio_s, delay_s)

    def flush(self) -> list[Hit]:
        """End the detection, and return the remaining hits. Later blocks continue the time axis."""
        return self._release([item for track in self._tracks.values() for item in track.flush()])

    def preview(self) -> list[Hit]:
        """Return the hits that wait for more audio, when the source pauses.

        Unlike `flush`, this leaves events open, and a word that the pause interrupts is still
        detected. A hit that is returned here is not returned again.
        """
        return self._release([item for track in self._tracks.values() for item in track.preview()])

    def release_delayed_hits(self) -> list[Hit]:
        """Return the hits that wait for their duplicates on other signals."""
        return self._merger.flush()

    def _release(self, detections: list[Detection]) -> list[Hit]:
        return self._merger.push(detections, self.audio_s, 0) + self._merger.flush()
