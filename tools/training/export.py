"""Converts a trained encoder to the product's `Network`, and checks the result."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from streamspot.nn.network import NETWORK_FORMAT, Network, StreamingNetwork
from tools.training.optimization import Encoder

_MAX_RELATIVE_ERROR = 0.01


@torch.no_grad()
def to_network(encoder: Encoder) -> Network:
    """Fold each batch normalization into its convolution."""
    encoder.cpu().eval()
    fused = [nn.utils.fuse_conv_bn_eval(block.convolution, block.norm) for block in encoder]
    weights = [np.ascontiguousarray(part.weight.permute(3, 2, 1, 0).numpy()) for part in fused]
    return Network(encoder.layers, weights, [part.bias.numpy() for part in fused])


def save_network(network: Network, path: Path, levels: np.ndarray, expected: np.ndarray) -> None:
    """Write `network`. Then exit with an error unless the file gives `expected` for `levels`."""
    NETWORK_FORMAT.save(path, network.layers, network.to_arrays())
    stream = StreamingNetwork(Network.from_arrays(*NETWORK_FORMAT.load(path)), bands=40)
    error = (stream.push(levels) - expected).std() / expected.std()
    if not error < _MAX_RELATIVE_ERROR:
        raise SystemExit(
            f"{path} was written, but its outputs differ from torch's by {error:.1%}, "
            f"and the limit is {_MAX_RELATIVE_ERROR:.0%}"
        )
