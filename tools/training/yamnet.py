"""Google's YAMNet in torch, as the sound encoder's teacher."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from tools.training.clip_bank import DEVICE, HOP_SAMPLES
from tools.training.mixing import SCENE_FRAMES, WINDOW_SAMPLES, compute_spectra, track_peaks

CLASS_COUNT = 521
EMBEDDING_SIZE = 1024
PATCH_FRAMES = 96
# For speech and each alert, the classes of which the highest logit counts.
POOLED_CLASSES = {
    "speech": [0],
    "baby_cry": [19, 20],
    "bang": [*range(420, 429), 430, 460],
    "car_horn": [302, 303, 312],
    "dog": [69, 70, 71, 73, 117],
    "glass_break": [435, 437],
    "knock": [353],
    "scream": [6, 9, 11],
    "siren": [316, 317, 318, 319, 390, 391],
    "smoke_alarm": [393, 394],
}
_CONVOLUTION_COUNT = 27
_STRIDED_CONVOLUTIONS = (0, 3, 7, 11, 23)
_PEAK_AMPLITUDE = 0.3
_PATCHES_PER_CALL = 2048 if DEVICE == "cuda" else 20  # a CPU is faster within its cache


class Yamnet:
    def __init__(self, bank_directory: Path) -> None:
        self._type = torch.float16 if DEVICE == "cuda" else torch.float32
        self._arrays = {}
        for name, array in load_file(bank_directory / "yamnet.safetensors", DEVICE).items():
            layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
            self._arrays[name] = array.to(self._type, memory_format=layout)
        self._window = torch.hann_window(WINDOW_SAMPLES, device=DEVICE)

    def classify(self, signals: Tensor, end_frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits and embeddings of the patches that end at `end_frames` (n, n_patches).

        YAMNet depends on the level and the student does not, so each patch is scaled to the recent
        peak, which the student's input also follows.
        """
        bands = compute_spectra(signals, self._window).sqrt() @ self._arrays["mel_filters"].float()
        amplitudes = signals.abs().unfold(1, HOP_SAMPLES, HOP_SAMPLES).amax(dim=2)
        peaks = (track_peaks(2 * (amplitudes + 1e-5).log()) / 2).exp()
        scenes = torch.arange(len(signals), device=DEVICE)[:, None, None]
        frames = end_frames[..., None] + torch.arange(-PATCH_FRAMES, 0, device=DEVICE)
        is_inside = frames >= 0
        gains = _PEAK_AMPLITUDE / peaks[scenes, frames * is_inside].amax(2, True) * is_inside
        patches = (bands[scenes, frames * is_inside] * gains[..., None] + 0.001).log()
        parts = patches.flatten(0, 1).split(_PATCHES_PER_CALL)
        embeddings = torch.cat([self._embed(part) for part in parts]).unflatten(0, end_frames.shape)
        logits = functional.linear(embeddings, self._arrays["weight"], self._arrays["bias"])
        # Digital silence gives values in the thousands, which may overflow float16.
        return logits.nan_to_num(-30).clamp(-30, 30), embeddings.nan_to_num(0).clamp(max=10)

    def classify_stream(self, samples: Tensor, hop_frames: int) -> Tensor:
        """Return the logits (n_patches, CLASS_COUNT) of patches that end every `hop_frames`."""
        step = SCENE_FRAMES // hop_frames * hop_frames
        context = 2 * PATCH_FRAMES
        padded = functional.pad(samples, (HOP_SAMPLES * context, HOP_SAMPLES * step))
        segments = padded.unfold(0, HOP_SAMPLES * (step + context), HOP_SAMPLES * step)
        end_frames = context + torch.arange(hop_frames, step + 1, hop_frames, device=DEVICE)
        logits = [
            self.classify(part.float(), end_frames.expand(len(part), -1))[0].flatten(0, 1)
            for part in segments.split(8)
        ]
        return torch.cat(logits)[: len(samples) // (HOP_SAMPLES * hop_frames)].float()

    def _embed(self, patches: Tensor) -> Tensor:
        maps = patches[:, None].to(self._type, memory_format=torch.channels_last)
        for index in range(_CONVOLUTION_COUNT):
            weight = self._arrays[f"weight.{index}"]
            is_strided = index in _STRIDED_CONVOLUTIONS
            if is_strided:
                maps = functional.pad(maps, (0, 1, 0, 1))
            maps = functional.conv2d(
                maps,
                weight,
                self._arrays[f"bias.{index}"],
                stride=2 if is_strided else 1,
                padding=0 if is_strided else weight.shape[2] // 2,
                groups=maps.shape[1] // weight.shape[1],
            ).relu_()
        return maps.mean(dim=(2, 3))


def pool_logits(logits: Tensor) -> Tensor:
    """Take (..., CLASS_COUNT); return (..., len(POOLED_CLASSES))."""
    pooled = [logits[..., classes].amax(dim=-1) for classes in POOLED_CLASSES.values()]
    return torch.stack(pooled, dim=-1)
