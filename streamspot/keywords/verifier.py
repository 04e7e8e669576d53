"""The verifier: whisper-tiny's encoder as a second, more expensive feature space for candidates."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
lazy import huggingface_hub

from streamspot.audio.units import to_samples
from streamspot.keywords.template import load_reference
from streamspot.keywords.whisper import WhisperEncoder
from streamspot.storage.files import get_user_data_directory
from streamspot.storage.tensors import Arrays, TensorFormat, compute_checksum
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import StorageError

MARGIN_S = 0.24  # the context on each side of a word
WHISPER_TINY = (
    "openai/whisper-tiny",
    "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
)  # repository, revision
_TENSOR_CHECKSUM = "e11768d5c5873cff51cb6c010f9d3e34b0a8fc5c7e6ebb83b140a73c34b68785"
_WEIGHTS_FILE_NAME = "model.safetensors"
_CONFIG_FILE_NAME = "preprocessor_config.json"
_ENCODER_PREFIX = "model.encoder."
_FORMAT = TensorFormat("verifier", 1, str)


def download_checkpoint(repository: str, revision: str) -> Path:
    """Download a Whisper checkpoint, with a progress bar, and return its cache directory."""
    for name in (_WEIGHTS_FILE_NAME, _CONFIG_FILE_NAME):
        if not huggingface_hub.try_to_load_from_cache(repository, name, revision=revision):
            # Offline, this fails at once, whereas a download would retry for half a minute.
            url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
            huggingface_hub.get_hf_file_metadata(url)
        path = huggingface_hub.hf_hub_download(repository, name, revision=revision)
    return Path(path).parent


def read_encoder_tensors(directory: Path) -> Arrays:
    """Return a checkpoint's mel filters and its encoder tensors, which were trained in float16."""
    try:
        with safe_open(directory / _WEIGHTS_FILE_NAME, "numpy") as file:
            tensors = {
                name.removeprefix(_ENCODER_PREFIX): file.get_tensor(name).astype(np.float16)
                for name in file.keys()  # noqa: SIM118
                if name.startswith(_ENCODER_PREFIX)
            }
        filters = json.loads((directory / _CONFIG_FILE_NAME).read_bytes())["mel_filters"]
    except OSError, SafetensorError, ValueError, KeyError:
        raise StorageError(
            f"{directory} must contain Whisper's {_WEIGHTS_FILE_NAME} and {_CONFIG_FILE_NAME}"
        ) from None
    return tensors | {"mel_filters": np.array(filters, np.float32)}


def get_verifier_path() -> Path:
    return get_user_data_directory() / "verifier.safetensors"


def install_verifier(directory: Path | None = None) -> None:
    """Install the weights from whisper-tiny in `directory`, or download them (151 MB) if None."""
    repository, revision = WHISPER_TINY
    if directory is None:
        try:
            directory = download_checkpoint(repository, revision)
        except Exception as error:  # the hub's client has no root exception
            raise StorageError(
                f"cannot download the verifier, {repository} ({type(error).__name__}): enroll with "
                "--no-verifier, or download it elsewhere and run `streamspot verifier DIRECTORY`"
            ) from None
    tensors = read_encoder_tensors(directory)
    if compute_checksum(tensors) != _TENSOR_CHECKSUM:
        raise StorageError(f"{directory} does not contain {repository} at revision {revision}")
    _FORMAT.save(get_verifier_path(), f"{repository}@{revision}", tensors)


@functools.cache
def load_verifier() -> WhisperEncoder:
    """Return the installed verifier. Raise StorageError if its weights are missing."""
    if not get_verifier_path().exists():
        raise StorageError(
            "a keyword needs the verifier, whose weights are missing: "
            "run `streamspot verifier` to download them"
        )
    return WhisperEncoder(_FORMAT.load(get_verifier_path())[1])


def extract_window(samples: Float32Array, start_s: float, end_s: float) -> Float32Array:
    """Return a word with `MARGIN_S` on each side, zero-padded where it exceeds `samples`."""
    start = to_samples(start_s - MARGIN_S)
    stop = to_samples(end_s + MARGIN_S)
    return np.pad(samples[max(start, 0) : stop], (max(-start, 0), max(stop - len(samples), 0)))


def compute_whisper_frames(window: Float32Array) -> Float32Array:
    """Encode `window` at a fixed peak amplitude, because Whisper's output depends on the level."""
    gain = np.float32(0.5 / max(np.abs(window).max(), 1e-9))
    return load_verifier().encode_samples(window * gain)


def compute_verifier_frames(window: Float32Array) -> Float32Array:
    """Return the projected unit vectors of `window`, 50 per second."""
    return load_reference().project_frames(compute_whisper_frames(window))
