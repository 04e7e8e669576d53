"""Terminal output: messages, logging, the progress bar and the level meter."""

import contextlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import override
lazy import queue
lazy from logging.handlers import QueueHandler, QueueListener

import msgspec
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress import Progress
lazy from rich.text import Text

lazy from streamspot.formatting.text import escape_control_characters
lazy from streamspot.live.health import Health

_METER_WIDTH = 30  # in characters
_METER_MIN_DBFS = -75
_MAX_QUEUED_LOG_RECORDS = 1000
_LOG_FLUSH_TIMEOUT_S = 2


def print_message(text: str) -> None:
    """Print one line to standard error, with its control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    print_message(f"streamspot: {error}")


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())


@contextlib.contextmanager
def show_progress(title: str) -> Generator[Callable[[float, float | None], None]]:
    """Provide a callback for (completed, total) that draws a bar if stderr is a terminal.

    Results that are printed in the meantime appear above the bar.
    """
    if not sys.stderr.isatty():
        yield lambda completed, total: None
        return
    console = Console(stderr=True, soft_wrap=True)
    progress = Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    task_id = progress.add_task(title, total=None)

    def update_progress(completed: float, total: float | None) -> None:
        progress.start()  # not earlier: its thread would prevent a scan from forking its workers
        progress.update(task_id, completed=completed, total=total)

    try:
        yield update_progress
    finally:
        progress.stop()


def show_level_meter(health: Health) -> contextlib.AbstractContextManager[object]:
    """Draw the level and warnings of `health` from a background thread, if stderr is a terminal."""
    if not sys.stderr.isatty():
        return contextlib.nullcontext()

    def render_meter() -> Text:
        fraction = min(max(1 - health.level_dbfs / _METER_MIN_DBFS, 0), 1)
        filled_width = round(_METER_WIDTH * fraction)
        return Text.assemble(
            ("█" * filled_width, "red" if "clipping" in health.warnings else "green"),
            ("·" * (_METER_WIDTH - filled_width), "dim"),
            f" {health.level_dbfs:4.0f} dBFS  ",
            (", ".join(health.warnings), "bold yellow"),
        )

    return Live(
        get_renderable=render_meter,
        console=Console(stderr=True, soft_wrap=True),
        refresh_per_second=10,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


class LogHandler(logging.Handler):
    """Prints the library's warnings in the same form as errors."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


class _BackgroundLogHandler(logging.Handler):
    # `emit` would run under the handler's lock, for which `logging.shutdown` waits at exit.
    @override
    def handle(self, record: logging.LogRecord) -> bool:
        with contextlib.suppress(OSError):  # a full disk must not end the listener's thread
            print_message(record.getMessage())
        return True


@contextlib.contextmanager
def log_in_background() -> Generator[None]:
    """Log with timestamps from a background thread, so that a blocked stderr delays nothing.

    If the queue is full, its oldest record is dropped.
    """
    records: queue.Queue[logging.LogRecord] = queue.Queue()
    records.queue = deque(maxlen=_MAX_QUEUED_LOG_RECORDS)  # `maxsize` would reject the newest
    handler = QueueHandler(records)
    handler.setFormatter(logging.Formatter("{asctime} {message}", "%F %T %z", "{"))
    listener = QueueListener(records, _BackgroundLogHandler())
    listener.start()

    logger = logging.getLogger("streamspot")
    previous_level = logger.level
    previous_handlers = logger.handlers
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)
        # `stop` has no timeout, and never returns while stderr is blocked.
        stop_thread = threading.Thread(target=listener.stop, daemon=True)
        stop_thread.start()
        stop_thread.join(_LOG_FLUSH_TIMEOUT_S)
