"""The keyword encoder: from MFCC frames to unit vectors that are independent of the speaker."""

import functools

import numpy as np

from streamspot.audio.units import to_samples
from streamspot.features.frontend import FrontEnd
from streamspot.features.normalization import MfccEncoder
from streamspot.keywords.dtw import normalize_rows
from streamspot.nn.network import NETWORK_FORMAT, Network
from streamspot.settings import STANDARD_FRAMES
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.util.arrays import Float32Array

FEATURE_COUNT = 64
FRAME_S = 0.02
DELAY_FRAMES = 10  # the look-ahead: an output describes the input this many frames earlier
ENCODER_FILE = BUNDLED_MODELS_DIRECTORY / "keyword_encoder.safetensors"


@functools.cache
def _load_network() -> Network:
    return Network.from_arrays(*NETWORK_FORMAT.load(ENCODER_FILE))


class EncoderStream:
    """Encodes a stream and compensates for the look-ahead: output i describes time i × FRAME_S."""

    def __init__(self) -> None:
        self._network = MfccEncoder(_load_network())
        self._frames_to_skip = DELAY_FRAMES

    def push(self, frames: Float32Array) -> Float32Array:
        """Take `STANDARD_FRAMES`; return unit vectors (n_outputs, FEATURE_COUNT)."""
        outputs = self._network.push(frames).reshape(-1, FEATURE_COUNT)
        skip_count = min(self._frames_to_skip, len(outputs))
        self._frames_to_skip -= skip_count
        return normalize_rows(outputs[skip_count:])


def encode_samples(samples: Float32Array) -> Float32Array:
    """Return all encoder frames of a complete signal, (n_frames, FEATURE_COUNT)."""
    padded = np.pad(samples, (0, to_samples((DELAY_FRAMES + 3) * FRAME_S)))
    return EncoderStream().push(FrontEnd(STANDARD_FRAMES).compute_frames(padded))


def get_non_speech_scores(frames: Float32Array) -> Float32Array:
    """Return each encoder frame's last feature: 0 for clear speech, up to 1 for other sound."""
    return frames[:, -1]
