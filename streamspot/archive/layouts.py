"""Find the timestamp in the path of a recording, and separate it from the camera's name."""

import contextlib
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import NamedTuple

from streamspot.archive.zones import apply_zone_in_name
from streamspot.settings import Settings
from streamspot.util.time_patterns import find_times

_NUMBER = r"\d\d|(?<!\d)\d(?!\d)"
_YEAR = r"(?P<year>197[1-9]|19[89]\d|20\d\d)"  # a clock that was never set has 1970
_YEAR_FIRST = (
    rf"(?<!\d){_YEAR}(?P<date_sep>[-_./ ]?)(?P<month>{_NUMBER})(?P=date_sep)(?P<day>{_NUMBER})"
)
_YEAR_LAST = (
    rf"(?<!\d)(?P<first>{_NUMBER})(?P<date_sep>[-_./ ]?)(?P<middle>{_NUMBER})(?P=date_sep){_YEAR}"
)
_SEPARATOR = r"(?P<sep>T|[-_. ,]{0,3}|[ _]at[ _])"
_HOUR_MINUTE = rf"(?P<hour>{_NUMBER})(?P<time_sep>[-_.:h ]?)(?P<minute>\d\d)"
_MERIDIEM = r"(?:[-\s_]?(?P<meridiem>[ap])\.?m(?![a-z])(?:\.(?![a-z]))?)?"
_TIME = (
    rf"{_HOUR_MINUTE}(?:(?P=time_sep)|m)(?P<second>\d\d)"
    rf"(?:\d{{3}}|[.,]\d{{3,9}}|[.,]\d\d?(?=z|[+-]\d\d)|[-_]\d{{3}}(?=z))?(?!\d)(?:s(?![a-z]))?{_MERIDIEM}"
    r"(?:[-_~]\d\d(?P=time_sep)\d\d(?P=time_sep)\d\d(?!\d))?"  # the end time
)
_TIME_WITHOUT_SECONDS = (
    rf"{_HOUR_MINUTE}(?!\d){_MERIDIEM}"
    r"(?:[-~]\d\d[.h]\d\d(?!\.?\d\d))?"  # the end time
)
_EXTENSION = r"(?=(?:\.[a-z]\w*)?$)"

_MIN_UNIX_TIME_S = 1.4e9
_MAX_DISTANCE = timedelta(days=2)
_MASK = "\0"  # cannot occur in a path


class _Layout(NamedTuple):
    """A naming scheme. A camera's name within the match must be in the group `camera`."""

    expression: str
    zone: tzinfo | None = None


_RECORDER_LAYOUTS = (
    # Frigate
    _Layout(
        rf"/{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)/(?P<hour>\d\d)/(?P<camera>[^/]+)/"
        r"(?P<minute>\d\d)\.(?P<second>\d\d)(?=\.mp4$)",
        UTC,
    ),
    # Dahua. The letter in brackets is the trigger of the recording.
    _Layout(rf"{_YEAR_FIRST}/(?P<camera>[^/]+)/dav/\d\d/{_TIME}(?:\[\w\])?"),
    # Yi and Xiaomi
    _Layout(
        rf"/{_YEAR}Y?(?P<month>\d\d)M?(?P<day>\d\d)D?(?P<hour>\d\d)H?/"
        r"(?P<minute>\d\d)M(?P<second>\d\d)S\d{0,2}"
    ),
    # Wyze
    _Layout(rf"/record/(?=\d{{8}}){_YEAR_FIRST}/(?P<hour>\d\d)/(?P<minute>\d\d)(?=\.mp4$)"),
    # MediaMTX. The last number is in microseconds.
    _Layout(rf"/{_YEAR_FIRST}_(?=\d\d-){_TIME}-\d{{6}}(?=\.(?:mp4|ts)$)"),
    # BirdNET-Pi
    _Layout(rf"{_YEAR_FIRST}-birdnet-(?P<camera>RTSP_\d+-)?{_TIME}"),
    # Google Pixel
    _Layout(rf"/PXL_{_YEAR_FIRST}_{_TIME}", UTC),
)
_NAME_LAYOUTS = tuple(_Layout(date + _SEPARATOR + _TIME) for date in (_YEAR_FIRST, _YEAR_LAST))
_NAME_LAYOUTS_WITHOUT_SECONDS = tuple(
    _Layout(date + _SEPARATOR + _TIME_WITHOUT_SECONDS) for date in (_YEAR_FIRST, _YEAR_LAST)
)
# A date directory holds any kind of numbered files, so these require that the whole file name is
# a time, or that it has hours, minutes and seconds with separators.
_DIRECTORY_LAYOUTS = tuple(
    _Layout(f"{date}/{expression}")
    for date in (_YEAR_FIRST, _YEAR_LAST)
    for expression in (
        rf"(?P<hour>\d\d)/(?P<minute>\d\d)[-_.:](?P<second>\d\d){_EXTENSION}",
        rf"(?:(?P<hour_directory>\d\d)/(?=(?P=hour_directory)))?{_TIME}(?=z?(?:\.[a-z]\w*)?$)",
        rf"(?P<camera>(?:[^/]+/)?(?:[^/]*?[_ ])??)(?=\d\d[-.:]){_TIME}",
        rf"(?=\d\d?[.:h]){_TIME_WITHOUT_SECONDS}{_EXTENSION}",
    )
)
_UNIX_TIME_PATTERN = re.compile(r"(?<![^\W_])(?<!\+)([12]\d{9})(?:\d{3}|\.\d{3,9})?(?![^\W_])")


