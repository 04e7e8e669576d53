"""The interface of every audio source."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator

from streamspot.audio.blocks import Block
from streamspot.audio.conversion import Converter
from streamspot.settings import StreamSettings, override_settings
from streamspot.util.errors import AudioError

STALL_TIMEOUT_S = 10.0  # a live source that delivers no audio for this long is down
# Every loss counts as at least this much, except single invalid samples. Those deserve a warning,
# but do not make a recording corrupt.
MIN_LOSS_S = 0.02

_logger = logging.getLogger(__name__)


class Source(ABC):
    """An audio input. `blocks` opens and closes it, so it belongs to the thread that reads it."""

    duration_s: float | None = None  # set when a file is opened
    stall_timeout_s = STALL_TIMEOUT_S
    lost_s = 0.0  # audio that could not be decoded, or that arrived faster than it was read
    repeated_s = 0.0  # see `resume`

    def __init__(self, name: str, settings: StreamSettings) -> None:
        self.name = name  # safe to display: it never contains a password
        self.settings = settings

    @abstractmethod
    def blocks(self) -> Generator[Block]:
        """Connect and yield audio until it ends, or raise `AudioError`. Each call reconnects."""

    def resume(self) -> Generator[Block]:
        """Reconnect like `blocks`, but skip audio that the previous connection already yielded.

        A few seconds of it remain, and `repeated_s` is set to their duration.
        """
        return self.blocks()

    @property
    def finite(self) -> bool:
        """Whether the source is expected to end, so that it must not be reopened when it does."""
        return False

    def set_gain(self, gain_db: float) -> None:
        """Change the gain from the next block on. Any thread may call this."""
        self.settings = override_settings(self.settings, gain_db=gain_db)

    def warn_if_corrupt(self) -> None:
        """Log a warning if any audio was lost."""
        if self.lost_s:
            _logger.warning("%s", describe_corruption(self.name, self.lost_s))

    def create_stall_error(self) -> AudioError:
        return AudioError(f"{self.name}: no audio arrived for {self.stall_timeout_s:.0f} s")

    def _create_converter(
        self, *, rate_hz: int, channels: int, on_invalid: Callable[[float], None] | None = None
    ) -> Converter:
        return Converter(
            self.name,
            rate_hz=rate_hz,
            channels=channels,
            channel=self.settings.channel,
            get_gain_db=lambda: self.settings.gain_db,
            on_invalid=on_invalid or self._count_loss,
        )

    def _count_loss(self, duration_s: float) -> None:
        self.lost_s += duration_s


def describe_corruption(name: str, lost_s: float) -> str:
    if lost_s < MIN_LOSS_S:
        return f"{name} contains a few NaN or infinite samples, which were replaced with zeros"
    return f"{name} is corrupt or truncated: at least {lost_s:.2f} s could not be decoded"
