"""Routes that list labels, enable them on streams, and set and preview their thresholds."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from streamspot.console.state import StateDependency
from streamspot.journal.reader import Filter
from streamspot.labels.names import resolve_names
from streamspot.messages import HitKind
from streamspot.monitor.feedback import ThresholdPreview, preview_threshold
from streamspot.monitor.overrides import update_overrides
from streamspot.settings import MIN_THRESHOLD
from streamspot.stream_config import LabelKey, Models, list_label_names

router = APIRouter(prefix="/api/labels", tags=["labels"])

_KindQuery = Annotated[
    HitKind | None, Query(description="Selects between a keyword and an event of the same name.")
]


@dataclass
class LabelResponse:
    name: str
    kind: HitKind
    thresholds: dict[str, float]  # by stream, for those on which the label is enabled
    marked_wrong: int


class OverrideRequest(BaseModel, extra="forbid"):
    """An omitted field is unchanged. Null restores the value from the configuration file."""

    on: bool | None = None
    threshold: Annotated[float, Field(ge=MIN_THRESHOLD, le=1)] | None = None


@router.get("")
def list_labels(state: StateDependency) -> list[LabelResponse]:
    config = state.monitor.config
    false_alarm_counts = _count_false_alarms(config.models)
    return [
        LabelResponse(
            name=label.name,
            kind=label.kind,
            thresholds={
                stream.name: stream.thresholds[label]
                for stream in config.streams.values()
                if label in stream.thresholds
            },
            marked_wrong=false_alarm_counts.get(label, 0),
        )
        for label in config.models.labels
    ]


@router.patch("")
def update_label(
    state: StateDependency, label: str, streams: dict[str, OverrideRequest], kind: _KindQuery = None
) -> list[LabelResponse]:
    """Override the configuration of `label` on the given streams."""
    available_labels = state.models.labels
    (name,) = resolve_names([label], list_label_names(available_labels, kind), kind or "label")
    changes = {}
    for requested_stream, request in streams.items():
        (stream,) = resolve_names([requested_stream], list(state.settings.streams), "stream")
        changes[stream] = request.model_dump(exclude_unset=True)
    with state.edit_labels():
        for key in available_labels:
            if key.name == name and kind in (None, key.kind):
                update_overrides(state.monitor.data_directory, key, changes, available_labels)
    return list_labels(state)


@router.get("/preview")
def get_threshold_preview(
    state: StateDependency,
    label: str,
    threshold: Annotated[float, Query(ge=0, le=1)],
    stream: Annotated[tuple[str, ...], Query()] = (),
    kind: _KindQuery = None,
) -> ThresholdPreview:
    """Return the effect that `threshold` would have had on recent hits. Nothing is changed."""
    entry_filter = Filter(labels=[label], kind=kind, streams=stream)
    return preview_threshold(state.monitor.journal, entry_filter, threshold)


def _count_false_alarms(models: Models) -> dict[LabelKey, int]:
    """Return how many wrong takes or corrections each label has learned."""
    counts = {
        LabelKey("keyword", keyword.name): len(keyword.takes) - len(keyword.examples)
        for keyword in models.keywords
    }
    for part in models.event_model.parts:
        for name, suppression_filter in part.suppression_filters.items():
            counts[LabelKey("event", name)] = suppression_filter.correction_count
    return counts
