"""Training examples for event models: augmented clips, their targets, and bundled background."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from streamspot.audio import synthesis
from streamspot.audio.augmentation import distort, mix_background, to_narrowband
from streamspot.audio.clips import Clip
from streamspot.audio.units import (
    RATE_HZ,
    SILENCE_DBFS,
    compute_envelope_dbfs,
    compute_level_dbfs,
    to_samples,
)
from streamspot.events.classifier import IGNORED, NEGATIVE, POSITIVE
from streamspot.events.latent import SAMPLES_PER_LEVEL, FeatureExtractor, Windows
from streamspot.labels.dataset import Dataset
from streamspot.settings import TrainingSettings
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.storage.tensors import TensorFormat
from streamspot.util.arrays import Float32Array, Int64Array
from streamspot.util.errors import ExampleError
from streamspot.util.threads import ProgressCallback, map_in_threads

VARIANTS_PER_LABEL = 160
_MAX_VARIANTS_PER_CLIP = 16
_MAX_AUGMENTED_S_PER_CLIP = 240  # a long clip has enough variety without augmentation
_MAX_BACKGROUNDS = 200
_BACKGROUND_CHUNK_S = 10  # a background clip is split, so that it is spread over the folds
_TRAILING_S = 1.5  # after a clip in its scene
_BUNDLED_BACKGROUND_FILE = BUNDLED_MODELS_DIRECTORY / "ordinary_sound.safetensors"
# The header is the quantization step of the int8 rows.
_BUNDLED_BACKGROUND_FORMAT = TensorFormat("ordinary sound", 1, float)


@dataclass(frozen=True, eq=False)
class AugmentedClip:
    rows: Float32Array  # from the feature extractor
    targets: Int64Array  # for each document, whether it contains the example's sound


@dataclass(frozen=True, eq=False)
class TrainingExample:
    """One clip with its labels. The first of its `variants` is the unmodified clip."""

    labels: frozenset[str]
    variants: Sequence[AugmentedClip]
    # Labels for which it is not a negative example, such as those of overlapping segments.
    ambiguous_labels: frozenset[str] = field(default_factory=frozenset)
    is_labeled: bool = True  # if False, it may contain the sound of any label


@dataclass(frozen=True)
class ExampleBuilder:
    """Augments clips, and extracts their feature rows and targets."""

    extractor: FeatureExtractor
    settings: TrainingSettings
    backgrounds: Sequence[Float32Array] = ()

    def build_example(
        self, samples: Float32Array, labels: frozenset[str], variant_count: int, rng: Generator
    ) -> TrainingExample:
        if self.settings.documents == "clips":
            rows = self.extractor.compute_rows(samples)
            return TrainingExample(labels, [AugmentedClip(rows, np.array([POSITIVE]))])
        scenes = (
            create_scene(samples, self.backgrounds, rng, augment=index > 0)
            for index in range(variant_count)
        )
        return TrainingExample(labels, [self.build_variant(*scene) for scene in scenes])

    def build_variant(self, mixture: Float32Array, foreground: Float32Array) -> AugmentedClip:
        """Return the rows of `mixture`, with targets from the level of its `foreground`.

        A window is POSITIVE if it holds the loud part, NEGATIVE if it holds no audible part, and
        otherwise IGNORED.
        """
        step_s = self.extractor.step_s
        windows = Windows.from_durations(window_s=self.settings.window_s, step_s=step_s)
        rows = self.extractor.compute_rows(mixture)
        window_count = len(rows) // windows.hop_frames
        levels_db = compute_envelope_dbfs(foreground, SAMPLES_PER_LEVEL)
        is_loud = windows.find_loud(levels_db, window_count)
        is_audible = windows.find_following(
            levels_db > levels_db.max() - 28,
            window_count,
            min_delay_s=0,
            max_delay_s=windows.window_s + 0.2,
        )
        targets = np.where(is_loud, POSITIVE, np.where(is_audible, IGNORED, NEGATIVE))
        return AugmentedClip(rows, targets)


def create_scene(
    samples: Float32Array, backgrounds: Sequence[Float32Array], rng: Generator, *, augment: bool
) -> tuple[Float32Array, Float32Array]:
    """Return a mixture at a random gain, and its foreground alone at the same position.

    With `augment`, the clip is delayed, distorted and mixed with a background.
    """
    if augment:
        padding = to_samples(rng.uniform(0.5, 2)), to_samples(_TRAILING_S)
        foreground = np.pad(distort(samples, rng), padding)
        background = _select_background(len(foreground), backgrounds, rng)
        mixture = mix_background(foreground, background, below_db=rng.triangular(8, 22, 50))
        if rng.random() < 0.2:
            mixture = to_narrowband(mixture)
    else:
        foreground = np.pad(synthesis.normalize_peak(samples), (0, to_samples(_TRAILING_S)))
        mixture = foreground
    return mixture * np.float32(rng.uniform(0.03, 0.7)), foreground


def _select_background(
    sample_count: int, backgrounds: Sequence[Float32Array], rng: Generator
) -> Float32Array:
    if backgrounds and rng.random() < 0.6:
        background = backgrounds[int(rng.integers(len(backgrounds)))]
        return np.roll(background, rng.integers(len(background)))
    duration_s = sample_count / RATE_HZ
    if rng.random() < 0.05:
        return synthesis.generate_hum(duration_s, rng)
    return synthesis.generate_noise(duration_s, rng, slope=rng.uniform(0, 2))


def generate_room_tones(rng: Generator) -> list[Float32Array]:
    """Return silence, hiss and hum, which no model should report as an event."""
    hisses = [synthesis.generate_noise(8, rng, slope=slope) for slope in (0, 0.5, 1, 2)]
    hums = [
        synthesis.generate_hum(8, rng) + hisses[0] * np.float32(hiss_gain)
        for hiss_gain in (0, 0, 1e-3, 1e-2, 0.1)
    ]
    tones = [tone * np.float32(gain) for tone in hisses + hums for gain in (1e-4, 0.03)]
    return [np.zeros_like(hisses[0]), *tones]


def build_examples(
    dataset: Dataset,
    extractor: FeatureExtractor,
    settings: TrainingSettings,
    progress: ProgressCallback,
) -> list[TrainingExample]:
    """Return the examples of synthetic room tones and of every clip. `progress` counts clips."""
    rng = np.random.default_rng(0)
    uses_windows = settings.documents == "windows"
    backgrounds = _read_backgrounds(dataset, rng) if uses_windows else []
    builder = ExampleBuilder(extractor, settings, backgrounds)
    clip_counts = Counter(dataset.values())
    overlapping_labels = _find_overlapping_labels(dataset)

    def build_clip_examples(task: tuple[Clip, Generator]) -> list[TrainingExample]:
        clip, clip_rng = task
        samples = clip.read()
        labels = dataset[clip]
        if labels and compute_level_dbfs(samples) <= SILENCE_DBFS:
            raise ExampleError(f"{clip} is silent, so it cannot be an example of {min(labels)!r}")
        variant_count = min(
            math.ceil(VARIANTS_PER_LABEL / clip_counts[labels]) + 1,
            max(2, _MAX_AUGMENTED_S_PER_CLIP * RATE_HZ // max(len(samples), 1)),
            _MAX_VARIANTS_PER_CLIP,
        )
        chunk_count = 1
        if uses_windows and not labels:
            chunk_count = max(1, len(samples) // to_samples(_BACKGROUND_CHUNK_S))
        return [
            replace(
                builder.build_example(chunk, labels, variant_count, clip_rng),
                ambiguous_labels=overlapping_labels[clip] - labels,
            )
            for chunk in np.array_split(samples, chunk_count)
        ]

    room_tones = generate_room_tones(rng) if uses_windows else []
    examples = [
        TrainingExample(frozenset(), [builder.build_variant(tone, tone)], is_labeled=False)
        for tone in room_tones
    ]
    tasks = list(zip(dataset, rng.spawn(len(dataset)), strict=True))
    with map_in_threads(build_clip_examples, tasks, progress=progress) as results:
        for clip_examples in results:
            examples += clip_examples
    return examples


def _read_backgrounds(dataset: Dataset, rng: Generator) -> list[Float32Array]:
    """Return random excerpts of the dataset's background clips, except the silent ones."""
    clips = [clip for clip, labels in dataset.items() if not labels]
    length = to_samples(3 * _BACKGROUND_CHUNK_S)
    excerpts = []
    for index in rng.permutation(len(clips))[:_MAX_BACKGROUNDS]:
        samples = clips[index].read()
        start = rng.integers(max(len(samples) - length, 1))
        excerpts.append(samples[start : start + length].copy())
    return [excerpt for excerpt in excerpts if compute_level_dbfs(excerpt) > SILENCE_DBFS]


