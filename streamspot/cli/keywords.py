"""The `enroll`, `keywords` and `verifier` commands."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from streamspot.cli import options
from streamspot.cli.terminal import print_error, print_message
from streamspot.formatting.text import escape_control_characters
from streamspot.settings import MICROPHONE_PREFIX, StreamSettings
from streamspot.util.errors import ExampleError
lazy from streamspot.audio.sources import open_source
lazy from streamspot.keywords import enrollment
lazy from streamspot.keywords.keyword import Keyword
lazy from streamspot.keywords.store import KeywordFolder
lazy from streamspot.keywords.takes import Take, record_takes
lazy from streamspot.keywords.verifier import WHISPER_TINY, get_verifier_path, install_verifier
lazy from streamspot.labels.names import validate_name

Name = Annotated[str, Argument(help="The keyword's name.")]

command_group = Typer(rich_markup_mode=None)


def enroll(
    name: Name,
    files: Annotated[list[str] | None, options.CLIP_FILES] = None,
    record: Annotated[bool, Option("--record", help="Say the word into a microphone.")] = False,
    takes: Annotated[int, Option(min=1, max=20, metavar="N", help="Takes to record.")] = 3,
    source: Annotated[
        str, Option(metavar="mic:NAME", help="The source to record from.")
    ] = MICROPHONE_PREFIX,
    text: options.Text = None,
    language: options.Language = "en",
    no_verifier: options.NoVerifier = False,
    replace: Annotated[bool, Option("--replace", help="Delete its earlier takes.")] = False,
    keywords: options.Keywords = None,
    config: options.Config = None,
) -> None:
    """Create a keyword, or add takes to one."""
    if not (files or record or text is not None):
        raise ExampleError("give recordings of the word, --record or --text")
    settings = options.load_command_settings(config, keywords=keywords)
    store = KeywordFolder(settings.keywords)
    name = validate_name(name)
    allows_verifier = not no_verifier and settings.search.method == "online"

    def load_existing() -> Keyword | None:
        return store.load(name) if name in store and not replace else None

    def uses_verifier(existing: Keyword | None) -> bool:
        return allows_verifier and (existing is None or existing.verified)

    if uses_verifier(load_existing()):
        fetch_verifier()  # before recording, so that a failed download loses no takes
    sources: list[Take | str] = [*(files or ())]
    if record:
        sources += _prompt_for_takes(name, options.get_stream_settings(settings, source), takes)
    new_takes = enrollment.create_takes(sources, text=text, language=language)

    def build_keyword() -> Keyword:
        existing = load_existing()  # again, since another command may have changed it meanwhile
        if existing:
            print_message(f"Adding to the takes of {existing.name!r}; --replace would start over.")
        existing_takes = existing.takes if existing else ()
        return enrollment.build_keyword(
            name, new_takes, existing_takes=existing_takes, verifier=uses_verifier(existing)
        )

    _print_saved(store, store.replace_with(name, build_keyword))


def fetch_verifier() -> None:
    """Download and install the verifier, with a message, unless it is installed."""
    if not get_verifier_path().exists():
        print_message(
            f"Downloading the verifier, {WHISPER_TINY[0]} (151 MB). This happens only once."
        )
        install_verifier()


def _prompt_for_takes(name: str, stream: StreamSettings, take_count: int) -> list[Take]:
    takes: list[Take] = []
    with contextlib.closing(record_takes(open_source(stream, real_time=True))) as recorded_takes:
        for take in recorded_takes:
            if take:
                takes.append(take)
            if len(takes) == take_count:
                break
            print_message(f"Say {name!r}, then pause ({len(takes) + 1} of {take_count}).")
    return takes


def verifier(
    directory: Annotated[
        Path | None, Argument(help="A copy of openai/whisper-tiny. [default: download it]")
    ] = None,
    config: options.Config = None,
) -> None:
    """Install the verifier's weights, as the first enrollment does."""
    options.load_command_settings(config)
    install_verifier(directory)
    print_message(f"Wrote {get_verifier_path()}.")


