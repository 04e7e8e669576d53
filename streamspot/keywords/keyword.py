"""A keyword: its takes, the templates fitted to them, and its file format."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from streamspot.audio import synthesis
from streamspot.audio.units import RATE_HZ
from streamspot.keywords.encoder import FRAME_S, encode_samples
from streamspot.keywords.takes import Role, Take
from streamspot.keywords.template import (
    TOLERANCE_FRAMES,
    EncodedTake,
    Template,
    compute_template_fingerprint,
    load_reference,
)
from streamspot.keywords.verifier import MARGIN_S, compute_verifier_frames, extract_window
from streamspot.storage.files import get_cache_directory
from streamspot.storage.tensors import TensorFormat, compute_checksum
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import StorageError
lazy from streamspot.audio.augmentation import augment, mix_background, to_narrowband

_MIN_AUGMENTED_TAKES = 15
_ROLE_WEIGHTS = frozendict(example=1.0, typed=0.15, wrong=3.0)


# The field names of both structs are file format.
class _StoredTake(msgspec.Struct):
    start_s: float
    end_s: float
    origin: str
    role: Role


class _Header(msgspec.Struct):
    name: str
    verifier: bool
    takes: list[_StoredTake]
    fingerprint: str


_FORMAT = TensorFormat("keyword", 1, _Header)
_CACHE_FORMAT = TensorFormat("templates", 1, str)


@dataclass(frozen=True, eq=False)
class Keyword:
    """A word or phrase to detect. `enroll` creates one."""

    name: str
    takes: tuple[Take, ...]
    template: Template
    verifier_template: Template | None

    @classmethod
    def fit(cls, name: str, takes: Iterable[Take], *, verifier: bool) -> Keyword:
        """Fit the encoder's template to `takes` and, with `verifier`, the verifier's too."""
        takes = tuple(takes)
        examples = [take for take in takes if not take.is_wrong]
        examples += _augment_takes(examples)

        def fit_template(encode: Callable[[Take], EncodedTake], speech: Float32Array) -> Template:
            wrong_takes = [encode(take) for take in takes if take.is_wrong]
            return Template.fit([encode(take) for take in examples], wrong_takes, speech)

        reference = load_reference()
        template = fit_template(encode_take, reference.encoder_frames)
        verifier_template = None
        if verifier:
            verifier_template = fit_template(_encode_take_for_verifier, reference.verifier_frames)
        return cls(name, takes, template, verifier_template)

    @property
    def examples(self) -> list[Take]:
        """The recorded and typed takes, without those marked wrong."""
        return [take for take in self.takes if not take.is_wrong]

    @property
    def verified(self) -> bool:
        """Whether the verifier checks this keyword's candidates."""
        return self.verifier_template is not None

    @property
    def length_s(self) -> float:
        return len(self.template.frames) * FRAME_S

    def save(self, path: Path) -> None:
        takes = [
            _StoredTake(take.start_s, take.end_s, take.origin, take.role) for take in self.takes
        ]
        arrays = {f"take.{index}": take.samples for index, take in enumerate(self.takes)}
        header = _Header(self.name, self.verified, takes, compute_template_fingerprint())
        _FORMAT.save(path, header, arrays | self._get_template_arrays())

    @classmethod
    def load(cls, path: Path) -> Keyword:
        """Load a keyword. Templates from another encoder are refitted to the takes, and cached.

        The file is not rewritten, because another process may be adding takes to it.
        """
        header, arrays = _FORMAT.load(path)
        takes = tuple(
            Take(arrays[f"take.{index}"], **msgspec.structs.asdict(stored_take))
            for index, stored_take in enumerate(header.takes)
        )
        fingerprint = compute_template_fingerprint()
        if header.fingerprint != fingerprint:
            cache_key = compute_checksum(arrays, msgspec.json.encode((header, fingerprint)))
            cache_path = get_cache_directory() / "templates" / cache_key
            try:
                arrays = _CACHE_FORMAT.load(cache_path)[1]
            except StorageError:
                refitted = cls.fit(header.name, takes, verifier=header.verifier)
                arrays = refitted._get_template_arrays()
                with contextlib.suppress(StorageError):
                    _CACHE_FORMAT.save(cache_path, "", arrays)
        verifier_template = Template.from_arrays("verifier", arrays) if header.verifier else None
        return cls(header.name, takes, Template.from_arrays("encoder", arrays), verifier_template)

    def _get_template_arrays(self) -> dict[str, Float32Array]:
        arrays = dict(self.template.to_arrays("encoder"))
        if self.verifier_template:
            arrays.update(self.verifier_template.to_arrays("verifier"))
        return arrays


def encode_take(take: Take) -> EncodedTake:
    """Return a take's frames in the keyword encoder's feature space."""
    return _trim_frames(encode_samples(take.samples), take.start_s, take)


def _encode_take_for_verifier(take: Take) -> EncodedTake:
    window = extract_window(take.samples, take.start_s, take.end_s)
    return _trim_frames(compute_verifier_frames(window), MARGIN_S, take)


def _trim_frames(frames: Float32Array, word_start_s: float, take: Take) -> EncodedTake:
    start = round(word_start_s / FRAME_S)
    length = round((take.end_s - take.start_s) / FRAME_S)
    context = min(start, TOLERANCE_FRAMES)
    trimmed = frames[start - context : start + length + TOLERANCE_FRAMES]
    return EncodedTake(trimmed, slice(context, context + length), _ROLE_WEIGHTS[take.role])


def _augment_takes(examples: list[Take]) -> Iterator[Take]:
    """Yield copies of `examples` with reverberation and noise, some at a camera's bandwidth."""
    rng = np.random.default_rng(0)
    for index, take in enumerate(examples * math.ceil(_MIN_AUGMENTED_TAKES / len(examples))):
        samples = augment(take.samples, rng)
        noise = synthesis.generate_noise(len(samples) / RATE_HZ, rng, slope=rng.uniform(0, 2))
        samples = mix_background(samples, noise, below_db=rng.uniform(10, 35))
        if index % 4 == 3:
            samples = np.resize(to_narrowband(samples), len(samples))
        yield replace(take, samples=samples * np.float32(0.5))
