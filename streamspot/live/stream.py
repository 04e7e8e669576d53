"""Connects a reader to a detection session, and reports hits, clips and heartbeats."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta, tzinfo

import msgspec

from streamspot.audio.blocks import Block, merge_blocks
from streamspot.audio.encoding import to_wav
from streamspot.audio.sources.base import Source
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.live.health import Health
from streamspot.live.pauses import PauseDetector
from streamspot.live.reader import Disconnect, SourceReader
from streamspot.live.rules import Rules
from streamspot.live.session import DetectionReport, DetectionSession, HitReport, NearMiss
from streamspot.messages import Hit, Status, StreamState
from streamspot.outputs.clips import MAX_HIT_S, POST_ROLL_S, PRE_ROLL_S, ClipData
from streamspot.settings import StreamSettings
from streamspot.spotter import Spotter

HEARTBEAT_INTERVAL_S = 1.0
POLL_INTERVAL_S = 0.02  # when no stream has work
_log = logging.getLogger(__name__)


class StatusReport(msgspec.Struct, tag=True):
    status: Status


type StreamReport = HitReport | NearMiss | ClipData | StatusReport

# Returns the time of a sample from its offset in the stream and its age, both in seconds.
type StreamClock = Callable[[float, float], datetime]


def get_system_time(offset_s: float, age_s: float) -> datetime:
    """Read the clock for each call, so that times stay correct after a pause or a clock step."""
    return datetime.now(UTC) - timedelta(seconds=age_s)


class LiveStream:
    """Only the reader has a thread: detection runs in `poll`. The stream owns `spotter`."""

    def __init__(
        self,
        source: Source,
        spotter: Spotter,
        rules: Rules,
        *,
        reconnect: bool,
        clock: StreamClock = get_system_time,
        health: Health | None = None,
    ) -> None:
        self.name = spotter.config.name
        self.clips_enabled = False
        self.last_disconnect: Disconnect | None = None
        self._rules = rules
        self._clock = clock
        self._health = health or Health()
        self._reader = SourceReader(source, reconnect=reconnect)
        self._session = DetectionSession(spotter, rules, self._get_sample_time)
        self._state: StreamState = "starting"
        self._error: str | None = None
        self._last_audio_at = time.monotonic()
        self._pauses = PauseDetector()
        self._next_heartbeat_at = 0.0
        self._incomplete_clips: dict[str, range] = {}  # sample indexes, by hit id

    @property
    def settings(self) -> StreamSettings:
        return self._rules.settings

    def needs_poll(self, now: float) -> bool:
        return self._reader.has_pending or now >= min(
            self._next_heartbeat_at, self._pauses.deadline
        )

    def poll(self) -> Iterator[StreamReport]:
        """Process the queued audio, up to about a second of it or to the next disconnect."""
        now = time.monotonic()
        blocks = []
        disconnect = None
        for item in self._reader.read_pending():
            if isinstance(item, Disconnect):
                disconnect = item
                break
            blocks.append(item)
        if blocks:
            self._last_audio_at = now
            self._pauses.push(sum(len(block.samples) for block in blocks) / RATE_HZ, now)
            yield from self._process_blocks(blocks)
        elif self._pauses.pop_pause(now):
            yield from self._run_detection(self._session.preview)
        if disconnect:
            yield from self._handle_disconnect(disconnect)
        source = self._reader.source
        if self._state in ("starting", "up") and now - self._last_audio_at > source.stall_timeout_s:
            yield from self._end_detection()
            self._state = "down"
            # The source will raise the same text, so one outage is one status change.
            self._error = str(source.create_stall_error())
            self._next_heartbeat_at = now
            self._health.reset()
        if now >= self._next_heartbeat_at:
            self._next_heartbeat_at = now + HEARTBEAT_INTERVAL_S
            yield StatusReport(self.get_status())

    def reconfigure(self, spotter: Spotter, zone: tzinfo | None) -> list[StreamReport]:
        """Apply the models and the configuration of `spotter` without reconnecting."""
        self._rules.settings = spotter.config.settings
        self._rules.zone = zone
        self._reader.source.set_gain(self.settings.gain_db)
        if spotter.is_equivalent_to(self._session.spotter):
            return []
        return list(self._add_clips(self._session.switch_spotter(spotter)))

    def finish(self) -> Iterator[StreamReport]:
        """Close the source, process the queued audio, end open events and report `ended`."""
        self.close()
        yield from (report for report in self.poll() if not isinstance(report, StatusReport))
        yield from self._handle_disconnect(Disconnect(None, is_final=True))
        yield StatusReport(self.get_status())

    def close(self, timeout_s: float = 0) -> None:
        self._reader.close(timeout_s)

    def get_status(self) -> Status:
        audio_s = self._session.audio_s
        return Status(
            stream=self.name,
            state=self._state,
            time=datetime.now(UTC),
            audio_s=round(audio_s, 3),
            level_dbfs=round(self._health.level_dbfs, 1),
            warnings=self._health.warnings if self._state == "up" else (),
            lost_s=round(self._reader.lost_s, 3),
            error=self._error,
            active=self._rules.is_active(self._clock(audio_s, 0)),
            reconnections=self._reader.reconnection_count,
        )

    def _get_sample_time(self, audio_s: float) -> datetime:
        return self._clock(audio_s, self._reader.sample_age_s)

    def _process_blocks(self, blocks: list[Block]) -> Iterator[StreamReport]:
        reader = self._reader
        for block in blocks:
            self._health.push(block, lost_s=reader.lost_s, queue_delay_s=reader.queue_delay_s)
        if self._state != "up":
            self._state = "up"
            self._error = None
            yield StatusReport(self.get_status())
        if repeated_s := reader.pop_repeated_s():
            self._session.expect_repeat(repeated_s)
        for block in merge_blocks(blocks):
            yield from self._run_detection(functools.partial(self._session.push, block))

    def _run_detection(self, detect: Callable[[], list[DetectionReport]]) -> Iterator[StreamReport]:
        try:
            reports = detect()
        except Exception as error:  # the other streams of this process must continue
            _log.exception("%s: detection failed and was restarted: %r", self.name, error)
            reports = self._session.restart()
            self._reader.dropped_s += 1
        yield from self._add_clips(reports)
        for hit_id, span in list(self._incomplete_clips.items()):
            if span.stop <= self._session.audio.count:
                yield self._encode_clip(hit_id, self._incomplete_clips.pop(hit_id))

    def _end_detection(self) -> Iterator[StreamReport]:
        yield from self._add_clips(self._session.flush())
        for hit_id in list(self._incomplete_clips):
            yield self._encode_clip(hit_id, self._incomplete_clips.pop(hit_id))

    def _handle_disconnect(self, disconnect: Disconnect) -> Iterator[StreamReport]:
        yield from self._end_detection()
        self._health.reset()
        self._state = "down" if disconnect.error else "ended"
        self._error = str(disconnect.error) if disconnect.error else None
        self._next_heartbeat_at = 0.0
        self.last_disconnect = disconnect

    def _add_clips(self, reports: list[DetectionReport]) -> Iterator[StreamReport]:
        """Yield `reports`, and a clip of the audio so far for each new sound.

        That clip is reported again when it is complete.
        """
        for report in reports:
            if self.clips_enabled and isinstance(report, HitReport) and report.is_first:
                span = _get_clip_span(report.hit)
                self._incomplete_clips[report.hit.id] = span
                yield self._encode_clip(report.hit.id, span)
            yield report

    def _encode_clip(self, hit_id: str, span: range) -> ClipData:
        return ClipData(hit_id, to_wav(self._session.audio.read_samples(span.start, span.stop)))


def _get_clip_span(hit: Hit) -> range:
    hit_s = MAX_HIT_S if hit.ongoing else min(hit.end - hit.start, MAX_HIT_S)
    return range(to_samples(hit.start - PRE_ROLL_S), to_samples(hit.start + hit_s + POST_ROLL_S))
