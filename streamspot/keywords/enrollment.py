"""Creating a keyword, adding and removing its takes, and checking their quality."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from streamspot.keywords.dtw import align_query
from streamspot.keywords.keyword import Keyword, encode_take
from streamspot.keywords.takes import Take, TakeLike, to_take
from streamspot.keywords.verifier import get_verifier_path, install_verifier
from streamspot.keywords.voices import synthesize_takes
from streamspot.labels.names import validate_name
from streamspot.util.errors import ExampleError

MAX_TAKES = 200
_MIN_RELIABLE_LENGTH_S = 0.4
_OUTLIER_COST = 0.6  # the DTW cost from a take to the nearest other take
_log = logging.getLogger(__name__)


def enroll(
    name: str,
    takes: Iterable[TakeLike] = (),
    *,
    text: str | None = None,
    language: str = "en",
    verifier: bool = True,
) -> Keyword:
    """Create a keyword from files, segments such as `FILE@12.3-13.1`, 16 kHz samples, or `text`.

    The first use of the verifier downloads its weights. `verifier=False` needs no network.
    """
    name = validate_name(name)
    return build_keyword(name, create_takes(takes, text=text, language=language), verifier=verifier)


def add_takes(keyword: Keyword, takes: Iterable[TakeLike], *, wrong: bool = False) -> Keyword:
    """Return `keyword` with more examples or, with `wrong`, with sounds that must not be hits.

    A `Hit` stands for its audio. A duplicate take is skipped with a warning. Raise ExampleError if
    no take is new, because `drop_take` would then remove an earlier one.
    """
    new_takes = create_takes(takes)
    if wrong:
        new_takes = [dataclasses.replace(take, role="wrong") for take in new_takes]
    return build_keyword(
        keyword.name, new_takes, existing_takes=keyword.takes, verifier=keyword.verified
    )


def drop_take(keyword: Keyword, number: int | None = None) -> Keyword:
    """Return `keyword` without take `number`, counted from 1, or without its latest take."""
    take_count = len(keyword.takes)
    if number is None:
        number = take_count
    if not 1 <= number <= take_count:
        raise ExampleError(f"{keyword.name!r} has no take {number}: it has {take_count}")
    remaining_takes = keyword.takes[: number - 1] + keyword.takes[number:]
    return build_keyword(keyword.name, remaining_takes, verifier=keyword.verified)


def find_warnings(keyword: Keyword) -> Iterator[str]:
    """Yield a message if the keyword is short, and one for each take that is unlike the others."""
    if keyword.length_s < _MIN_RELIABLE_LENGTH_S:
        yield (
            f"{keyword.name!r} lasts only {keyword.length_s:.2f} s, so it will often be missed; "
            "a longer word or a phrase is more reliable"
        )
    encoded_takes = {take: encode_take(take) for take in keyword.takes if take.role == "example"}
    for take, encoded in encoded_takes.items():
        costs = [
            align_query(encoded.frames[encoded.word_slice], other.frames).cost
            for other in encoded_takes.values()
            if other is not encoded
        ]
        if costs and min(costs) > _OUTLIER_COST:
            yield f"{take.origin} is unlike the other takes: is it the same word?"


def create_takes(
    sources: Iterable[TakeLike], *, text: str | None = None, language: str = "en"
) -> list[Take]:
    """Return a take for each of `sources` (or for a single source), then the takes of `text`."""
    is_single_array = isinstance(sources, np.ndarray) and sources.ndim == 1
    if is_single_array or isinstance(sources, str | os.PathLike):
        sources = [sources]  # type: ignore[list-item]
    sources = list(itertools.islice(sources, MAX_TAKES + 1))
    _validate_take_count(len(sources))
    takes = [to_take(source, origin=f"take {number}") for number, source in enumerate(sources, 1)]
    if text is not None:
        takes += synthesize_takes(text, language)
    return takes


def build_keyword(
    name: str, new_takes: Sequence[Take], *, existing_takes: Sequence[Take] = (), verifier: bool
) -> Keyword:
    """Validate the takes and fit a keyword to them. Install the verifier if it is needed."""
    takes = _merge_takes(name, existing_takes, new_takes)
    if all(take.is_wrong for take in takes):
        raise ExampleError(f"{name!r} needs at least one example")
    _validate_take_count(len(takes))
    if verifier and not get_verifier_path().exists():
        install_verifier()
    with threadpool_limits(1):
        return Keyword.fit(name, takes, verifier=verifier)


def _merge_takes(
    name: str, existing_takes: Sequence[Take], new_takes: Sequence[Take]
) -> list[Take]:
    """Append the `new_takes` that are not duplicates. Raise ExampleError if that adds nothing."""
    takes = list(existing_takes)
    indexes = {take.word.tobytes(): index for index, take in enumerate(takes)}
    duplicates = []
    for take in new_takes:
        index = indexes.setdefault(take.word.tobytes(), len(takes))
        if index == len(takes):
            takes.append(take)
        elif takes[index].is_wrong != take.is_wrong:
            raise ExampleError(
                f"{take.origin} cannot be both right and wrong: undo take {index + 1} first"
            )
        elif take.role != "typed":  # in some languages, several synthetic voices are identical
            duplicates.append(f"{take.origin} is a duplicate of take {index + 1}")
    if existing_takes and len(takes) == len(existing_takes):
        cause = duplicates[0] if duplicates else "no take is new"
        raise ExampleError(f"nothing was added to {name!r}: {cause}")
    for duplicate in duplicates:
        _log.warning("%s, and was skipped", duplicate)
    return takes


def _validate_take_count(take_count: int) -> None:
    if take_count > MAX_TAKES:
        raise ExampleError(f"a keyword can have {MAX_TAKES} takes at most")