class PathTime(NamedTuple):
    """The start time in a path. It is naive unless the path determines its time zone."""

    candidates: list[datetime]  # two if the order of day and month is ambiguous
    camera: str  # the path without its times, which is equal for all files of one camera
    ambiguity: str | None = None  # why the time must not be used without confirmation
    unix_time: datetime | None = None  # if the name also has one


def parse_path_time(path: Path, settings: Settings) -> PathTime | None:
    """Return the time in `path`, from the most reliable kind of timestamp that it has."""
    text = path.absolute().as_posix()
    path_time = next(_iter_path_times(text, settings), None)
    if not path_time:
        return None
    timestamp = path_time.candidates[0]
    directory, _, name = path_time.camera.rpartition("/")
    unix_time = None
    for candidate, match in _find_unix_times(text.rpartition("/")[2]):
        if is_near(candidate, timestamp):
            unix_time = unix_time or candidate
            name = name.replace(match[0], _MASK)
    for layout in _NAME_LAYOUTS:  # an end time
        name = re.sub(layout.expression, _MASK, name, flags=re.IGNORECASE)
    camera = _mask_date_directories(f"{directory}/", timestamp) + name
    return path_time._replace(camera=camera, unix_time=unix_time)


def _iter_path_times(text: str, settings: Settings) -> Iterator[PathTime]:
    """Yield the times in the path `text`, the most reliable first."""
    name_offset = text.rfind("/") + 1
    if settings.time_pattern:
        matches = list(find_times(settings.time_pattern, text))
        matches_in_name = [item for item in matches if item[1].end() > name_offset]
        for timestamp, match in matches_in_name or reversed(matches):
            yield PathTime([timestamp], _mask_groups(match))
    yield from _match_layouts(_RECORDER_LAYOUTS, text, 0, settings)
    yield from _match_layouts(_NAME_LAYOUTS, text, name_offset, settings)
    yield from _match_unix_time(text, name_offset)
    yield from _match_layouts(_NAME_LAYOUTS_WITHOUT_SECONDS, text, name_offset, settings)
    yield from _match_layouts(_DIRECTORY_LAYOUTS, text, 0, settings)


def _match_layouts(
    layouts: tuple[_Layout, ...], text: str, start_offset: int, settings: Settings
) -> Iterator[PathTime]:
    """Yield the first valid time of each layout that ends within the file name."""
    for layout in layouts:
        found_times = [
            (match, candidates)
            for match in re.compile(layout.expression, re.IGNORECASE).finditer(text, start_offset)
            if "/" not in text[match.end() :] and (candidates := _build_times(match, settings))
        ]
        if not found_times:
            continue
        (match, candidates), *later_times = found_times
        ambiguity = None
        if layout.zone:
            candidates = [candidate.replace(tzinfo=layout.zone) for candidate in candidates]
        elif any(max(times) < min(candidates) for _, times in later_times):
            ambiguity = "its name has two times, and the second is earlier: set --time-pattern"
        else:
            candidates, ambiguity = apply_zone_in_name(candidates, match, settings.zone)
        camera = match.groupdict().get("camera") or ""
        masked_text = f"{text[: match.start()]}{_MASK}{camera}{_MASK}{text[match.end() :]}"
        has_zone = bool(candidates[0].tzinfo)
        yield PathTime(candidates, masked_text, ambiguity or _find_ambiguity(match, has_zone))


