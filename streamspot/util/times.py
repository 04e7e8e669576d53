"""Parsers for timestamps and recording offsets as users type them."""

import re
import warnings
from datetime import UTC, datetime, time, timedelta, tzinfo

lazy from dateutil import parser, tz

from streamspot.util.errors import SettingsError

VALID_YEARS = range(1901, 9000)  # well within the range that datetime can shift and convert

_MAX_TIME_LENGTH = 100
_SECONDS_PER_UNIT = frozendict(s=1, m=60, h=3600, d=86_400, w=7 * 86_400)
_AGE_PATTERN = re.compile(
    r"(\d{1,6}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)( ago)?"
)
_OFFSET_PATTERN = re.compile(
    r"\+?(?P<hours_minutes>(?:\d{1,6}:){0,2})"
    r"(?P<seconds>\d{1,9}(?:[.,]\d*)?|[.,]\d+)"
    r"(?P<exponent>e-\d\d?|e\+?0?\d)? ?s?",
    re.IGNORECASE,
)


def parse_seconds(text: str) -> float | None:
    """Parse an offset such as `83.5`, `83,5 s` or `+1:23.5`; return None for any other text."""
    match = _OFFSET_PATTERN.fullmatch(text)
    if not match:
        return None
    seconds = float(match["seconds"].replace(",", ".") + (match["exponent"] or ""))
    minutes_hours = reversed(match["hours_minutes"].split(":")[:-1])
    return seconds + sum(int(count) * 60.0**power for power, count in enumerate(minutes_hours, 1))


def parse_time(text: str, zone: tzinfo | None) -> datetime:
    """Parse a date, a time of the current day, both, or an age such as `2h`.

    `zone` applies unless `text` names a time zone; None means the system's zone.
    """
    if len(text) > _MAX_TIME_LENGTH:
        raise SettingsError(f"a time has at most {_MAX_TIME_LENGTH} characters, not {len(text)}")
    try:
        candidates = _parse_candidates(text, zone)
        for candidate in candidates:
            if candidate.year not in VALID_YEARS:
                raise ValueError
            candidate.utcoffset()  # raises ValueError if the offset is out of range
    except ValueError, ArithmeticError, Warning:
        raise SettingsError(
            f"{text!r} is not a valid time: use a form such as 2027-01-04 22:15, 22:15 or 2h"
        ) from None
    if len(candidates) > 1:
        raise SettingsError(f"{text!r} is ambiguous: write the year first, as in 2027-01-04")
    return attach_timezone(candidates.pop(), zone)


def attach_timezone(timestamp: datetime, zone: tzinfo | None) -> datetime:
    """Make a naive `timestamp` aware; reject one that a daylight saving change repeats or skips."""
    if timestamp.tzinfo:
        return timestamp
    zone = zone or tz.tzlocal()
    if tz.datetime_ambiguous(timestamp, zone) or not tz.datetime_exists(timestamp, zone):
        raise SettingsError(
            f"{timestamp} is ambiguous, since the clocks changed then: add an offset such as +01:00"
        )
    return timestamp.replace(tzinfo=zone)


def _parse_candidates(text: str, zone: tzinfo | None) -> set[datetime]:
    """Return each interpretation of `text`: two if the order of day and month is ambiguous."""
    now = datetime.now(UTC).astimezone(zone)
    normalized = text.strip().lower()
    if age := _AGE_PATTERN.fullmatch(normalized):
        age_s = float(age[1]) * _SECONDS_PER_UNIT[age[2][0]]
        return {now.astimezone(UTC) - timedelta(seconds=age_s)}

    midnight = datetime.combine(now.date(), time())
    if relative_day := re.match(r"(today|yesterday),? ?", normalized):
        if relative_day[1] == "yesterday":
            midnight -= timedelta(days=1)
        text = normalized[relative_day.end() :] or "0:00"
    # dateutil follows POSIX, where UTC+2 is two hours behind UTC.
    text = re.sub(r"(?i)\b(utc|gmt)(?=[+-])", "", text)
    if re.fullmatch(r"\s*\d{1,4}\s*", text):  # a bare number could be a day, an hour or a year
        raise ValueError
    starts_with_year = re.match(r"\s*\d{4}", text)
    day_first_options = (False,) if starts_with_year else (False, True)
    with warnings.catch_warnings(action="error"):  # dateutil only warns about an unknown zone
        return {
            parser.parse(text, default=midnight, dayfirst=day_first)
            for day_first in day_first_options
        }
