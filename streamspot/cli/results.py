"""Write the hits of `scan` and `search` to standard output, files and a report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import tzinfo
from pathlib import Path

from msgspec.structs import replace
from typer import Exit

from streamspot.archive.recordings import Recording, Span
from streamspot.cli.terminal import print_error, print_message
from streamspot.formatting.text import HitFormatter, HitPrinter, OutputFormat
from streamspot.messages import Hit
from streamspot.util.errors import AudioError, SettingsError, StorageError
lazy from streamspot.archive.export import HtmlReport, ResultDirectory, find_common_directory
lazy from streamspot.archive.search import SearchResult

_SINGLE_RECORDING_FORMATS = (OutputFormat.audacity, OutputFormat.vtt)


class ResultWriter:
    """Sends hits to the requested outputs. `output_directory` replaces standard output."""

    def __init__(
        self,
        output_format: OutputFormat,
        *,
        zone: tzinfo | None,
        span: Span,
        output_directory: Path | None,
        clip_directory: Path | None,
        report_path: Path | None,
    ) -> None:
        for directory in (output_directory, clip_directory):
            if directory and directory.exists() and not directory.is_dir():
                raise StorageError(f"{directory} is not a directory")
        if report_path and (
            report_path.is_dir() or report_path.suffix.lower() not in (".html", ".htm")
        ):
            raise StorageError(f"--report must be a file name ending in .html, not {report_path}")
        self._output_format = output_format
        self._output_directory = output_directory
        self._clip_directory = clip_directory
        self._report_path = report_path
        self._formatter = HitFormatter(output_format, zone=zone)
        self._printer = HitPrinter(self._formatter)
        self._text_files: ResultDirectory | None = None
        self._clip_files: ResultDirectory | None = None
        self._report = HtmlReport(zone, span) if report_path else None
        self._has_errors = False

    def set_input_paths(self, paths: Sequence[str | Path]) -> None:
        """Set the files and directories that the hits come from. Call this before `write_hits`."""
        if self._output_directory:
            self._text_files = ResultDirectory(self._output_directory, find_common_directory(paths))
        elif self._output_format in _SINGLE_RECORDING_FORMATS and (
            len(paths) > 1 or any(Path(path).is_dir() for path in paths)
        ):
            raise SettingsError(
                f"--format {self._output_format} describes only one recording: add --output DIR"
            )
        if self._clip_directory:
            self._clip_files = ResultDirectory(self._clip_directory, find_common_directory(paths))

    def write_hits(self, recording: Recording | None, hits: Iterable[Hit]) -> None:
        """Write the hits of a recording or, for None, print those of a stream as they arrive."""
        if recording:
            hits = list(hits)
            self._print_hits(hits)
            self._export_hits(recording, hits)
            if recording.problem:
                self._report_error(recording.problem)
            return
        try:
            self._print_hits(hits)
        except AudioError as error:
            self._report_error(str(error))

    def write_search_results(
        self, results: Sequence[SearchResult], indexed_recordings: Iterable[Recording]
    ) -> None:
        """Write ranked results. The report's timeline also shows the recordings without hits."""
        if self._output_format in _SINGLE_RECORDING_FORMATS:
            results = sorted(results, key=lambda result: result.hit.start)
        hits_by_recording = defaultdict(list)
        for recording, hit in results:
            hits_by_recording[recording].append(hit)
        self.set_input_paths([recording.path for recording in hits_by_recording])
        self._print_hits(result.hit for result in results)
        for recording in indexed_recordings if self._report else hits_by_recording:
            if recording in hits_by_recording:
                self._export_hits(recording, hits_by_recording[recording])
            elif self._report:
                self._report.add_recording(recording, [])

    def finish(self) -> None:
        """Write the report, and exit with status 1 if any error was reported."""
        if self._report and self._report_path:
            self._report.write(self._report_path)
            print_message(f"Wrote {self._report_path}.")
        if self._has_errors:
            raise Exit(1)
        if not self._output_directory:
            self._printer.finish()
            if self._output_format == OutputFormat.table and not self._printer.count:
                print_message("No hits.")

    def _print_hits(self, hits: Iterable[Hit]) -> None:
        if not self._output_directory:
            for hit in hits:
                self._printer.print(replace(hit, seq=self._printer.count + 1))

    def _export_hits(self, recording: Recording, hits: Sequence[Hit]) -> None:
        if self._text_files and (hits or not recording.problem):
            self._text_files.write_text(recording, hits, self._formatter)
        if self._clip_files:
            try:
                self._clip_files.write_clips(recording, hits)
            except AudioError as error:
                self._report_error(f"cannot write clips: {error}")
        if self._report:
            self._report.add_recording(recording, hits)

    def _report_error(self, message: str) -> None:
        print_error(message)
        self._has_errors = True
