"""Turns samples into hits: block by block with `Spotter`, or for a whole source with `scan`."""

import contextlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from streamspot.audio.blocks import Block
from streamspot.audio.conversion import validate_samples
from streamspot.audio.sources import SourceLike, open_source
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.events.detector import EventDetector
from streamspot.events.latent import TAIL_S
from streamspot.events.model import EventModel
from streamspot.features.frontend import FeatureBlock, SharedFrontEnds
from streamspot.messages import Hit
from streamspot.settings import (
    DEFAULT_THRESHOLD,
    FrameSettings,
    SearchSettings,
    Settings,
    StreamSettings,
)
from streamspot.signals.spotter import BlockSpotter
from streamspot.stream_config import (
    LabelKey,
    Models,
    StreamConfig,
    list_label_names,
)
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError, SettingsError
lazy from streamspot.keywords.detector import KeywordDetector
lazy from streamspot.keywords.keyword import Keyword
lazy from streamspot.keywords.segments import SegmentDetector

MIN_BLOCK_SAMPLES = to_samples(0.08)  # for shorter blocks, call overhead exceeds the arithmetic
_MAX_BLOCK_SAMPLES = to_samples(10)  # longer blocks overflow the CPU cache
_MAX_ONSET_DELAY_S = 20.0  # every hit has its first message within this time of its start


class Detector(Protocol):
    @property
    def frame_settings(self) -> Iterable[FrameSettings]: ...

    def push(self, features: FeatureBlock, /) -> list[Hit]: ...

    def flush(self) -> list[Hit]: ...


class Spotter:
    """Detects sound events and keywords in one stream of 16 kHz mono samples.

    It combines shared `models` and a resolved `config` with the state of one stream. It has no
    thread or clock, and the block size does not change its result.
    """

    _pending_samples: Float32Array  # fewer than MIN_BLOCK_SAMPLES
    _sample_count: int

    def __init__(
        self,
        keywords: Iterable[Keyword] = (),
        *,
        model: EventModel | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        search: SearchSettings | None = None,
        loud_noise: bool = True,
        stream: str = "",
        labels: Iterable[str] | None = None,
    ) -> None:
        if not 0 <= threshold <= 1:
            raise SettingsError(f"threshold must be from 0 to 1, not {threshold}")
        if labels is not None:
            labels = (labels,) if isinstance(labels, str) else tuple(labels)
        event_model = model or EventModel.load()
        models = Models(
            tuple(keywords),
            event_model,
            search or SearchSettings(),
            loud_noise,
            event_labels=labels,
        )
        self._initialize(models, _resolve_default_config(models, threshold, stream))

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Load the keywords and the event model that `settings` name, and create a spotter."""
        return cls.from_models(Models.load(settings), settings.threshold)

    @classmethod
    def from_models(cls, models: Models, threshold: float = DEFAULT_THRESHOLD) -> Self:
        """Create a spotter for a stream that has no settings of its own."""
        return cls.from_config(models, _resolve_default_config(models, threshold))

    @classmethod
    def from_config(cls, models: Models, config: StreamConfig) -> Self:
        spotter = cls.__new__(cls)
        spotter._initialize(models, config)
        return spotter

    def for_stream(self, name: str) -> Self:
        """Return a spotter for the stream `name`, with the same models and thresholds."""
        return self.from_config(self.models, replace(self.config, name=name))

    def with_threshold(self, threshold: float) -> Self:
        """Return a spotter with the same models and labels, and `threshold` for every label."""
        thresholds = dict.fromkeys(self.config.thresholds, threshold)
        config = replace(self.config, default_threshold=threshold, thresholds=thresholds)
        return self.from_config(self.models, config)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the enabled labels."""
        return tuple(list_label_names(self.config.thresholds))

    @property
    def audio_s(self) -> float:
        """The duration of the audio pushed since the last reset."""
        return self._sample_count / RATE_HZ

    def push(self, samples: ArrayLike) -> list[Hit]:
        """Process (n_samples,) floats with full scale at 1, or int16, and return the new hits.

        An event comes twice, with one `id`: at its onset, marked `ongoing`, and at its end.
        """
        return list(filter(self.meets_threshold, self.push_unfiltered(samples)))

    def push_unfiltered(self, samples: ArrayLike) -> list[Hit]:
        """Process samples like `push`, but also return finished hits below their threshold."""
        block = validate_samples(samples)
        self._sample_count += len(block)
        if len(self._pending_samples):
            block = np.concatenate((self._pending_samples, block))
        if len(block) < MIN_BLOCK_SAMPLES:
            self._pending_samples = block.copy()
            return []
        self._pending_samples = block[:0].copy()
        return self._finalize_hits(self._run_detectors(block))

    def flush(self) -> list[Hit]:
        """End the stream: return the remaining hits and reset the state."""
        hits = self._run_detectors(np.pad(self._pending_samples, (0, to_samples(TAIL_S))))
        for detector in self._detectors:
            hits += detector.flush()
        hits = self._finalize_hits(hits)
        self.reset()
        return list(filter(self.meets_threshold, hits))

    def reset(self) -> None:
        """Discard the state of the stream."""
        self._detectors: list[Detector] = []
        if event_thresholds := self.config.get_thresholds("event"):
            self._detectors.append(EventDetector(self.models.event_model, event_thresholds))
        if self._keywords:
            search = self.models.search
            detector_type = KeywordDetector if search.method == "online" else SegmentDetector
            self._detectors.append(detector_type(self._keywords, search))
        self._front_ends = SharedFrontEnds(
            settings for detector in self._detectors for settings in detector.frame_settings
        )
        self._pending_samples = np.empty(0, np.float32)
        self._sample_count = 0

    def meets_threshold(self, hit: Hit) -> bool:
        threshold = self.config.thresholds[LabelKey(hit.kind, hit.label)]
        return hit.score >= round(threshold, 4)  # `Hit` rounds scores to four digits

    def is_equivalent_to(self, other: Spotter) -> bool:
        """Return whether both spotters give the same hits for the same audio."""
        return (
            self.models.event_model is other.models.event_model
            and self.models.search == other.models.search
            and self._keywords == other._keywords
            and self.config.thresholds == other.config.thresholds
        )

    def warm_up(self) -> None:
        """Load and compile everything that the first hit needs, so that it is not delayed."""
        spotter = self.for_stream("")
        for keyword in self._keywords:
            spotter.push(keyword.examples[0].samples)
        spotter.flush()

    def _initialize(self, models: Models, config: StreamConfig) -> None:
        self.models = models
        self.config = config
        enabled_names = config.get_thresholds("keyword")
        self._keywords = [keyword for keyword in models.keywords if keyword.name in enabled_names]
        self.reset()
        self._blas = models.blas_controller  # after `reset`, which imports the detectors' libraries

    def _run_detectors(self, block: Float32Array) -> list[Hit]:
        hits: list[Hit] = []
        # Idle BLAS threads spin. Reading the thread count costs much less than setting it.
        is_threaded = any(library.num_threads > 1 for library in self._blas.lib_controllers)
        with self._blas.limit(limits=1) if is_threaded else contextlib.nullcontext():
            for offset in range(0, len(block), _MAX_BLOCK_SAMPLES):
                features = self._front_ends.push(block[offset : offset + _MAX_BLOCK_SAMPLES])
                for detector in self._detectors:
                    hits += detector.push(features)
        return hits

    def _finalize_hits(self, hits: list[Hit]) -> list[Hit]:
        """Sort hits by their end, set their stream, and clamp their times to the audio."""
        return [
            replace(
                hit,
                stream=self.config.name,
                start=min(hit.start, self.audio_s),
                end=min(hit.end, self.audio_s),
                peak=min(hit.peak, self.audio_s),
            )
            for hit in sorted(hits, key=lambda hit: hit.end)
        ]


