"""Resolves a monitor's configuration, and reloads it when its files change."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from streamspot.audio.sources import open_source
from streamspot.audio.sources.base import Source
from streamspot.events.corrections import CorrectionFolder
from streamspot.events.model import EventModel
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.store import KeywordFolder
from streamspot.labels.names import normalize_label
from streamspot.monitor.overrides import get_overrides_path, load_overrides
from streamspot.settings import FilteredOutputSettings, Settings, StreamSettings, load_settings
from streamspot.spotter import Spotter
from streamspot.storage.files import resolve_data_directory
from streamspot.stream_config import (
    LabelKey,
    Models,
    StreamConfig,
    list_label_names,
    load_event_model,
    open_keyword_directory,
    resolve_output_filter,
    split_threshold_key,
)
from streamspot.util.errors import SettingsError, StreamspotError

type FileSignature = tuple[tuple[object, ...], ...]

_POLL_INTERVAL_S = 0.4
_SETTINGS_REQUIRING_RESTART = ("data", "console", "web")
_log = logging.getLogger(__name__)


def read_file_signature(paths: Iterable[Path | None]) -> FileSignature:
    """Return a value that changes when any of the files is written, replaced or deleted."""
    signature: list[tuple[object, ...]] = []
    for path in filter(None, paths):
        try:
            stat = path.stat()
            signature.append((path, stat.st_ino, stat.st_mtime_ns, stat.st_size))
        except OSError:
            signature.append((path,))
    return tuple(signature)


class ModelCache:
    """Loads models, and reuses each keyword and event model whose files have not changed."""

    def __init__(self) -> None:
        self._keywords: dict[FileSignature, Keyword] = {}
        self._event_models: dict[FileSignature, EventModel] = {}

    def load(self, settings: Settings) -> Models:
        """Load the models of `settings`, but skip each keyword file that cannot be loaded."""
        loaded_keywords = {}

        def load_keyword(path: Path) -> Keyword:
            signature = read_file_signature([path])
            loaded_keywords[signature] = self._keywords.get(signature) or Keyword.load(path)
            return loaded_keywords[signature]

        keywords, errors = open_keyword_directory(settings).load_readable(load_keyword)
        self._keywords = loaded_keywords
        signature = read_file_signature(_list_event_model_files(settings))
        event_model = self._event_models.get(signature) or load_event_model(settings)
        self._event_models = {signature: event_model}
        return Models.from_settings(settings, tuple(keywords), event_model, tuple(errors))


@dataclass(frozen=True, eq=False)
class ResolvedConfig:
    """A monitor's validated configuration."""

    settings: Settings  # with canonical names in the filters of its outputs
    models: Models
    streams: dict[str, StreamConfig]


def resolve_monitor_config(settings: Settings, model_cache: ModelCache) -> ResolvedConfig:
    """Load the models and the console's overrides, and resolve every stream and output filter."""
    if not settings.streams:
        raise SettingsError("there is nothing to monitor: add a [streams.NAME] with a source")
    models = model_cache.load(settings)
    Spotter.from_models(models)  # raises here, and not in a worker, if the verifier is missing
    overrides = load_overrides(resolve_data_directory(settings.data))
    known_labels = (*models.labels, *_list_skipped_keywords(settings, models))
    streams = {}
    for name, stream_settings in settings.streams.items():
        try:
            open_live_source(stream_settings)
            streams[name] = models.resolve_stream_config(
                name,
                stream_settings,
                available_labels=known_labels,
                default_threshold=settings.threshold,
                overrides=overrides.get(name, {}),
            ).restrict_to(models.labels)
        except StreamspotError as error:
            raise SettingsError(f"streams.{name}: {error}") from None

    def resolve_filter[T: FilteredOutputSettings](section: str, output_settings: T) -> T:
        return resolve_output_filter(section, output_settings, list(streams), known_labels)

    resolved_settings = replace(
        settings,
        zeromq=resolve_filter("zeromq", settings.zeromq),
        mqtt=resolve_filter("mqtt", settings.mqtt) if settings.mqtt else None,
        webhooks={
            name: resolve_filter(f"webhooks.{name}", webhook_settings)
            for name, webhook_settings in settings.webhooks.items()
        },
    )
    return ResolvedConfig(resolved_settings, models, streams)


