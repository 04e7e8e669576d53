"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from streamspot.formatting.text import OutputFormat
from streamspot.settings import Settings, StreamSettings, load_settings, override_settings

CLIP_FILES = Argument(metavar="FILE...", help="Audio files, or segments such as FILE@12.3-13.1.")
Dataset = Annotated[
    Path,
    Argument(
        metavar="DIR|CSV",
        help="Directory with one subdirectory of clips per label, or a CSV file of labeled clips.",
    ),
]
Config = Annotated[Path | None, Option("--config", metavar="FILE", help="TOML configuration file.")]
Keywords = Annotated[
    Path | None,
    Option(
        "--keywords",
        metavar="DIR",
        help="Directory of enrolled keywords. [default: in the user's data directory]",
    ),
]
Model = Annotated[
    Path | None,
    Option("--model", metavar="FILE", help="Event model file. [default: the bundled model]"),
]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        metavar="NAME",
        help="Detect only this event label; may be repeated. `streamspot events` lists the labels, "
        "and `default` stands for those that are on by default.",
    ),
]
Threshold = Annotated[
    float | None,
    Option("--threshold", metavar="X", help="Minimum score of a hit, from 0 to 1. [default: 0.5]"),
]
Format = Annotated[
    Literal[OutputFormat.table, OutputFormat.jsonl],
    Option("--format", case_sensitive=False, help="Output format."),
]
Text = Annotated[
    str | None,
    Option(metavar="WORDS", help="Synthesize examples of this text. Requires espeak-ng."),
]
Language = Annotated[str, Option(metavar="CODE", help="Language of --text, as an espeak-ng code.")]
NoVerifier = Annotated[
    bool,
    Option("--no-verifier", help="Skip the verifier: faster and no download, but less accurate."),
]
Channel = Annotated[
    int | None,
    Option("--channel", metavar="N", help="Use only this channel; the first is 1. [default: all]"),
]
Track = Annotated[
    int | None,
    Option(
        "--track", metavar="N", help="Use only this audio track; the first is 1. [default: all]"
    ),
]
Gain = Annotated[
    float | None, Option("--gain", metavar="DB", help="Gain to apply to the input, in dB.")
]
Rate = Annotated[
    int | None, Option("--rate", metavar="HZ", help="Sample rate of raw PCM input, in Hz.")
]
Channels = Annotated[
    int | None,
    Option("--channels", metavar="N", help="Number of channels of raw PCM input. [default: 1]"),
]
Encoding = Annotated[
    str | None,
    Option(
        "--encoding",
        metavar="NAME",
        help="Sample format of raw PCM input: s16le, s32le or f32le. [default: s16le]",
    ),
]


def load_command_settings(config: Path | None, **overrides: object) -> Settings:
    """Load `config`, or the defaults, and apply each of the `overrides` that is not None."""
    settings = load_settings(config) if config else Settings()
    return override_settings(settings, **overrides)


def get_stream_settings(settings: Settings, source: str, **overrides: object) -> StreamSettings:
    """Return the settings of `source`, which is an audio source or a configured stream's name."""
    return override_settings(settings.streams.get(source, StreamSettings(source)), **overrides)
