"""Plays recordings through a monitor's rules, journal, outputs and console."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import override

from msgspec.structs import replace

from streamspot.archive.joins import Joiner, group_consecutive
from streamspot.archive.playback import Playback
from streamspot.archive.recordings import Archive, Recording
from streamspot.labels.names import normalize_label, resolve_names
from streamspot.live.rules import Rules
from streamspot.live.session import HitReport
from streamspot.live.stream import POLL_INTERVAL_S, LiveStream, StatusReport, StreamReport
from streamspot.messages import Hit
from streamspot.monitor.config import ResolvedConfig
from streamspot.monitor.monitor import Monitor
from streamspot.monitor.pool import Workers
from streamspot.monitor.status import create_idle_status
from streamspot.settings import StreamSettings
from streamspot.spotter import Spotter
from streamspot.util.errors import SettingsError

_MAX_PENDING_MESSAGES = 50  # in an output's queue; playback pauses above this
_log = logging.getLogger(__name__)


class Replay:
    """Sets up a `monitor` that plays `archive` when it is run. Errors are collected in `problems`.

    The recordings of one stream play in sequence, and the streams play in parallel. Unless `stay`
    is set, the monitor stops after the last recording.
    """

    def __init__(
        self, archive: Archive, *, stream: str | None = None, speed: float = 1, stay: bool = False
    ) -> None:
        self.problems: list[str] = []
        self._stay = stay
        streams = archive.settings.streams or {stream or "replay": StreamSettings()}
        recordings: dict[str, list[Recording]] = defaultdict(list)
        files = archive.list_recordings()
        joiner = Joiner(files, archive.settings, archive.read_metadata)
        for recording in map(joiner.load_recording, files):
            if recording.problem:
                self._report_error(recording.problem)
            else:
                recordings[_choose_stream(recording, stream, list(streams))].append(recording)
        player = _RecordingPlayer(recordings, speed, run=self._run, on_error=self._report_error)
        self.monitor = Monitor(replace(archive.settings, streams=streams), player)
        self.problems += self.monitor.config.models.keyword_errors  # the monitor logs them

    def _run(self, player: _RecordingPlayer) -> None:
        try:
            for reports in player.play():
                if reports:
                    player.inbox.put(reports)
                self.monitor.wait_until_drained(_MAX_PENDING_MESSAGES)
            self.monitor.wait_until_drained()
        except Exception as error:  # the monitor would otherwise stop as if all had been played
            self._report_error(f"the replay failed: {error!r}")
        finally:
            if not self._stay:
                self.monitor.stop()

    def _report_error(self, error: str) -> None:
        self.problems.append(error)
        _log.warning("%s", error)


class _RecordingPlayer(Workers):
    """Takes the place of the worker processes. The first assignment starts `run` on a thread."""

    is_replay = True
    _config: ResolvedConfig  # set by `assign`, before the thread starts

    def __init__(
        self,
        recordings: Mapping[str, list[Recording]],
        speed: float,
        *,
        run: Callable[[_RecordingPlayer], None],
        on_error: Callable[[str], None],
    ) -> None:
        self.inbox = queue.Queue(10)
        self._recordings = recordings
        self._speed = speed
        self._on_error = on_error
        self._stop_requested = False
        self._thread = threading.Thread(target=run, args=(self,), daemon=True)

    @property
    @override
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @override
    def assign(self, config: ResolvedConfig) -> None:
        self._config = config
        if self._thread.ident is None:
            self._thread.start()

    @override
    def finish(self) -> None:
        self._stop_requested = True

    @override
    def kill(self) -> None:
        self.finish()

    def play(self) -> Iterator[list[StreamReport]]:
        """Yield the reports from one poll of each stream, until every stream has ended."""
        Spotter.from_models(self._config.models).warm_up()
        playbacks = [self._play_stream(name) for name in self._config.streams]
        while playbacks:
            reports: list[StreamReport] = []
            for playback in list(playbacks):
                try:
                    reports += next(playback)
                except StopIteration:
                    playbacks.remove(playback)
            yield reports

    def _play_stream(self, name: str) -> Iterator[list[StreamReport]]:
        config = self._config
        rules = Rules(config.streams[name].settings, config.settings.zone, _get_recorded_time)
        undated_start = datetime.now(UTC)  # recordings without a time follow each other from now
        recordings = self._recordings.get(name, [])
        ordered = sorted(recordings, key=lambda recording: recording.start or undated_start)
        for sequence in group_consecutive(ordered):
            if self._stop_requested:
                break
            for recording in sequence:
                if recording.warning or not recording.start:
                    _log.warning("%s", recording.warning or f"{recording.name} has no clock time")
            if not sequence[0].start:  # such a recording is never joined
                sequence = [replace(sequence[0], start=undated_start)]
                undated_start += timedelta(seconds=sequence[0].duration_s)
            rules.settings = self._config.streams[name].settings
            source = Playback(sequence, rules.settings, speed=self._speed, on_error=self._on_error)
            for reports in self._play_source(name, source, rules):
                yield [
                    _mark_as_replay(report, source)
                    for report in reports
                    if not _marks_recording_boundary(report)
                ]
        yield [StatusReport(replace(create_idle_status(name, "ended"), replay=True))]

    def _play_source(
        self, name: str, source: Playback, rules: Rules
    ) -> Iterator[list[StreamReport]]:
        config = self._config
        stream = LiveStream(
            source,
            Spotter.from_config(config.models, config.streams[name]),
            rules,
            reconnect=False,
            clock=lambda offset_s, _age_s: source.get_time(offset_s),
        )
        stream.clips_enabled = config.settings.clips.enabled
        while not (self._stop_requested or stream.last_disconnect):
            if self._config is not config:
                config = self._config
                spotter = Spotter.from_config(config.models, config.streams[name])
                yield stream.reconfigure(spotter, rules.zone)
            if not stream.needs_poll(time.monotonic()):
                time.sleep(POLL_INTERVAL_S / len(self._recordings) / min(self._speed, 20))
            yield list(stream.poll())
        if not stream.last_disconnect:
            yield list(stream.finish())
        elif stream.last_disconnect.error:
            self._on_error(str(stream.last_disconnect.error))


def _get_recorded_time(hit: Hit) -> tuple[float]:
    """Return the hit's clock time, so that a cool-down spans recordings at any speed."""
    assert hit.time
    return (hit.time.timestamp(),)


def _marks_recording_boundary(report: StreamReport) -> bool:
    """Return whether `report` would make a stream appear to end or start between recordings."""
    return isinstance(report, StatusReport) and report.status.state in ("starting", "ended")


def _mark_as_replay(report: StreamReport, source: Playback) -> StreamReport:
    """Set `replay` in a report, and make the times of a hit relative to its recording."""
    match report:
        case HitReport(hit=hit):
            return replace(report, hit=replace(source.locate_hit(hit), replay=True))
        case StatusReport(status=status):
            return StatusReport(replace(status, replay=True))
    return report


def _choose_stream(recording: Recording, requested: str | None, streams: Sequence[str]) -> str:
    """Return the requested stream, the only stream, or the one named in the recording's path."""
    if requested:
        return resolve_names([requested], streams, "stream")[0]
    if len(streams) == 1:
        return streams[0]
    for part in map(normalize_label, reversed(recording.path.absolute().with_suffix("").parts)):
        if matches := [name for name in streams if f"_{normalize_label(name)}_" in f"_{part}_"]:
            return max(matches, key=len)
    raise SettingsError(
        f"the path of {recording.name} names no stream: set --stream to one of {', '.join(streams)}"
    )
