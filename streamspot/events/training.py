"""Training of an event model from labeled clips, with cross-validated metrics."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from streamspot.audio.clips import ClipLike, expand_clips
from streamspot.events.classifier import IGNORED, NEGATIVE, POSITIVE, Classifier
from streamspot.events.dataset import (
    VARIANTS_PER_LABEL,
    AugmentedClip,
    TrainingExample,
    build_examples,
    load_bundled_background,
)
from streamspot.events.latent import FeatureExtractor, LatentEncoder
from streamspot.events.model import EventModel
from streamspot.labels.counts import DetectionCounts
from streamspot.labels.dataset import DatasetLike, load_dataset
from streamspot.settings import TrainingSettings
from streamspot.util.arrays import BoolArray, Float32Array, Int64Array
from streamspot.util.errors import ExampleError
from streamspot.util.threads import ProgressCallback, ignore_progress

MAX_LABELS = 200
_FALSE_ALARMS_PER_HOUR = 3.0  # for each label, in background that is dense with other sounds
_MIN_MARGIN_OFFSET = -0.5  # few false alarms in this background do not guarantee few elsewhere
_MIN_RECALL = 0.7
_MIN_LOOKALIKE_SIMILARITY = 0.7


class Documents(NamedTuple):
    """The SVM's training set, with one row per window or clip."""

    vectors: Float32Array  # (n_documents, rank)
    targets: NDArray[np.int8]  # (n_documents, n_labels)
    example_indexes: Int64Array
    variant_indexes: Int64Array  # within the example


