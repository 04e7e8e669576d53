"""Uses operators' verdicts: to learn from false alarms, and to preview another threshold."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from streamspot.audio.clips import Clip
from streamspot.audio.sources import read_audio
from streamspot.audio.units import RATE_HZ
from streamspot.events.corrections import Correction, CorrectionFolder
from streamspot.journal.reader import Entry, Filter, Journal
from streamspot.keywords.enrollment import add_takes, drop_take
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.store import KeywordFolder
from streamspot.keywords.takes import MAX_WORD_S, Take
from streamspot.live.session import MIN_NEAR_MISS_SCORE
from streamspot.messages import Hit
from streamspot.outputs.clips import MAX_CLIP_S, POST_ROLL_S, PRE_ROLL_S, get_clip_path
from streamspot.settings import Settings
from streamspot.storage.files import resolve_data_directory
from streamspot.util.errors import ExampleError, StreamspotError

_MAX_AFTER_START_S = MAX_CLIP_S - PRE_ROLL_S  # the audio that a clip holds from the hit's start on
_PREVIEW_HOURS = 24
_HISTOGRAM_BINS = 20


def locate_hit_in_clip(entry: Entry, settings: Settings) -> Clip:
    """Return the hit's segment of its clip file, which is aligned to the hit's first message."""
    data_directory = resolve_data_directory(settings.data)
    hit = entry.hit
    shift_s = PRE_ROLL_S - Journal(data_directory).get_first_message(entry).start
    start_s = max(hit.start + shift_s, 0)
    end_s = MAX_CLIP_S if hit.ongoing else min(hit.end + shift_s, MAX_CLIP_S)
    return Clip(get_clip_path(data_directory, hit.id), (start_s, max(end_s, start_s + 0.1)))


def is_longer_than_clip(hit: Hit) -> bool:
    return hit.end - hit.start > _MAX_AFTER_START_S


def wait_for_complete_clip(entry: Entry, settings: Settings) -> None:
    """Wait while the clip may still grow. A quick verdict would teach only the sound's start."""
    with contextlib.suppress(OSError, StreamspotError):
        clip = locate_hit_in_clip(entry, settings)
        initial_stat = clip.path.stat()
        complete_s = min(clip.end_s + POST_ROLL_S, MAX_CLIP_S)
        if len(read_audio(clip.path)) / RATE_HZ > complete_s - 0.1:
            return
        while (
            0 <= time.time() - initial_stat.st_mtime < _MAX_AFTER_START_S + 1
            and clip.path.stat().st_size == initial_stat.st_size
        ):
            time.sleep(0.1)


def learn_false_alarm(entry: Entry, settings: Settings) -> None:
    """Store the hit's audio as a correction or as a wrong take, unless it is stored already."""
    hit = entry.hit
    if _find_example_number(hit, settings):
        return
    clip = locate_hit_in_clip(entry, settings)
    if not clip.path.exists():
        raise ExampleError("it has no clip")
    origin = _format_origin(hit)
    if hit.kind == "event":
        CorrectionFolder(settings.data).add(replace(Correction.of(hit.label, clip), origin=origin))
        return
    # The take is the hit's own segment: a false alarm may contain no word to search for.
    end_s = min(clip.end_s, clip.start_s + MAX_WORD_S)
    take = Take.from_span(Clip(clip.path).read(), clip.start_s, end_s, origin)
    KeywordFolder(settings.keywords).update(
        hit.label, lambda keyword: add_takes(keyword, [take], wrong=True)
    )


def undo_false_alarm(hit: Hit, settings: Settings) -> None:
    number = _find_example_number(hit, settings)
    if not number:
        return
    if hit.kind == "event":
        CorrectionFolder(settings.data).undo(number)
        return

    def drop_example(keyword: Keyword) -> Keyword:
        current_number = _find_example_number(hit, settings)  # a command may have removed a take
        return drop_take(keyword, current_number) if current_number else keyword

    KeywordFolder(settings.keywords).update(hit.label, drop_example)


def _find_example_number(hit: Hit, settings: Settings) -> int | None:
    """Return the number, from 1, of the correction or take that was made from `hit`."""
    origins = []
    if hit.kind == "event":
        origins = [correction.origin for correction in CorrectionFolder(settings.data)]
    elif hit.label in (keywords := KeywordFolder(settings.keywords)):
        origins = [take.origin for take in keywords.load(hit.label).takes]
    origin = _format_origin(hit)
    return origins.index(origin) + 1 if origin in origins else None


def _format_origin(hit: Hit) -> str:
    """Return the `origin` that links a stored example to its hit. The text is file format."""
    return f"hit {hit.id} on {hit.stream}"


@dataclass(frozen=True)
class ThresholdPreview:
    """The effect that a threshold would have had on the hits of the last `hours`."""

    hours: int
    kept: dict[str, int]  # by verdict, with "open" for none
    lost: dict[str, int]
    gained: int  # near misses, which are stored only from the score `known_from` up
    known_from: float
    histogram: list[int]  # of hits and near misses, by score from 0 to 1


def preview_threshold(journal: Journal, entry_filter: Filter, threshold: float) -> ThresholdPreview:
    recent = replace(entry_filter, since=datetime.now(UTC) - timedelta(hours=_PREVIEW_HOURS))
    hit_scores = journal.list_scores(recent)
    near_miss_scores = journal.list_near_miss_scores(recent)
    all_scores = [score for score, _ in hit_scores] + near_miss_scores
    histogram, _ = np.histogram(all_scores, _HISTOGRAM_BINS, (0, 1))
    return ThresholdPreview(
        hours=_PREVIEW_HOURS,
        kept=Counter(verdict or "open" for score, verdict in hit_scores if score >= threshold),
        lost=Counter(verdict or "open" for score, verdict in hit_scores if score < threshold),
        gained=sum(score >= threshold for score in near_miss_scores),
        known_from=MIN_NEAR_MISS_SCORE,
        histogram=histogram.tolist(),
    )
