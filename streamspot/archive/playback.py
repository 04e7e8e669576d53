"""A source that plays consecutive recordings as one stream."""

import bisect
import contextlib
from collections.abc import Callable, Generator, Sequence
from datetime import datetime, timedelta
from typing import override

from msgspec.structs import replace

from streamspot.archive.recordings import Recording
from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import MIN_LOSS_S, Source, describe_corruption
from streamspot.audio.sources.file import RealTimeFile
from streamspot.audio.units import RATE_HZ
from streamspot.messages import Hit, shift_hit
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError


class Playback(Source):
    """Plays `recordings`, which have start times, at `speed` times real time.

    `on_error` receives the error of each file that is corrupt. The next file is still played.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        settings: StreamSettings,
        *,
        speed: float,
        on_error: Callable[[str], None],
    ) -> None:
        super().__init__(recordings[0].name, settings)
        self._recordings = recordings
        self._speed = speed
        self._on_error = on_error
        self._starts_s = [0.0]  # in the stream, of each recording that has been reached
        self._indexes_by_open_hit: dict[str, int] = {}

    @property
    @override
    def finite(self) -> bool:
        return True

    @override
    def blocks(self) -> Generator[Block]:
        sample_count = 0
        for index, recording in enumerate(self._recordings):
            if index:
                self._starts_s.append(sample_count / RATE_HZ)
            for block in self._play_recording(recording):
                sample_count += len(block.samples)
                yield block

    def get_time(self, offset_s: float) -> datetime:
        """Return the recorded clock time of an offset in the stream."""
        index = self._find_recording_index(offset_s)
        start = self._recordings[index].start
        assert start
        return start + timedelta(seconds=offset_s - self._starts_s[index])

    def locate_hit(self, hit: Hit) -> Hit:
        """Convert the stream offsets of `hit` to those of the recording in which it starts."""
        # Both messages of an event must count from the same recording.
        index = self._indexes_by_open_hit.pop(hit.id, self._find_recording_index(hit.start))
        if hit.ongoing:
            self._indexes_by_open_hit[hit.id] = index
        located_hit = self._recordings[index].locate_hit(shift_hit(hit, -self._starts_s[index]))
        return replace(located_hit, stream=hit.stream)

    def _find_recording_index(self, offset_s: float) -> int:
        return max(bisect.bisect(self._starts_s, offset_s) - 1, 0)

    def _play_recording(self, recording: Recording) -> Generator[Block]:
        settings = replace(self.settings, source=recording.source.source)
        file = RealTimeFile(settings, speed=self._speed)
        previous_lost_s = self.lost_s
        try:
            with contextlib.closing(file.blocks()) as blocks:
                for block in blocks:
                    self.lost_s = previous_lost_s + file.lost_s
                    yield block
                    if file.settings.gain_db != self.settings.gain_db:
                        file.set_gain(self.settings.gain_db)
        except AudioError as error:
            self._on_error(str(error))
        else:
            if file.lost_s >= MIN_LOSS_S:
                self._on_error(describe_corruption(recording.name, file.lost_s))
            else:
                file.warn_if_corrupt()
