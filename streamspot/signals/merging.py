"""Merges the hits that several signals give for one sound."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from streamspot.messages import Hit

_MEMORY_S = 30.0  # a duplicate comes no later than this after the end of its sound
_MIN_LEVEL_ADVANTAGE_DB = 1.0


class Detection(NamedTuple):
    """A message from the spotter of one signal."""

    hit: Hit
    signal_id: int
    level_dbfs: float  # of the signal during the hit


class _Sound:
    """One sound, with its messages under the id of the first one."""

    def __init__(self, detection: Detection, *, meets_threshold: bool, release_s: float) -> None:
        self.first_hit = detection.hit
        self.meets_threshold = meets_threshold
        self.release_s = release_s
        self.open_ids: set[str] = set()
        self.is_released = False
        self.is_finished = False
        self._loudest = detection
        self._signal_ids: set[int] = set()
        self._onset: Hit | None = None
        self._end: Hit | None = None

    @property
    def end_s(self) -> float:
        return math.inf if self.open_ids or not self._end else self._end.end

    def overlaps(self, hit: Hit) -> bool:
        first_hit = self.first_hit
        if (hit.kind, hit.label) != (first_hit.kind, first_hit.label):
            return False
        overlap_s = min(hit.end, self.end_s) - max(hit.start, first_hit.start)
        if hit.kind == "event":
            return overlap_s > 0
        # Two distinct utterances may overlap slightly.
        return overlap_s > min(hit.end - hit.start, self.end_s - first_hit.start) / 2

    def is_duplicate(self, detection: Detection) -> bool:
        return self._signal_ids != {detection.signal_id} and self.overlaps(detection.hit)

    def add(self, detection: Detection) -> None:
        hit = detection.hit
        self._signal_ids.add(detection.signal_id)
        # An echo or crosstalk may score as well as the original, but it is quieter.
        is_louder = detection.level_dbfs > self._loudest.level_dbfs + _MIN_LEVEL_ADVANTAGE_DB
        if is_louder and not self.is_released:
            self._loudest = detection
        if hit.ongoing:
            self.open_ids.add(hit.id)
            self._onset = self._onset or hit
            return
        self.open_ids.discard(hit.id)
        if hit.kind == "keyword":
            self._end = self._loudest.hit
        elif self._end:
            best = max(self._end, hit, key=lambda hit: hit.score)
            start_s = min(self._end.start, hit.start)
            self._end = replace(best, start=start_s, end=max(self._end.end, hit.end))
        else:
            self._end = hit

    def pop_messages(self) -> list[Hit]:
        hits = []
        if self._onset and not self.is_released:
            hits.append(self._onset)
        self.is_released = True
        if self._end and not (self.open_ids or self.is_finished):
            hits.append(self._end)
            self.is_finished = True
        loudest = self._loudest.hit
        return [
            replace(hit, id=self.first_hit.id, track=loudest.track, channel=loudest.channel)
            for hit in hits
        ]


class HitMerger:
    """Reports each sound once, on the signal on which it is loudest.

    An event stays open until it has ended on every signal. The hits of a single signal pass
    through unchanged.
    """

    def __init__(self, meets_threshold: Callable[[Hit], bool]) -> None:
        self._meets_threshold = meets_threshold
        self._sounds: list[_Sound] = []

    def push(self, detections: Iterable[Detection], audio_s: float, delay_s: float) -> list[Hit]:
        """Return the messages that are due. A new sound waits `delay_s` for its duplicates."""
        for detection in detections:
            self._find_sound(detection, audio_s + delay_s).add(detection)
        if not self._sounds:
            return []
        hits = self._pop_messages(audio_s)
        self._sounds = [
            sound
            for sound in self._sounds
            if not sound.is_finished or sound.end_s > audio_s - _MEMORY_S
        ]
        return hits

    def flush(self) -> list[Hit]:
        """Return the messages that are waiting. Their later duplicates are still recognized."""
        return self._pop_messages(math.inf)

    def _find_sound(self, detection: Detection, release_s: float) -> _Sound:
        for sound in self._sounds:
            if detection.hit.id in sound.open_ids:
                return sound
        meets_threshold = self._meets_threshold(detection.hit)
        for sound in self._sounds:
            if sound.meets_threshold == meets_threshold and sound.is_duplicate(detection):
                return sound
        sound = _Sound(detection, meets_threshold=meets_threshold, release_s=release_s)
        self._sounds.append(sound)
        return sound

    def _pop_messages(self, audio_s: float) -> list[Hit]:
        hits = []
        for sound in self._sounds:
            if sound.release_s <= audio_s and not sound.is_finished:
                messages = sound.pop_messages()
                if sound.meets_threshold or not self._is_reported(sound.first_hit):
                    hits += messages
        return sorted(hits, key=lambda hit: hit.end)

    def _is_reported(self, hit: Hit) -> bool:
        """Return whether a hit that is below its threshold meets it on another signal."""
        return any(sound.meets_threshold and sound.overlaps(hit) for sound in self._sounds)
