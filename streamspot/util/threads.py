"""An ordered, cancellable map over a thread pool."""

import contextlib
import os
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

type ProgressCallback = Callable[[int, int], None]  # (completed_count, total_count)

# Bounds the memory of pending results, yet one slow item seldom leaves the other threads idle.
_MAX_PENDING_PER_THREAD = 32


def ignore_progress(_completed_count: int, _total_count: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


@contextlib.contextmanager
def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Collection[Item],
    *,
    progress: ProgressCallback = ignore_progress,
) -> Generator[Iterator[Result]]:
    """Apply `function` to `items` with one thread per CPU, and provide the results in order.

    `progress` is called in the consumer's thread as each result is delivered. Leaving the `with`
    block, as on an error or Ctrl-C, cancels the calls that have not started.
    """

    def report_progress(results: Iterator[Result]) -> Iterator[Result]:
        for completed_count, result in enumerate(results, 1):
            progress(completed_count, len(items))
            yield result

    thread_count = os.process_cpu_count() or 1
    executor = ThreadPoolExecutor(thread_count)
    try:
        max_pending = _MAX_PENDING_PER_THREAD * thread_count
        yield report_progress(executor.map(function, items, buffersize=max_pending))
    finally:
        executor.shutdown(cancel_futures=True)
