"""A bounded queue with a consumer thread, for producers that must never block."""

import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from typing import Self

from streamspot.util.errors import StreamspotError


class BackgroundQueue[Item](ABC):
    """Passes queued items to `_process` on a daemon thread, which the constructor starts.

    When the queue is full the oldest item is dropped, since the newest alarm matters most.
    """

    def __init__(self, name: str, *, max_size: int) -> None:
        self.name = name
        self.dropped_count = 0
        self.error: str | None = None  # why the latest item failed
        self._queue: queue.Queue[Item] = queue.Queue(max_size)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return self._queue.qsize()

    def close(self, timeout_s: float | None = 2) -> None:
        """Stop accepting items, and wait up to `timeout_s` for the queued ones to be processed."""
        self._closing.set()
        self._queue.shutdown()
        self._thread.join(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _enqueue(self, item: Item) -> None:
        with contextlib.suppress(queue.ShutDown):
            while True:
                with contextlib.suppress(queue.Full):
                    self._queue.put_nowait(item)
                    return
                with contextlib.suppress(queue.Empty):
                    self._queue.get_nowait()
                    self.dropped_count += 1

    @abstractmethod
    def _process(self, item: Item, /) -> None: ...

    def _on_start(self) -> None:  # noqa: B027
        """Run on the consumer thread before the first item."""

    def _on_stop(self) -> None:  # noqa: B027
        """Run on the consumer thread after the last item."""

    def _run(self) -> None:
        self._on_start()
        with contextlib.suppress(queue.ShutDown):
            while True:
                item = self._queue.get()
                try:
                    self._process(item)
                except StreamspotError as error:
                    self.dropped_count += 1
                    self.error = str(error)
                except Exception as error:  # the thread must survive; the text may hold a password
                    self.dropped_count += 1
                    self.error = f"failed ({type(error).__name__})"
        self._on_stop()
