"""Resolves settings against the loaded models: which labels a stream detects, at which scores.

A keyword and an event may have the same name, so a label is identified by its kind and its name.
In `thresholds` and in the console's overrides, the key `siren` applies to both kinds, and the keys
`keyword:siren` and `event:siren` apply to one kind and take precedence.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace
from threadpoolctl import ThreadpoolController

from streamspot.events.corrections import CorrectionFolder
from streamspot.events.detector import list_event_labels
from streamspot.events.model import EventModel
from streamspot.labels.names import normalize_label, resolve_names
from streamspot.messages import HitKind
from streamspot.settings import (
    DEFAULT_THRESHOLD,
    FilteredOutputSettings,
    SearchSettings,
    Settings,
    StreamSettings,
)
from streamspot.settings.schema import UnitFraction
from streamspot.util.errors import SettingsError
lazy from streamspot.keywords.keyword import Keyword
lazy from streamspot.keywords.store import KeywordFolder

# `dataclass` evaluates an annotation, which would trigger the lazy import, but not an alias.
type Keywords = tuple[Keyword, ...]

DEFAULT_LABELS = "default"  # in a list of event labels, stands for all that are on by default


class LabelKey(NamedTuple):
    kind: HitKind
    name: str

    @property
    def qualified_name(self) -> str:
        return f"{self.kind}:{self.name}"

    def look_up[T](self, values: Mapping[str, T], default: T) -> T:
        """Return the value for the qualified name, else for the plain name, else `default`."""
        return values.get(self.qualified_name, values.get(self.name, default))


@dataclass(frozen=True, eq=False)
class Models:
    """The immutable part of detection, which all streams and threads share."""

    keywords: Keywords
    event_model: EventModel
    search: SearchSettings
    loud_noise: bool
    keyword_errors: tuple[str, ...] = ()  # one for each keyword file that a monitor skipped
    event_labels: tuple[str, ...] | None = None  # of a stream that names none; None: the defaults

    @classmethod
    def load(cls, settings: Settings) -> Self:
        keywords = tuple(open_keyword_directory(settings))
        return cls.from_settings(settings, keywords, load_event_model(settings))

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        keywords: Keywords,
        event_model: EventModel,
        keyword_errors: tuple[str, ...] = (),
    ) -> Self:
        return cls(
            keywords,
            event_model,
            settings.search,
            settings.loud_noise,
            keyword_errors,
            settings.labels,
        )

    @cached_property
    def labels(self) -> tuple[LabelKey, ...]:
        """Every label that a stream can enable, keywords first."""
        event_names = list_event_labels(self.event_model, loud_noise=self.loud_noise)
        return (
            *(LabelKey("keyword", keyword.name) for keyword in self.keywords),
            *(LabelKey("event", name) for name in event_names),
        )

    @cached_property
    def optional_labels(self) -> frozenset[LabelKey]:
        """The labels that are off unless a stream or a command names them."""
        parts = self.event_model.parts
        names = (name for part in parts for name in part.labels if name in part.optional_labels)
        return frozenset(LabelKey("event", name) for name in names)

    def resolve_stream_config(
        self,
        name: str,
        settings: StreamSettings,
        *,
        available_labels: Sequence[LabelKey] | None = None,
        default_threshold: float = DEFAULT_THRESHOLD,
        overrides: Mapping[str, LabelOverride] = frozendict(),
    ) -> StreamConfig:
        """Call the function of this name, by default with the labels of these models."""
        if settings.labels is None:
            settings = replace(settings, labels=self.event_labels)
        return resolve_stream_config(
            name,
            settings,
            self.labels if available_labels is None else available_labels,
            optional_labels=self.optional_labels,
            default_threshold=default_threshold,
            overrides=overrides,
        )

    @cached_property
    def blas_controller(self) -> ThreadpoolController:
        """Controls the BLAS libraries loaded so far. It is shared because the search is slow."""
        return ThreadpoolController().select(user_api="blas")


def load_event_model(settings: Settings) -> EventModel:
    """Load `settings.model` and apply the corrections in `settings.data`."""
    return EventModel.load(settings.model).corrected(CorrectionFolder(settings.data))


def open_keyword_directory(settings: Settings) -> KeywordFolder:
    if settings.keywords and not settings.keywords.is_dir():
        raise SettingsError(f"{settings.keywords}: no such directory of keywords")
    return KeywordFolder(settings.keywords)


def list_label_names(labels: Iterable[LabelKey], kind: str | None = None) -> list[str]:
    """Return the distinct names of the labels of one `kind`, or of both kinds for None."""
    return list(dict.fromkeys(label.name for label in labels if kind in (None, label.kind)))


class LabelOverride(msgspec.Struct, frozen=True, omit_defaults=True):
    """An operator's setting for one label on one stream. None keeps the configured value."""

    on: bool | None = None
    threshold: UnitFraction | None = None


