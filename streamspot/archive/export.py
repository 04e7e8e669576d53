"""Export hits as text files, audio clips or a self-contained HTML report."""

import base64
import heapq
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import NamedTuple

lazy import jinja2

from streamspot.archive.recordings import Recording, SegmentReader, Span, make_absolute
from streamspot.audio.units import RATE_HZ
from streamspot.formatting.text import HitFormatter, format_duration
from streamspot.messages import Hit
from streamspot.storage.files import write_atomically
from streamspot.util.errors import AudioError
lazy from streamspot.audio.encoding import to_mp3, to_wav
lazy from streamspot.formatting.spectrogram import render_spectrogram

MAX_CARDS = 500

_MAX_NAME_PART_BYTES = 90  # so that a complete file name stays within 255 bytes
_TIMELINE_BIN_COUNT = 200
_TEMPLATE_PATH = Path(__file__).with_name("report.html")


class ResultDirectory:
    """Writes files that are named after their recording's path relative to `root`.

    A name that this object has already used gets a numeric suffix.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self._path = path
        self._root = root
        self._used_names: set[str] = set()

    def write_text(
        self, recording: Recording, hits: Sequence[Hit], formatter: HitFormatter
    ) -> None:
        header = formatter.format_header(hits[0] if hits else None)
        text = header + "".join(map(formatter.format_hit, hits))
        path = self._reserve_path(self._get_stem(recording), formatter.suffix)
        write_atomically(path, text.encode())

    def write_clips(self, recording: Recording, hits: Sequence[Hit]) -> None:
        with SegmentReader(recording) as reader:
            for hit in sorted(hits, key=lambda hit: hit.start):
                try:
                    samples, _ = reader.read_clip(hit)
                except AudioError:
                    if recording.problem:  # the scan has already reported it
                        continue
                    raise
                offset = format_duration(hit.start).zfill(11).replace(":", "-")
                stem = f"{self._get_stem(recording)}_{offset}_{_sanitize_name(hit.label)}"
                write_atomically(self._reserve_path(stem, ".wav"), to_wav(samples))

    def _get_stem(self, recording: Recording) -> str:
        relative_path = os.path.relpath(recording.path, self._root)
        return _sanitize_name(os.path.splitext(relative_path)[0])  # noqa: PTH122

    def _reserve_path(self, stem: str, suffix: str) -> Path:
        name = stem + suffix
        number = 1
        while name.casefold() in self._used_names:
            number += 1
            name = f"{stem}-{number}{suffix}"
        self._used_names.add(name.casefold())
        return self._path / name


def _sanitize_name(text: str) -> str:
    """Return the end of `text` as a portable file name that is not hidden and not an option."""
    truncated = os.fsencode(text)[-_MAX_NAME_PART_BYTES:].decode(errors="ignore") or "_"
    return re.sub(r'^[-.]|[\x00-\x1f<>:"/\\|?*]', "_", truncated)


def find_common_directory(paths: Iterable[str | Path]) -> Path:
    """Return the deepest directory that contains all `paths`."""
    directories = [path if path.is_dir() else path.parent for path in map(make_absolute, paths)]
    return Path(os.path.commonpath(directories or [Path("/")]))


class _Position(NamedTuple):
    recording_index: int
    offset_s: float


class _RankedHit(NamedTuple):
    """Compares by score. The position and the unique ID break ties."""

    score: float
    position: _Position
    hit_id: str
    recording: Recording
    hit: Hit


@dataclass
class _Card:
    """The template's data for one hit. It has either an `error` or the two media fields."""

    hit: Hit
    position: _Position
    offset_text: str
    time_text: str | None
    error: str | None = None
    jpeg_base64: str = ""
    mp3_base64: str = ""


class _Timeline:
    """Arranges recordings by their clock times, or consecutively if any of them has none."""

    def __init__(self, start_times: Sequence[datetime | None], durations_s: list[float]) -> None:
        self._durations_s = durations_s
        self.has_clock_times = bool(start_times) and all(start_times)
        if self.has_clock_times:
            self._starts_s = [start.timestamp() for start in start_times if start]
        else:
            self._starts_s = list(itertools.accumulate(durations_s, initial=0.0))[:-1]
        ends_s = map(sum, zip(self._starts_s, durations_s, strict=True))
        self.start_s = min(self._starts_s, default=0)
        self.duration_s = max(ends_s, default=1) - self.start_s

    def get_time_s(self, position: _Position) -> float:
        return self._starts_s[position.recording_index] + position.offset_s

    def get_bin(self, position: _Position) -> int:
        fraction = (self.get_time_s(position) - self.start_s) / self.duration_s
        return min(int(fraction * _TIMELINE_BIN_COUNT), _TIMELINE_BIN_COUNT - 1)

    def find_recorded_bins(self) -> set[int]:
        bins: set[int] = set()
        for index, duration_s in enumerate(self._durations_s):
            first_bin = self.get_bin(_Position(index, 0))
            last_bin = self.get_bin(_Position(index, duration_s))
            bins.update(range(first_bin, last_bin + 1))
        return bins


