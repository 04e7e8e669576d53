"""A parser for active hours, such as `22:00-06:00` or `mon-fri 18:00-07:30`."""

import functools
import re
from datetime import datetime

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_PER_DAY = 24 * 60
_MINUTES_PER_WEEK = 7 * _MINUTES_PER_DAY
_TIME_PATTERN = r"(\d\d?)(?:[:.]([0-5]\d))? ?([ap]m)?"  # hour, minute, meridiem
_HOURS_PATTERN = re.compile(rf"([a-z, -]*?) ?(?:{_TIME_PATTERN}-{_TIME_PATTERN})?")


def is_within_hours(hours: tuple[str, ...], local_time: datetime) -> bool:
    """Return whether `local_time` lies in any of the ranges in `hours`."""
    minute = local_time.weekday() * _MINUTES_PER_DAY + local_time.hour * 60 + local_time.minute
    return any(
        (minute - start) % _MINUTES_PER_WEEK < duration
        for text in hours
        for start, duration in parse_hours(text)
    )


@functools.lru_cache(1024)
def parse_hours(text: str) -> tuple[tuple[int, int], ...]:
    """Parse `text` into one (start, duration) pair per weekday, in minutes from Monday 00:00.

    An interval may extend past midnight.
    """
    try:
        weekdays, start, end = _parse_fields(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a valid range of hours: "
            "use a form such as '22:00-06:00' or 'mon-fri 9:00-17:30'"
        ) from None
    duration = (end - start) % _MINUTES_PER_DAY
    if duration == 0:
        duration = _MINUTES_PER_DAY
    return tuple((weekday * _MINUTES_PER_DAY + start, duration) for weekday in weekdays)


def _parse_fields(text: str) -> tuple[list[int], int, int]:
    """Return the weekdays, and the start and end as minutes of the day."""
    normalized = re.sub(r" ?[-\u2013\u2014] ?| to ", "-", " ".join(text.lower().split()))
    match = _HOURS_PATTERN.fullmatch(normalized)
    if not normalized or not match:
        raise ValueError
    if bool(match[4]) != bool(match[7]):  # in "9-5pm", 9 may be am or pm
        raise ValueError
    day_ranges = filter(None, re.split("[, ]+", match[1] or "mon-sun"))
    weekdays = [weekday for day_range in day_ranges for weekday in _parse_day_range(day_range)]
    if not weekdays:
        raise ValueError
    return weekdays, _to_minutes(*match.group(2, 3, 4)), _to_minutes(*match.group(5, 6, 7))


def _to_minutes(hour_text: str | None, minute_text: str | None, meridiem: str | None) -> int:
    hour = int(hour_text or 0)
    minute = int(minute_text or 0)
    if hour * 60 + minute > _MINUTES_PER_DAY:
        raise ValueError
    if meridiem:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if meridiem == "pm" else 0)
    return hour * 60 + minute


def _parse_day_range(text: str) -> list[int]:
    """Parse `mon` or `fri-mon` into weekday indices, where Monday is 0."""
    first_name, _, last_name = text.partition("-")
    first = _parse_weekday(first_name)
    last = _parse_weekday(last_name or first_name)
    return [(first + step) % 7 for step in range((last - first) % 7 + 1)]


def _parse_weekday(prefix: str) -> int:
    """Return the index of the weekday that starts with `prefix`; raise ValueError unless unique."""
    (index,) = (index for index, name in enumerate(_WEEKDAYS) if name.startswith(prefix))
    return index
