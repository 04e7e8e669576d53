"""The messages between a monitor and its worker processes, and the channel that carries them."""

import contextlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import override

import msgspec

from streamspot.live.stream import StreamReport
from streamspot.settings import Settings
from streamspot.stream_config import StreamConfig
from streamspot.util.processes import pack, unpack
from streamspot.util.queues import BackgroundQueue


class Assignment(msgspec.Struct):
    """From the monitor: every stream that the worker must run. With none, the worker exits."""

    settings: Settings  # for the models, the time zone and the clips
    streams: dict[str, StreamConfig]


class ReportBatch(msgspec.Struct):
    """From a worker: the reports of its streams, in order."""

    reports: list[StreamReport]
    dropped_count: int  # the total of earlier batches that could not be sent
    keyword_errors: tuple[str, ...] = ()  # of the keyword files that the worker skipped


class WorkerChannel[Sent, Received](BackgroundQueue[Sent]):
    """One end of a socket pair that carries MessagePack. Sending never blocks."""

    def __init__(self, descriptor: int, received_type: type[Received]) -> None:
        self._connection = Connection(descriptor)
        self._received_type = received_type
        super().__init__("worker channel", max_size=5000)

    def send(self, item: Sent) -> None:
        self._enqueue(item)

    def __iter__(self) -> Iterator[Received]:
        """Yield the received items until the other end closes."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield unpack(self._connection.recv_bytes(), self._received_type)

    def disconnect(self) -> None:
        self.close()
        self._connection.close()

    @override
    def _process(self, item: Sent) -> None:
        self._connection.send_bytes(pack(item))
