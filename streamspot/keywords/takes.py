"""Takes: recordings of a keyword, extracted from files, samples or a live source."""

import contextlib
import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from streamspot.audio.clips import Clip, ClipLike
from streamspot.audio.conversion import validate_samples
from streamspot.audio.sources.base import Source
from streamspot.audio.units import RATE_HZ, compute_envelope_dbfs, to_samples
from streamspot.keywords.encoder import FRAME_S, encode_samples, get_non_speech_scores
from streamspot.messages import Hit
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import ExampleError

MIN_WORD_S = 0.15
MAX_WORD_S = 4.0
MAX_TAKE_FILE_S = 30
_CONTEXT_S = 1.0, 0.5  # kept before and after a word, for the encoders' receptive fields
_SPEECH_RANGE_DB = 40  # below the peak level
_MAX_PAUSE_IN_WORD_S = 0.35
_MIN_TRIMMED_SILENCE_S = 0.12  # a shorter quiet part at the edge of a take is a soft consonant
_SILENT_DBFS = -80.0
_RECORDING_TIMEOUT_S = 15
_RECORDING_PAUSE_S = 0.7  # the silence that ends a recorded take
_RECORDING_CONTRAST_DB = 18  # how far a recorded word must be above the room's noise

type Role = Literal["example", "typed", "wrong"]  # "wrong" is a hit that was not the keyword


@dataclass(frozen=True, eq=False)
class Take:
    """A word from `start_s` to `end_s` of `samples`. `origin` names its source in messages."""

    samples: Float32Array
    start_s: float
    end_s: float
    origin: str
    role: Role = "example"

    @classmethod
    def from_span(cls, samples: Float32Array, start_s: float, end_s: float, origin: str) -> Take:
        """Copy a word and its context from `samples`. Raise ExampleError for an invalid length."""
        length_s = end_s - start_s
        if length_s < MIN_WORD_S:
            raise ExampleError(
                f"{origin} is too short for a word: it has {length_s:.2f} s of sound, "
                f"and the minimum is {MIN_WORD_S:g} s"
            )
        if length_s > MAX_WORD_S:
            raise ExampleError(
                f"{origin} has {length_s:.1f} s of sound, and the maximum for a keyword is "
                f"{MAX_WORD_S:g} s: give the segment with the word, as in FILE@1.2-1.9"
            )
        before_s, after_s = _CONTEXT_S
        offset_s = max(0.0, start_s - before_s)
        segment = samples[to_samples(offset_s) : to_samples(end_s + after_s)]
        return cls(segment.copy(), start_s - offset_s, end_s - offset_s, origin)

    @property
    def word(self) -> Float32Array:
        """The samples without their context."""
        return self.samples[to_samples(self.start_s) : to_samples(self.end_s)]

    @property
    def is_wrong(self) -> bool:
        return self.role == "wrong"


type TakeLike = Take | ClipLike | ArrayLike


def to_take(source: TakeLike, *, origin: str = "a take") -> Take:
    """Extract a take from a file, a segment (`FILE@12.3-13.1`), a hit in a file, or samples.

    Samples are 16 kHz mono, and `origin` names them.
    """
    if isinstance(source, Take):
        return source
    if not isinstance(source, Clip | Hit | str | os.PathLike):
        samples = validate_samples(source)
        return Take.from_span(samples, *find_word(samples, origin), origin)
    clip = Clip.parse(source)
    samples, segment = clip.read_with_context(_CONTEXT_S, max_duration_s=MAX_TAKE_FILE_S)
    if not clip.span_s:
        return to_take(samples, origin=str(clip))
    offset_s = segment.start / RATE_HZ
    # The user selected this segment as a word, so it needs no contrast.
    start_s, end_s = find_word(samples[segment], str(clip), min_contrast_db=0)
    return Take.from_span(samples, offset_s + start_s, offset_s + end_s, str(clip))


def find_word(
    samples: Float32Array, origin: str, *, min_contrast_db: float = 6
) -> tuple[float, float]:
    """Return the start and end, in seconds, of the loudest run of speech.

    The encoder distinguishes speech from clicks. Raise ExampleError if there is no speech, or if
    the level varies by less than `min_contrast_db`.
    """
    if len(samples) < to_samples(MIN_WORD_S):
        raise ExampleError(
            f"{origin} is too short for a word: it lasts {len(samples) / RATE_HZ:.2f} s, "
            f"and the minimum is {MIN_WORD_S:g} s"
        )
    frame_samples = to_samples(FRAME_S)
    frame_count = len(samples) // frame_samples
    levels_db = compute_envelope_dbfs(samples[: frame_count * frame_samples], frame_samples)
    if levels_db.max() < _SILENT_DBFS:
        raise ExampleError(f"{origin} is silent")
    is_speech = get_non_speech_scores(encode_samples(samples))[:frame_count] < 0.7
    speech_frames = np.flatnonzero(is_speech & (levels_db > levels_db.max() - _SPEECH_RANGE_DB))
    if not len(speech_frames) or np.ptp(levels_db) < min_contrast_db:
        raise ExampleError(f"{origin} contains no word, only noise")
    pauses = np.flatnonzero(np.diff(speech_frames) > _MAX_PAUSE_IN_WORD_S / FRAME_S)
    runs = np.split(speech_frames, pauses + 1)
    loudest_run = max(runs, key=lambda run: float((10 ** (levels_db[run] / 20)).sum()))
    start_s = float(loudest_run[0] * FRAME_S)
    end_s = float((loudest_run[-1] + 1) * FRAME_S)
    duration_s = frame_count * FRAME_S
    return (
        0.0 if start_s < _MIN_TRIMMED_SILENCE_S else start_s,
        duration_s if duration_s - end_s < _MIN_TRIMMED_SILENCE_S else end_s,
    )


def record_takes(source: Source) -> Generator[Take | None]:
    """Yield None once the source is running, and then each word that is followed by a pause.

    Raise ExampleError if the source ends, or has no such word for `_RECORDING_TIMEOUT_S`.
    """
    recent = np.empty(0, np.float32)
    waited_s = 0.0
    take_number = 0
    with contextlib.closing(source.blocks()) as blocks:
        for block in blocks:
            if not take_number:
                take_number = 1
                yield None
            recent = np.append(recent, block.samples)[-to_samples(MAX_WORD_S + 3) :]
            waited_s += len(block.samples) / RATE_HZ
            origin = f"recorded take {take_number}"
            try:
                start_s, end_s = find_word(recent, origin, min_contrast_db=_RECORDING_CONTRAST_DB)
                take = Take.from_span(recent, start_s, end_s, origin)
            except ExampleError:
                take = None
            if take and len(recent) / RATE_HZ - end_s >= _RECORDING_PAUSE_S:
                yield take
                recent = recent[to_samples(end_s + 0.3) :]
                waited_s = 0.0
                take_number += 1
            elif waited_s > _RECORDING_TIMEOUT_S:
                break
    raise ExampleError(f"{source.name}: detected no word followed by a pause; check its level")
