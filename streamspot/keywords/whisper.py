"""The encoder of OpenAI's Whisper (Radford et al., 2022), for short segments of audio.

Unlike the original, it does not pad the audio to 30 s. It truncates the positional embeddings.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamspot.features.frontend import compute_power_spectra
from streamspot.nn.dense import Dense
from streamspot.storage.tensors import Arrays
from streamspot.util.arrays import Float32Array
from streamspot.util.jit import jit_kernel

_WINDOW_SAMPLES = 400
_HOP_SAMPLES = 160
_HANN_WINDOW = np.hanning(_WINDOW_SAMPLES + 1)[:-1].astype(np.float32)
_HEAD_WIDTH = 64
# A least-squares fit of (Φ(x) - ½) / x for |x| ≤ 3.5, in descending powers of x².
_NORMAL_CDF_COEFFICIENTS = (
    6.2704825e-08,
    -3.2675267e-06,
    7.5204026e-05,
    -0.001032306,
    0.0096523689,
    -0.06619118,
    0.39886138,
)


@jit_kernel
def _apply_gelu(values: Float32Array) -> Float32Array:
    """Compute x Φ(x) in place, and return `values`.

    The polynomial is within 0.001 of Φ. erf would cost as much as the matrix products.
    """
    flat = values.reshape(-1)
    for i in range(len(flat)):
        x = min(max(flat[i], np.float32(-3.5)), np.float32(3.5))
        square = x * x
        polynomial = np.float32(0)
        for coefficient in _NORMAL_CDF_COEFFICIENTS:
            polynomial = polynomial * square + np.float32(coefficient)
        flat[i] *= np.float32(0.5) + x * polynomial
    return values


@jit_kernel
def _apply_layer_norm(frames: Float32Array, gain: Float32Array, bias: Float32Array) -> Float32Array:
    normalized = np.empty_like(frames)
    for i in range(len(frames)):
        total = np.float32(0)
        sum_of_squares = np.float32(0)
        for j in range(len(gain)):
            total += frames[i, j]
            sum_of_squares += frames[i, j] * frames[i, j]
        mean = np.float32(total / len(gain))
        scale = np.float32(1 / np.sqrt(abs(sum_of_squares / len(gain) - mean * mean) + 1e-5))
        for j in range(len(gain)):
            normalized[i, j] = (frames[i, j] - mean) * scale * gain[j] + bias[j]
    return normalized


class WhisperEncoder:
    """Runs the `tensors` under a checkpoint's `model.encoder.`, plus `mel_filters` (80, 201)."""

    def __init__(self, tensors: Arrays) -> None:
        self._linear_layers: dict[str, Dense] = {}
        self._tensors: dict[str, Float32Array] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if tensor.ndim == 1 or module in ("embed_positions", "mel_filters"):
                self._tensors[name] = tensor.astype(np.float32)
            else:
                weights = tensor.T.reshape(-1, len(tensor))
                bias = tensors.get(f"{module}.bias")
                self._linear_layers[module] = Dense(weights, bias, quantized=True)
        self._layer_count = sum(name.endswith("fc1.weight") for name in tensors)

    def encode_samples(self, samples: Float32Array) -> Float32Array:
        """Encode up to 30 s at 50 frames per second, (n_frames, width).

        The final layer norm is applied without its gain and bias.
        """
        frames = self._apply_convolution("conv1", self._compute_log_mel(samples), stride=1)
        frames = self._apply_convolution("conv2", frames, stride=2)
        frames += self._tensors["embed_positions.weight"][: len(frames)]
        for index in range(self._layer_count):
            layer = f"layers.{index}"
            normalized = self._normalize_frames(f"{layer}.self_attn_layer_norm", frames)
            frames += self._apply_attention(f"{layer}.self_attn", normalized)
            normalized = self._normalize_frames(f"{layer}.final_layer_norm", frames)
            hidden = _apply_gelu(self._linear_layers[f"{layer}.fc1"](normalized))
            frames += self._linear_layers[f"{layer}.fc2"](hidden)
        gain = np.ones(frames.shape[1], np.float32)
        return _apply_layer_norm(frames, gain, np.zeros_like(gain))

    def _compute_log_mel(self, samples: Float32Array) -> Float32Array:
        padded = np.pad(samples, _WINDOW_SAMPLES // 2, "reflect")
        frames = sliding_window_view(padded, _WINDOW_SAMPLES)[::_HOP_SAMPLES][:-1]
        power = compute_power_spectra(frames * _HANN_WINDOW) * _WINDOW_SAMPLES
        bands = np.log10(np.maximum(power @ self._tensors["mel_filters"].T, 1e-10))
        return np.asarray((np.maximum(bands, bands.max() - 8) + 4) / 4, np.float32)

    def _apply_convolution(self, module: str, frames: Float32Array, *, stride: int) -> Float32Array:
        padded = np.pad(frames, ((1, 1), (0, 0)))
        patches = np.hstack([padded[tap : tap + len(frames) : stride] for tap in range(3)])
        return _apply_gelu(self._linear_layers[module](patches))

    def _normalize_frames(self, module: str, frames: Float32Array) -> Float32Array:
        gain = self._tensors[f"{module}.weight"]
        return _apply_layer_norm(frames, gain, self._tensors[f"{module}.bias"])

    def _apply_attention(self, module: str, frames: Float32Array) -> Float32Array:
        query, key, value = (
            self._linear_layers[f"{module}.{projection}_proj"](frames)
            .reshape(len(frames), -1, _HEAD_WIDTH)
            .swapaxes(0, 1)
            for projection in "qkv"
        )
        weights = (query * _HEAD_WIDTH**-0.5) @ key.swapaxes(1, 2)
        weights -= weights.max(axis=2, keepdims=True)
        np.exp(np.maximum(weights, -30, out=weights), out=weights)  # denormals would be slow
        heads = (weights @ value) / weights.sum(axis=2, keepdims=True)
        return self._linear_layers[f"{module}.out_proj"](heads.swapaxes(0, 1).reshape(frames.shape))
