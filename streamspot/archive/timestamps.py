"""Infer the start time of a recording from its path and its metadata."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from streamspot.archive.layouts import PathTime, is_near, parse_path_time
from streamspot.archive.zones import parse_utc_zone
from streamspot.settings import Settings
from streamspot.util.errors import SettingsError
from streamspot.util.times import attach_timezone

_AUDIOMOTH_PATTERN = re.compile(r"Recorded at ([\d:]{8}) (\d\d)/(\d\d)/(\d{4}) (\(UTC[-+:\d]*\))")
_VALID_TAG_YEARS = range(1990, 2100)  # a device whose clock was never set writes 1904 or 1970
_MAX_UTC_OFFSET_S = 14 * 3600
_UTC_OFFSET_STEP_S = 900
_UTC_OFFSET_TOLERANCE_S = 5
_MAX_DISAGREEMENT_S = 60


def infer_start_time(
    path: Path, tags: Mapping[str, str], settings: Settings
) -> tuple[datetime | None, str | None]:
    """Return the start time in UTC, or None, and a warning if that result is uncertain.

    The path takes precedence over `tags`, because exporting a recording rewrites its metadata.
    """
    path_time = parse_path_time(path, settings)
    zone: tzinfo | None = settings.zone
    tag_time = None
    if audiomoth_time := _parse_audiomoth_comment(tags.get("comment", "")):
        tag_time = audiomoth_time.astimezone(UTC)
        if path_time and _has_wall_time(path_time, tag_time, (UTC, zone)):
            return tag_time, None
        zone = audiomoth_time.tzinfo  # it names its files in this zone, whatever that of the site
    else:
        with contextlib.suppress(SettingsError):
            tag_time = _parse_tags(tags, zone)
    if not path_time:
        return tag_time, None
    if not zone and path_time.unix_time and _has_wall_time(path_time, path_time.unix_time, [UTC]):
        return path_time.unix_time, None
    if reference_time := tag_time or path_time.unix_time:
        path_time = _resolve_ambiguities(path_time, reference_time, zone)
    if path_time.ambiguity:
        # The metadata may have the time of an export, so it must agree with the name's date.
        if tag_time and any(is_near(tag_time, candidate) for candidate in path_time.candidates):
            return tag_time, None
        return None, path_time.ambiguity
    if len(path_time.candidates) > 1:
        return None, "the date in its name is ambiguous: set --date-order to dmy or mdy"
    try:
        start = attach_timezone(path_time.candidates[0], zone).astimezone(UTC)
    except SettingsError as error:
        if reference_time:
            return reference_time, None
        return None, f"in its name, {error}, with --start"
    if tag_time and abs((start - tag_time).total_seconds()) > _MAX_DISAGREEMENT_S:
        return start, f"using the time in its name, but its metadata has {tag_time:%F %T} UTC"
    return start, None


def _has_wall_time(path_time: PathTime, instant: datetime, zones: Iterable[tzinfo | None]) -> bool:
    """Return whether the path has `instant` as it is written in one of `zones`."""
    wall_times = (instant.astimezone(zone).replace(tzinfo=None) for zone in zones)
    return any(wall_time in path_time.candidates for wall_time in wall_times)


def _resolve_ambiguities(
    path_time: PathTime, reference_time: datetime, zone: tzinfo | None
) -> PathTime:
    """Use a time in UTC to decide the order of day and month, and an unspecified time zone."""
    for candidate in path_time.candidates:
        aware_candidate = candidate.replace(tzinfo=candidate.tzinfo or UTC)
        difference_s = (aware_candidate - reference_time).total_seconds()
        if abs(difference_s) <= _MAX_UTC_OFFSET_S:
            if not (zone or candidate.tzinfo) and _is_utc_offset(difference_s):
                return PathTime([reference_time], path_time.camera)
            return path_time._replace(candidates=[candidate])
    return path_time


def _is_utc_offset(difference_s: float) -> bool:
    """Return whether `difference_s` is close to a nonzero multiple of 15 minutes.

    Zero proves nothing, since many cameras write their local time into a tag that means UTC.
    """
    error_s = abs(difference_s - round(difference_s / _UTC_OFFSET_STEP_S) * _UTC_OFFSET_STEP_S)
    return error_s <= _UTC_OFFSET_TOLERANCE_S < abs(difference_s)


def _parse_audiomoth_comment(comment: str) -> datetime | None:
    """Parse a comment such as `Recorded at 22:15:00 04/01/2027 (UTC-5)`, and keep its zone."""
    match = _AUDIOMOTH_PATTERN.match(comment)
    if not match:
        return None
    time_text, day, month, year, zone_text = match.groups()
    with contextlib.suppress(ValueError):
        timestamp = datetime.fromisoformat(f"{year}-{month}-{day}T{time_text}")
        if timestamp.year in _VALID_TAG_YEARS:
            return timestamp.replace(tzinfo=parse_utc_zone(zone_text))
    return None


def _parse_tags(tags: Mapping[str, str], zone: tzinfo | None) -> datetime | None:
    quicktime_date = tags.get("com.apple.quicktime.creationdate", "")
    creation_time = tags.get("creation_time", "")
    date = tags.get("date", "")
    # A Broadcast Wave file has separate tags for the date and the time, with any separator.
    broadcast_wave_time = f"{re.sub(r'\D', '-', date)}T{re.sub(r'\D', ':', creation_time)}"
    for text in (quicktime_date, creation_time, broadcast_wave_time, date):
        if ":" not in text:  # a date without a time
            continue
        with contextlib.suppress(ValueError):
            timestamp = datetime.fromisoformat(text)
            if timestamp.year in _VALID_TAG_YEARS:
                return attach_timezone(timestamp, zone).astimezone(UTC)
    return None
