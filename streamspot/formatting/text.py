"""Formats hits and metrics as tables, JSON Lines, CSV, Audacity labels and WebVTT."""

import csv
import html
import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import tzinfo
from enum import StrEnum, auto

import msgspec

from streamspot.labels.counts import DetectionCounts
from streamspot.messages import Hit, to_wire_fields

_CSV_COLUMNS = ("time", "stream", "kind", "label", "score", "start", "end", "id")
_SIGNAL_COLUMNS = ("track", "channel")  # last, so that the other columns keep their positions
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_FORMULA_PREFIXES = ("=", "+", "-", "@")


class OutputFormat(StrEnum):
    """The values of `--format`. Some commands accept only `table` and `jsonl`."""

    table = auto()
    jsonl = auto()
    csv = auto()
    audacity = auto()
    vtt = auto()


def escape_control_characters(text: str) -> str:
    """Replace control characters with hexadecimal escapes, so that a terminal ignores them."""
    return text.translate(_CONTROL_ESCAPES)


def format_duration(seconds: float, digits: int = 2) -> str:
    """Format `seconds` as H:MM:SS with `digits` decimals."""
    ticks_per_second = 10**digits
    minutes, ticks = divmod(round(seconds * ticks_per_second), 60 * ticks_per_second)
    return f"{minutes // 60}:{minutes % 60:02}:{ticks / ticks_per_second:0{digits + 3}.{digits}f}"


class HitFormatter:
    """Formats hits in one output format. All returned text includes its line endings.

    A `live` table shows the time of day instead of the offset. `extra_columns` names additional
    fields of journal entries, such as a verdict, whose values are passed to `format_hit`.
    """

    def __init__(
        self,
        output_format: OutputFormat,
        *,
        zone: tzinfo | None = None,
        live: bool = False,
        extra_columns: tuple[str, ...] = (),
    ) -> None:
        self._format = output_format
        self._zone = zone
        self._is_live = live
        self._extra_columns = extra_columns
        self._csv_columns = (*_CSV_COLUMNS, *extra_columns, *_SIGNAL_COLUMNS)
        if extra_columns:  # only a journal can mix replayed and live hits
            self._csv_columns += ("replay",)

    @property
    def suffix(self) -> str:
        """The file name extension of the format."""
        if self._format in (OutputFormat.table, OutputFormat.audacity):
            return ".txt"
        return f".{self._format}"

    def format_header(self, first_hit: Hit | None) -> str:
        """Return the text that precedes `first_hit`. A table without hits has no header."""
        match self._format:
            case OutputFormat.csv:  # without a byte order mark, Excel assumes a local encoding
                return "\ufeff" + _format_csv_row(self._csv_columns)
            case OutputFormat.vtt:
                return "WEBVTT\n\n"
            case OutputFormat.table if first_hit:
                start_title = "start"
                if self._is_live:
                    time = first_hit.time
                    start_title = f"time {time.astimezone(self._zone):%Z}" if time else ""
                time_title = "time" if self._extra_columns else ""
                titles = start_title, "length", "kind", "label", "score", "stream", time_title
                return self._format_table_row(*titles, *self._extra_columns)
        return ""

    def format_hit(self, hit: Hit, extra_fields: Mapping[str, object] = frozendict()) -> str:
        fields = to_wire_fields(hit) | dict(extra_fields)
        label = escape_control_characters(hit.label)
        local_time = hit.time.astimezone(self._zone) if hit.time else None
        match self._format:
            case OutputFormat.jsonl:
                return f"{msgspec.json.encode(fields).decode()}\n"
            case OutputFormat.csv:
                if local_time:
                    fields["time"] = local_time.isoformat(" ", "milliseconds")
                fields["replay"] = "true" if hit.replay else "false"
                return _format_csv_row(fields.get(name) for name in self._csv_columns)
            case OutputFormat.audacity:
                return f"{hit.start:.3f}\t{hit.end:.3f}\t{label} {hit.score:.2f}\n"
            case OutputFormat.vtt:
                start = format_duration(hit.start, 3).zfill(12)
                end = format_duration(hit.end, 3).zfill(12)
                return f"{start} --> {end}\n{html.escape(label, quote=False)} ({hit.score:.2f})\n\n"
        if self._is_live and local_time:
            start = f"{local_time:%T.%f}"[:11]
        else:
            start = format_duration(hit.start)
        signal = "".join(f" ({name} {fields[name]})" for name in _SIGNAL_COLUMNS if name in fields)
        marks = (" (replay)" if hit.replay else "") + (" (late)" if hit.late else "")
        return self._format_table_row(
            start,
            "ongoing" if hit.ongoing else f"{hit.end - hit.start:.2f} s",
            hit.kind,
            label,
            f"{hit.score:.2f}",
            escape_control_characters(hit.stream) + signal + marks,
            f"{local_time:%F %T %Z}" if local_time else "",
            *(str(fields[name] or "") for name in self._extra_columns),
        )

    def _format_table_row(self, *cells: str) -> str:
        start, length, kind, label, score, stream, time, *extra_cells = cells
        detection = f"{length:>7}  {kind:<7} {label:<14} {score:>5}  "
        if self._is_live:
            return f"{start:<12} {detection}{stream}\n"
        if extra_cells:  # a journal entry, whose clock time matters and whose offset does not
            return f"{time:<24} {detection}{stream:<16} {' '.join(extra_cells)}".rstrip() + "\n"
        return f"{start:<12} {detection}{stream}  {time}".rstrip() + "\n"


class HitPrinter:
    """Prints a header and hits to standard output, with one write per hit."""

    def __init__(self, formatter: HitFormatter) -> None:
        self._formatter = formatter
        self.count = 0

    def print(self, hit: Hit, extra_fields: Mapping[str, object] = frozendict()) -> None:
        header = "" if self.count else self._formatter.format_header(hit)
        sys.stdout.write(header + self._formatter.format_hit(hit, extra_fields))
        sys.stdout.flush()
        self.count += 1

    def finish(self) -> None:
        """Print the header if there were no hits, so that the output is still a valid file."""
        if not self.count:
            sys.stdout.write(self._formatter.format_header(None))


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` with the first column aligned left and the other columns aligned right."""
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    name_width, *value_widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, values, value_widths, strict=True)])
        for name, *values in cells
    )


def format_counts_table(counts_per_label: Iterable[DetectionCounts]) -> str:
    """Format the counts and metrics of each label as one row."""

    def format_metric(value: float | None, digits: int = 2) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    header = ("label", "found", "missed", "false", "precision", "recall", "F", "false per hour")
    rows = (
        (
            counts.label,
            counts.found,
            counts.missed,
            counts.false_alarms,
            format_metric(counts.precision),
            format_metric(counts.recall),
            format_metric(counts.f_measure),
            format_metric(counts.false_alarms_an_hour, 1),
        )
        for counts in counts_per_label
    )
    return format_table([header, *rows])


def counts_to_fields(counts: DetectionCounts) -> dict[str, object]:
    """Return the counts and the metrics derived from them, for JSON output."""
    metric_names = ("precision", "recall", "f_measure", "false_alarms_an_hour")
    return {name: getattr(counts, name) for name in (*counts.__struct_fields__, *metric_names)}


def _format_csv_row(cells: Iterable[object]) -> str:
    buffer = io.StringIO()
    # Quoting all text prevents a split in a spreadsheet whose separator is the semicolon.
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerow(map(_escape_csv_cell, cells))
    return buffer.getvalue()


def _escape_csv_cell(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    prefix = "'" if cell.lstrip().startswith(_FORMULA_PREFIXES) else ""
    return prefix + escape_control_characters(cell)