def _build_times(match: re.Match[str], settings: Settings) -> list[datetime]:
    """Return the valid naive times that `match` can mean, in order."""
    fields = match.groupdict()
    hour = int(fields["hour"])
    if fields.get("meridiem") and 1 <= hour <= 12:
        hour %= 12
        if fields["meridiem"].lower() == "p":
            hour += 12
    time_text = f"{hour:02}:{fields['minute']}:{fields.get('second', '00')}"
    month_days = []
    if "month" in fields:
        month_days.append((fields["month"], fields["day"]))
    else:
        if settings.date_order != "mdy":
            month_days.append((fields["middle"], fields["first"]))
        if settings.date_order != "dmy":
            month_days.append((fields["first"], fields["middle"]))
    timestamps = set()
    for month, day in month_days:
        date_text = f"{fields['year']}-{month:0>2}-{day:0>2}"
        with contextlib.suppress(ValueError):
            timestamps.add(datetime.fromisoformat(f"{date_text}T{time_text}"))
    return sorted(timestamps)


def _find_ambiguity(match: re.Match[str], has_zone: bool) -> str | None:
    """Return a message if the digits that follow the date may be a counter or an identifier."""
    fields = match.groupdict()
    if "sep" not in fields or fields["meridiem"] or has_zone or fields["sep"].upper() == "T":
        return None
    time_separator = fields["time_sep"]
    following_text = match.string[match.end() :]
    has_another_pair = re.match(rf"{re.escape(time_separator)}\d\d(?!\d)", following_text)
    if "second" in fields:
        is_ambiguous = has_another_pair and fields["sep"] == time_separator
    elif match[0].isdigit():
        is_ambiguous = "month" not in fields
    elif time_separator == "-":
        is_ambiguous = len(fields["hour"]) == 1 or re.match(r"[-_.:]\d\d", following_text)
    else:
        is_ambiguous = time_separator in ("", "_", " ") or has_another_pair
    if is_ambiguous:
        return f"{match[0]!r} in its name may include a counter: set --time-pattern"
    return None


def _match_unix_time(text: str, name_offset: int) -> Iterator[PathTime]:
    """Yield the Unix time in the file name, unless another date in that name contradicts it."""
    name = text[name_offset:]
    timestamps = [timestamp for timestamp, _ in _find_unix_times(name)]
    for match in re.finditer(rf"{_YEAR_FIRST}(?!\d{{1,3}}(?!\d))", name):
        with contextlib.suppress(ValueError):
            date = datetime(int(match["year"]), int(match["month"]), int(match["day"]), tzinfo=UTC)
            timestamps = [timestamp for timestamp in timestamps if is_near(timestamp, date)]
    if timestamps and is_near(min(timestamps), max(timestamps)):
        yield PathTime([min(timestamps)], text)


def _find_unix_times(name: str) -> Iterator[tuple[datetime, re.Match[str]]]:
    for match in _UNIX_TIME_PATTERN.finditer(name):
        if _MIN_UNIX_TIME_S < int(match[1]) < time.time():
            yield datetime.fromtimestamp(int(match[1]), UTC), match


def is_near(first: datetime, second: datetime) -> bool:
    """Return whether two times, in any time zones, can describe the same recording."""
    return abs(first.replace(tzinfo=None) - second.replace(tzinfo=None)) < _MAX_DISTANCE


def _mask_groups(match: re.Match[str]) -> str:
    """Return the searched text with a mask in place of each group of `match`."""
    text = match.string
    for group_index in range(match.re.groups, 0, -1):
        start, end = match.span(group_index)
        text = text[:start] + _MASK + text[end:]
    return text


def _mask_date_directories(directory: str, timestamp: datetime) -> str:
    """Mask the directories that repeat the date of `timestamp`, such as 2027/01/04.

    A separate directory for the hour is kept, since it may be the number of a camera.
    """
    year, month, day, hour = f"{timestamp:%Y %m %d %H}".split()
    expression = rf"(?<!\d){year}(?:[-_./]?{month}(?:[-_./]?{day}(?:{hour})?)?)?(?=/)"
    return re.sub(expression, _MASK, directory)
