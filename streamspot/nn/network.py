"""A causal convolutional network over time and frequency, and its streaming inference.

A network is a list of `Layer`s with their weights. Training builds its model from the same list.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from streamspot.nn.dense import Dense
from streamspot.nn.simd import ACTIVATION_SCALE, LAYER_DTYPE, run_layers
from streamspot.storage.tensors import Arrays, TensorFormat, compute_checksum
from streamspot.util.arrays import Float32Array


class Layer(msgspec.Struct, frozen=True):
    """One causal convolution. Pairs are (time, frequency). The field names are file format."""

    channels: int  # must be even
    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: int = 1  # in time
    band_padding: int = 0
    residual: bool = False
    span: int = 1  # layers that the residual shortcut skips, including this one; no nesting
    rectified: bool = True

    @property
    def past_frames(self) -> int:
        """The number of zero frames that pad the start of a stream."""
        return (self.size[0] - 1) * self.dilation + 1 - self.stride[0]


NETWORK_FORMAT: TensorFormat[tuple[Layer, ...]] = TensorFormat("network", 1, tuple[Layer, ...])


@dataclass(frozen=True, eq=False)
class Network:
    """Layers and their parameters. Networks are equal if their stored forms are equal."""

    layers: tuple[Layer, ...]
    weights: Sequence[Float32Array]  # each (time, frequency, input channels, output channels)
    biases: Sequence[Float32Array]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Network):
            return False
        return self.layers == other.layers and self._checksum == other._checksum

    def __hash__(self) -> int:
        return hash(self._checksum)

    @cached_property
    def _checksum(self) -> str:
        return compute_checksum(self.to_arrays())

    @property
    def stride_frames(self) -> int:
        """The number of input frames per output."""
        return int(np.prod([layer.stride[0] for layer in self.layers]))

    @cached_property
    def packed_by_band_count(self) -> dict[int, _PackedNetwork]:
        """A cache of packed weights, which all streams of this network share."""
        return {}

    def to_arrays(self) -> Arrays:
        parameters = {"weight": self.weights, "bias": self.biases}
        return {
            f"{name}.{index}": array.astype(np.float16)
            for name, arrays in parameters.items()
            for index, array in enumerate(arrays)
        }

    @classmethod
    def from_arrays(cls, layers: tuple[Layer, ...], arrays: Arrays) -> Network:
        def read_parameters(name: str) -> list[Float32Array]:
            return [arrays[f"{name}.{index}"].astype(np.float32) for index in range(len(layers))]

        return cls(layers, read_parameters("weight"), read_parameters("bias"))


class _PackedNetwork:
    """A network's quantized parameters, in the flat layout that `run_layers` reads."""

    def __init__(self, network: Network, band_count: int) -> None:
        self.layers = np.zeros(len(network.layers), LAYER_DTYPE)
        self.history_size = 0
        taps: list[np.ndarray] = []
        products: list[Dense] = []
        for index, (layer, weight) in enumerate(zip(network.layers, network.weights, strict=True)):
            input_channels = weight.shape[2]
            padded_bands = band_count + 2 * layer.band_padding
            frame_size = padded_bands * input_channels
            output_bands = (padded_bands - layer.size[1]) // layer.stride[1] + 1
            time_offsets = np.arange(layer.size[0]) * layer.dilation * frame_size
            band_offsets = np.arange(0, layer.size[1] * input_channels, 2)
            layer_taps = np.add.outer(time_offsets, band_offsets).ravel() // 2
            fields = {
                "input_bands": band_count,
                "input_channels": input_channels,
                "output_bands": output_bands,
                "output_channels": layer.channels,
                "band_padding": layer.band_padding,
                "past_frames": layer.past_frames,
                "time_stride": layer.stride[0],
                "band_stride": layer.stride[1],
                "tap_count": len(layer_taps),
                "is_rectified": layer.rectified,
                "ends_shortcut": layer.residual,
                "tap_start": sum(map(len, taps)),
                "panel_start": sum(len(product.panels) for product in products),
                "channel_start": sum(len(product.biases) for product in products),
                "history_start": self.history_size,
            }
            for name, value in fields.items():
                self.layers[name][index] = value
            self.layers["starts_shortcut"][index + 1 - layer.span] |= layer.residual
            taps.append(layer_taps)
            matrix = weight.reshape(-1, layer.channels)
            products.append(Dense(matrix, network.biases[index], quantized=True))
            self.history_size += (layer.past_frames + layer.stride[0] - 1) * frame_size
            band_count = output_bands
        self.taps = np.concatenate(taps)
        self.panels = np.concatenate([product.panels for product in products], dtype=np.int32)
        self.gains = np.concatenate([product.gains for product in products])
        self.gains /= ACTIVATION_SCALE
        self.biases = np.concatenate([product.biases for product in products])
        self.feature_count = band_count * network.layers[-1].channels


class StreamingNetwork:
    """Runs a network on a stream, and keeps only the frames that later outputs read."""

    def __init__(self, network: Network, *, bands: int) -> None:
        if bands not in network.packed_by_band_count:
            network.packed_by_band_count[bands] = _PackedNetwork(network, bands)
        self._packed = network.packed_by_band_count[bands]
        self._frame_shape = bands, network.weights[0].shape[2]
        self._histories = np.zeros(self._packed.history_size, np.int16)
        self._history_lengths = np.array([layer.past_frames for layer in network.layers])

    def push(self, frames: Float32Array) -> Float32Array:
        """Take (n_frames, n_bands, n_channels); return (n_outputs, n_features)."""
        if frames.shape[1:] != self._frame_shape:
            raise ValueError(f"each frame must be {self._frame_shape}, got {frames.shape[1:]}")
        packed = self._packed
        outputs = run_layers(
            np.ascontiguousarray(frames, np.float32).ravel(),
            packed.layers,
            packed.taps,
            packed.panels,
            packed.gains,
            packed.biases,
            self._histories,
            self._history_lengths,
        )
        return outputs.reshape(-1, packed.feature_count)
