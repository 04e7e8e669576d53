"""Write the bundled sound encoder and event model, from a checkpoint of train_sound_encoder.

The encoder's own outputs rank sounds well. Least-squares SVMs learn to give that ranking from the
latent vectors, because hinge-loss SVMs would fit only the few alert clips that were memorized.
"""

import argparse
import csv
import random
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from scipy.linalg import solve

from streamspot.audio.sources import read_audio
from streamspot.events.classifier import Classifier, RbfKernel
from streamspot.events.dataset import save_bundled_background
from streamspot.events.latent import HOP_S, FeatureExtractor, LatentEncoder, to_log_odds
from streamspot.events.model import BUNDLED_MODEL_PATH, LOG_ODDS_PER_MARGIN, EventModel
from streamspot.labels.counts import DetectionCounts
from streamspot.nn.network import Network, StreamingNetwork
from streamspot.settings import TrainingSettings
from streamspot.util.arrays import Float32Array, Int64Array
from tools.training import corpus, optional_labels
from tools.training.corpus import ALERT_LABELS
from tools.training.event_validation import ValidationStream, build_validation_stream
from tools.training.export import save_network, to_network
from tools.training.optimization import load_checkpoint
from tools.training.optional_labels import count_detections
from tools.training.prepare_sounds import MANIFEST_PATH
from tools.training.sound_scenes import COLUMNS, SoundScenes
from tools.training.train_sound_encoder import GENERAL_FEATURES, SoundStudent
from tools.training.yamnet import POOLED_CLASSES

SETTINGS = TrainingSettings(codebooks=32, rank=128, gamma=0.1)
LABEL_FRACTION = 0.5  # of an alert's log odds; the rest is the prediction of the teacher's
FALSE_ALARMS_PER_HOUR = 5.0  # for each alert, on a stream that is dense with other sounds
AMBIENT_FALSE_ALARMS_PER_HOUR = 3.0  # likewise, on continuous ambience
# Log odds. Few false alarms here do not promise few elsewhere, and a likely alert is reported.
_THRESHOLD_RANGE = -2.5, 0.0
_SCENE_GROUPS = 20
_SMOOTHING_ROWS = 5
_LOG_ODDS_RANGE = -8, 5  # differences outside it do not matter
_RIDGE = 0.3
_ALERT_EMPHASIS = 2.0  # so that quantization keeps more of the alerts' outputs
_SCORE_SLOPE = 1.2  # log odds of a score for each of the encoder's
_BACKGROUND_CLIP_COUNT = 1100
_BACKGROUND_ROW_COUNT = 50


def export_encoder(student: SoundStudent, levels: Float32Array) -> None:
    """Write an encoder whose rows hold one log odds for each column, and the general embedding."""

    @torch.no_grad()
    def convert(frames: torch.Tensor) -> torch.Tensor:
        labels, pooled, general = student.split_frames(frames)
        # The teacher needs a second of speech, and `loud_noise` must know of it at once.
        fractions = torch.tensor([1] + [LABEL_FRACTION] * len(ALERT_LABELS))
        log_odds = fractions * labels + (1 - fractions) * pooled
        offset, scale = np.diff(to_log_odds(np.array([0, 1])), prepend=0)
        return torch.cat(((log_odds - offset) / scale, general), dim=-1)

    # `convert` is affine, so it can be folded into the last layer.
    network = to_network(student.encoder)
    weight = torch.from_numpy(network.weights[-1])
    weight = (convert(weight) - convert(0 * weight)).numpy()
    bias = convert(torch.from_numpy(network.biases[-1])).numpy()
    layers = *network.layers[:-1], msgspec.structs.replace(network.layers[-1], channels=len(bias))
    network = Network(layers, [*network.weights[:-1], weight], [*network.biases[:-1], bias])
    expected = convert(student.encoder(torch.from_numpy(levels)[None])[0].detach()).numpy()
    save_network(
        network, BUNDLED_MODEL_PATH.with_name("sound_encoder.safetensors"), levels, expected
    )


def generate_scenes(bank_directory: Path) -> tuple[Float32Array, Int64Array]:
    """Return the encoder's inputs for random scenes, and each scene's commonest alert or 0."""
    scenes = SoundScenes(bank_directory)
    groups = [scenes.make_group(with_teacher=False) for _ in range(_SCENE_GROUPS)]
    alert_counts = torch.cat([(group["alerts"] == 1).sum(dim=1) for group in groups])
    alert_counts[:, 0] = 1
    levels = torch.cat([group["levels"] for group in groups])
    return levels.cpu().float().numpy(), alert_counts.argmax(dim=1).cpu().numpy()