@command_group.callback(invoke_without_command=True)
def run_group(
    context: Context, keywords: options.Keywords = None, config: options.Config = None
) -> None:
    """List, inspect, correct and remove keywords."""
    context.obj = keywords, config
    if context.invoked_subcommand is None:
        list_keywords(context)


@command_group.command("list")
def list_keywords(
    context: Context, keywords: options.Keywords = None, config: options.Config = None
) -> None:
    """List the keywords."""
    store = _open_store(context, keywords, config)
    stored_keywords, errors = store.load_readable()
    for keyword in stored_keywords:
        print(escape_control_characters(_format_summary(keyword)))
    for error in errors:
        print_error(error)
    if errors:
        raise Exit(1)
    if not stored_keywords:
        print_message(f"{store.path} has no keywords.")


@command_group.command("show")
def show_keyword(
    context: Context, name: Name, keywords: options.Keywords = None, config: options.Config = None
) -> None:
    """List a keyword's takes, with their numbers."""
    keyword = _open_store(context, keywords, config).load(name)
    print(escape_control_characters(_format_summary(keyword)))
    for number, take in enumerate(keyword.takes, 1):
        line = f"{number:3}  {take.role:<7}  {take.end_s - take.start_s:.2f} s  {take.origin}"
        print(escape_control_characters(line))
    _print_warnings(keyword)


@command_group.command("add")
def add_examples(
    context: Context,
    name: Name,
    files: Annotated[list[str], options.CLIP_FILES],
    keywords: options.Keywords = None,
    config: options.Config = None,
) -> None:
    """Add examples, such as correct hits."""
    store = _open_store(context, keywords, config)
    _print_saved(store, store.update(name, lambda keyword: enrollment.add_takes(keyword, files)))


@command_group.command("wrong")
def add_wrong_takes(
    context: Context,
    name: Name,
    files: Annotated[list[str], options.CLIP_FILES],
    keywords: options.Keywords = None,
    config: options.Config = None,
) -> None:
    """Mark hits as wrong, so that they are not reported again."""
    store = _open_store(context, keywords, config)
    keyword = store.update(name, lambda stored: enrollment.add_takes(stored, files, wrong=True))
    _print_saved(store, keyword)


@command_group.command("undo")
def undo_take(
    context: Context,
    name: Name,
    number: Annotated[
        int | None, Argument(help="As listed by `show`. [default: the latest]")
    ] = None,
    keywords: options.Keywords = None,
    config: options.Config = None,
) -> None:
    """Remove an example or a wrong take."""
    store = _open_store(context, keywords, config)
    _print_saved(store, store.update(name, lambda keyword: enrollment.drop_take(keyword, number)))


@command_group.command("remove")
def remove_keyword(
    context: Context, name: Name, keywords: options.Keywords = None, config: options.Config = None
) -> None:
    """Delete a keyword and its takes."""
    _open_store(context, keywords, config).remove(name)
    print_message(f"Removed {name!r}.")


def _open_store(context: Context, keywords: Path | None, config: Path | None) -> KeywordFolder:
    """Open the directory. `--keywords` and `--config` may come before or after the subcommand."""
    group_keywords, group_config = context.obj
    settings = options.load_command_settings(
        config or group_config, keywords=keywords or group_keywords
    )
    return KeywordFolder(settings.keywords)


def _print_saved(store: KeywordFolder, keyword: Keyword) -> None:
    print_message(f"Saved in {store.path}: {_format_summary(keyword)}")
    _print_warnings(keyword)


def _print_warnings(keyword: Keyword) -> None:
    for warning in enrollment.find_warnings(keyword):
        print_message(f"Note: {warning}")


def _format_summary(keyword: Keyword) -> str:
    example_count = len(keyword.examples)
    wrong_count = len(keyword.takes) - example_count
    verifier_status = "with" if keyword.verified else "without"
    return (
        f"{keyword.name}  ({keyword.length_s:.2f} s, examples: {example_count}, "
        f"marked wrong: {wrong_count}, {verifier_status} the verifier)"
    )
