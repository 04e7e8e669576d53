"""The `evaluate` and `explain` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from streamspot.cli import options
from streamspot.cli.terminal import print_json, print_message, show_progress
from streamspot.formatting.text import (
    OutputFormat,
    counts_to_fields,
    format_counts_table,
    format_table,
)
lazy from streamspot.evaluation import plots
lazy from streamspot.evaluation.evaluate import evaluate as evaluate_dataset
lazy from streamspot.evaluation.metrics import Report
lazy from streamspot.spotter import Spotter


def evaluate(
    clips: options.Dataset,
    keywords: options.Keywords = None,
    model: options.Model = None,
    labels: options.Labels = None,
    threshold: options.Threshold = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the results: .png, .svg or .pdf.")
    ] = None,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Measure a model or keywords on your labeled audio."""
    settings = options.load_command_settings(
        config, keywords=keywords, model=model, labels=labels, threshold=threshold
    )
    if plot:
        plots.get_image_format(plot)  # reject an unsupported suffix before the long scan
    with show_progress("Scanning") as progress:
        report = evaluate_dataset(clips, Spotter.from_settings(settings), progress=progress)
    if report.unknown_labels:
        names = ", ".join(report.unknown_labels)
        print_message(f"Unknown labels, counted as other sound: {names}.")
    if output_format == OutputFormat.jsonl:
        _print_report_json(report)
    else:
        _print_report_tables(report)
    if plot:
        plots.plot_report(report, plot)
        print_message(f"Wrote {plot}.")


def _print_report_json(report: Report) -> None:
    best_value, best_threshold = report.find_optimum()
    fields = {
        "threshold": report.threshold,
        "labels": [counts_to_fields(counts) for counts in report.tallies],
        "term_weighted_value": report.term_weighted_value,
        "best_term_weighted_value": best_value,
        "best_threshold": best_threshold,
        "confusion": report.confusion,
    }
    print_json(fields)


def _print_report_tables(report: Report) -> None:
    print(format_counts_table(report.tallies), end="\n\n")
    header = ("labeled \\ reported", *next(iter(report.confusion.values())))
    rows = [(label, *counts.values()) for label, counts in report.confusion.items()]
    print(format_table([header, *rows]), end="\n\n")
    best_value, best_threshold = report.find_optimum()
    print(
        f"Term-weighted value: {report.term_weighted_value:.2f} at a threshold of "
        f"{report.threshold:g}; at best {best_value:.2f}, at {best_threshold:.2f}."
    )


def explain(
    file: Annotated[str, Argument(help="A recording, or a segment such as FILE@60-90.")],
    output: Annotated[Path, Option(metavar="FILE", help="The image: .png, .svg or .pdf.")],
    keywords: options.Keywords = None,
    model: options.Model = None,
    labels: options.Labels = None,
    threshold: options.Threshold = None,
    config: options.Config = None,
) -> None:
    """Plot a recording with its stopwords, scores and hits."""
    settings = options.load_command_settings(
        config, keywords=keywords, model=model, labels=labels, threshold=threshold
    )
    plots.explain(file, output, Spotter.from_settings(settings))
    print_message(f"Wrote {output}.")
