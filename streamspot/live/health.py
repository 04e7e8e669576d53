"""Detects conditions under which a connected stream may miss hits, and logs status changes."""

import logging
import math
from collections import deque

from streamspot.audio.blocks import Block
from streamspot.audio.units import RATE_HZ, SILENCE_DBFS, compute_level_dbfs
from streamspot.messages import StreamWarning
from streamspot.outputs.base import StatusChange

WARNING_DESCRIPTIONS: frozendict[str, str] = frozendict(
    silence="only digital silence for 10 s: check whether the source is muted",
    clipping="the audio is clipping: lower the level at the source",
    audio_lost="some audio was corrupt, or arrived faster than it could be read",
    behind="detection is falling behind: the machine is overloaded",
)
# A signal with a smaller peak-to-peak amplitude is digital silence. It need not be zero: A-law
# cannot encode zero, and a dead input may have an offset.
MIN_PEAK_TO_PEAK = 1e-6

_WINDOW_S = 10
_MAX_QUEUE_DELAY_S = 1.0
_MAX_CLIPPED_FRACTION = 0.005  # of the samples of one second
_MIN_CLIPPED_SECONDS = 3  # in the window, for a warning
_log = logging.getLogger(__name__)


class Health:
    """Tracks the level and the warnings of the last ten seconds of audio."""

    def __init__(self) -> None:
        self._lost_s = 0.0
        self.reset()

    def reset(self) -> None:
        self.level_dbfs = SILENCE_DBFS
        self._silent_s = 0.0
        self._interval_s = 0.0  # audio since the last entry of `_clipped_seconds`
        self._interval_clipped_s = 0.0
        self._clipped_seconds: deque[bool] = deque(maxlen=_WINDOW_S)
        self._since_loss_s = math.inf
        self._since_delay_s = math.inf

    def push(self, block: Block, *, lost_s: float, queue_delay_s: float = 0) -> None:
        """Add a block. `lost_s` is the stream's total, and `queue_delay_s` the block's wait."""
        duration_s = len(block.samples) / RATE_HZ
        if not duration_s:
            return
        self.level_dbfs = compute_level_dbfs(block.samples)
        is_silent = block.samples.max() - block.samples.min() < MIN_PEAK_TO_PEAK
        self._silent_s = self._silent_s + duration_s if is_silent else 0.0
        self._since_loss_s = 0.0 if lost_s > self._lost_s else self._since_loss_s + duration_s
        self._lost_s = lost_s
        is_delayed = queue_delay_s > _MAX_QUEUE_DELAY_S
        self._since_delay_s = 0.0 if is_delayed else self._since_delay_s + duration_s
        self._interval_s += duration_s
        self._interval_clipped_s += duration_s * block.clipped_fraction
        if self._interval_s >= 1:
            is_clipped = self._interval_clipped_s > _MAX_CLIPPED_FRACTION * self._interval_s
            self._clipped_seconds.extend([is_clipped] * int(self._interval_s))
            self._interval_s = 0.0
            self._interval_clipped_s = 0.0

    @property
    def warnings(self) -> tuple[StreamWarning, ...]:
        conditions: dict[StreamWarning, bool] = {
            "silence": self._silent_s >= _WINDOW_S,
            "clipping": sum(self._clipped_seconds) >= _MIN_CLIPPED_SECONDS,
            "audio_lost": self._since_loss_s < _WINDOW_S,
            "behind": self._since_delay_s < _WINDOW_S,
        }
        return tuple(warning for warning, is_present in conditions.items() if is_present)


def log_status_change(change: StatusChange) -> None:
    """Log a new error, a recovery, and each new warning."""
    previous, current = change
    if current.error and (not previous or current.error != previous.error):
        _log.warning("%s: down: %s", current.stream, current.error)
    if previous and previous.state == "down" and current.state == "up":
        _log.warning("%s: up again", current.stream)
    for warning in current.warnings:
        if not previous or warning not in previous.warnings:
            _log.warning("%s: %s", current.stream, WARNING_DESCRIPTIONS[warning])
