"""Train the event model of configs/paper.toml, and calibrate it on the held-out recordings."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator
from threadpoolctl import threadpool_limits

from streamspot import EventModel, Spotter, load_settings
from streamspot.audio.units import RATE_HZ
from streamspot.events.classifier import Classifier
from streamspot.events.dataset import (
    ExampleBuilder,
    TrainingExample,
    create_scene,
)
from streamspot.events.latent import FeatureExtractor
from streamspot.events.model import LOG_ODDS_PER_MARGIN
from streamspot.events.training import encode_examples
from streamspot.settings import MIN_THRESHOLD, TrainingSettings
from streamspot.util.arrays import Float32Array
from tools.training.corpus import (
    ALERT_LABELS,
    Row,
    find_ambiguous_labels,
    list_training_rows,
)
from tools.training.parallel import map_in_processes

type Trial = tuple[Row, Float32Array]

FALSE_ALARMS_PER_HOUR = 2.5  # for each label, on a stream that is dense with other sounds
_MAX_CLIP_SAMPLES = 15 * RATE_HZ
_VALIDATION_PASSES = 3
_CALIBRATION_BIAS = 0.2  # added to the margins, to reach a little below the lowest threshold


def build_corpus_examples(
    rows: list[Row], extractor: FeatureExtractor, settings: TrainingSettings
) -> list[TrainingExample]:
    rng = np.random.default_rng(0)
    clip_counts = Counter(row.label for row in rows)
    backgrounds = [row.read_audio() for row in rows if row.is_steady]
    builder = ExampleBuilder(extractor, settings, backgrounds)

    def build_example(
        samples: Float32Array, label: str, variant_count: int, rng: Generator
    ) -> TrainingExample:
        labels = frozenset({label}).intersection(ALERT_LABELS)
        example = builder.build_example(samples, labels, variant_count, rng)
        return replace(example, ambiguous_labels=find_ambiguous_labels(label))

    def build_recorded(row: Row, rng: Generator) -> TrainingExample:
        variant_count = 2
        if row.label in ALERT_LABELS:
            variant_count += 500 // clip_counts[row.label]
        return build_example(row.read_audio()[:_MAX_CLIP_SAMPLES], row.label, variant_count, rng)

    # Speech clips are similar to each other, so a third of them is enough.
    rows = [
        row
        for index, row in enumerate(rows)
        if row.set not in ("speech", "arabic") or index % 3 == 0
    ]
    return map_in_processes(build_recorded, rows, rng.spawn(len(rows)))


def fit_model(
    examples: list[TrainingExample], extractor: FeatureExtractor, settings: TrainingSettings
) -> EventModel:
    rng = np.random.default_rng(0)
    labels, latent, documents = encode_examples(examples, extractor, settings, rng)
    classifier = Classifier.fit(documents.vectors, documents.targets, c=settings.svm_c, rng=rng)
    return EventModel(labels, has_background=True, latent=latent, classifier=classifier)


def create_trials(rows: list[Row]) -> list[Trial]:
    rng = np.random.default_rng(1)
    clips = [(row, row.read_audio()[:_MAX_CLIP_SAMPLES]) for row in rows if row.set != "arabic"]
    backgrounds = [row.read_audio() for row in rows if row.is_steady]
    trials = []
    for _ in range(_VALIDATION_PASSES):
        for index in rng.permutation(len(clips)):
            row, samples = clips[index]
            mixture, _ = create_scene(samples, backgrounds, rng, augment=True)
            trials.append((row, mixture))
    return trials


def shift_margins(model: EventModel, offsets: Float32Array | float) -> EventModel:
    return replace(model, classifier=model.classifier.shift_margins(offsets))


def calibrate_model(model: EventModel, trials: list[Trial]) -> EventModel:
    """Lower each label's margin until it gives `FALSE_ALARMS_PER_HOUR`, and print miss rates."""
    spotter = Spotter(model=shift_margins(model, _CALIBRATION_BIAS), threshold=MIN_THRESHOLD)
    hits = [hit for _, samples in trials for hit in spotter.push(samples) if not hit.ongoing]
    ends_s = np.cumsum([len(samples) / RATE_HZ for _, samples in trials])
    hours = ends_s[-1] / 3600
    true_labels = np.array([row.label for row, _ in trials])
    print(f"{hours:.1f} hours. % missed at 10 false alarms per hour, and at a score of 0.5:")
    offsets = []
    for label in model.labels:
        peak_margins = np.full(len(trials), -1.0)
        false_margins = [-1.0] * len(trials)
        for hit in (hit for hit in hits if hit.label == label):
            log_odds = np.log(hit.score / (1.0001 - hit.score))
            margin = log_odds / LOG_ODDS_PER_MARGIN - _CALIBRATION_BIAS
            index = np.searchsorted(ends_s, hit.peak)
            peak_margins[index] = max(peak_margins[index], margin)
            if label not in {true_labels[index], *find_ambiguous_labels(true_labels[index])}:
                false_margins.append(margin)
        loose_margin, strict_margin = (
            sorted(false_margins)[-1 - int(rate * hours)] for rate in (10, FALSE_ALARMS_PER_HOUR)
        )
        # Never below the SVM's boundary: few false alarms here do not guarantee few elsewhere.
        offset = max(strict_margin, 0.0)
        offsets.append(offset)
        target_margins = peak_margins[true_labels == label]
        false_alarm_count = np.count_nonzero(np.array(false_margins) > offset)
        miss_rates = (
            f"{100 * np.mean(target_margins <= threshold):3.0f}"
            for threshold in (loose_margin, offset)
            if len(target_margins)
        )
        print(
            f"{label:<12}",
            *miss_rates,
            f"of {len(target_margins) // _VALIDATION_PASSES:3} clips;",
            f"{false_alarm_count / hours:.1f} false alarms per hour; margin {strict_margin:+.2f}",
        )
    return shift_margins(model, -np.array(offsets, np.float32))


def main() -> None:
    settings = load_settings(Path(__file__).parents[2] / "configs" / "paper.toml")
    rows = list_training_rows()
    training_rows = [row for row in rows if not row.is_held_out]
    extractor = FeatureExtractor.from_settings(settings.training.frames)
    examples = build_corpus_examples(training_rows, extractor, settings.training)
    model = fit_model(examples, extractor, settings.training)
    model = calibrate_model(model, create_trials([row for row in rows if row.is_held_out]))
    model.save(settings.model)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