class StreamConfig(msgspec.Struct, frozen=True):
    """The resolved configuration of one stream."""

    name: str
    settings: StreamSettings  # for the source and the rules; `thresholds` replaces its label fields
    default_threshold: float
    thresholds: dict[LabelKey, float]  # has a key for each enabled label, and no other

    def get_thresholds(self, kind: HitKind) -> dict[str, float]:
        """Return the thresholds of the enabled labels of one `kind`, by name."""
        return {label.name: value for label, value in self.thresholds.items() if label.kind == kind}

    def restrict_to(self, available_labels: Sequence[LabelKey]) -> Self:
        """Return a copy that enables none but `available_labels`."""
        thresholds = {
            key: value for key, value in self.thresholds.items() if key in available_labels
        }
        return replace(self, thresholds=thresholds)


def resolve_stream_config(
    name: str,
    settings: StreamSettings,
    available_labels: Sequence[LabelKey],
    *,
    optional_labels: Container[LabelKey] = (),
    default_threshold: float = DEFAULT_THRESHOLD,
    overrides: Mapping[str, LabelOverride] = frozendict(),
) -> StreamConfig:
    """Decide which labels a stream detects, and the threshold of each.

    `overrides` take precedence over `settings`, and `settings` over `default_threshold`. An unknown
    name in `settings` raises SettingsError. One in `overrides` is ignored, since its keyword may
    have been deleted.
    """
    configured_labels = _select_labels(settings, available_labels, optional_labels)
    configured_thresholds = {
        _resolve_threshold_key(key, available_labels): threshold
        for key, threshold in settings.thresholds.items()
    }
    if settings.labels is None:  # a threshold for an optional label names it too
        configured_labels.update(
            label
            for label in available_labels
            if label in optional_labels and label.look_up(configured_thresholds, -1) >= 0
        )
    if settings.threshold is not None:
        default_threshold = settings.threshold
    thresholds = {}
    for label in available_labels:
        override = label.look_up(overrides, LabelOverride())
        is_enabled = label in configured_labels if override.on is None else override.on
        if not is_enabled:
            continue
        if override.threshold is None:
            thresholds[label] = label.look_up(configured_thresholds, default_threshold)
        else:
            thresholds[label] = override.threshold
    return StreamConfig(name, settings, default_threshold, thresholds)


def resolve_output_filter[T: FilteredOutputSettings](
    section: str, settings: T, stream_names: Sequence[str], available_labels: Sequence[LabelKey]
) -> T:
    """Return an output's `settings` with canonical names in `streams` and `labels`.

    An unknown name raises a SettingsError that starts with `section`.
    """
    try:
        if settings.streams:
            streams = resolve_names(settings.streams, stream_names, "stream")
            settings = replace(settings, streams=tuple(streams))
        if settings.labels:
            labels = resolve_names(settings.labels, list_label_names(available_labels), "label")
            settings = replace(settings, labels=tuple(labels))
    except SettingsError as error:
        raise SettingsError(f"{section}: {error}") from None
    return settings


def _select_labels(
    settings: StreamSettings,
    available_labels: Sequence[LabelKey],
    optional_labels: Container[LabelKey],
) -> set[LabelKey]:
    """Return the labels that `settings` enable.

    An omitted list enables all of its kind but the optional ones, as the name `default` does.
    """
    available_keywords = list_label_names(available_labels, "keyword")
    available_events = list_label_names(available_labels, "event")
    keywords = resolve_names(settings.keywords, available_keywords, "keyword")
    requested = (DEFAULT_LABELS,) if settings.labels is None else settings.labels
    events = resolve_names(requested, [*available_events, DEFAULT_LABELS], "event label")
    if DEFAULT_LABELS in events:
        events += (n for n in available_events if LabelKey("event", n) not in optional_labels)
    return {
        *(LabelKey("keyword", name) for name in keywords),
        *(LabelKey("event", name) for name in events),
    }


def split_threshold_key(key: str, available_labels: Sequence[LabelKey]) -> tuple[str | None, str]:
    """Return the kind and the name of a qualified name, or None and a plain name."""
    prefix, separator, name = key.partition(":")
    kind = normalize_label(prefix)
    if separator and kind in ("keyword", "event") and key not in list_label_names(available_labels):
        return kind, name
    return None, key


def _resolve_threshold_key(key: str, available_labels: Sequence[LabelKey]) -> str:
    """Return the canonical spelling of a plain or qualified label name."""
    kind, name = split_threshold_key(key, available_labels)
    (name,) = resolve_names([name], list_label_names(available_labels, kind), kind or "label")
    return f"{kind}:{name}" if kind else name
