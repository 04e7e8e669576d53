"""Publishes messages over ZeroMQ, each as a topic frame and a JSON frame, and serves catch-up."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import override

import msgspec
import zmq
from msgspec.structs import replace

from streamspot.messages import Hit, Message, Status, encode_message
from streamspot.outputs.base import matches_filter
from streamspot.outputs.sockets import HIGH_WATER_MARK, Socket, SocketFactory
from streamspot.settings import DEFAULT_ENDPOINT, ZeromqSettings
from streamspot.util.errors import StreamspotError
from streamspot.util.queues import BackgroundQueue

type HistoryReader = Callable[[int], list[Hit]]  # returns a page of the hits after a `seq`

_LINGER_MS = 1000
_STARTUP_DELAY_S = 0.7  # a subscriber that was started first retries every 0.1 to 0.2 s
_SUBSCRIBER_TIMEOUT_S = 5.0  # for a subscriber that backs off, unless another has connected


class CatchUpRequest(msgspec.Struct):
    after: int


class CatchUpHeader(msgspec.Struct):
    """The first frame of a reply. A client asks again after `through` until that stays the same."""

    through: int
    missing: int = 0  # hits before the first of this page that were never stored, or were pruned
    error: str | None = None


def get_catch_up_endpoint(endpoint: str, port: int) -> str:
    """Return the catch-up endpoint that belongs to a publisher's `endpoint`. Port 0 means any."""
    if endpoint.startswith("ipc:"):
        return f"{endpoint}.catch-up"
    return f"{endpoint.rpartition(':')[0]}:{port or '*'}"


class Publisher(BackgroundQueue[Message]):
    """Publishes messages on `endpoint`. The first ones wait until subscribers can have connected.

    A subscriber that falls 10,000 messages behind loses some, which shows as a gap in `seq`. With
    a `history`, a second socket serves those hits again.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        settings: ZeromqSettings | None = None,
        history: HistoryReader | None = None,
    ) -> None:
        self._settings = settings or ZeromqSettings()
        self._sockets = SocketFactory(self._settings)
        self._catch_up_port: int | None = None
        self._catch_up_thread: threading.Thread | None = None
        self._filtered_hit_count = 0
        try:
            self._socket = self._sockets.bind(zmq.XPUB, endpoint)
            self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if history:
                self._bind_catch_up(history)
        except StreamspotError:
            self._sockets.close()
            raise
        self._socket.linger = _LINGER_MS
        super().__init__("ZeroMQ", max_size=HIGH_WATER_MARK)
        if self._catch_up_thread:
            self._catch_up_thread.start()

    def publish(self, message: Message) -> None:
        """Queue `message` for delivery. Never blocks."""
        self._enqueue(message)

    @override
    def close(self, timeout_s: float | None = None) -> None:
        """Send the queued messages and close the sockets. Slow subscribers get one second."""
        super().close(timeout_s)

    @override
    def _on_start(self) -> None:
        time.sleep(_STARTUP_DELAY_S)
        deadline = time.monotonic() + _SUBSCRIBER_TIMEOUT_S
        while not self._closing.is_set() and time.monotonic() < deadline:
            if self._socket.poll(50):  # XPUB receives each subscription
                return

    @override
    def _process(self, message: Message) -> None:
        while self._socket.get(zmq.EVENTS) == zmq.POLLIN | zmq.POLLOUT:
            self._socket.recv()  # subscriptions would otherwise accumulate
        if not matches_filter(message, self._settings):
            if isinstance(message, Hit):
                self._filtered_hit_count += 1
            return
        if self._filtered_hit_count and not self._catch_up_thread:
            # Without catch-up, a subscriber cannot distinguish a filtered hit from a lost one.
            message = replace(message, seq=max(message.seq - self._filtered_hit_count, 0))
        if isinstance(message, Status):
            message = replace(message, catch_up_port=self._catch_up_port)
        self._socket.send_multipart([message.topic, encode_message(message)])

    @override
    def _on_stop(self) -> None:
        if self._catch_up_thread:
            self._catch_up_thread.join()
        self._sockets.close()

    def _bind_catch_up(self, history: HistoryReader) -> None:
        endpoint = get_catch_up_endpoint(self.endpoint, self._settings.catch_up_port)
        socket = self._sockets.bind(zmq.REP, endpoint)
        port = socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self._catch_up_port = int(port) if port.isdigit() else 0  # ipc:// has no port
        self._catch_up_thread = threading.Thread(
            target=self._serve_catch_up, args=(socket, history), daemon=True
        )

    def _serve_catch_up(self, socket: Socket, history: HistoryReader) -> None:
        while not self._closing.is_set():
            if socket.poll(200):
                with contextlib.suppress(zmq.ZMQError):  # the client has disconnected
                    request = socket.recv_multipart()[-1]
                    socket.send_multipart(self._build_reply(request, history))

    def _build_reply(self, request: bytes, history: HistoryReader) -> list[bytes]:
        """Return a header frame, and a frame for each hit of one page up to the first gap."""
        try:
            after = msgspec.json.decode(request, type=CatchUpRequest).after
            after = min(max(after, 0), 2**62)  # within SQLite's integer range
            hits = history(after)
        except (ValueError, StreamspotError) as error:
            return [msgspec.json.encode(CatchUpHeader(through=0, error=str(error)))]
        if not hits:
            return [msgspec.json.encode(CatchUpHeader(through=after))]
        first_seq = hits[0].seq
        consecutive = [hit for seq, hit in enumerate(hits, first_seq) if hit.seq == seq]
        header = CatchUpHeader(through=consecutive[-1].seq, missing=first_seq - after - 1)
        frames = [encode_message(hit) for hit in consecutive if matches_filter(hit, self._settings)]
        return [msgspec.json.encode(header), *frames]
