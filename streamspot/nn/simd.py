"""SIMD matrix products, emitted as LLVM IR, and the kernels that call them.

This is the inner loop of the MFCC and of every network. BLAS would need a copy of each
convolution's patches, and two more passes for the bias and the ReLU. It also lacks int16 products,
which a CPU computes twice as fast as float32 products. Here a row's result is bit-identical for
any block size.

numba's cache misses changes to a callee in another file, so all the kernels share this one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from streamspot.util.arrays import Float32Array, Int64Array
from streamspot.util.jit import jit_kernel

type Int16Array = NDArray[np.int16]
type PackedArray = Float32Array | NDArray[np.int32]  # each item is a float32 or a pair of int16

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]  # what numba compiles for
_LANE_COUNT = 16 if "+avx512bw" in _CPU_FEATURES else 8
TILE_WIDTH = 2 * _LANE_COUNT  # output columns in a panel of weights
_LARGE_TILE_ROWS = 6  # the accumulators fill twelve vector registers
_SMALL_TILE_ROWS = 2  # typical of a live block
_INT16_MAX = 32_767
# The fixed-point scale of activations. It allows values up to 64 and patch norms up to 256, which
# is over twice what the networks need.
ACTIVATION_SCALE = 512

_INDEX = ir.IntType(64)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), 2 * _LANE_COUNT)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), _LANE_COUNT)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), _LANE_COUNT)

# The record that describes one layer to `run_layers`.
LAYER_DTYPE = np.dtype(
    [
        ("input_bands", np.int64),
        ("input_channels", np.int64),
        ("output_bands", np.int64),
        ("output_channels", np.int64),
        ("band_padding", np.int64),
        ("past_frames", np.int64),
        ("time_stride", np.int64),
        ("band_stride", np.int64),
        ("tap_count", np.int64),
        ("is_rectified", np.int64),
        ("starts_shortcut", np.int64),
        ("ends_shortcut", np.int64),
        # Where the layer's data starts in the arrays that all layers share.
        ("tap_start", np.int64),
        ("panel_start", np.int64),
        ("channel_start", np.int64),  # in both `gains` and `biases`
        ("history_start", np.int64),
    ]
)


def _emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Multiply int16 lanes and add adjacent products into int32 lanes, as x86's pmaddwd does."""
    operands = [builder.bitcast(vector, _INT16_VECTOR) for vector in (left, right)]
    if "+avx2" in _CPU_FEATURES:  # LLVM does not select this instruction by itself
        name = "llvm.x86.avx512.pmaddw.d.512" if _LANE_COUNT == 16 else "llvm.x86.avx2.pmadd.wd"
        function_type = ir.FunctionType(_INT32_VECTOR, [_INT16_VECTOR] * 2)
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, operands)
    products = []
    for parity in (0, 1):
        lanes = _INT32_VECTOR(list(range(parity, 2 * _LANE_COUNT, 2)))
        halves = (builder.shuffle_vector(operand, operand, lanes) for operand in operands)
        products.append(builder.mul(*(builder.sext(half, _INT32_VECTOR) for half in halves)))
    return builder.add(*products)


def _emit_pointer(builder: Any, array: Any, index: Any, lane: int, vector_type: Any) -> Any:
    """Return a pointer to the vector that starts at `array[index + lane]`."""
    element = builder.gep(array, [builder.add(index, _INDEX(lane))])
    return builder.bitcast(element, vector_type.as_pointer())


def _emit_load(builder: Any, array: Any, index: Any, lane: int, vector_type: Any) -> Any:
    return builder.load(_emit_pointer(builder, array, index, lane, vector_type), align=4)


def _emit_broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    vector = builder.insert_element(vector_type(ir.Undefined), scalar, _INDEX(0))
    return builder.shuffle_vector(vector, vector, _INT32_VECTOR(None))


def _emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    product = builder.fmul(left, right, flags=["contract"])
    return builder.fadd(addend, product, flags=["contract"])