def _resolve_default_config(models: Models, threshold: float, name: str = "") -> StreamConfig:
    return models.resolve_stream_config(name, StreamSettings(), default_threshold=threshold)


def scan(
    source: SourceLike,
    spotter: Spotter | None = None,
    *,
    progress: Callable[[float, float | None], None] = lambda done_s, total_s: None,
) -> Iterator[Hit]:
    """Yield one finished hit for each sound, ordered by start. `spotter` is not modified.

    If decoding fails, the hits up to that point come before the error.
    """
    opened_source = open_source(source)
    stream_spotter = (spotter or Spotter()).for_stream(opened_source.name)

    def read_blocks() -> Iterator[Block]:
        sample_count = 0
        with contextlib.closing(opened_source.blocks()) as blocks:
            for block in blocks:
                yield block
                sample_count += len(block.samples)
                progress(sample_count / RATE_HZ, opened_source.duration_s)
        opened_source.warn_if_corrupt()

    return collect_hits(read_blocks(), stream_spotter)


def collect_hits(
    blocks: Iterable[Block],
    spotter: Spotter,
    get_end_s: Callable[[], float] = lambda: math.inf,
) -> Iterator[Hit]:
    """Yield the finished hits that start before `get_end_s()`, ordered by start.

    That time may become known while `blocks` is read. Later blocks are processed until those hits
    have ended.
    """
    block_spotter = BlockSpotter(spotter)
    open_starts_s: dict[str, float] = {}
    finished_heap: list[tuple[tuple[float, str, float, str, str], Hit]] = []

    def add_hits(hits: list[Hit]) -> None:
        for hit in filter(spotter.meets_threshold, hits):
            if hit.ongoing:
                open_starts_s[hit.id] = hit.start
            else:
                open_starts_s.pop(hit.id, None)
                # The id is random, so it comes last: two scans must give the same order.
                sort_key = (hit.start, hit.label, hit.end, hit.kind, hit.id)
                heapq.heappush(finished_heap, (sort_key, hit))

    def pop_hits_before(limit_s: float) -> Iterator[Hit]:
        while finished_heap and finished_heap[0][1].start < min(limit_s, get_end_s()):
            yield heapq.heappop(finished_heap)[1]

    audio_error = None
    try:
        for block in blocks:
            add_hits(block_spotter.push(block))
            settled_s = block_spotter.audio_s - _MAX_ONSET_DELAY_S
            complete_until_s = min([settled_s, *open_starts_s.values()])
            yield from pop_hits_before(complete_until_s)
            if complete_until_s >= get_end_s():
                return
    except AudioError as error:
        audio_error = error
    add_hits(block_spotter.flush())
    yield from pop_hits_before(math.inf)
    if audio_error:
        raise audio_error
