"""Takes of a typed keyword, synthesized by espeak-ng."""

import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from streamspot.audio.sources import read_audio
from streamspot.audio.units import to_samples
from streamspot.keywords.takes import Take, to_take
from streamspot.labels.names import validate_name
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import ExampleError

VARIANTS = ("m1", "f1", "m3", "f2", "klatt", "f3", "m2", "f4", "klatt2", "f5", "m7", "klatt4")
_ENGLISH_ACCENTS = ("en-us", "en-us", "en")  # under the name en-gb, all variants sound the same
_PADDING_S = 0.2


def synthesize_takes(text: str, language: str) -> list[Take]:
    """Return one take of `text` for each voice variant."""
    text = validate_name(" ".join(text.split()))
    if not re.fullmatch(r"[A-Za-z][\w-]{0,30}", language):
        raise ExampleError(f"{language[:30]!r} is not a language code: see `espeak-ng --voices`")
    accents = _ENGLISH_ACCENTS if language.lower() == "en" else (language.lower(),)
    takes = []
    for index, variant in enumerate(VARIANTS):
        voice = f"{accents[index % len(accents)]}+{variant}"
        samples = np.pad(synthesize_speech(text, voice=voice), to_samples(_PADDING_S))
        take = to_take(samples, origin=f"{text!r} said by {voice}")
        takes.append(dataclasses.replace(take, role="typed"))
    return takes


def synthesize_speech(
    text: str, *, voice: str, words_per_minute: int = 160, pitch: int = 50
) -> Float32Array:
    """Synthesize `text` as 16 kHz samples.

    `voice` is a language such as `en-us`, with an optional `+variant`. `pitch` is 0 to 99.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "take.wav")
        options = ["-v", voice, "-s", str(words_per_minute), "-p", str(pitch), "-b", "1", "-z"]
        command = ["espeak-ng", *options, "-w", str(path), "--stdin"]
        try:
            # On standard input, the text cannot be parsed as an option.
            result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        except FileNotFoundError:
            raise ExampleError("typed keywords need espeak-ng, which is not installed") from None
        if result.returncode or not path.exists():
            language = voice.partition("+")[0]
            raise ExampleError(f"espeak-ng cannot speak {language!r}: see `espeak-ng --voices`")
        return read_audio(path)