def train(
    clips: DatasetLike,
    settings: TrainingSettings | None = None,
    *,
    background: Iterable[ClipLike] | str | os.PathLike[str] = (),
    keep_shipped: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> EventModel:
    """Train on a mapping from labels to clips, a directory with one subdirectory per label, or CSV.

    Clips labeled `background`, and those in `background`, are negative examples. With
    `keep_shipped`, the model also detects the bundled labels. `progress` counts clips.
    """
    if settings is None:
        settings = TrainingSettings()
    dataset = {**dict.fromkeys(expand_clips(background), frozenset[str]()), **load_dataset(clips)}
    label_count = len(frozenset().union(*dataset.values()))
    if not 0 < label_count <= MAX_LABELS:
        raise ExampleError(
            f"a model needs 1 to {MAX_LABELS} labels besides 'background', got {label_count}"
        )
    if len(set(dataset.values())) == 1 and settings.documents == "clips":
        raise ExampleError("with documents = 'clips', training needs two or more labels")
    extractor = FeatureExtractor.from_settings(settings.frames)
    with threadpool_limits(1):
        examples = build_examples(dataset, extractor, settings, progress)
        if extractor.encoder and settings.documents == "windows":
            examples += map(_create_unlabeled_example, load_bundled_background())
        model = _fit_model(examples, extractor, settings)
    return model.with_bundled_model() if keep_shipped else model


def find_training_warnings(model: EventModel) -> Iterator[str]:
    """Yield advice for each label whose cross-validation predicts poor detection."""
    for counts in model.figures:
        clip_count = counts.found + counts.missed
        if (counts.recall or 0) < _MIN_RECALL:
            yield (
                f"{counts.label!r} was detected in only {counts.found} of its {clip_count} clips "
                "when each was left out, so expect it to miss recordings unlike them. Add clips "
                "recorded at your site, or give sounds that differ much a label each."
            )
        if (rate := counts.false_alarms_an_hour or 0) > 2 * _FALSE_ALARMS_PER_HOUR:
            yield (
                f"{counts.label!r} was reported {rate:.0f} times an hour in other sounds. Add the "
                "sounds that it must ignore with --background."
            )


def encode_examples(
    examples: Sequence[TrainingExample],
    extractor: FeatureExtractor,
    settings: TrainingSettings,
    rng: Generator,
) -> tuple[tuple[str, ...], LatentEncoder, Documents]:
    """Fit the stages before the SVM. Return the labels, those stages and the encoded examples."""
    labels = tuple(sorted(frozenset().union(*(example.labels for example in examples))))
    latent = LatentEncoder.fit(_sample_balanced(examples, settings, rng), extractor, settings, rng)
    return labels, latent, _build_documents(examples, labels, latent)


def _create_unlabeled_example(rows: Float32Array) -> TrainingExample:
    variant = AugmentedClip(rows, np.array([NEGATIVE]))
    return TrainingExample(frozenset(), [variant], is_labeled=False)


def _fit_model(
    examples: Sequence[TrainingExample], extractor: FeatureExtractor, settings: TrainingSettings
) -> EventModel:
    """Fit a model, and set its margin offsets and metrics by cross-validation."""
    rng = np.random.default_rng(0)
    labels, latent, documents = encode_examples(examples, extractor, settings, rng)
    classifier, margins = _cross_validate(documents, examples, settings.svm_c, rng)
    # A clip that may contain the sound neither sets a threshold nor counts as a false alarm.
    peak_margins = _find_peaks(np.where(documents.targets == IGNORED, -np.inf, margins), documents)
    row_counts = np.array([len(example.variants[0].rows) for example in examples])
    hours = row_counts * extractor.step_s / 3600
    is_labeled = np.array([example.is_labeled for example in examples])
    is_background = np.array([not example.labels for example in examples])

    offsets = np.zeros(len(labels), np.float32)
    metrics = []
    for column, (label, peaks) in enumerate(zip(labels, peak_margins.T, strict=True)):
        if extractor.encoder and is_background.any():
            allowed_count = int(_FALSE_ALARMS_PER_HOUR * hours[is_background].sum())
            offset = np.sort(peaks[is_background])[-1 - allowed_count]
            offsets[column] = max(offset, _MIN_MARGIN_OFFSET)
        has_label = np.array([label in example.labels for example in examples])
        is_detected = peaks > offsets[column]
        detected_count = int((is_detected & has_label).sum())
        missed_count = int((~is_detected & has_label).sum())
        false_alarm_count = int((is_detected & ~has_label).sum())
        total_hours = float(hours.sum())
        metrics.append(
            DetectionCounts(label, detected_count, missed_count, false_alarm_count, total_hours)
        )
    return EventModel(
        labels,
        has_background=bool((is_labeled & is_background).any()),
        latent=latent,
        classifier=classifier.shift_margins(-offsets),
        figures=tuple(metrics),
        margin_offsets=tuple(offsets.tolist()),
    )


def _cross_validate(
    documents: Documents, examples: Sequence[TrainingExample], svm_c: float, rng: Generator
) -> tuple[Classifier, Float32Array]:
    """Return a classifier of all documents, and their held-out margins (n_documents, n_labels).

    All folds are fitted at once: each adds a copy of the labels in which its examples are IGNORED.
    """
    targets = documents.targets
    label_count = targets.shape[1]
    fold_count = 5 if label_count <= 12 else 3
    stratified_order = sorted(
        range(len(examples)),
        key=lambda index: (sorted(examples[index].labels), examples[index].is_labeled),
    )
    example_folds = np.empty(len(examples), np.int64)
    example_folds[stratified_order] = np.arange(len(examples)) % fold_count
    document_folds = example_folds[documents.example_indexes]
    fold_targets = [targets * (document_folds != fold)[:, None] for fold in range(fold_count)]
    all_targets = np.hstack([targets, *fold_targets])
    classifier = Classifier.fit(documents.vectors, all_targets, c=svm_c, rng=rng)

    margins = np.empty(targets.shape, np.float32)
    for fold in range(fold_count):
        is_held_out = document_folds == fold
        columns = slice((fold + 1) * label_count, (fold + 2) * label_count)
        fold_classifier = classifier.select_labels(columns)
        margins[is_held_out] = fold_classifier.compute_margins(documents.vectors[is_held_out])
    return classifier.select_labels(slice(label_count)), margins


def _find_peaks(margins: Float32Array, documents: Documents) -> Float32Array:
    """Return each example's highest margins in its typical variant, (n_examples, n_labels).

    The variants are the clip in other rooms and noise, as a live stream would have it.
    """
    is_new_example = np.diff(documents.example_indexes, prepend=-1) > 0
    is_new_variant = is_new_example | (np.diff(documents.variant_indexes, prepend=-1) != 0)
    starts = np.flatnonzero(is_new_variant)
    peaks = np.maximum.reduceat(margins, starts)
    by_example = np.split(peaks, np.flatnonzero(is_new_example[starts])[1:])
    return np.array([np.sort(variants, axis=0)[len(variants) // 2] for variants in by_example])


def _sample_balanced(
    examples: Sequence[TrainingExample], settings: TrainingSettings, rng: Generator
) -> list[tuple[int, Float32Array]]:
    """Return (label index, rows) of random variants, for fitting the codebooks and the space.

    Each label has the same quota, however many clips it has.
    """
    groups: dict[frozenset[str], list[AugmentedClip]] = defaultdict(list)
    for example in examples:
        groups[example.labels] += example.variants
    quota = len(examples) if settings.documents == "clips" else 2 * VARIANTS_PER_LABEL
    return [
        (label_index, variants[index].rows)
        for label_index, (labels, variants) in enumerate(groups.items())
        for index in rng.permutation(len(variants))[: quota * (1 if labels else len(groups))]
    ]


def _build_documents(
    examples: Sequence[TrainingExample], labels: Sequence[str], latent: LatentEncoder
) -> Documents:
    vectors = []
    targets = []
    indexes = []
    for example_index, example in enumerate(examples):
        has_label = np.array([label in example.labels for label in labels])
        defaults = [IGNORED if label in example.ambiguous_labels else NEGATIVE for label in labels]
        for variant_index, variant in enumerate(example.variants):
            vectors.append(latent.encode_documents(variant.rows))
            document_count = len(vectors[-1])
            variant_targets = np.broadcast_to(variant.targets, document_count)[:, None]
            targets.append(np.where(has_label, variant_targets, defaults).astype(np.int8))
            indexes.append(np.full((document_count, 2), (example_index, variant_index)))
    documents = Documents(np.vstack(vectors), np.vstack(targets), *np.vstack(indexes).T)
    is_labeled = np.array([example.is_labeled for example in examples])[documents.example_indexes]
    for label, column in zip(labels, documents.targets.T, strict=True):
        is_positive = column == POSITIVE
        if not is_positive.any():
            raise ExampleError(f"the clips of {label!r} are too short to train on")
        if latent.extractor.encoder:
            column[_find_lookalikes(documents, is_positive, ~is_labeled)] = IGNORED
    return documents


def _find_lookalikes(
    documents: Documents, is_positive: BoolArray, is_unlabeled: BoolArray
) -> BoolArray:
    """Return a mask of the unlabeled examples' documents that may contain a label's sound.

    Such an example is as similar to the label's clips as those are to each other. The bundled
    background contains rain, drills and many other sounds that a user may want to detect.
    """
    sampled = np.flatnonzero(is_positive)[:: np.count_nonzero(is_positive) // 500 + 1]
    vectors = documents.vectors[sampled]
    example_indexes = documents.example_indexes[sampled]
    is_same_example = example_indexes[:, None] == example_indexes
    nearest_similarities = np.where(is_same_example, 0, vectors @ vectors.T).max(axis=1)
    threshold = max(float(np.median(nearest_similarities)), _MIN_LOOKALIKE_SIMILARITY)
    is_similar = np.zeros_like(is_unlabeled)
    is_similar[is_unlabeled] = (documents.vectors[is_unlabeled] @ vectors.T).max(axis=1) > threshold
    return np.isin(documents.example_indexes, documents.example_indexes[is_similar])
