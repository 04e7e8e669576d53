"""The `streamspot` command line. Each command parses its options and calls the library."""

import gc
import logging
import os
import sys
from typing import Annotated
lazy from importlib import metadata

import typer

from streamspot.cli import evaluation, events, keywords, live, recordings, site
from streamspot.cli.terminal import LogHandler, print_error
from streamspot.util.errors import StreamspotError

app = typer.Typer(
    help="Detect keywords and sound events in live audio and recordings.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # these tracebacks show local variables, including passwords
)
for command in (
    site.demo,
    keywords.enroll,
    recordings.scan,
    recordings.index,
    recordings.search,
    recordings.replay,
    live.listen,
    live.watch,
    live.devices,
    site.monitor,
    site.hits,
    site.doctor,
    site.keys,
    events.train,
    events.classify,
    events.similar,
    evaluation.evaluate,
    evaluation.explain,
    keywords.verifier,
):
    app.command()(command)
app.add_typer(keywords.command_group, name="keywords")
app.add_typer(events.command_group, name="events")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"streamspot {metadata.version('streamspot')}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle OpenBLAS threads busy-wait
    gc.set_threshold(100_000)  # imports allocate many objects and free none of them
    logging.getLogger("streamspot").addHandler(LogHandler())
    try:
        app(prog_name="streamspot")
    except StreamspotError as error:
        print_error(error)
        sys.exit(1)
    finally:
        gc.freeze()  # otherwise the interpreter traverses every object several times at exit
