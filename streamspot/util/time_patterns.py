"""Find a time within a longer text, by a user's `strptime` pattern."""

import contextlib
import functools
import re
from collections.abc import Iterator
from datetime import UTC, datetime

_DIRECTIVE_EXPRESSIONS = frozendict(
    dict.fromkeys("mdHIMS", r"\d\d|(?<!\d)\d(?!\d)"),
    Y=r"\d{4}",
    y=r"\d\d",
    j=r"\d{3}",
    f=r"\d{1,6}",
    b=r"[a-z]{3}",
    B=r"[a-z]{3,9}",
    a=r"[a-z]{3}",
    A=r"[a-z]{6,9}",
    p=r"[ap]m",
    z=r"z|[+-]\d\d(?::?\d\d)?",
    s=r"\d{9,10}",
)
_REQUIRED_DIRECTIVES = frozendict(year="Yy", month="mbBj", day="dj", hour="HI", minute="M")
_MAX_WILDCARD_COUNT = 4  # each one multiplies the time that a failed match takes


@functools.cache
def compile_time_pattern(pattern: str) -> re.Pattern[str]:
    """Convert `pattern` to a regular expression; raise ValueError if it gives no complete time.

    `*` matches any text within one file or directory name. Only the first use of a directive is
    captured, in a group of its name, so a pattern may describe an end time as well.
    """
    if pattern.count("*") > _MAX_WILDCARD_COUNT:
        raise ValueError(f"time_pattern {pattern!r} has more than {_MAX_WILDCARD_COUNT} `*`")
    expanded = pattern.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S").replace("\\", "/")
    directives: set[str] = set()
    expression = ""
    for token in re.findall(r"(?s)%?.", expanded):
        if token == "*":
            expression += "[^/]*?"
        elif token == "%%" or not token.startswith("%"):
            expression += re.escape(token[-1])
        elif (directive := token[1:]) in _DIRECTIVE_EXPRESSIONS:
            group_prefix = "" if directive in directives else f"?P<{directive}>"
            expression += f"({group_prefix}{_DIRECTIVE_EXPRESSIONS[directive]})"
            directives.add(directive)
        else:
            supported = " ".join(f"%{name}" for name in sorted(_DIRECTIVE_EXPRESSIONS))
            raise ValueError(f"time_pattern {pattern!r} contains {token!r}: use only {supported}")
    for field_name, alternatives in _REQUIRED_DIRECTIVES.items():
        if directives.isdisjoint(alternatives + "s"):
            raise ValueError(f"time_pattern {pattern!r} has no {field_name} (%{alternatives[0]})")
    if "I" in directives and "p" not in directives:
        raise ValueError(f"time_pattern {pattern!r} has %I without %p: use %H for 24 hours")
    # A match must not start or end inside a number.
    digit_boundary = r"(?!(?<=\d)\d)"
    return re.compile(digit_boundary + expression + digit_boundary, re.IGNORECASE)


def find_times(pattern: str, text: str) -> Iterator[tuple[datetime, re.Match[str]]]:
    """Yield each valid time in `text` with its match. A time is naive without %z or %s."""
    for match in compile_time_pattern(pattern).finditer(text):
        values = match.groupdict()
        with contextlib.suppress(ValueError):
            if "s" in values:
                yield datetime.fromtimestamp(int(values["s"]), UTC), match
            else:
                time_format = " ".join(f"%{directive}" for directive in values)
                time_text = " ".join(values.values()).upper()
                yield datetime.strptime(time_text, time_format), match  # noqa: DTZ007
