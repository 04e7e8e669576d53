"""Formats a monitor's snapshot as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import override

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamspot.live.health import WARNING_DESCRIPTIONS
from streamspot.messages import Status
from streamspot.monitor.monitor import MonitorSnapshot

_STREAM_METRICS: tuple[tuple[str, str, Callable[[Status], float]], ...] = (
    ("stream_up", "Whether audio arrives", lambda status: status.state == "up"),
    ("stream_level_dbfs", "RMS level", lambda status: status.level_dbfs),
    ("audio_seconds_total", "Audio processed", lambda status: status.audio_s),
    ("lost_seconds_total", "Audio that was corrupt or dropped", lambda status: status.lost_s),
    ("reconnections_total", "Reconnection attempts", lambda status: status.reconnections),
)


def format_metrics(snapshot: MonitorSnapshot) -> bytes:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(snapshot))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _SnapshotCollector(Collector):
    def __init__(self, snapshot: MonitorSnapshot) -> None:
        self._snapshot = snapshot

    @override
    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        statuses = [stream.status for stream in snapshot.streams]
        for name, description, get_value in _STREAM_METRICS:
            values = {(status.stream,): get_value(status) for status in statuses}
            yield _build_metric(name, description, ["stream"], values)
        warnings = {
            (status.stream, warning): warning in status.warnings
            for status in statuses
            for warning in WARNING_DESCRIPTIONS
        }
        yield _build_metric("stream_warning", "Whether it is set", ["stream", "warning"], warnings)
        yield _build_metric("hits_total", "Finished hits", ["stream", "label"], snapshot.hit_counts)

        is_up = {(state.name,): not state.error for state in snapshot.destinations}
        yield _build_metric("output_up", "Whether the last delivery worked", ["output"], is_up)
        dropped_counts = {(state.name,): state.dropped_count for state in snapshot.destinations}
        dropped_counts["workers",] = snapshot.worker_dropped_count
        yield _build_metric("dropped_total", "Messages dropped", ["output"], dropped_counts)
        pending_counts = {(state.name,): state.pending_count for state in snapshot.destinations}
        yield _build_metric("pending_messages", "Messages that wait", ["output"], pending_counts)

        problem_count = len(snapshot.problems)
        yield _build_metric("problems", "Errors other than stream errors", [], {(): problem_count})
        restart_count = snapshot.worker_restart_count
        yield _build_metric("worker_restarts_total", "Workers replaced", [], {(): restart_count})


def _build_metric[LabelValues: Sequence[str]](
    name: str, description: str, label_names: list[str], samples: Mapping[LabelValues, float]
) -> Metric:
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(f"streamspot_{name}", description, labels=label_names)
    for label_values, value in samples.items():
        family.add_metric(label_values, float(value))
    return family