def _find_overlapping_labels(dataset: Dataset) -> dict[Clip, frozenset[str]]:
    """Map each clip to the labels of the clips that overlap it in the same file."""
    labels: dict[Clip, frozenset[str]] = defaultdict(frozenset)
    for earlier, later in _find_overlapping_pairs(dataset):
        labels[earlier] |= dataset[later]
        labels[later] |= dataset[earlier]
    return labels


def _find_overlapping_pairs(dataset: Dataset) -> Iterator[tuple[Clip, Clip]]:
    active: list[Clip] = []
    for clip in sorted(dataset, key=lambda clip: (clip.path, clip.start_s)):
        active = [
            other for other in active if other.path == clip.path and other.end_s > clip.start_s
        ]
        yield from ((earlier, clip) for earlier in active)
        active.append(clip)


def load_bundled_background() -> Float32Array:
    """Return the encoder's rows of everyday sounds, (n_clips, n_rows, n_features).

    They are the background of users' models.
    """
    step, arrays = _BUNDLED_BACKGROUND_FORMAT.load(_BUNDLED_BACKGROUND_FILE)
    return np.asarray(arrays["rows"] * np.float32(step))


def save_bundled_background(rows: Float32Array) -> None:
    step = float(np.quantile(np.abs(rows), 0.99999)) / 127
    quantized = np.round(rows / step).clip(-127, 127).astype(np.int8)
    _BUNDLED_BACKGROUND_FORMAT.save(_BUNDLED_BACKGROUND_FILE, step, {"rows": quantized})
