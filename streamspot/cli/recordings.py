"""The commands for recorded audio: `scan`, `index`, `search` and `replay`."""

import dataclasses
import math
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from streamspot.cli import options
from streamspot.cli.keywords import fetch_verifier
from streamspot.cli.site import run_monitor
from streamspot.cli.terminal import print_error, print_message, show_progress
from streamspot.formatting.text import OutputFormat
from streamspot.settings import Settings
from streamspot.util.errors import SettingsError
from streamspot.util.times import parse_time
lazy from streamspot.archive.index import INDEX_FILE_NAME, ArchiveIndex
lazy from streamspot.archive.recordings import Archive, Span
lazy from streamspot.archive.scan import is_recording, scan_sources
lazy from streamspot.archive.scheduler import Effort
lazy from streamspot.archive.search import DEFAULT_SOUND_COUNT, search_sound, search_word
lazy from streamspot.cli.results import ResultWriter
lazy from streamspot.keywords.enrollment import enroll
lazy from streamspot.keywords.store import KeywordFolder
lazy from streamspot.replay import Replay
lazy from streamspot.storage.files import resolve_data_directory

Paths = Annotated[
    list[str], Argument(metavar="PATH...", help="Audio files, video files or directories.")
]
Format = Annotated[OutputFormat, Option("--format", case_sensitive=False, help="Output format.")]
Jobs = Annotated[
    int | None,
    Option(
        min=1, max=1024, metavar="N", help="Number of parallel jobs. [default: one per CPU core]"
    ),
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on the Dask cluster at this address (tls://HOST:8786)."),
]
Start = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Clock time at which a single recording starts. [default: from its name or metadata]",
    ),
]
Since = Annotated[
    str | None,
    Option(
        "--from",
        metavar="TIME",
        help="Start of the time range: a clock time (2027-01-04 22:00) or an offset (+1:30).",
    ),
]
Until = Annotated[
    str | None, Option("--to", metavar="TIME", help="End of the time range, written like --from.")
]
Timezone = Annotated[
    str | None,
    Option(metavar="NAME", help="Time zone, such as Europe/Paris. [default: the system's zone]"),
]
DateOrder = Annotated[
    str | None, Option(metavar="dmy|mdy", help="Order of the day and the month in file names.")
]
TimePattern = Annotated[
    str | None,
    Option(
        metavar="PATTERN",
        help="strptime pattern of the time in file names, such as %y%m%d_%H%M. * matches any text.",
    ),
]
OutputDirectory = Annotated[
    Path | None,
    Option("--output", metavar="DIR", help="Write one file per recording instead of printing."),
]
ClipDirectory = Annotated[
    Path | None, Option("--clips", metavar="DIR", help="Write one WAV file per hit.")
]
ReportPath = Annotated[
    Path | None, Option("--report", metavar="FILE", help="Write an HTML report of the hits.")
]
IndexPath = Annotated[
    Path | None,
    Option(
        "--index", metavar="PATH", help="Index file or its directory. [default: the data directory]"
    ),
]


def scan(
    paths: Annotated[
        list[str],
        Argument(
            metavar="PATH...", help="Files, directories, URLs, or - for raw PCM on standard input."
        ),
    ],
    keywords: options.Keywords = None,
    model: options.Model = None,
    labels: options.Labels = None,
    threshold: options.Threshold = None,
    output_format: Format = OutputFormat.table,
    output_directory: OutputDirectory = None,
    clip_directory: ClipDirectory = None,
    report_path: ReportPath = None,
    since: Since = None,
    until: Until = None,
    start: Start = None,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    time_pattern: TimePattern = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: options.Channel = None,
    track: options.Track = None,
    gain_db: options.Gain = None,
    rate_hz: options.Rate = None,
    channels: options.Channels = None,
    encoding: options.Encoding = None,
    config: options.Config = None,
) -> None:
    """Detect keywords and sound events in recordings."""
    settings = options.load_command_settings(
        config,
        keywords=keywords,
        model=model,
        labels=labels,
        threshold=threshold,
        timezone=timezone,
        date_order=date_order,
        time_pattern=time_pattern,
    )
    sources = [
        options.get_stream_settings(
            settings,
            path,
            channel=channel,
            track=track,
            gain_db=gain_db,
            rate=rate_hz,
            channels=channels,
            encoding=encoding,
        )
        for path in paths
    ]
    span = Span.parse(since, until, settings.zone)
    writer = ResultWriter(
        output_format,
        zone=settings.zone,
        span=span,
        output_directory=output_directory,
        clip_directory=clip_directory,
        report_path=report_path,
    )
    writer.set_input_paths([source.source for source in sources])
    file_options = (since, until, start, output_directory, clip_directory, report_path)
    if any(file_options) and not all(map(is_recording, sources)):
        raise SettingsError(
            "--from, --to, --start, --output, --clips and --report work only with files, "
            "not with URLs, pipes or microphones"
        )
    with show_progress("Scanning") as progress:
        for recording, hits in scan_sources(
            sources,
            settings,
            start=_parse_start(start, settings),
            span=span,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
        ):
            writer.write_hits(recording, hits)
    writer.finish()