class HtmlReport:
    """A timeline of all hits, and up to `MAX_CARDS` cards with a spectrogram and audio.

    To limit memory, it keeps only the position of a hit that cannot get a card.
    """

    def __init__(self, zone: tzinfo | None = None, span: Span | None = None) -> None:
        self._zone = zone
        self._span = span or Span()
        self._start_times: list[datetime | None] = []
        self._durations_s: list[float] = []
        self._warnings: list[str] = []
        self._positions_by_label: dict[str, list[_Position]] = defaultdict(list)
        self._heaps_by_label: dict[str, list[_RankedHit]] = defaultdict(list)

    def add_recording(self, recording: Recording, hits: Sequence[Hit]) -> None:
        self._warnings += filter(None, (recording.problem, recording.warning))
        if not (hits or self._span.overlaps(recording.start, recording.duration_s)):
            return
        recording_index = len(self._durations_s)
        self._start_times.append(recording.start)
        self._durations_s.append(recording.duration_s)
        for hit in hits:
            position = _Position(recording_index, hit.start)
            self._positions_by_label[hit.label].append(position)
            ranked_hit = _RankedHit(hit.score, position, hit.id, recording, hit)
            heap = self._heaps_by_label[hit.label]
            if len(heap) < MAX_CARDS:
                heapq.heappush(heap, ranked_hit)
            else:
                heapq.heappushpop(heap, ranked_hit)

    def write(self, path: Path) -> None:
        timeline = _Timeline(self._start_times, self._durations_s)
        cards = list(self._create_cards())
        hit_counts = {
            label: Counter(map(timeline.get_bin, positions))
            for label, positions in sorted(self._positions_by_label.items())
        }
        link_targets: dict[tuple[str, int], str] = {}
        for card in cards:
            link_targets.setdefault((card.hit.label, timeline.get_bin(card.position)), card.hit.id)
        template_text = _TEMPLATE_PATH.read_text("utf-8")
        page = jinja2.Template(template_text, autoescape=True, trim_blocks=True).render(
            hit_count=sum(map(len, self._positions_by_label.values())),
            recording_count=len(self._durations_s),
            total_duration=_format_whole_seconds(sum(self._durations_s)),
            warnings=self._warnings,
            has_clock_times=timeline.has_clock_times,
            bin_count=_TIMELINE_BIN_COUNT,
            ticks=[self._format_tick(timeline, fraction) for fraction in (0, 0.5, 1)],
            recorded_bins=timeline.find_recorded_bins(),
            hit_counts=hit_counts,
            link_targets=link_targets,
            cards=sorted(cards, key=lambda card: timeline.get_time_s(card.position)),
        )
        write_atomically(path, page.encode())

    def _select_best_hits(self) -> Iterator[_RankedHit]:
        """Take hits from the labels in turn, so that a frequent one cannot displace a rare one."""
        rankings = [sorted(heap, reverse=True) for heap in self._heaps_by_label.values()]
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
        return itertools.islice(filter(None, interleaved), MAX_CARDS)

    def _create_cards(self) -> Iterator[_Card]:
        best_hits = sorted(self._select_best_hits(), key=lambda ranked: ranked.position)
        for recording, ranked_hits in itertools.groupby(best_hits, lambda ranked: ranked.recording):
            with SegmentReader(recording) as reader:
                for ranked in ranked_hits:
                    yield self._create_card(ranked.hit, ranked.position, reader)

    def _create_card(self, hit: Hit, position: _Position, reader: SegmentReader) -> _Card:
        time_text = self._format_time(hit.time) if hit.time else None
        card = _Card(hit, position, format_duration(hit.start), time_text)
        try:
            samples, start_s = reader.read_clip(hit)
        except AudioError as error:
            card.error = str(error)
            return card
        end_s = min(start_s + hit.end - hit.start, len(samples) / RATE_HZ)
        card.jpeg_base64 = base64.b64encode(render_spectrogram(samples, start_s, end_s)).decode()
        card.mp3_base64 = base64.b64encode(to_mp3(samples)).decode()
        return card

    def _format_tick(self, timeline: _Timeline, fraction: float) -> str:
        time_s = timeline.start_s + timeline.duration_s * fraction
        if timeline.has_clock_times:
            return self._format_time(datetime.fromtimestamp(time_s, UTC))
        return _format_whole_seconds(time_s)

    def _format_time(self, time: datetime) -> str:
        return f"{time.astimezone(self._zone):%F %T %Z}"


def _format_whole_seconds(duration_s: float) -> str:
    return format_duration(duration_s).partition(".")[0]
