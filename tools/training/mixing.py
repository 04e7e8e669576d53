"""Batched simulation of rooms and recorders, and the encoders' input features, in torch.

Signals are (n_scenes, n_samples). A filter is a product of spectra. A change of speed is a change
of FFT length, so all the signals of one call share their speed.
"""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from tools.training.clip_bank import DEVICE, HOP_SAMPLES, RATE_HZ

WINDOW_SAMPLES = 400
FFT_BLOCK_SAMPLES = 4096
FFT_BLOCKS = 30  # a source of N blocks plays at N / 30 times its speed
FFT_SAMPLES = FFT_BLOCKS * FFT_BLOCK_SAMPLES
SCENE_FRAMES = 640  # the rest of the FFT length takes up the reverberation
SCENE_SAMPLES = SCENE_FRAMES * HOP_SAMPLES
_NATS_PER_DB = math.log(10) / 10
_CURVE_HZ = torch.linspace(0, RATE_HZ / 2, 961, device=DEVICE).clamp(min=4)
_CURVE_BASIS = torch.stack(
    [torch.cos(torch.log1p(_CURVE_HZ / 250) / 3.5 * math.pi * k) / k**0.7 for k in range(1, 9)]
)


def draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=DEVICE).uniform_(low, high)


def draw_log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return draw_uniform(math.log(low), math.log(high), *shape).exp()


def draw_flags(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE) < probability


def draw_gains(low_db: float, high_db: float, count: int) -> Tensor:
    """Return amplitudes (count, 1), most often midway between the two levels."""
    return 10 ** (draw_uniform(low_db, high_db, count, 2).mean(dim=1, keepdim=True) / 20)


def draw_equalizers(count: int, strength_db: float) -> Tensor:
    """Return smooth random frequency responses, (count, n_points)."""
    decibels = torch.randn(count, len(_CURVE_BASIS), device=DEVICE) @ _CURVE_BASIS
    return 10 ** (decibels * draw_uniform(0, strength_db / 20, count, 1))


def draw_low_passes(count: int, probability: float, low_hz: float, high_hz: float) -> Tensor:
    ratios = _CURVE_HZ / draw_log_uniform(low_hz, high_hz, count, 1)
    slopes = ratios ** draw_uniform(2, 6, count, 1)
    return (1 + slopes * draw_flags(probability, count, 1)).rsqrt()


def draw_recorders(count: int) -> Tensor:
    """Return the responses of microphones and codecs, of which a sixth end at 4 kHz."""
    bass_cut = (draw_log_uniform(40, 500, count, 1) / _CURVE_HZ) ** 4 * draw_flags(0.4, count, 1)
    cutoff_hz = torch.where(draw_flags(0.2, count, 1), draw_uniform(3400, 4000, count, 1), 9000)
    cutoff_hz = cutoff_hz.where(draw_flags(0.85, count, 1), draw_uniform(5000, 7800, count, 1))
    passband = torch.sigmoid((cutoff_hz - _CURVE_HZ) / draw_uniform(20, 120, count, 1))
    return draw_equalizers(count, 3) * (1 + bass_cut).rsqrt() * passband


def apply_filters(sources: Tensor, responses: Tensor, rooms: Tensor | None = None) -> Tensor:
    """Resample `sources` to FFT_SAMPLES, filter them, and return the first SCENE_SAMPLES."""
    bin_count = FFT_SAMPLES // 2 + 1
    spectra = torch.fft.rfft(sources)
    spectra = functional.pad(spectra, (0, bin_count - spectra.shape[1]))
    spectra = spectra * functional.interpolate(responses[:, None], bin_count, mode="linear")[:, 0]
    if rooms is not None:
        spectra = spectra * rooms
    return torch.fft.irfft(spectra)[:, :SCENE_SAMPLES]


def compute_powers(signals: Tensor, frame_count: int = SCENE_FRAMES) -> Tensor:
    """Return the mean power of `frame_count` equal parts of each signal."""
    powers = signals.square().unfold(1, 32, 32).mean(dim=2)  # adaptive pooling alone is slow
    return functional.adaptive_avg_pool1d(powers[:, None], frame_count)[:, 0]


