"""Loads labeled clips from a directory tree, a CSV table or a mapping."""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from streamspot.audio.clips import Clip, ClipLike, is_hidden, list_audio_files
from streamspot.labels.names import normalize_label, validate_name
from streamspot.storage.files import read_text
from streamspot.util.errors import ExampleError
from streamspot.util.times import parse_seconds
from streamspot.util.urls import redact_path

BACKGROUND = "background"  # the label of audio that contains no event

type Dataset = Mapping[Clip, frozenset[str]]  # a background clip has an empty set of labels
type DatasetLike = Mapping[str, Iterable[ClipLike]] | str | os.PathLike[str]
type _LabeledClip = tuple[Clip, list[str]]
type _ColumnIndices = dict[str, list[int]]  # for each key of `_COLUMN_PATTERNS`

_MAX_TABLE_MEGABYTES = 50
_MAX_ROWS = 500_000
_MAX_COLUMNS = 1000
_MAX_ROWS_TO_HEADER = 20
_START_PATTERN = r"(t |time )?(start|onset|begin|from)( ?time)?( in)?"
_END_PATTERN = r"(t |time )?(end|offset|stop|to)( ?time)?( in)?"
_COLUMN_PATTERNS = frozendict(
    path=r"(audio |sound |clip )?(path|file|file ?name|file ?path|fname|clip|recording|audio)",
    label=r"(event |sound )?(labels?|class(es)?|categor(y|ies)|tags?|(key)?words?)( ?\d+)?",
    start=rf"{_START_PATTERN}( s| secs?| seconds)?",
    end=rf"{_END_PATTERN}( s| secs?| seconds)?",
    start_in_other_unit=rf"{_START_PATTERN} ?(ms|msec|milliseconds|samples?|frames?|mins?|minutes)",
)


def load_dataset(source: DatasetLike) -> Dataset:
    """Load a mapping from labels to clips, a CSV table, or one subdirectory per label.

    Labels that differ only in spelling are merged under their most frequent spelling.
    """
    if isinstance(source, Mapping):
        rows = list(_flatten_clips(source))
    elif Path(source).is_file():
        rows = list(read_table(Path(source)))
    else:
        rows = list(_flatten_clips(_list_label_directories(Path(source))))
    if not rows:
        raise ExampleError("there are no labeled clips: add a subdirectory or rows for each label")
    label_counts = Counter(label for _, labels in rows for label in labels)
    spellings = {
        normalize_label(label): validate_name(label)
        for label, _ in reversed(label_counts.most_common())
    }
    spellings[BACKGROUND] = BACKGROUND
    dataset: dict[Clip, frozenset[str]] = defaultdict(frozenset)
    for clip, labels in rows:
        dataset[clip] |= {spellings[normalize_label(label)] for label in labels} - {BACKGROUND}
    return dict(dataset)


def _list_label_directories(directory: Path) -> Mapping[str, list[Path]]:
    """Map the name of each subdirectory to the audio files under it."""
    try:
        return {
            redact_path(path.name): list_audio_files(path)
            for path in sorted(directory.iterdir())
            if path.is_dir() and not is_hidden(path.name)
        }
    except FileNotFoundError:
        raise ExampleError(f"{directory}: no such directory or table") from None
    except OSError as error:
        raise ExampleError(f"cannot read {directory}: {error.strerror}") from None


def _flatten_clips(clips_by_label: Mapping[str, Iterable[ClipLike]]) -> Iterator[_LabeledClip]:
    for label, clips in clips_by_label.items():
        rows = [(Clip.parse(clip), [label]) for clip in clips]
        if not rows:
            raise ExampleError(f"the label {label!r} has no clips")
        yield from rows


