"""Fits the weights of a `streamspot.nn.network.Network` with torch."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from streamspot.nn.network import Layer
from tools.training.clip_bank import DEVICE

type Batch = dict[str, Tensor]

_IS_GPU = DEVICE == "cuda"
_LEARNING_RATE = 2.5e-3
_WARM_UP_STEPS = 100
_REPORT_INTERVAL_S = 60


class ConvolutionBlock(nn.Module):
    def __init__(self, layer: Layer, input_channels: int) -> None:
        super().__init__()
        self.layer = layer
        # Time is the last axis: along the other one, torch's CPU gradients are much slower.
        self.convolution = nn.Conv2d(
            input_channels,
            layer.channels,
            layer.size[::-1],
            layer.stride[::-1],
            padding=(layer.band_padding, 0),
            dilation=(1, layer.dilation),
            bias=False,
        )
        self.norm = nn.BatchNorm2d(layer.channels, momentum=0.02)
        if layer.residual:  # so that a deep network starts as a shallow one
            nn.init.constant_(self.norm.weight, 0.3)

    def convolve(self, frames: Tensor) -> Tensor:
        if self.layer.past_frames:
            frames = functional.pad(frames, (self.layer.past_frames, 0))
        return self.convolution(frames)

    def forward(self, frames: Tensor) -> Tensor:
        outputs = self.norm(self.convolve(frames))
        return outputs.relu() if self.layer.rectified else outputs


def make_residual_pairs(channels: int, inner: int, dilations: tuple[int, ...]) -> list[Layer]:
    layers = []
    for dilation in dilations:
        layers.append(Layer(inner, size=(3, 1), dilation=dilation))
        layers.append(Layer(channels, size=(1, 1), residual=True, span=2, rectified=False))
    return layers


class Encoder(nn.Sequential):
    def __init__(self, layers: tuple[Layer, ...]) -> None:
        inputs = [2, *(layer.channels for layer in layers[:-1])]
        super().__init__(*map(ConvolutionBlock, layers, inputs, strict=True))
        self.layers = layers

    def forward(self, levels: Tensor) -> Tensor:
        """Take (n_scenes, n_frames, n_bands, 2); return (n_scenes, n_outputs, n_channels)."""
        activations = [levels.transpose(1, 2).contiguous().permute(0, 3, 1, 2)]
        for block in self:
            outputs = block(activations[-1])
            if block.layer.residual:
                outputs = outputs + activations[-block.layer.span]
            activations.append(outputs)
        return activations[-1][:, :, 0].mT

    @torch.no_grad()
    def load_leading_layers(self, arrays: dict[str, Tensor], levels: Tensor) -> None:
        """Start from an exported network, as far as its layers have the same shapes.

        Each batch normalization is set so that it changes nothing on `levels`.
        """
        hooks = []
        for index, block in enumerate(self):
            weight = arrays[f"weight.{index}"].permute(3, 2, 1, 0).float()
            if weight.shape != block.convolution.weight.shape:
                break
            # The optimizer's step size assumes weights of about their initial size.
            scale = block.convolution.weight.std() / weight.std()
            block.convolution.weight.copy_(weight * scale)
            bias = arrays[f"bias.{index}"].float()

            def calibrate(block: ConvolutionBlock, inputs: tuple, scale=scale, bias=bias) -> None:  # noqa: ANN001
                deviation, mean = torch.std_mean(block.convolve(inputs[0]) / scale, dim=(0, 2, 3))
                block.norm.weight.copy_(deviation)
                block.norm.bias.copy_(mean + bias)

            hooks.append(block.register_forward_pre_hook(calibrate))
        self(levels)
        for hook in hooks:
            hook.remove()


def generate_batches(
    make_group: Callable[[], Batch], *, batch_size: int, uses: int
) -> Iterator[Batch]:
    """Yield random batches. Scenes are slow to make, so each is drawn about `uses` times."""
    group = make_group()
    group_size = len(next(iter(group.values())))
    capacity = 32 * group_size
    pool = {name: part.new_empty(capacity, *part.shape[1:]) for name, part in group.items()}
    scene_count = 0
    for step in itertools.count():
        while scene_count < 3 * group_size + step * batch_size / uses:
            for name, part in group.items():
                pool[name][scene_count % capacity :][:group_size] = part
            scene_count += group_size
            group = make_group()
        indices = torch.randint(min(scene_count, capacity), (batch_size,), device=DEVICE)
        yield {name: part[indices] for name, part in pool.items()}


def create_parser(description: str, *, minutes: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkpoint", type=Path, help="a run resumes from this file if it exists")
    parser.add_argument("--minutes", type=float, default=minutes, help="for the whole schedule")
    return parser


def load_checkpoint(model: nn.Module, path: Path) -> float:
    """Load the weights, and return the fraction of the schedule that they have completed."""
    model.load_state_dict(load_file(path))
    with safe_open(path, "pt") as file:
        return float(file.metadata()["progress"])


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Approximate the nearest orthogonal matrix by Muon's Newton-Schulz iteration.

    torch's own Muon computes in bfloat16, which most CPUs emulate very slowly.
    """
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    result = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = result @ result.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.addmm(result, polynomial, result, beta=3.4445)
    return result


def train_model(
    model: nn.Module, batches: Iterator[Batch], checkpoint: Path, minutes: float
) -> None:
    """Minimize the sum of `model(batch)`, with Muon for the convolutions and AdamW for the rest.

    The learning rate follows the elapsed time. A finished checkpoint starts a new schedule.
    """
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if _IS_GPU else "highest")
    torch.set_flush_denormal(True)
    initial_progress = load_checkpoint(model, checkpoint) % 1 if checkpoint.exists() else 0
    model.to(DEVICE, memory_format=torch.channels_last)
    kernels = [weights for weights in model.parameters() if weights.ndim == 4]
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    adam = torch.optim.AdamW([w for w in model.parameters() if w.ndim < 4], weight_decay=0.02)
    get_time = time.monotonic if _IS_GPU else time.process_time  # a CPU may be shared
    start_time = get_time()
    next_report_s = 10.0
    average_losses = 0.0
    for step, batch in enumerate(batches, 1):
        elapsed_s = get_time() - start_time
        progress = min(initial_progress + elapsed_s / (60 * minutes), 1)
        rate = _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1, 1.25 * (1 - progress))
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=_IS_GPU):
            losses = torch.stack(model(batch))
        losses.sum().backward()
        adam.param_groups[0]["lr"] = rate
        adam.step()
        with torch.no_grad():
            for kernel, momentum in zip(kernels, momenta, strict=True):
                momentum.lerp_(kernel.grad, 0.08)
                direction = _orthogonalize(kernel.grad.lerp(momentum, 0.92).flatten(1))
                kernel.mul_(1 - 0.1 * rate)
                kernel.sub_(
                    direction.reshape(kernel.shape), alpha=0.2 * rate * max(direction.shape) ** 0.5
                )
        average_losses += (losses.detach() - average_losses) / min(step, 100)
        if elapsed_s >= next_report_s or progress == 1:
            next_report_s = elapsed_s + _REPORT_INTERVAL_S
            rounded = [round(loss, 3) for loss in average_losses.tolist()]
            print(f"{elapsed_s:.0f} s, step {step}, {progress:.0%}: {rounded}", flush=True)
            weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
            save_file(weights, checkpoint, {"progress": str(progress)})
        if progress == 1:
            return