def _list_skipped_keywords(settings: Settings, models: Models) -> list[LabelKey]:
    """Return the names in `settings` that may refer to a skipped file, whose name is unreadable."""
    if not models.keyword_errors:
        return []

    def select_unknown(names: Iterable[str], kind: str | None) -> list[str]:
        known_keys = set(map(normalize_label, list_label_names(models.labels, kind)))
        return [name for name in names if normalize_label(name) not in known_keys]

    names = []
    for stream in settings.streams.values():
        names += select_unknown(stream.keywords or (), "keyword")
        for key in stream.thresholds:
            kind, name = split_threshold_key(key, models.labels)
            if kind != "event":
                names += select_unknown([name], kind)
    for output in filter(None, (settings.zeromq, settings.mqtt, *settings.webhooks.values())):
        names += select_unknown(output.labels or (), None)
    return [LabelKey("keyword", name) for name in dict.fromkeys(names)]


def open_live_source(settings: StreamSettings) -> Source:
    """Validate a stream's source and return it, without connecting."""
    if settings.source == "-":
        raise SettingsError("a monitor cannot read standard input: send the audio over zmq://")
    return open_source(settings, real_time=True)


class ConfigReloader:
    """Keeps `config` current. Given `Settings` instead of a path, it watches only the other files.

    `apply_config` gets each reloaded configuration first, and may reject it by raising.
    """

    def __init__(
        self, source: Path | Settings, apply_config: Callable[[ResolvedConfig], None]
    ) -> None:
        self.error: str | None = None
        self._path = source if isinstance(source, Path) else None
        self._apply_config = apply_config
        self._model_cache = ModelCache()
        self._lock = threading.Lock()
        # Each signature is read before its file, so that no change during loading is missed.
        path_signature = read_file_signature([self._path])
        self._accepted_settings = load_settings(source) if isinstance(source, Path) else source
        self._latest_settings = self._accepted_settings
        self._loaded_signature = path_signature + self._read_signature()[len(path_signature) :]
        self.config = resolve_monitor_config(self._accepted_settings, self._model_cache)

    def watch(self, stopped: threading.Event, reload_requested: threading.Event) -> None:
        """Reload at each request and each change of the files, until `stopped` is set."""
        previous_signature = self._loaded_signature
        while not stopped.wait(_POLL_INTERVAL_S):
            signature = self._read_signature()
            is_stable = signature == previous_signature  # otherwise a write may be in progress
            if reload_requested.is_set() or (is_stable and signature != self._loaded_signature):
                reload_requested.clear()
                self.reload()
            previous_signature = signature

    def reload(self) -> None:
        """Read all files again. On failure, set `error` and keep the accepted settings."""
        with self._lock:
            self._loaded_signature = self._read_signature()
            try:
                if self._path:
                    self._latest_settings = load_settings(self._path)
                self._switch_settings(self._latest_settings)
            except Exception as error:  # the watching thread must survive
                cause = error if isinstance(error, StreamspotError) else type(error).__name__
                self.error = f"the previous settings remain in use: {cause}"
                with contextlib.suppress(Exception):  # corrections must still take effect
                    self._switch_settings(self._accepted_settings)
            else:
                self.error = None
                _log.info("settings and keywords reloaded")

    def _switch_settings(self, settings: Settings) -> None:
        for name in _SETTINGS_REQUIRING_RESTART:
            if getattr(settings, name) != getattr(self._accepted_settings, name):
                raise SettingsError(f"a change of `{name}` requires a restart")
        config = resolve_monitor_config(settings, self._model_cache)
        self._apply_config(config)
        self._accepted_settings = settings
        self.config = config

    def _read_signature(self) -> FileSignature:
        data_directory = resolve_data_directory(self._accepted_settings.data)
        paths = [self._path, get_overrides_path(data_directory)]
        # Rejected settings become valid when a file that they name appears.
        for settings in (self._accepted_settings, self._latest_settings):
            paths += [settings.zeromq.key, *settings.zeromq.clients]
            paths += sorted(KeywordFolder(settings.keywords).path.glob("*.safetensors"))
            paths += _list_event_model_files(settings)
        return read_file_signature(dict.fromkeys(paths))


def _list_event_model_files(settings: Settings) -> list[Path | None]:
    return [settings.model, *sorted(CorrectionFolder(settings.data).path.glob("*.safetensors"))]
