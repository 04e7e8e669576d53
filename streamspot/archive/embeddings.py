"""Compute the rows of an index, and identify the encoders that they depend on."""

import hashlib
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from streamspot.archive.chunks import BatchAudio
from streamspot.archive.recordings import Recording, SegmentReader
from streamspot.audio.units import to_samples
from streamspot.events.latent import TAIL_S, LatentEncoder
from streamspot.features.frontend import FrontEnd
from streamspot.keywords.dtw import normalize_rows
from streamspot.keywords.encoder import (
    DELAY_FRAMES,
    ENCODER_FILE,
    FEATURE_COUNT,
    FRAME_S,
    EncoderStream,
    encode_samples,
)
from streamspot.settings import STANDARD_FRAMES
from streamspot.spotter import Spotter
from streamspot.storage.tensors import compute_checksum
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError

_QUANTIZATION_SCALE = 127
_END_PADDING_S = 0.4  # stored after the last of consecutive files, to score its last sound
_COMPARED_DURATION_S = 10
_FINGERPRINT_LENGTH = 16
# Version 0.1.0 stored one checksum for both of its encoders.
_RELEASED_CHECKSUM = "4914fed8ab40e8556c58bd099d7b75e93cee8d5d18be8f67201b25e3bcc927c8"
_RELEASED_FINGERPRINTS = "44fd31b509e83fca:72e1334a8656fdfe"

type EmbeddingKind = Literal["words", "sounds"]


class Embeddings(NamedTuple):
    """The unit vectors of one chunk, as the bytes of int8 matrices with one vector per row."""

    words: bytes  # one row per frame of the keyword encoder
    sounds: bytes  # one row per window of the event model's latent encoder


class Fingerprints(NamedTuple):
    """For each kind of embedding, a checksum that changes if the same audio gives other rows."""

    words: str
    sounds: str

    @classmethod
    def compute(cls, latent_encoder: LatentEncoder) -> Fingerprints:
        assert latent_encoder.extractor.encoder
        windows = latent_encoder.windows
        arrays = {"words": latent_encoder.codebooks.words, "basis": latent_encoder.space.basis}
        arrays |= latent_encoder.extractor.encoder.to_arrays()
        sounds = compute_checksum(arrays, f"{windows.window_frames} {windows.hop_frames}".encode())
        words = hashlib.sha256(ENCODER_FILE.read_bytes()).hexdigest()
        return cls(words[:_FINGERPRINT_LENGTH], sounds[:_FINGERPRINT_LENGTH])

    @classmethod
    def parse(cls, text: str) -> Fingerprints:
        """Parse the result of `str`. An unknown combined checksum matches neither encoder."""
        if text == _RELEASED_CHECKSUM:
            text = _RELEASED_FINGERPRINTS
        words, _, sounds = text.partition(":")
        return cls(words, sounds)

    def match(self, other: Fingerprints, kind: EmbeddingKind | None) -> bool:
        """Return whether both have the same encoder for `kind`, or the same encoders for None."""
        return bool(getattr(self, kind) == getattr(other, kind)) if kind else self == other

    def __str__(self) -> str:
        return f"{self.words}:{self.sounds}"


def dequantize_rows(content: bytes, column_count: int) -> Float32Array:
    """Convert stored embeddings to an array of shape (n_rows, column_count)."""
    rows = np.frombuffer(content, np.int8).reshape(-1, column_count)
    return rows * np.float32(1 / _QUANTIZATION_SCALE)


def _quantize_rows(unit_vectors: Float32Array) -> NDArray[np.int8]:
    return np.rint(unit_vectors * _QUANTIZATION_SCALE).astype(np.int8)


def matches_word_rows(recording: Recording, content: bytes) -> bool:
    """Return whether `content` holds the word rows of the first seconds of `recording`."""
    try:
        with SegmentReader(recording) as reader:
            actual = encode_samples(reader.read(0, _COMPARED_DURATION_S))[: -2 * DELAY_FRAMES]
    except AudioError:
        return False
    expected = dequantize_rows(content[: actual.size], FEATURE_COUNT)
    if not actual.size or actual.shape != expected.shape:
        return False
    return bool(np.abs(actual - expected).mean() < 1 / _QUANTIZATION_SCALE)


def compute_embeddings(audio: BatchAudio, spotter: Spotter) -> list[Embeddings]:
    """Encode a batch, and return the rows of each of its chunks."""
    latent_encoder = spotter.models.event_model.latent
    front_end = FrontEnd(STANDARD_FRAMES)
    keyword_encoder = EncoderStream()
    extract_features = latent_encoder.extractor.create_stream()
    fold_in = latent_encoder.create_rolling_fold_in()
    word_blocks = []
    sound_blocks = []

    def push_samples(samples: Float32Array) -> None:
        frames = front_end.push(samples)
        word_blocks.append(_quantize_rows(keyword_encoder.push(frames)))
        codes = latent_encoder.codebooks.quantize(extract_features(frames))
        sound_blocks.append(_quantize_rows(normalize_rows(fold_in.push(codes))))

    with threadpool_limits(1):
        for block in audio:
            push_samples(block.samples)
            if audio.decoded_s > audio.end_s + TAIL_S:
                break
        push_samples(np.zeros(to_samples(TAIL_S), np.float32))  # flush the encoders
    boundaries_s = [*audio.starts_s, min(audio.end_s, audio.decoded_s + _END_PADDING_S)]

    def split_rows(row_blocks: list[NDArray[np.int8]], hop_s: float) -> list[bytes]:
        hop_samples = to_samples(hop_s)
        indexes = [
            (to_samples(time_s) + hop_samples // 2) // hop_samples for time_s in boundaries_s
        ]
        return [rows.tobytes() for rows in np.split(np.concatenate(row_blocks), indexes)[1:-1]]

    words = split_rows(word_blocks, FRAME_S)
    sounds = split_rows(sound_blocks, latent_encoder.windows.hop_s)
    return list(map(Embeddings, words, sounds, strict=True))
