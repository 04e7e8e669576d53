"""Validation and matching of the names that users give to labels, keywords and streams."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

from streamspot.util.errors import ExampleError, SettingsError

_MAX_NAME_LENGTH = 100
_MAX_LISTED_NAMES = 30


def validate_name(name: str) -> str:
    """Return `name` trimmed and in NFC; raise ExampleError if it cannot be stored or printed."""
    name = unicodedata.normalize("NFC", name).strip()
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ExampleError(
            f"a name must have 1 to {_MAX_NAME_LENGTH} characters, "
            f"but {name[:30]!r} has {len(name)}"
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ExampleError(f"the name {name!r} contains a control character, or is not UTF-8")
    return name


def normalize_label(label: str) -> str:
    """Return a comparison key that is equal for spellings such as `Car horn` and `car_horn`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", label).strip().casefold())


def resolve_names(
    requested: Iterable[str] | None, available: Sequence[str], kind: str
) -> list[str]:
    """Return the requested names as `available` spells and orders them; all of them for None.

    An unknown name raises SettingsError, since a typo would otherwise disable detection silently.
    `kind` is the noun for that message, such as "label".
    """
    if requested is None:
        return list(available)
    names_by_key = {normalize_label(name): name for name in available}
    resolved = set()
    for name in requested:
        canonical_name = name if name in available else names_by_key.get(normalize_label(name))
        if canonical_name is None:
            raise SettingsError(f"there is no {kind} {name!r}{_list_alternatives(name, available)}")
        resolved.add(canonical_name)
    return [name for name in available if name in resolved]


def _list_alternatives(name: str, available: Sequence[str]) -> str:
    if len(available) <= _MAX_LISTED_NAMES:
        return f", only {', '.join(available)}" if available else ""
    closest = difflib.get_close_matches(normalize_label(name[:100]), available, cutoff=0)
    return f"; the closest of {len(available)} names are {', '.join(closest)}"
