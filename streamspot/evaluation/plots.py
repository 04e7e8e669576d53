"""Plots of an evaluation report, and of one recording's scores and hits."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from streamspot.audio.clips import Clip, ClipLike
from streamspot.audio.units import LEVELS_PER_SECOND, RATE_HZ
from streamspot.evaluation.metrics import Report
from streamspot.events.detector import EventDetector
from streamspot.events.latent import LatentEncoder
from streamspot.features.frontend import SharedFrontEnds
from streamspot.formatting.spectrogram import RANGE_DB, compute_bands_db
from streamspot.messages import Hit
from streamspot.settings import MIN_THRESHOLD
from streamspot.spotter import Spotter
from streamspot.storage.files import write_atomically
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError, StorageError

_IMAGE_FORMATS = ("png", "svg", "pdf")
_MAX_LEGEND_ENTRIES = 10
_CONTEXT_S = 20.0, 1.0  # before and after a segment, so that it scores as in a full scan
_WAVEFORM_POINTS = 8000
_log = logging.getLogger(__name__)


def get_image_format(path: Path) -> str:
    """Return the format that the suffix of `path` names. Raise StorageError if unsupported."""
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in _IMAGE_FORMATS:
        raise StorageError(f"cannot draw {path}: its name must end in .png, .svg or .pdf")
    return image_format


@contextlib.contextmanager
def create_figure(
    path: str | os.PathLike[str], *, size_inches: tuple[float, float]
) -> Generator[Figure]:
    """Provide a figure, and write it to `path` when the `with` block ends without an error."""
    image_format = get_image_format(Path(path))
    content = io.BytesIO()
    # A $ in a label must not start math, and an SVG keeps labels as text, in any script.
    style = {"text.parse_math": False, "svg.fonttype": "none", "legend.frameon": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(size_inches, dpi=110, layout="constrained")
        yield figure
        with warnings.catch_warnings(record=True, action="always") as caught:
            figure.savefig(content, format=image_format)
    lacks_glyphs = any("missing from font" in str(warning.message) for warning in caught)
    if lacks_glyphs and image_format != "svg":
        _log.warning("the font lacks some letters of %s: an .svg would show them", path)
    write_atomically(Path(path), content.getvalue())


def plot_report(report: Report, path: str | os.PathLike[str]) -> None:
    """Draw the result of `evaluate` as a PNG, SVG or PDF, according to the suffix of `path`."""
    side_inches = min(max(6, 0.4 * len(report.confusion), 0.4 * len(report.label_scores)), 30)
    with create_figure(path, size_inches=(2 * side_inches + 1, side_inches + 4.5)) as figure:
        top, bottom = figure.subplots(2, 2, height_ratios=(4.5, side_inches))
        _draw_error_curves(top[0], report)
        _draw_term_weighted_values(top[1], report)
        _draw_metric_bars(bottom[0], report)
        _draw_confusion_matrix(bottom[1], report)


def _draw_error_curves(axes: Axes, report: Report) -> None:
    lines = []
    for scores in report.scores_with_targets:
        miss_rates, false_alarm_rates = scores.compute_error_rates(report.thresholds)
        lines += axes.plot(false_alarm_rates, 100 * miss_rates, drawstyle="steps-pre")
        miss_rate, false_alarm_rate = scores.compute_error_rates(np.array([report.threshold]))
        axes.plot(
            false_alarm_rate, 100 * miss_rate, "o", color=lines[-1].get_color(), clip_on=False
        )
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="False alarms per hour", ylabel="% missed", ylim=(-2, 102))
    axes.set_xlim(0, max(axes.get_xlim()[1], 10))
    axes.set_title(f"Dots: a threshold of {report.threshold:g}")
    labels = [scores.label for scores in report.scores_with_targets]
    axes.legend(lines[:_MAX_LEGEND_ENTRIES], labels[:_MAX_LEGEND_ENTRIES], loc="upper right")
    axes.grid(alpha=0.3)


def _draw_term_weighted_values(axes: Axes, report: Report) -> None:
    values = report.compute_term_weighted_values(report.thresholds)
    best_value, best_threshold = report.find_optimum()
    axes.plot(report.thresholds, values, drawstyle="steps-pre")
    axes.plot(report.threshold, report.term_weighted_value, "o", color="C0")
    axes.set(xlabel="Threshold", ylabel="Term-weighted value", xlim=(0, 1))
    axes.set_ylim(min(report.term_weighted_value, 0) - 0.1, 1.02)
    axes.set_title(f"Highest: {best_value:.2f}, at a threshold of {best_threshold:.2f}")
    axes.grid(alpha=0.3)


def _draw_metric_bars(axes: Axes, report: Report) -> None:
    rows = report.tallies
    positions = np.arange(len(rows))
    metrics = np.array([(row.precision, row.recall, row.f_measure) for row in rows], float)
    for column, title in enumerate(("Precision", "Recall", "F-measure")):
        axes.barh(positions + (column - 1) * 0.26, metrics[:, column], 0.26, label=title)
    axes.set_yticks(positions, [row.label for row in rows])
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _draw_confusion_matrix(axes: Axes, report: Report) -> None:
    counts = np.array([list(row.values()) for row in report.confusion.values()])
    axes.imshow(counts**0.5, cmap="Blues", aspect="auto", vmin=0)
    for row, column in np.argwhere(counts):
        color = "white" if counts[row, column] > counts.max() / 3 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    reported_labels = list(next(iter(report.confusion.values())))
    axes.set_xticks(range(len(reported_labels)), reported_labels, rotation=45, ha="right")
    axes.set_yticks(range(len(counts)), list(report.confusion))
    axes.set(xlabel="Reported", ylabel="Labeled")


def explain(clip: ClipLike, path: str | os.PathLike[str], spotter: Spotter | None = None) -> None:
    """Draw a recording, or a segment such as `FILE@60-90`, with its stopwords, scores and hits.

    The suffix of `path` selects PNG, SVG or PDF. The plot follows figure 3 of Kim et al.
    """
    clip = Clip.parse(clip)
    spotter = (spotter or Spotter()).for_stream("")
    samples, segment = clip.read_with_context(_CONTEXT_S)
    if not len(samples):
        raise AudioError(f"{clip} contains no audio")
    offset_s = clip.start_s - segment.start / RATE_HZ
    span_s = offset_s, offset_s + len(samples) / RATE_HZ
    hits = [hit for hit in spotter.push(samples) + spotter.flush() if not hit.ongoing]
    hit_labels = sorted({hit.label for hit in hits})
    colors = {label: f"C{index}" for index, label in enumerate(hit_labels)}
    with create_figure(path, size_inches=(12, 8)) as figure:
        waveform_axes, spectrogram_axes, score_axes, hit_axes = figure.subplots(
            4, sharex=True, height_ratios=(3, 3, 3, 2)
        )
        _draw_waveform(waveform_axes, samples, spotter.models.event_model.latent, span_s)
        _draw_spectrogram(spectrogram_axes, samples, span_s)
        _draw_scores(score_axes, samples, spotter, offset_s, colors)
        _draw_hits(hit_axes, hits, offset_s, colors)
        hit_axes.set(xlim=(clip.start_s, offset_s + segment.stop / RATE_HZ), xlabel="Seconds")
        figure.suptitle(str(clip))


def _compute_stopword_fractions(samples: Float32Array, latent: LatentEncoder) -> Float32Array:
    """Return, for each feature row, the fraction of its words that are stopwords."""
    words = latent.codebooks.quantize(latent.extractor.compute_rows(samples))
    return np.asarray(latent.space.is_stopword[words].mean(axis=1), np.float32)


def _draw_waveform(
    axes: Axes, samples: Float32Array, latent: LatentEncoder, span_s: tuple[float, float]
) -> None:
    start_s, _ = span_s
    bin_starts = np.arange(0, len(samples), max(len(samples) // _WAVEFORM_POINTS, 1))
    minima = np.minimum.reduceat(samples, bin_starts)
    maxima = np.maximum.reduceat(samples, bin_starts)
    axes.fill_between(start_s + bin_starts / RATE_HZ, minima, maxima, color="black", linewidth=0.5)
    limit = 1.05 * max(float(np.abs(samples).max()), 1e-4)
    fractions = _compute_stopword_fractions(samples, latent)
    end_s = start_s + max(len(fractions), 1) * latent.extractor.step_s
    image = axes.imshow(
        fractions[None] if len(fractions) else [[0]],
        "Oranges",
        aspect="auto",
        extent=(start_s, end_s, -limit, limit),
        vmin=0,
        vmax=1,
        alpha=0.7,
    )
    colorbar_axes = axes.inset_axes((1.01, 0, 0.012, 1))
    axes.figure.colorbar(image, cax=colorbar_axes, label="Stopword fraction")
    axes.set(ylabel="Amplitude", ylim=(-limit, limit))


def _draw_spectrogram(axes: Axes, samples: Float32Array, span_s: tuple[float, float]) -> None:
    bands_db = compute_bands_db(samples)
    extent = (*span_s, 0, len(bands_db))
    min_db = float(bands_db.max()) - RANGE_DB
    axes.imshow(bands_db, "magma", aspect="auto", origin="lower", extent=extent, vmin=min_db)
    axes.set_ylabel("Mel band")


def _draw_scores(
    axes: Axes, samples: Float32Array, spotter: Spotter, offset_s: float, colors: dict[str, str]
) -> None:
    detector = EventDetector(spotter.models.event_model, spotter.config.get_thresholds("event"))
    block = SharedFrontEnds(detector.frame_settings).push(samples)
    lines = []
    labels = []
    for label, window_ends, scores in detector.score_block(block):
        if max(scores) >= MIN_THRESHOLD:
            color = colors.setdefault(label, f"C{len(colors)}")
            times_s = offset_s + np.array(window_ends) / LEVELS_PER_SECOND
            lines += axes.plot(times_s, scores, color=color)
            labels.append(label)
    axes.axhline(spotter.config.default_threshold, color="gray", linestyle=":")
    axes.set(ylabel="Event score", ylim=(-0.03, 1.03))
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_hits(axes: Axes, hits: Sequence[Hit], offset_s: float, colors: dict[str, str]) -> None:
    labels = sorted({hit.label for hit in hits})
    for hit in hits:
        row = labels.index(hit.label)
        width_s = max(hit.end - hit.start, 0.05)
        axes.barh(row, width_s, 0.6, offset_s + hit.start, color=colors[hit.label])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylabel="Hits", ylim=(max(len(labels), 1) - 0.5, -0.5))