def read_table(path: Path) -> Iterator[_LabeledClip]:
    """Yield the clip and labels of each row. Paths are relative to the table's directory."""
    text = read_text(path, max_megabytes=_MAX_TABLE_MEGABYTES, error_type=ExampleError)
    if max(text.count("\n"), text.count("\r")) > _MAX_ROWS:
        raise ExampleError(f"{path} is over the limit of {_MAX_ROWS:,} rows")
    separator, header_line, header = _find_header(text, path)
    columns = _identify_columns(header)
    resolve_clip = functools.cache(functools.partial(_resolve_clip, path.parent))
    # Without strict parsing, an unclosed quote would absorb the following rows. Strict parsing also
    # rejects spaces after a closing quote, which are harmless, so remove them first.
    text = re.sub(rf'" +(?=[{separator}\r\n]|\Z)', '"', text)
    first_line = 1  # of the current row; a quoted cell can span several lines
    try:
        for last_line, row in _read_rows(text, separator, strict=True):
            if first_line > header_line and row != header and any(map(str.strip, row)):
                if any(map(str.strip, row[len(header) :])):
                    raise ExampleError(
                        "the row has more cells than the header: "
                        "put quotes around a cell that contains the separator"
                    )
                yield _parse_row(row, columns, resolve_clip, separator)
            first_line = last_line + 1
    except csv.Error as error:
        raise ExampleError(f"{path}, line {first_line}: is a quote left open? ({error})") from None
    except ExampleError as error:
        raise ExampleError(f"{path}, line {first_line}: {error}") from None


def _read_rows(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's last line, counted from 1, and the row's cells."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((reader.line_num, row) for row in reader)


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """Return the separator, line number and cells of the row with a path and a label column."""
    for separator in ",;\t|":
        with contextlib.suppress(csv.Error):
            rows = _read_rows(text, separator, strict=False)
            for line, row in itertools.islice(rows, _MAX_ROWS_TO_HEADER):
                columns = _identify_columns(row[:_MAX_COLUMNS])
                if columns["path"] and columns["label"]:
                    _validate_header(row, columns, path)
                    return separator, line, row
    raise ExampleError(f"{path} needs a header row with the columns 'path' and 'label'")


def _validate_header(header: list[str], columns: _ColumnIndices, path: Path) -> None:
    if len(header) > _MAX_COLUMNS:
        raise ExampleError(f"{path} is over the limit of {_MAX_COLUMNS:,} columns")
    for name in ("path", "start", "end"):
        if len(columns[name]) > 1:
            raise ExampleError(f"{path} has more than one column for the {name}")
    if (columns["start"] or columns["start_in_other_unit"]) and not columns["end"]:
        raise ExampleError(f"{path} needs the columns 'start' and 'end', in seconds")


def _identify_columns(header: list[str]) -> _ColumnIndices:
    titles = [re.sub(r"[\W_]+", " ", cell).strip().lower() for cell in header]
    return {
        name: [index for index, title in enumerate(titles) if re.fullmatch(pattern, title)]
        for name, pattern in _COLUMN_PATTERNS.items()
    }


def _parse_row(
    row: list[str], columns: _ColumnIndices, resolve_clip: Callable[[str], Clip], separator: str
) -> _LabeledClip:
    def join_cells(name: str) -> str:
        return ",".join(row[index] for index in columns[name] if index < len(row)).strip()

    clip = resolve_clip(join_cells("path"))
    start_text = join_cells("start")
    end_text = join_cells("end")
    if start_text or end_text:
        start_s = _parse_offset(start_text, separator)
        end_s = _parse_offset(end_text, separator)
        if start_s >= end_s:
            raise ExampleError(f"the end, {end_text}, is not after the start, {start_text}")
        clip = Clip(clip.path, (start_s, end_s))
    labels = re.split(r"[,;|\r\n]", join_cells("label"))
    return clip, [validate_name(label) for label in labels if label.strip()]


def _resolve_clip(base_directory: Path, name: str) -> Clip:
    """Parse a path cell into a clip whose file exists."""
    if not name or not name.replace("\xa0", " ").isprintable():
        raise ExampleError("the path is empty or contains a control character")
    name = name.replace("\\", "/")
    # macOS stores an accent in a file name as a separate combining character (NFD).
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        clip = Clip.parse(base_directory / spelling)
        if clip.path.is_file():
            return clip
    raise ExampleError(f"there is no file {Clip.parse(base_directory / name).path}")


def _parse_offset(text: str, separator: str) -> float:
    if separator == "," and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        as_decimal = text.replace(",", ".")
        as_thousands = text.replace(",", "")
        raise ExampleError(f"{text!r} is ambiguous: write {as_decimal} or {as_thousands}")
    seconds = parse_seconds(text)
    if seconds is None:
        raise ExampleError(f"{text[:30]!r} is not a time such as 83.5 or 1:23.5")
    return seconds
