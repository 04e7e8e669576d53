"""A parallel map over forked processes."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

_job: tuple[Callable[..., Any], tuple[Sequence[Any], ...]]


def _run_task(index: int) -> Any:
    function, argument_lists = _job
    return function(*(arguments[index] for arguments in argument_lists))


def map_in_processes[Result](
    function: Callable[..., Result], *argument_lists: Sequence[Any]
) -> list[Result]:
    """Apply `function` as `map` does, with one process per CPU.

    The first call runs in this process. The forked workers inherit the arguments, and the kernels
    that this call compiled.
    """
    global _job
    _job = function, argument_lists
    first_result = _run_task(0)
    with multiprocessing.get_context("fork").Pool() as pool:
        return [first_result, *pool.imap(_run_task, range(1, len(argument_lists[0])), 2)]