def normalize_power(signals: Tensor) -> Tensor:
    """Scale each signal so that its loudest 40 ms have a power of 1."""
    return signals * (compute_powers(signals, SCENE_FRAMES // 4).amax(1, True) + 1e-12).rsqrt()


def apply_converters(signals: Tensor) -> Tensor:
    """Clip some signals, set a random level, and quantize to 16 bits, 8 bits or mu-law."""
    count = len(signals)
    signals = signals / (signals.abs().amax(1, True) + 1e-9)
    drives = torch.where(draw_flags(0.15, count, 1), draw_log_uniform(1, 8, count, 1), 1)
    levels = draw_log_uniform(0.02, 1, count, 1)
    signals = (signals * drives).clamp(-1, 1) * levels
    companded = (torch.log1p(255 * signals.abs()) * (127 / math.log(256))).round()
    mu_law = signals.sign() * torch.expm1(companded * (math.log(256) / 127)) / 255
    coarse_steps = levels * draw_log_uniform(1 / 256, 1 / 48, count, 1)
    steps = torch.where(draw_flags(0.1, count, 1), coarse_steps, 2.0**-15)
    return torch.where(draw_flags(0.12, count, 1), mu_law, (signals / steps).round() * steps)


def compute_spectra(signals: Tensor, window: Tensor) -> Tensor:
    """Return the power spectra (n_scenes, n_frames, 257) of frames that start every 10 ms."""
    padded = functional.pad(signals, (0, WINDOW_SAMPLES - HOP_SAMPLES))
    spectra = torch.fft.rfft(padded.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES) * window, 512)
    return spectra.real.square() + spectra.imag.square()


class Acoustics:
    """The front end's mel filters, and a set of random impulse responses."""

    def __init__(self, bank_directory: Path) -> None:
        self._mel_filters = load_file(bank_directory / "frontend.safetensors", DEVICE)["filters"]
        self._window = torch.hamming_window(WINDOW_SAMPLES, periodic=False, device=DEVICE)
        self._rooms = torch.fft.rfft(functional.normalize(_draw_responses(500)), FFT_SAMPLES)

    def draw_rooms(self, count: int, probability: float) -> Tensor:
        rooms = self._rooms[torch.randint(len(self._rooms), (count,), device=DEVICE)]
        return rooms.where(draw_flags(probability, count, 1), 1)

    def compute_log_mel(self, signals: Tensor) -> Tensor:
        """Return the front end's log mel bands, (n_scenes, n_frames, 40)."""
        emphasized = signals - 0.97 * functional.pad(signals, (1, -1))
        bands = compute_spectra(emphasized, self._window) @ self._mel_filters / 512
        return bands.clamp(min=1e-16).log()


def _draw_responses(count: int) -> Tensor:
    """Return one-second responses: a direct path, decaying noise and, for some, outdoor echoes."""
    times_s = torch.arange(RATE_HZ, device=DEVICE) / RATE_HZ
    noise = torch.fft.rfft(torch.randn(count, RATE_HZ, device=DEVICE))
    tilt = (1 + torch.arange(noise.shape[1], device=DEVICE) / 500) ** draw_uniform(-1, 0, count, 1)
    tails = torch.fft.irfft(noise * tilt) * 1e-3 ** (times_s / draw_uniform(0.15, 1.3, count, 1))
    responses = functional.normalize(tails) * draw_log_uniform(0.15, 2, count, 1)
    echoes = draw_uniform(0.05, 0.4, count, 3) * draw_flags(0.3, count, 1)
    responses.scatter_add_(1, torch.randint(400, 7000, (count, 3), device=DEVICE), echoes)
    responses[:, 0] = 1
    return responses


def apply_gain_control(log_mel: Tensor) -> Tensor:
    """Compress a fifth of the scenes, as a camera's automatic gain control does."""
    levels = log_mel.logsumexp(dim=2)
    levels = levels.maximum(levels.amax(1, True) - 9)
    held = functional.max_pool1d(functional.pad(levels[:, None], (28, 2), "replicate"), 31, 1)
    ratios = draw_uniform(0.1, 0.6, len(levels), 1) * draw_flags(0.2, len(levels), 1)
    return log_mel - (ratios * (held[:, 0] - levels.amax(1, True)))[..., None]


def track_peaks(levels: Tensor) -> Tensor:
    """Return the running maximum of log powers (n_scenes, n_frames), which falls 6 dB a second."""
    decay = torch.arange(levels.shape[1], device=DEVICE) * (0.06 * _NATS_PER_DB)
    return (levels + decay).cummax(dim=1).values - decay


def compute_relative_levels(log_mel: Tensor) -> Tensor:
    """Return (n_scenes, n_frames, 40, 2), equal to the product's `RelativeLevels`."""
    range_nats = 60 * _NATS_PER_DB
    peaks = track_peaks(log_mel.amax(dim=2).clamp(min=math.log(1e-11)))[..., None]
    floors = (peaks - range_nats).clamp(min=math.log(1e-11))
    bands = log_mel.maximum(floors)
    background = log_mel[:, 0]
    contrasts = []
    for band, floor in zip(bands.unbind(1), floors.unbind(1), strict=True):
        background = background.maximum(floor)
        contrasts.append(band - background)
        background = background + functional.leaky_relu(contrasts[-1], 10) / 300
    channels = bands - peaks + range_nats / 2, torch.stack(contrasts, dim=1)
    return torch.stack(channels, dim=3) * (4 / range_nats)
