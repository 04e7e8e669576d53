"""The commands for a site with many streams: `monitor`, `hits`, `doctor`, `keys` and `demo`."""

import contextlib
import logging
import signal
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from streamspot.cli import options
from streamspot.cli.terminal import log_in_background, print_error, print_message
from streamspot.formatting.text import (
    HitFormatter,
    HitPrinter,
    OutputFormat,
    escape_control_characters,
)
from streamspot.settings import load_settings
from streamspot.util.times import parse_time
lazy from streamspot.console.server import check_console, serve_console
lazy from streamspot.demo import SCENE_DURATION_S, SOUND, WORD, run_scene, run_synthetic_site
lazy from streamspot.journal.reader import Filter, Journal
lazy from streamspot.monitor.diagnostics import run_diagnostics
lazy from streamspot.monitor.monitor import Monitor
lazy from streamspot.outputs.sockets import generate_keys
lazy from streamspot.storage.files import resolve_data_directory

SiteConfig = Annotated[Path, Option("--config", metavar="FILE", help="The site's TOML file.")]
_log = logging.getLogger(__name__)


def monitor(config: SiteConfig) -> None:
    """Detect in many live streams, store the hits and publish them."""
    run_monitor(Monitor(config))


def run_monitor(site_monitor: Monitor) -> None:
    """Run a monitor and its console until SIGINT or SIGTERM, and then close it."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: site_monitor.stop())
    if hasattr(signal, "SIGHUP"):  # Windows has none
        signal.signal(signal.SIGHUP, lambda *_: site_monitor.request_reload())
    settings = site_monitor.config.settings
    with log_in_background(), site_monitor, contextlib.ExitStack() as stack:
        if settings.console:
            url = stack.enter_context(serve_console(site_monitor))
            _log.info("the console is at %s", url)
        _log.info("streams: %d; publishing on %s", len(settings.streams), settings.publish)
        site_monitor.run()


def hits(
    since: Annotated[
        str | None,
        Option("--since", "--from", metavar="TIME", help="Start time: 2027-01-04 22:00, or 2h."),
    ] = None,
    until: Annotated[
        str | None, Option("--until", "--to", metavar="TIME", help="End time, in the same forms.")
    ] = None,
    stream: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this stream. May be repeated.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this label. May be repeated.")
    ] = None,
    output_format: Annotated[
        Literal["table", "jsonl", "csv"],
        Option("--format", case_sensitive=False, help="Output format."),
    ] = "table",
    config: options.Config = None,
) -> None:
    """Print the hits in a monitor's journal, oldest first."""
    settings = options.load_command_settings(config)
    entry_filter = Filter(
        since=parse_time(since, settings.zone) if since else None,
        until=parse_time(until, settings.zone) if until else None,
        streams=stream or (),
        labels=label or (),
    )
    printer = HitPrinter(
        HitFormatter(OutputFormat(output_format), zone=settings.zone, extra_columns=("verdict",))
    )
    for entry in Journal(resolve_data_directory(settings.data)).entries(entry_filter):
        printer.print(entry.hit, {"verdict": entry.verdict})
    printer.finish()
    if output_format == OutputFormat.table and not printer.count:
        print_message("No hits.")


def doctor(config: SiteConfig) -> None:
    """Test each source and output of a site, and report the errors."""
    settings = load_settings(config)
    port_checks = {"console": lambda: check_console(settings)} if settings.console else {}
    has_failed = False
    for result in run_diagnostics(settings, port_checks):
        line = f"{'ok' if result.ok else 'WRONG':<6}{result.component}: {result.description}"
        print(escape_control_characters(line), flush=True)
        if not result.ok:
            has_failed = True
    if has_failed:
        raise Exit(1)


def keys(
    name: Annotated[Path, Argument(help="Writes NAME.key and NAME.key_secret.")],
    config: options.Config = None,
) -> None:
    """Generate a CURVE key pair, for ZeroMQ across a network."""
    options.load_command_settings(config)
    public_path, secret_path = generate_keys(name)
    print_message(f"Wrote the public key {public_path} and the secret key {secret_path}.")


def demo(
    console: Annotated[bool, Option("--console", help="Serve the operator console.")] = False,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Detect a keyword and a siren in a synthetic scene, in real time."""
    settings = options.load_command_settings(config)
    if console:
        print_message(
            "Starting a synthetic site, with one muted stream and one dead stream. "
            "Press Ctrl-C to stop."
        )
        with run_synthetic_site(settings) as site_settings:
            run_monitor(Monitor(site_settings))
        return
    printer = HitPrinter(HitFormatter(output_format, live=True))
    missing_labels = {WORD, SOUND}
    print_message(f"Enrolling '{WORD}' from three synthetic takes. The first run also compiles.")
    print_message(f"The scene lasts {SCENE_DURATION_S} s: two other words, '{WORD}', a {SOUND}.")
    for hit in run_scene(settings):
        printer.print(hit)
        missing_labels.discard(hit.label)
    if missing_labels:
        print_error(f"the demo did not detect {' or '.join(sorted(missing_labels))}")
        raise Exit(1)
    print_message("A ZeroMQ subscriber received both. Next: streamspot enroll NAME --record")
