"""Stores each hit in the journal, and then publishes it to every output."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from streamspot.journal.reader import Journal
from streamspot.journal.writer import JournalWriter
from streamspot.messages import Hit, Message, Status
from streamspot.monitor.config import ResolvedConfig
from streamspot.monitor.output_set import OutputSet
from streamspot.outputs.base import StatusChangeDetector
from streamspot.outputs.clips import ClipData, ClipStore
from streamspot.outputs.delivery import CursorOutput
from streamspot.util.errors import StorageError

_PRUNE_INTERVAL_S = 60.0
_PRUNE_BATCH_INTERVAL_S = 0.05
_STORAGE_RETRY_INTERVAL_S = 5.0


class DestinationState(NamedTuple):
    """The state of the journal, the clip store or one output."""

    name: str
    error: str | None
    dropped_count: int
    pending_count: int
    warnings: tuple[str, ...] = ()


class HitDispatcher:
    """Owns the journal writer, the clip store and the outputs.

    One thread dispatches. Any thread may call `configure` and the `get_` methods.
    """

    def __init__(
        self,
        data_directory: Path,
        config: ResolvedConfig,
        *,
        on_message: Callable[[Message], None],
        on_clip_saved: Callable[[], None],
        is_replay: bool = False,
    ) -> None:
        self._is_replay = is_replay
        self._on_message = on_message
        self._journal = Journal(data_directory)
        self._status_changes = StatusChangeDetector()
        self._webhook_settings = config.settings.webhooks
        # A worker that dies cannot end its events, and the journal may have failed to store them.
        self._open_events: dict[str, Hit] = {}
        self._hit_counts: Counter[tuple[str, str]] = Counter()
        with contextlib.ExitStack() as stack:
            self._writer = JournalWriter(data_directory, is_replay=is_replay)
            stack.callback(self._writer.close)
            self._clips = stack.enter_context(
                ClipStore(data_directory, config.settings.clips, on_clip_saved)
            )
            self._outputs = OutputSet(self._journal, self._writer.outbox, is_replay=is_replay)
            stack.callback(self._outputs.close)
            self.configure(config)
            self._resources = stack.pop_all()

    def configure(self, config: ResolvedConfig) -> None:
        """Apply the output and storage settings of `config`, or raise and change nothing."""
        self._outputs.configure(config)
        self._clips.settings = config.settings.clips
        self._journal_limits = config.settings.journal
        if config.settings.webhooks != self._webhook_settings:
            self._webhook_settings = config.settings.webhooks
            self._status_changes.reset()  # a new webhook needs the status of every stream
        self._hit_keys = [
            (stream.name, label.name)
            for stream in config.streams.values()
            for label in stream.thresholds
        ]

    def dispatch_hits(self, hits: Sequence[Hit]) -> None:
        """Number and store `hits` in one transaction, then publish them, stored or not."""
        if not hits:
            return
        for hit in self._writer.store(hits, self._open_events):
            if hit.ongoing:
                self._open_events[hit.id] = hit
            else:
                self._open_events.pop(hit.id, None)
                self._hit_counts[hit.stream, hit.label] += 1
            self._publish(hit)

    def dispatch_status(self, status: Status) -> None:
        status = replace(status, seq=self._writer.seq, replay=self._is_replay)
        if self._status_changes.update(status):
            self._writer.outbox.append(status)
            self._writer.outbox.flush()
        self._publish(status)

    def flush_outbox(self) -> None:
        """Store the records and the cursors that no transaction has stored yet."""
        self._writer.outbox.flush()

    def save_clip(self, clip: ClipData) -> None:
        self._clips.save(clip)

    def store_near_misses(self, hits: Sequence[Hit]) -> None:
        if hits:
            self._writer.store_near_misses(hits)

    def end_open_events(self, streams: Collection[str]) -> None:
        self._end_events([hit for hit in self._open_events.values() if hit.stream in streams])

    def end_interrupted_events(self) -> None:
        """End the events that a crash left open in the journal."""
        with contextlib.suppress(StorageError):
            onsets = self._journal.list_open_events()
            self._open_events |= {onset.id: onset for onset in onsets}
            self._end_events(onsets)

    def prune(self) -> float:
        """Delete one batch past the storage limits. Return the seconds until the next call."""
        if self._writer.prune(self._journal_limits):
            return _PRUNE_BATCH_INTERVAL_S
        self._clips.prune()
        return _STORAGE_RETRY_INTERVAL_S if self._writer.error else _PRUNE_INTERVAL_S

    def get_hit_counts(self) -> dict[tuple[str, str], int]:
        """Return the number of finished hits, by stream and label.

        Each enabled label starts at 0, or Prometheus's `increase` would miss its first hit.
        """
        return dict.fromkeys(self._hit_keys, 0) | dict(self._hit_counts)

    def get_destination_states(self) -> list[DestinationState]:
        states = [DestinationState("journal", self._writer.error, self._writer.unstored_count, 0)]
        for output in (self._clips, *self._outputs):
            warnings = output.warnings if isinstance(output, CursorOutput) else ()
            counts = output.dropped_count, output.pending_count
            states.append(DestinationState(output.name, output.error, *counts, warnings))
        return states

    def close(self) -> None:
        self._resources.close()

    def _end_events(self, onsets: list[Hit]) -> None:
        self.dispatch_hits([replace(onset, ongoing=False) for onset in onsets])

    def _publish(self, message: Message) -> None:
        self._outputs.publish(message)
        self._on_message(message)