def index(
    paths: Paths,
    index_path: IndexPath = None,
    start: Start = None,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    time_pattern: TimePattern = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    channel: options.Channel = None,
    track: options.Track = None,
    config: options.Config = None,
) -> None:
    """Create or update the index that `search` uses."""
    settings = options.load_command_settings(
        config, timezone=timezone, date_order=date_order, time_pattern=time_pattern
    )
    # The stream settings validate the numbers.
    options.get_stream_settings(settings, "-", channel=channel, track=track)
    archive = Archive(paths, settings, _parse_start(start, settings), channel=channel, track=track)
    with (
        _open_index(index_path, settings, create=True) as archive_index,
        show_progress("Indexing") as progress,
    ):
        summary = archive_index.update(archive, Effort(jobs, scheduler, progress))
    for error in summary.errors:
        print_error(error)
    print_message(
        f"Recordings: {summary.indexed_count} indexed, {summary.unchanged_count} unchanged, "
        f"{summary.removed_count} removed."
    )
    if summary.errors:
        raise Exit(1)


def search(
    name: Annotated[str | None, Argument(help="Name of an enrolled keyword.")] = None,
    text: options.Text = None,
    examples: Annotated[
        list[str] | None,
        Option("--example", metavar="FILE", help="Recording of the word to find. Repeatable."),
    ] = None,
    query_clip: Annotated[
        str | None,
        Option("--like", metavar="FILE", help="Find sounds similar to FILE or FILE@START-END."),
    ] = None,
    language: options.Language = "en",
    no_verifier: options.NoVerifier = False,
    max_count: Annotated[
        int | None,
        Option(
            "--top",
            min=1,
            metavar="N",
            help="Maximum number of hits. [default: all, or 20 with --like]",
        ),
    ] = None,
    index_path: IndexPath = None,
    keywords: options.Keywords = None,
    threshold: options.Threshold = None,
    output_format: Format = OutputFormat.table,
    output_directory: OutputDirectory = None,
    clip_directory: ClipDirectory = None,
    report_path: ReportPath = None,
    since: Since = None,
    until: Until = None,
    timezone: Timezone = None,
    config: options.Config = None,
) -> None:
    """Search an index for a word or a sound, best match first."""
    settings = options.load_command_settings(
        config, keywords=keywords, threshold=threshold, timezone=timezone
    )
    span = Span.parse(since, until, settings.zone)
    if bool(query_clip) == bool(name or text or examples):
        raise SettingsError("specify either a word (NAME, --text or --example) or a sound (--like)")
    writer = ResultWriter(
        output_format,
        zone=settings.zone,
        span=span,
        output_directory=output_directory,
        clip_directory=clip_directory,
        report_path=report_path,
    )
    with (
        _open_index(index_path, settings) as archive_index,
        show_progress("Indexing again") as progress,
    ):
        effort = Effort(progress=progress)
        if query_clip:
            count = max_count or DEFAULT_SOUND_COUNT
            results = search_sound(archive_index, query_clip, count=count, span=span, effort=effort)
            # A similarity is not a probability, so the configured threshold does not apply.
            results = [result for result in results if result.hit.score >= (threshold or 0)]
        else:
            if text or examples:
                if not no_verifier:
                    fetch_verifier()
                keyword = enroll(
                    name or text or "word",
                    examples or (),
                    text=text,
                    language=language,
                    verifier=not no_verifier,
                )
            else:
                keyword = KeywordFolder(settings.keywords).load(name or "")
            if no_verifier:
                keyword = dataclasses.replace(keyword, verifier_template=None)
            results = search_word(
                archive_index,
                keyword,
                threshold=settings.threshold,
                span=span,
                search=settings.search,
                effort=effort,
            )[:max_count]
        indexed_recordings = (recording for _, recording in archive_index.iter_recordings())
        writer.write_search_results(results, indexed_recordings)
    writer.finish()


def replay(
    paths: Paths,
    stream: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Stream whose settings apply. [default: the only one, or the one in the path]",
        ),
    ] = None,
    speed: Annotated[
        float, Option(min=0, metavar="X", help="Playback speed: 1 is real time, 0 is unlimited.")
    ] = 1,
    stay: Annotated[
        bool, Option("--stay", help="Keep the console running after the last recording.")
    ] = False,
    start: Start = None,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    time_pattern: TimePattern = None,
    config: options.Config = None,
) -> None:
    """Run a monitor on recordings to test its configuration."""
    settings = options.load_command_settings(
        config, timezone=timezone, date_order=date_order, time_pattern=time_pattern
    )
    archive = Archive(paths, settings, _parse_start(start, settings))
    player = Replay(archive, stream=stream, speed=speed or math.inf, stay=stay)
    run_monitor(player.monitor)
    if player.problems:
        raise Exit(1)


def _parse_start(text: str | None, settings: Settings) -> datetime | None:
    return parse_time(text, settings.zone) if text else None


def _open_index(path: Path | None, settings: Settings, *, create: bool = False) -> ArchiveIndex:
    path = path or resolve_data_directory(settings.data) / INDEX_FILE_NAME
    return ArchiveIndex(path, create=create)