@torch.no_grad()
def compute_targets(student: SoundStudent, rows: Float32Array, latent: LatentEncoder) -> np.ndarray:
    """Return the log odds of each alert and optional label in each window of the scenes' `rows`."""
    logits = student.predict_teacher(torch.from_numpy(rows[..., -GENERAL_FEATURES:]))[0].numpy()
    optional = optional_labels.pool_classes(logits, optional_labels.map_teacher_classes())
    log_odds = np.concatenate((to_log_odds(rows[..., 1 : len(COLUMNS)]), optional), axis=-1)
    size = latent.windows.window_frames
    padded = np.pad(log_odds.clip(-10, 6), ((0, 0), (size - 1, 0), (0, 0)), constant_values=-10)
    smoothed = sliding_window_view(padded, _SMOOTHING_ROWS, axis=1).mean(axis=-1)
    windows = sliding_window_view(smoothed, size - _SMOOTHING_ROWS + 1, axis=1)
    hop = latent.windows.hop_frames
    return windows[:, hop - 1 :: hop].max(axis=-1).clip(*_LOG_ODDS_RANGE)


def fit_least_squares(vectors: Float32Array, targets: Float32Array, rng: Generator) -> Classifier:
    """Fit the log odds, with more weight and more landmarks where an alert is likely."""
    weights = 1 + np.clip(targets[:, : len(ALERT_LABELS)].max(axis=1) + 6, 0, 4)
    kernel = RbfKernel.fit(vectors, np.argsort(rng.exponential(size=len(vectors)) / weights))
    gram = _RIDGE * kernel.compute_penalty()
    products = np.zeros((len(gram), targets.shape[1]))
    for part in np.array_split(np.arange(len(vectors)), len(vectors) // 4000 + 1):
        scales = np.sqrt(weights[part, None], dtype=np.float64)
        features = kernel.compute_features(vectors[part]) * scales
        gram += features.T @ features
        products += features.T @ (targets[part] * scales)
    solution = solve(gram, products, assume_a="pos") * _SCORE_SLOPE / LOG_ODDS_PER_MARGIN
    return Classifier(kernel, solution[:-1].astype(np.float32), solution[-1].astype(np.float32))


def fit_model(student: SoundStudent, rows: Float32Array, alerts: Int64Array) -> EventModel:
    """Return a model of the alerts and of every candidate label, with uncalibrated margins."""
    rng = np.random.default_rng(0)
    extractor = FeatureExtractor.from_settings(None)
    scales = np.ones(rows.shape[-1], np.float32)
    scales[1 : len(COLUMNS)] = _ALERT_EMPHASIS
    clips = list(zip(alerts, rows * scales, strict=True))
    latent = LatentEncoder.fit(clips, extractor, SETTINGS, rng)
    projection = latent.codebooks.projection * scales[:, None]
    latent = replace(latent, codebooks=replace(latent.codebooks, projection=projection))
    vectors = np.concatenate([latent.encode_windows(scene) for scene in rows])
    targets = np.concatenate(
        [compute_targets(student, part, latent) for part in np.array_split(rows, 50)]
    ).reshape(len(vectors), -1)
    has_words = vectors.any(axis=1)
    classifier = fit_least_squares(vectors[has_words], targets[has_words], rng)
    labels = *ALERT_LABELS, *optional_labels.map_teacher_classes()
    return EventModel(labels, has_background=True, latent=latent, classifier=classifier)


def compute_margins(model: EventModel, rows: Float32Array) -> Float32Array:
    vectors = model.latent.encode_windows(rows)
    return np.where(vectors.any(axis=1)[:, None], model.classifier.compute_margins(vectors), -9)


def calibrate_alerts(
    margins: Float32Array, stream: ValidationStream, teacher_peaks: Float32Array
) -> tuple[list[float], list[DetectionCounts]]:
    """Return each alert's threshold margin, and its metrics there."""
    peaks = stream.find_peaks(margins, HOP_S)
    is_steady = np.array([clip["steady"] for clip in stream.clips])
    ambient_hours = np.diff(stream.spans_s[is_steady]).sum() / 3600
    limits = np.array(_THRESHOLD_RANGE) * _SCORE_SLOPE / LOG_ODDS_PER_MARGIN
    thresholds = []
    metrics = []
    for column, label in enumerate(ALERT_LABELS):
        # A file name does not mention the dog or the siren in the distance.
        is_suspected = teacher_peaks[:, POOLED_CLASSES[label]].max(axis=1) > 0
        is_negative = stream.find_negatives(label) & ~is_suspected
        everywhere = stream.list_false_alarms(margins[:, column], HOP_S, is_negative)
        ambient = stream.list_false_alarms(margins[:, column], HOP_S, is_negative & is_steady)
        threshold = max(
            everywhere[int(FALSE_ALARMS_PER_HOUR * stream.hours)],
            ambient[int(AMBIENT_FALSE_ALARMS_PER_HOUR * ambient_hours)],
        )
        thresholds.append(float(np.clip(threshold, *limits)))
        is_label = np.array([clip["label"] == label for clip in stream.clips])
        is_detected = (peaks[:, column] > thresholds[-1]) & (
            is_label | stream.find_negatives(label)
        )
        metrics.append(count_detections(label, is_detected, is_label, stream.hours))
    return thresholds, metrics


def calibrate_optional_labels(
    peaks: Float32Array, teacher_peaks: Float32Array, hours: float
) -> tuple[list[float], list[DetectionCounts]]:
    """Return each label's threshold margin, and its agreement with the teacher there.

    At its threshold, a label is reported in as many clips as the teacher reports it in. Which clips
    those are has no influence, so the agreement is not fitted.
    """
    classes = optional_labels.map_teacher_classes()
    pooled_peaks = optional_labels.pool_classes(teacher_peaks, classes)
    thresholds = []
    metrics = []
    for label, margins, logits in zip(classes, peaks.T, pooled_peaks.T, strict=True):
        is_expected = optional_labels.find_teacher_detections(logits)
        reported_count = max(is_expected.sum(), optional_labels.MIN_CLIP_COUNT)
        thresholds.append(float(np.sort(margins)[-1 - reported_count]))
        metrics.append(count_detections(label, margins > thresholds[-1], is_expected, hours))
    return thresholds, metrics


def measure_on_esc50(model: EventModel) -> list[DetectionCounts]:
    """Count detections in ESC-50's fifth fold. Nothing is fitted or chosen by them."""
    rows = [
        row
        for row in corpus.read_table("manifest.csv")
        if (row["set"], row["split"]) == ("esc50", "test")
    ]
    peaks = []
    for row in rows:
        samples = np.pad(read_audio(corpus.CORPUS_DIRECTORY / row["path"]), (0, 10_000))
        peaks.append(compute_margins(model, model.latent.extractor.compute_rows(samples)).max(0))
    true_labels = np.array([row["label"] for row in rows])
    hours = sum(float(row["seconds"]) for row in rows) / 3600
    return [
        count_detections(label, column > 0, true_labels == esc50_label, hours)
        for label, column in zip(model.labels, np.transpose(peaks), strict=True)
        if (esc50_label := optional_labels.ESC50_LABELS.get(label))
    ]


def calibrate_model(
    model: EventModel, stream: ValidationStream, rows: Float32Array, teacher_peaks: Float32Array
) -> EventModel:
    """Move each label's threshold to a score of 0.5, and drop the labels that were not learned."""
    margins = compute_margins(model, rows)
    thresholds, alert_metrics = calibrate_alerts(margins, stream, teacher_peaks)
    optional_peaks = stream.find_peaks(margins[:, len(ALERT_LABELS) :], HOP_S)
    optional_thresholds, metrics = calibrate_optional_labels(
        optional_peaks, teacher_peaks, stream.hours
    )
    offsets = np.array(thresholds + optional_thresholds, np.float32)
    kept = {
        counts.label: counts
        for counts in metrics
        if optional_labels.is_learned(counts) or counts.label in optional_labels.REQUIRED_LABELS
    }
    model = replace(model, classifier=model.classifier.shift_margins(-offsets))
    model = model.select_labels({*ALERT_LABELS, *kept})
    labeled = {counts.label: counts for counts in measure_on_esc50(model)}
    return replace(
        model,
        figures=(*alert_metrics, *(kept | labeled).values()),
        optional_labels=frozenset(kept),
        model_labeled=frozenset(kept.keys() - labeled.keys()),
    )


def write_credits() -> None:
    """Write one line for each source recording whose author or URL is known."""
    rows = corpus.list_training_rows()
    used_paths = {row.path for row in rows}
    credited = [
        row for row in corpus.read_table("everyday/credits.csv") if row["path"] in used_paths
    ]
    with MANIFEST_PATH.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            credited.append(row | {"source": row["source"] or f"github.com/{row['repository']}"})
    credits = {(row["author"], row["licence"], row["source"]) for row in credited}
    licenses = {row["path"]: row["licence"] for row in corpus.read_table("manifest.csv")}
    for row in rows:
        if row.set == "esc50":
            url = f"https://freesound.org/s/{row.recording}/"
            credits.add(("Freesound author, through ESC-50", licenses[row.path], url))
    with BUNDLED_MODEL_PATH.with_name("credits.csv").open("w", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([("author", "licence", "source"), *sorted(credits)])


def encode_scenes(levels: Float32Array) -> Float32Array:
    network = FeatureExtractor.from_settings(None).encoder
    return np.array([StreamingNetwork(network, bands=40).push(scene) for scene in levels])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("bank", type=Path, help="the directory that prepare_sounds wrote")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    student = SoundStudent()
    load_checkpoint(student, arguments.checkpoint)
    levels, alerts = generate_scenes(arguments.bank)
    export_encoder(student, levels[0])
    rows = encode_scenes(levels)
    model = fit_model(student, rows, alerts)
    stream = build_validation_stream(arguments.bank)
    validation_rows = model.latent.extractor.compute_rows(stream.samples)
    teacher_peaks = optional_labels.find_teacher_peaks(stream, arguments.bank)
    model = calibrate_model(model, stream, validation_rows, teacher_peaks)
    model.save(BUNDLED_MODEL_PATH)
    save_bundled_background(rows[:_BACKGROUND_CLIP_COUNT, -_BACKGROUND_ROW_COUNT:])
    write_credits()
    print(*model.figures[: len(ALERT_LABELS)], f"{len(model.optional_labels)} optional", sep="\n")


if __name__ == "__main__":
    main()
