"""Read the time zone that accompanies a timestamp in a file name or in metadata."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

lazy from dateutil import tz

_OFFSET = r"(?P<sign>[+-])(?P<hours>0?\d|1[0-4])(?:[-_.:]?(?P<minutes>00|30|45))?(?!\d)"
_UTC_PATTERN = re.compile(rf"(?i)(?<![a-z])(?:utc|gmt)(?![a-z])(?:{_OFFSET})?")
_ZULU_PATTERN = re.compile(r"(?i)[ _]?z(?![a-z\d])")
_NUMERIC_PATTERN = re.compile(rf"(?P<prefix>[ _(]{{0,2}})(?=.\d\d){_OFFSET}")
_ABBREVIATION_PATTERN = re.compile(
    r"[-_ (]{0,2}((?:[ACEHMNP]|AK|A[CEW]|NZ)[SD]T|[CE]ES?T|(?:[BIJK]|SA)ST|HKT|MSK|SGT)(?![A-Za-z])"
)
# The offsets of the Americas. The other values also occur as counters and telephone extensions.
_COMMON_NEGATIVE_HOURS = range(3, 10)
_MAX_NEGATIVE_HOURS = 12


def parse_utc_zone(text: str) -> tzinfo | None:
    """Return the first zone in `text` that is written like `UTC`, `GMT-7` or `UTC+5:30`."""
    match = _UTC_PATTERN.search(text)
    if not match:
        return None
    return _build_zone(match) if match["sign"] else UTC


def apply_zone_in_name(
    candidates: list[datetime], time_match: re.Match[str], default_zone: tzinfo | None
) -> tuple[list[datetime], str | None]:
    """Attach the zone that the file name gives for `time_match`, if any, to the naive `candidates`.

    If that zone is ambiguous, return them unchanged with a message.
    """
    name_offset = time_match.string.rfind("/") + 1
    preceding_text = time_match.string[name_offset : time_match.start()]
    following_text = time_match.string[time_match.end() :]
    # Both folds, since a zone in the name resolves the hour that daylight saving time repeats.
    local_times = [
        candidate.replace(tzinfo=default_zone or tz.tzlocal(), fold=fold)
        for candidate in candidates
        for fold in (0, 1)
    ]
    zone = None
    if named_zone := parse_utc_zone(f"{preceding_text}/{following_text}"):
        zone = named_zone
    elif _ZULU_PATTERN.match(following_text):
        zone = UTC
    elif match := _ABBREVIATION_PATTERN.match(following_text):
        # Many abbreviations have several meanings, so only those of the default zone are used.
        offsets = [local.utcoffset() for local in local_times if local.tzname() == match[1]]
        if not offsets:
            return candidates, f"{match[1]} in its name is ambiguous: set --timezone to that zone"
        zone = timezone(offsets[0] or timedelta())
    elif (match := _NUMERIC_PATTERN.match(following_text)) and _may_be_offset(match, time_match):
        zone = _build_zone(match)
        is_local = zone.utcoffset(None) in (local.utcoffset() for local in local_times)
        if not (is_local or _must_be_offset(match, time_match)):
            return candidates, (
                f"{match[0]!r} in its name is ambiguous, since it may be a UTC offset: "
                "set --time-pattern"
            )
    return [candidate.replace(tzinfo=zone) for candidate in candidates], None


def _build_zone(match: re.Match[str]) -> tzinfo:
    offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    return timezone(-offset if match["sign"] == "-" else offset)


def _may_be_offset(match: re.Match[str], time_match: re.Match[str]) -> bool:
    """Return False if a hyphen and digits after the time are a counter or the end time."""
    if match["sign"] == "+":
        return True
    hours = int(match["hours"])
    if not 0 < hours <= _MAX_NEGATIVE_HOURS:
        return False
    fields = time_match.groupdict()
    if not match["minutes"]:
        return _is_iso_format(time_match) and fields["time_sep"] == ":"
    return "second" in fields or _is_iso_format(time_match) or hours <= int(fields["hour"])


def _must_be_offset(match: re.Match[str], time_match: re.Match[str]) -> bool:
    if match["sign"] == "+" or match["prefix"] or _is_iso_format(time_match):
        return True
    fields = time_match.groupdict()
    if "second" not in fields:
        return False
    is_common = int(match["hours"]) in _COMMON_NEGATIVE_HOURS
    return ":" in match[0] or (is_common and fields.get("sep") != "-")


def _is_iso_format(time_match: re.Match[str]) -> bool:
    return time_match.groupdict().get("sep") in ("T", "t")