def _create_tile_intrinsic(row_count: int) -> Any:
    """Return an intrinsic that computes `row_count` rows of `TILE_WIDTH` outputs:

        outputs[r] = max(minimum, biases + gains × Σ inputs[starts[r] + taps[k]] × panel[k])

    The vectors are explicit, because LLVM does not keep a tile in registers by itself.
    """

    def emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *array_arguments, (_, row_stride), (_, minimum) = zip(
            signature.args, arguments, strict=True
        )
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in array_arguments
        ]
        inputs, starts, taps, panel, gains, biases, outputs = (array.data for array in arrays)
        tap_count = arrays[2].nitems
        is_quantized = signature.args[0].dtype == types.int32
        vector_type = _INT32_VECTOR if is_quantized else _FLOAT_VECTOR
        lanes = (0, _LANE_COUNT)  # where each of a row's two vectors starts

        input_rows = [
            builder.gep(inputs, [builder.load(builder.gep(starts, [_INDEX(row)]))])
            for row in range(row_count)
        ]
        accumulator_rows = [
            [cgutils.alloca_once_value(builder, vector_type(None)) for _ in lanes]
            for _ in input_rows
        ]
        with cgutils.for_range(builder, tap_count) as loop:
            tap = builder.load(builder.gep(taps, [loop.index]))
            panel_index = builder.mul(loop.index, _INDEX(TILE_WIDTH))
            weights = [_emit_load(builder, panel, panel_index, lane, vector_type) for lane in lanes]
            for input_row, accumulators in zip(input_rows, accumulator_rows, strict=True):
                scalar = builder.load(builder.gep(input_row, [tap]))
                value = _emit_broadcast(builder, scalar, vector_type)
                for weight, accumulator in zip(weights, accumulators, strict=True):
                    total = builder.load(accumulator)
                    if is_quantized:
                        total = builder.add(total, _emit_pair_products(builder, value, weight))
                    else:
                        total = _emit_multiply_add(builder, value, weight, total)
                    builder.store(total, accumulator)

        floor = _emit_broadcast(builder, minimum, _FLOAT_VECTOR)
        for row, accumulators in enumerate(accumulator_rows):
            output_index = builder.mul(row_stride, _INDEX(row))
            for lane, accumulator in zip(lanes, accumulators, strict=True):
                gain = _emit_load(builder, gains, _INDEX(0), lane, _FLOAT_VECTOR)
                bias = _emit_load(builder, biases, _INDEX(0), lane, _FLOAT_VECTOR)
                result = builder.load(accumulator)
                if is_quantized:
                    result = builder.sitofp(result, _FLOAT_VECTOR)
                result = _emit_multiply_add(builder, result, gain, bias)
                result = builder.select(builder.fcmp_ordered("<", result, floor), floor, result)
                target = _emit_pointer(builder, outputs, output_index, lane, _FLOAT_VECTOR)
                builder.store(result, target, align=4)

    def compute_tile(
        _typing_context: Any,
        inputs: Any,
        starts: Any,
        taps: Any,
        panel: Any,
        gains: Any,
        biases: Any,
        outputs: Any,
        row_stride: Any,
        minimum: Any,
    ) -> Any:
        array_types = inputs, starts, taps, panel, gains, biases, outputs
        return types.void(*array_types, types.int64, types.float32), emit_tile

    return intrinsic(compute_tile)


_compute_large_tile = _create_tile_intrinsic(_LARGE_TILE_ROWS)
_compute_small_tile = _create_tile_intrinsic(_SMALL_TILE_ROWS)


