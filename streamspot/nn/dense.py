"""A fully connected layer on the SIMD kernels."""

import numpy as np

from streamspot.nn.simd import TILE_WIDTH, PackedArray, multiply_panels, quantize_rows
from streamspot.util.arrays import Float32Array

# A dot product is at most the product of its two vectors' norms, and must stay under 2³¹.
_QUANTIZED_COLUMN_NORM = 2**14


class Dense:
    """Computes `rows @ weights + bias`, for `weights` of shape (n_inputs, n_outputs).

    With `quantized`, the products are int16 and accurate to three digits. All rows of one call then
    share one scale, and n_inputs must be even.
    """

    def __init__(
        self, weights: Float32Array, bias: Float32Array | None = None, *, quantized: bool = False
    ) -> None:
        self._input_count, self._output_count = weights.shape
        self._is_quantized = quantized
        column_count = self._output_count + -self._output_count % TILE_WIDTH  # whole panels
        columns = np.zeros((column_count, self._input_count), np.float32)
        columns[: self._output_count] = weights.T
        self.gains = np.ones(column_count, np.float32)
        self.biases = np.zeros(column_count, np.float32)
        if bias is not None:
            self.biases[: self._output_count] = bias
        packed: PackedArray = columns
        if quantized:
            norms = np.sqrt(np.vecdot(columns, columns))
            self.gains = norms / np.float32(_QUANTIZED_COLUMN_NORM) + 1e-30
            columns /= self.gains[:, None]
            packed = np.rint(columns, out=columns).astype(np.int16).view(np.int32)
        self.panels = packed.reshape(-1, TILE_WIDTH, packed.shape[1]).swapaxes(1, 2).ravel()
        self._taps = np.arange(packed.shape[1])

    def __call__(self, rows: Float32Array) -> Float32Array:
        """Map (n_rows, n_inputs) to (n_rows, n_outputs)."""
        if rows.shape[1] != self._input_count:
            raise ValueError(f"rows must have {self._input_count} columns, got shape {rows.shape}")
        rows = np.ascontiguousarray(rows, np.float32)
        inputs: PackedArray = rows.ravel()
        gains = self.gains
        if self._is_quantized:
            quantized, scale = quantize_rows(rows)
            inputs = quantized.view(np.int32)
            gains = gains / np.float32(scale)
        starts = np.arange(0, len(inputs), len(self._taps))
        outputs = multiply_panels(
            inputs, starts, self._taps, self.panels, gains, self.biases, self._output_count, -np.inf
        )
        return outputs.reshape(-1, self._output_count)
