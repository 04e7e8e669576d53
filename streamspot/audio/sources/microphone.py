"""The microphone source, which reads from a `streamspot.audio.capture` process."""

import json
import socket
import subprocess
from collections.abc import Generator
from typing import BinaryIO

import numpy as np

from streamspot.audio import capture
from streamspot.audio.blocks import Block
from streamspot.audio.capture import Device
from streamspot.audio.sources.base import Source
from streamspot.settings import MICROPHONE_PREFIX, StreamSettings
from streamspot.util.errors import AudioError
from streamspot.util.processes import start_module


class Microphone(Source):
    """Captures the default input device for `mic:`, or the named one for `mic:NAME`."""

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings.source, settings)

    def blocks(self) -> Generator[Block]:
        parent_socket, child_socket = socket.socketpair()  # unlike a pipe, it supports a timeout
        parent_socket.settimeout(self.stall_timeout_s)
        with child_socket:
            process = start_module(
                capture.__name__,
                self.name.removeprefix(MICROPHONE_PREFIX),
                stdout=child_socket.fileno(),
                stderr=subprocess.DEVNULL,
            )
        with process, parent_socket, parent_socket.makefile("rb") as capture_output:
            try:
                yield from self._read_blocks(capture_output)
            except TimeoutError:
                raise self.create_stall_error() from None
            finally:
                process.kill()
        raise AudioError(f"{self.name} stopped: was it unplugged?")

    def _read_blocks(self, capture_output: BinaryIO) -> Generator[Block]:
        first_line = capture_output.readline()
        if not first_line:
            raise AudioError("PortAudio failed")
        device_or_error = json.loads(first_line)
        if isinstance(device_or_error, str):
            raise AudioError(device_or_error)
        device = Device(**device_or_error)
        converter = self._create_converter(rate_hz=device.rate_hz, channels=device.channels)
        block_bytes = 1 + 4 * device.channels * round(capture.BLOCK_S * device.rate_hz)
        while len(data := capture_output.read(block_bytes)) == block_bytes:
            if data[0]:  # an overflow; PortAudio does not report how much audio was lost
                self.lost_s += capture.BLOCK_S
            yield converter.push(np.frombuffer(data[1:], np.float32).reshape(-1, device.channels))
