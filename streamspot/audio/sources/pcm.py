"""Sources that read raw PCM from standard input or ZeroMQ."""

import os
import struct
import sys
from abc import abstractmethod
from collections.abc import Generator

import numpy as np
lazy import zmq

from streamspot.audio.blocks import Block
from streamspot.audio.conversion import MAX_AMPLITUDE
from streamspot.audio.sources.base import MIN_LOSS_S, Source
from streamspot.settings import StreamSettings
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError
from streamspot.util.urls import redact_url

# The NumPy dtype of each encoding, and the factor that puts full scale at 1.
_ENCODINGS = frozendict(s16le=("<i2", 2.0**-15), s32le=("<i4", 2.0**-31), f32le=("<f4", 1.0))
_COMPRESSED_SIGNATURES = (b"OggS\0", b"fLaC", b"ID3\3", b"ID3\4")
_MAX_MESSAGE_MEGABYTES = 4
_MAX_QUEUED_MESSAGES = 1000
_MIN_OVERFLOW_FRACTION = 0.05  # of the samples, if integers are read as floats
_MIN_OVERFLOW_COUNT = 8


class _PcmSource(Source):
    """Converts interleaved PCM in the format given by `rate`, `channels` and `encoding`."""

    def __init__(self, name: str, settings: StreamSettings) -> None:
        super().__init__(name, settings)
        if settings.rate is None:
            raise AudioError("raw PCM needs a sample rate: set `rate`, or pass --rate 16000")
        self._rate_hz = settings.rate
        self._dtype, self._scale = _ENCODINGS[settings.encoding]
        self._frame_bytes = np.dtype(self._dtype).itemsize * settings.channels

    @abstractmethod
    def _read_chunks(self) -> Generator[bytes]:
        """Yield the input in chunks of any size, which may end inside a sample."""

    def blocks(self) -> Generator[Block]:
        channels = self.settings.channels
        converter = self._create_converter(rate_hz=self._rate_hz, channels=channels)
        pending = b""
        has_valid_audio = False
        for chunk in self._read_chunks():
            pending += chunk
            complete_bytes = len(pending) - len(pending) % self._frame_bytes
            samples = self._decode_samples(pending[:complete_bytes])
            pending = pending[complete_bytes:]
            if not has_valid_audio:
                self._validate_encoding(samples)
                has_valid_audio = bool(samples.any())
            yield converter.push(samples.reshape(-1, channels))
        yield converter.flush()

    def _decode_samples(self, data: bytes) -> Float32Array:
        with np.errstate(invalid="ignore"):  # for a signaling NaN
            return np.frombuffer(data, self._dtype).astype(np.float32) * np.float32(self._scale)

    def _validate_encoding(self, samples: Float32Array) -> None:
        overflow_count = np.count_nonzero(np.isfinite(samples) & (np.abs(samples) > MAX_AMPLITUDE))
        if overflow_count > max(_MIN_OVERFLOW_COUNT, _MIN_OVERFLOW_FRACTION * len(samples)):
            raise AudioError(f"{self.name}: the samples are not f32le: check the encoding")


class StandardInput(_PcmSource):
    """Reads raw PCM from standard input."""

    finite = True

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__("stdin", settings)

    def _read_chunks(self) -> Generator[bytes]:
        # Unbuffered, since a thread that is blocked in sys.stdin would hold its lock at exit.
        chunks = iter(lambda: os.read(sys.stdin.fileno(), 1 << 18), b"")
        if first_chunk := next(chunks, b""):
            self._validate_first_chunk(first_chunk)
            yield first_chunk
            yield from chunks

    def _validate_first_chunk(self, chunk: bytes) -> None:
        """Reject an audio file, which would decode as noise.

        A WAV header that matches the settings, as arecord writes it, is harmless.
        """
        if chunk.startswith(_COMPRESSED_SIGNATURES) or chunk[4:8] == b"ftyp":
            raise AudioError(
                "stdin contains compressed audio, not raw PCM: pass the file's path instead"
            )
        if chunk[8:16] == b"WAVEfmt " and len(chunk) >= 36:
            channels, rate_hz, bits = struct.unpack_from("<HI6xH", chunk, 22)
            settings = self.settings
            expected_bits = int(settings.encoding[1:3])
            if (channels, rate_hz, bits) != (settings.channels, settings.rate, expected_bits):
                raise AudioError(
                    f"stdin contains a WAV of {rate_hz} Hz, {channels} channels and {bits} bits: "
                    "set --rate, --channels and --encoding to match"
                )


class ZeromqPcm(_PcmSource):
    """Subscribes to `zmq://HOST:PORT/TOPIC`. The last frame of each message is raw PCM.

    Each message starts with a whole sample, so that an incomplete one cannot corrupt the next.
    """

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(redact_url(settings.source), settings)

    def _read_chunks(self) -> Generator[bytes]:
        address, _, topic = self.settings.source.partition("://")[2].partition("/")
        topic_prefix = f"{topic.rstrip('/')}/".encode()
        max_message_bytes = _MAX_MESSAGE_MEGABYTES * 10**6
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        with context.socket(zmq.SUB) as socket:
            socket.linger = 0
            socket.rcvtimeo = round(1000 * self.stall_timeout_s)
            # ZeroMQ silently disconnects above maxmsgsize, so it is far above the reported limit.
            socket.maxmsgsize = 25 * max_message_bytes
            socket.hwm = _MAX_QUEUED_MESSAGES
            socket.ipv6 = "[" in address
            socket.subscribe(topic)
            try:
                socket.connect(f"tcp://{address}")
                while True:
                    frames = socket.recv_multipart()
                    if len(frames[-1]) > max_message_bytes:
                        raise AudioError(
                            f"{self.name}: a message is over the limit of "
                            f"{_MAX_MESSAGE_MEGABYTES} MB"
                        )
                    # ZeroMQ matches by prefix, so a subscriber to `cam1` also receives `cam10`.
                    if not topic or (frames[0] + b"/").startswith(topic_prefix):
                        yield self._remove_stray_bytes(frames[-1])
            except zmq.Again:
                raise self.create_stall_error() from None
            except zmq.ZMQError:
                raise AudioError(
                    f"{self.name} is not a valid address: use a form such as "
                    "zmq://127.0.0.1:5560/TOPIC"
                ) from None

    def _remove_stray_bytes(self, message: bytes) -> bytes:
        """Shorten `message` to whole frames, at the index that leaves the smoothest signal.

        Misaligned samples are loud noise, which would raise an alarm.
        """
        stray_count = len(message) % self._frame_bytes
        if not stray_count:
            return message
        frame_count = len(message) // self._frame_bytes
        self._count_loss(max(frame_count / self._rate_hz, MIN_LOSS_S))
        if not frame_count:
            return b""

        def measure_roughness(data: bytes) -> Float32Array:
            samples = np.nan_to_num(self._decode_samples(data), nan=1).clip(-1, 1)
            frames = samples.reshape(frame_count, -1)
            return np.asarray(np.abs(np.diff(frames, axis=0, prepend=0)).sum(axis=1))

        head = message[:-stray_count]
        tail = message[stray_count:]
        # The cost of taking the first n frames from `head` and the rest from `tail`, for each n.
        costs = np.cumsum([0, *(measure_roughness(head) - measure_roughness(tail))])
        split_index = int(np.argmin(costs)) * self._frame_bytes
        return head[:split_index] + tail[split_index:]
