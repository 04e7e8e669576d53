"""Find the files of one camera that follow each other without a pause."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC
from pathlib import Path

from msgspec.structs import replace

from streamspot.archive.layouts import parse_path_time
from streamspot.archive.recordings import Recording
from streamspot.audio.sources.file import AudioFile
from streamspot.settings import Settings
from streamspot.util.errors import AudioError

_TOLERANCE_S = 1.5  # names have whole seconds, and a recorder cuts its files at key frames
_LINKED_DURATION_S = 5.0  # of `Recording.next_paths`: enough for a word and the margin of its clip
_MAX_ESTIMATE_RATIO = 10  # between a file's duration and an estimate from its bit rate


class Joiner:
    """Links consecutive recordings, and reads the metadata of each only when it is required.

    Two files are of one camera if their paths differ only in their timestamps. A time in the
    metadata is not enough: `cam1.mp4` and `cam2.mp4` look like `part1.mp4` and `part2.mp4`.
    """

    def __init__(
        self,
        recordings: Iterable[Recording],
        settings: Settings,
        read_metadata: Callable[[Recording], Recording],
    ) -> None:
        self._read_metadata = read_metadata
        self._metadata: dict[Path, Recording] = {}
        self._cameras: dict[Path, str] = {}
        self._name_times_s: dict[Path, float] = {}
        self._predecessors: dict[Path, Recording] = {}
        self._successors: dict[Path, Recording] = {}
        recordings_by_camera = defaultdict(list)
        for recording in recordings:
            if path_time := parse_path_time(recording.path, settings):
                timestamp = path_time.candidates[0]
                aware_timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
                self._name_times_s[recording.path] = aware_timestamp.timestamp()
                self._cameras[recording.path] = path_time.camera
                recordings_by_camera[path_time.camera].append(recording)
        for camera_recordings in recordings_by_camera.values():
            self._add_neighbors(camera_recordings)

    def sort_by_time(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Put each camera's recordings in order of time, in the positions that they occupy."""
        dated_recordings = [item for item in recordings if item.path in self._cameras]
        latest_first = defaultdict(list)
        for recording in sorted(dated_recordings, key=self._get_name_time_s, reverse=True):
            latest_first[self._cameras[recording.path]].append(recording)
        return [
            latest_first[self._cameras[item.path]].pop() if item.path in self._cameras else item
            for item in recordings
        ]

    def load_recording(self, recording: Recording) -> Recording:
        """Return `recording` with its metadata, and with its links to the adjacent files."""
        following = take_duration(self.iter_following(recording), _LINKED_DURATION_S)
        return replace(
            self._load_metadata(recording),
            is_continuation=any(self.iter_preceding(recording)),
            next_paths=tuple(item.path for item in following),
        )

    def iter_following(self, recording: Recording) -> Iterator[Recording]:
        """Yield the recordings that continue `recording`, with their metadata."""
        while successor := self._successors.get(recording.path):
            if not self._are_consecutive(recording, successor):
                return
            recording = self._load_metadata(successor)
            yield recording

    def iter_preceding(self, recording: Recording) -> Iterator[Recording]:
        """Yield the recordings that lead up to `recording`, the latest first."""
        while predecessor := self._predecessors.get(recording.path):
            if not self._are_consecutive(predecessor, recording):
                return
            recording = self._load_metadata(predecessor)
            yield recording

    def _get_name_time_s(self, recording: Recording) -> float:
        return self._name_times_s[recording.path]

    def _add_neighbors(self, recordings: list[Recording]) -> None:
        # Files with the same time are of several sources, whose numbers resembled part of the time.
        counts = Counter(map(self._get_name_time_s, recordings))
        unique_recordings = [
            item for item in recordings if counts[self._get_name_time_s(item)] == 1
        ]
        for first, second in itertools.pairwise(
            sorted(unique_recordings, key=self._get_name_time_s)
        ):
            self._successors[first.path] = second
            self._predecessors[second.path] = first

    def _are_consecutive(self, first: Recording, second: Recording) -> bool:
        first = self._load_metadata(first)
        if not (first.start and first.duration_s):
            return False
        second = self._load_metadata(second)
        if not (second.start and second.duration_s and first.has_same_options(second)):
            return False
        return abs((second.start - first.start).total_seconds() - first.duration_s) <= _TOLERANCE_S

    def _load_metadata(self, recording: Recording) -> Recording:
        if recording.path not in self._metadata:
            self._metadata[recording.path] = self._refine_duration(self._read_metadata(recording))
        return self._metadata[recording.path]

    def _refine_duration(self, recording: Recording) -> Recording:
        """Measure an estimated duration if its error may be what prevents a join."""
        successor = self._successors.get(recording.path)
        if not (successor and recording.duration_is_estimate):
            return recording
        interval_s = self._get_name_time_s(successor) - self._get_name_time_s(recording)
        shorter_s, longer_s = sorted((interval_s, recording.duration_s))
        if not shorter_s + _TOLERANCE_S < longer_s < shorter_s * _MAX_ESTIMATE_RATIO:
            return recording
        try:
            duration_s = AudioFile(recording.source).measure_duration_s()
        except AudioError:
            return recording  # decoding the file reports the error
        return replace(recording, duration_s=duration_s, duration_is_estimate=False)


def take_duration(recordings: Iterable[Recording], duration_s: float) -> list[Recording]:
    """Return the fewest leading `recordings` that last `duration_s`, or else all of them."""
    selected = []
    for recording in recordings:
        selected.append(recording)
        duration_s -= recording.duration_s
        if duration_s <= 0:
            break
    return selected


def group_consecutive(recordings: Iterable[Recording]) -> list[list[Recording]]:
    """Group linked `recordings` into sequences, in the order of each sequence's first file."""
    recordings_by_path = {recording.path: recording for recording in recordings}
    successors = {}
    for path, recording in recordings_by_path.items():
        successor = (
            recordings_by_path.get(recording.next_paths[0]) if recording.next_paths else None
        )
        if successor and successor.is_continuation:
            successors[path] = successor
    continuation_paths = {successor.path for successor in successors.values()}
    sequences = []
    for path, recording in recordings_by_path.items():
        if path not in continuation_paths:
            sequence = [recording]
            while successor := successors.pop(sequence[-1].path, None):
                sequence.append(successor)
            sequences.append(sequence)
    return sequences
