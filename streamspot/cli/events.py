"""The `train`, `classify`, `similar` and `events` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from streamspot.cli import options
from streamspot.cli.terminal import print_error, print_json, print_message, show_progress
from streamspot.formatting.text import (
    OutputFormat,
    counts_to_fields,
    escape_control_characters,
    format_counts_table,
    format_table,
)
from streamspot.settings import Settings
from streamspot.util.errors import AudioError, StorageError
lazy from streamspot.audio.clips import Clip
lazy from streamspot.events import retrieval, training
lazy from streamspot.events.corrections import Correction, CorrectionFolder
lazy from streamspot.events.detector import list_event_labels
lazy from streamspot.events.model import EventModel
lazy from streamspot.labels.names import resolve_names
lazy from streamspot.stream_config import load_event_model

command_group = Typer(rich_markup_mode=None)


def train(
    clips: options.Dataset,
    output: Annotated[Path, Option(metavar="FILE", help="Where to write the model.")],
    background: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A site's background sound: a file or directory."),
    ] = None,
    keep_bundled: Annotated[
        bool, Option("--keep-shipped", help="Also detect the bundled model's labels.")
    ] = False,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Train an event model on your clips.

    Clips labeled `background` are examples of sound that is not an event.
    """
    settings = options.load_command_settings(config)
    if output.is_dir():
        raise StorageError(f"cannot write {output}: it is a directory")
    with show_progress("Training") as progress:
        model = training.train(
            clips,
            settings.training,
            background=background or (),
            keep_shipped=keep_bundled,
            progress=progress,
        )
    model.save(output)
    labels = ", ".join(model.default_labels)
    print_message(f"Wrote {output}, which detects {labels}. Cross-validation results:")
    if output_format == OutputFormat.jsonl:
        for counts in model.figures:
            print_json(counts_to_fields(counts))
    else:
        print(format_counts_table(model.figures))
    for warning in training.find_training_warnings(model):
        print_message(f"Warning: {warning}")


def classify(
    files: Annotated[list[str], options.CLIP_FILES],
    model: options.Model = None,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Give each whole clip its most likely label."""
    event_model = load_event_model(options.load_command_settings(config, model=model))
    has_errors = False
    for clip in map(Clip.parse, files):
        try:
            label, score = event_model.classify(clip.read())
        except AudioError as error:
            print_error(error)
            has_errors = True
            continue
        if output_format == OutputFormat.jsonl:
            print_json({"path": str(clip), "label": label, "score": round(score, 4)})
        else:
            print(escape_control_characters(f"{label:<16} {score:.2f}  {clip}"))
    if has_errors:
        raise Exit(1)


def similar(
    query: Annotated[str, Argument(help="A recording, or a segment such as FILE@12.3-13.1.")],
    collection: Annotated[list[str], Argument(metavar="PATH...", help="Clips and directories.")],
    top: Annotated[int, Option(min=1, metavar="N", help="How many clips to list.")] = 10,
    model: options.Model = None,
    output_format: options.Format = OutputFormat.table,
    config: options.Config = None,
) -> None:
    """Rank clips by their similarity to a query clip."""
    event_model = EventModel.load(options.load_command_settings(config, model=model).model)
    with show_progress("Comparing") as progress:
        ranking = retrieval.similar(query, collection, event_model, progress=progress)
    for clip, similarity in ranking.clips[:top]:
        if output_format == OutputFormat.jsonl:
            print_json({"path": str(clip), "likeness": round(similarity, 4)})
        else:
            print(escape_control_characters(f"{similarity:5.2f}  {clip}"))
    for error in ranking.errors:
        print_error(error)
    if ranking.errors:
        raise Exit(1)


@command_group.callback(invoke_without_command=True)
def run_group(context: Context, model: options.Model = None, config: options.Config = None) -> None:
    """List the event labels, and add or undo corrections."""
    context.obj = model, config
    if context.invoked_subcommand is None:
        settings = _load_settings(context, model, config)
        _print_labels(settings)
        for number, correction in enumerate(CorrectionFolder(settings.data), 1):
            line = f"{number:3}  not {correction.label}  {correction.origin}"
            print(escape_control_characters(line))


@command_group.command("wrong")
def add_corrections(
    context: Context,
    label: Annotated[str, Argument(help="The label that was reported.")],
    files: Annotated[list[str], options.CLIP_FILES],
    model: options.Model = None,
    config: options.Config = None,
) -> None:
    """Mark events as wrong, so that they are not reported again."""
    settings = _load_settings(context, model, config)
    (label,) = resolve_names([label], _list_labels(settings), "event label")
    store = CorrectionFolder(settings.data)
    corrections = [Correction.of(label, file) for file in files]  # read all before any is saved
    for correction in corrections:
        store.add(correction)
        print_message(f"Saved in {store.path}: {correction.origin} is not {correction.label}.")


@command_group.command("undo")
def undo_correction(
    context: Context,
    number: Annotated[
        int | None, Argument(help="As listed by `events`. [default: the latest]")
    ] = None,
    config: options.Config = None,
) -> None:
    """Remove a correction."""
    correction = CorrectionFolder(_load_settings(context, None, config).data).undo(number)
    print_message(f"Removed the correction that {correction.origin} is not {correction.label}.")


def _load_settings(context: Context, model: Path | None, config: Path | None) -> Settings:
    """Load the settings. `--model` and `--config` may come before or after the subcommand."""
    group_model, group_config = context.obj
    return options.load_command_settings(config or group_config, model=model or group_model)


def _print_labels(settings: Settings) -> None:
    """Print the default labels on one line, and then a table of every label that has metrics."""
    model = EventModel.load(settings.model)
    optional_labels = set(model.all_labels) - set(model.default_labels)
    labels = list_event_labels(model, loud_noise=settings.loud_noise)
    print(escape_control_characters(", ".join(n for n in labels if n not in optional_labels)))
    rows = [
        (
            counts.label,
            "off" if counts.label in optional_labels else "on",
            f"{counts.recall or 0:.2f}",
            f"{counts.precision or 0:.2f}",
            counts.found + counts.missed,
            "model-labeled" if counts.label in part.model_labeled else "labeled",
        )
        for part in model.parts
        for counts in part.figures
        if counts.label in part.labels
    ]
    if rows:
        header = "label", "default", "recall", "precision", "clips", "measured on"
        print(f"\n{format_table([header, *rows])}\n")


def _list_labels(settings: Settings) -> list[str]:
    return list_event_labels(EventModel.load(settings.model), loud_noise=settings.loud_noise)