@jit_kernel
def multiply_panels(
    inputs: PackedArray,
    starts: Int64Array,
    taps: Int64Array,
    panels: PackedArray,
    gains: Float32Array,
    biases: Float32Array,
    width: int,
    minimum: float,
) -> Float32Array:
    """Return `width` outputs for each input row `inputs[start + taps]`. All arrays are flat."""
    row_count = len(starts)
    panel_size = len(taps) * TILE_WIDTH
    outputs = np.empty((row_count + _SMALL_TILE_ROWS) * width + TILE_WIDTH, np.float32)
    padded_starts = np.zeros(row_count + _SMALL_TILE_ROWS, np.int64)
    _copy_items(starts, padded_starts)
    # The last panel goes first: it spills into the next row, which the others then overwrite.
    for panel_index in range((width - 1) // TILE_WIDTH, -1, -1):
        column = panel_index * TILE_WIDTH
        panel = panels[panel_index * panel_size :]
        gain = gains[column:]
        bias = biases[column:]
        row = 0
        while row < row_count:
            rows = padded_starts[row:]
            target = outputs[row * width + column :]
            if row_count - row > _LARGE_TILE_ROWS - _SMALL_TILE_ROWS:
                _compute_large_tile(inputs, rows, taps, panel, gain, bias, target, width, minimum)
                row += _LARGE_TILE_ROWS
            else:
                _compute_small_tile(inputs, rows, taps, panel, gain, bias, target, width, minimum)
                row += _SMALL_TILE_ROWS
    return outputs[: row_count * width]


@jit_kernel
def _copy_items[T: np.generic](source: NDArray[T], target: NDArray[T]) -> None:
    for i in range(len(source)):  # a slice assignment is several times slower
        target[i] = source[i]


@jit_kernel
def _quantize_into(values: Float32Array, scale: float, target: Int16Array) -> None:
    limit = np.float32(_INT16_MAX)
    factor = np.float32(scale)
    for i in range(len(values)):
        target[i] = np.int32(np.rint(min(max(values[i] * factor, -limit), limit)))


@jit_kernel
def quantize_rows(rows: Float32Array) -> tuple[Int16Array, float]:
    """Return `rows` as flat int16, and the scale, at which the largest row norm is 32,767."""
    max_squared_norm = np.float32(1e-20)
    for row in rows:
        squared_norm = np.float32(0)
        for i in range(len(row)):
            squared_norm += row[i] * row[i]
        max_squared_norm = max(max_squared_norm, squared_norm)
    quantized = np.empty(rows.size, np.int16)
    scale = _INT16_MAX / np.sqrt(max_squared_norm)
    _quantize_into(rows.ravel(), scale, quantized)
    return quantized, scale


@jit_kernel
def run_layers(
    frames: Float32Array,
    layers: Any,
    taps: Int64Array,
    panels: PackedArray,
    gains: Float32Array,
    biases: Float32Array,
    histories: Int16Array,
    history_lengths: Int64Array,
) -> Float32Array:
    """Run all `layers` (of `LAYER_DTYPE`) on new frames, and return the last layer's outputs.

    This is one kernel because, for a live block, one call per layer costs more than the arithmetic.
    All arrays are flat, and `taps` count pairs of int16. For each layer, `histories` holds the
    `history_lengths` input frames that the next call reads again. Both are updated in place.
    """
    shortcut = frames
    for layer_index in range(len(layers)):
        layer = layers[layer_index]
        if layer.starts_shortcut:
            shortcut = frames
        frame_size = layer.input_bands * layer.input_channels
        padded_size = (layer.input_bands + 2 * layer.band_padding) * layer.input_channels
        history = histories[layer.history_start :]
        history_length = history_lengths[layer_index]
        input_count = history_length + len(frames) // frame_size
        padded = np.zeros(input_count * padded_size, np.int16)
        _copy_items(history[: history_length * padded_size], padded)
        for i in range(input_count - history_length):
            offset = (history_length + i) * padded_size + layer.band_padding * layer.input_channels
            frame = frames[i * frame_size : (i + 1) * frame_size]
            _quantize_into(frame, ACTIVATION_SCALE, padded[offset:])
        output_count = (input_count - layer.past_frames) // layer.time_stride
        consumed_count = output_count * layer.time_stride
        history_lengths[layer_index] = input_count - consumed_count
        _copy_items(padded[consumed_count * padded_size :], history)

        starts = np.empty(output_count * layer.output_bands, np.int64)
        for i in range(output_count):
            frame_offset = i * layer.time_stride * padded_size
            for band in range(layer.output_bands):
                offset = frame_offset + band * layer.band_stride * layer.input_channels
                starts[i * layer.output_bands + band] = offset // 2
        frames = multiply_panels(
            padded.view(np.int32),
            starts,
            taps[layer.tap_start : layer.tap_start + layer.tap_count],
            panels[layer.panel_start :],
            gains[layer.channel_start :],
            biases[layer.channel_start :],
            layer.output_channels,
            0.0 if layer.is_rectified else -np.inf,
        )
        if layer.ends_shortcut:
            for i in range(min(len(frames), len(shortcut))):
                frames[i] += shortcut[i]
    return frames
