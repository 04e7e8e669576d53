import numpy as np
from hypothesis import given
from support import seeds, split_blocks, split_fractions

from streamspot.nn.network import Layer, Network, StreamingNetwork


def convolve_naively(frames, layer, weight, bias):
    time_taps, band_taps = layer.size
    time_stride, band_stride = layer.stride
    padding = layer.band_padding
    padded = np.pad(frames, ((layer.past_frames, 0), (padding, padding), (0, 0)))
    rows = []
    for start in range(0, len(frames) - time_stride + 1, time_stride):
        window = padded[start :: layer.dilation][:time_taps]
        bands = range(0, padded.shape[1] - band_taps + 1, band_stride)
        rows.append([np.tensordot(window[:, band : band + band_taps], weight, 3) for band in bands])
    outputs = bias + np.array(rows)
    if layer.rectified:
        outputs = np.maximum(outputs, 0)
    return outputs + frames if layer.residual else outputs


@given(seeds, split_fractions)
def test_streaming_network_equals_naive_convolution_for_any_split(seed, fractions):
    rng = np.random.default_rng(seed)
    layers = (
        Layer(6, (4, 3), stride=(2, 2), band_padding=1),
        Layer(6, (3, 3), dilation=2, band_padding=1, residual=True),
        Layer(5, (1, 4), rectified=False),
    )
    shapes = [(4, 3, 2, 6), (3, 3, 6, 6), (1, 4, 6, 5)]
    weights = [rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]
    biases = [rng.normal(size=shape[-1]).astype(np.float32) for shape in shapes]
    frames = rng.normal(size=(41, 8, 2)).astype(np.float32)
    expected = frames
    for layer, weight, bias in zip(layers, weights, biases, strict=True):
        expected = convolve_naively(expected, layer, weight, bias)
    network = Network(layers, weights, biases)
    stream = StreamingNetwork(network, bands=8)
    actual = np.concatenate([stream.push(block) for block in split_blocks(frames, fractions)])
    np.testing.assert_allclose(actual, expected[:, 0], atol=0.01)
    np.testing.assert_array_equal(actual, StreamingNetwork(network, bands=8).push(frames))


def test_residual_shortcut_can_span_two_layers():
    rng = np.random.default_rng(0)
    layers = Layer(8, (3, 1), dilation=2), Layer(2, (1, 1), residual=True, span=2, rectified=False)
    weights = [rng.normal(size=shape).astype(np.float32) for shape in ((3, 1, 2, 8), (1, 1, 8, 2))]
    biases = [np.zeros(size, np.float32) for size in (8, 2)]
    frames = rng.normal(size=(20, 1, 2)).astype(np.float32)
    hidden = convolve_naively(frames, layers[0], weights[0], biases[0])
    actual = StreamingNetwork(Network(layers, weights, biases), bands=1).push(frames)
    np.testing.assert_allclose(actual, (frames + hidden @ weights[1][0, 0])[:, 0], atol=0.03)
