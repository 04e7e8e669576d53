"""Random mixtures of sounds, each with its alert labels and the teacher's outputs."""

import random
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tools.training import mixing
from tools.training.clip_bank import DEVICE, RATE_HZ, ClipBank, Metadata, read_shards
from tools.training.mixing import (
    FFT_BLOCK_SAMPLES,
    FFT_BLOCKS,
    SCENE_FRAMES,
    SCENE_SAMPLES,
    draw_flags,
    draw_gains,
    draw_uniform,
)
from tools.training.optimization import Batch
from tools.training.yamnet import POOLED_CLASSES, Yamnet, pool_logits

COLUMNS = tuple(POOLED_CLASSES)  # speech, and then the alerts
STRIDE_FRAMES = 8
OUTPUT_COUNT = SCENE_FRAMES // STRIDE_FRAMES
UNKNOWN = -1  # a target that the loss ignores
CLASS_COUNT = 50  # ESC-50's labels
_PATCHES_PER_SCENE = 10
_HOLD_OUTPUTS = 7  # an alert's target stays on for 0.56 s after its sound
_SPEED_BLOCKS = (24, 25, 27, 28, 28, 30, 30, 30, 30, 32, 32, 35, 36)
# Such a speed may change what a sound is, so only the teacher labels it.
_EXTREME_SPEED_BLOCKS = (16, 18, 20, 21, 42, 45, 48, 54)
# The relative frequency of each pool of clips in the foreground.
_POOL_WEIGHTS = {
    "baby_cry": 2,
    "bang": 9,
    "car_horn": 2.5,
    "dog": 4.5,
    "glass_break": 2.5,
    "knock": 2,
    "scream": 4.5,
    "siren": 2.5,
    "two_tone": 2,
    "smoke_alarm": 0.3,
    "speech": 7,
    "esc50": 25,
    "other": 32,
    "synthetic": 9,
}


class SoundScenes:
    def __init__(self, bank_directory: Path) -> None:
        self._bank = ClipBank(read_shards(bank_directory.glob("sounds-*.zip")))
        self._acoustics = mixing.Acoustics(bank_directory)
        self._teacher = Yamnet(bank_directory)
        clips = self._bank.metadata
        targets = [[_get_target(clip, column) for column in COLUMNS] for clip in clips]
        self._targets = torch.tensor(targets, device=DEVICE)
        self._classes = torch.tensor([clip["class"] for clip in clips], device=DEVICE)
        self._foreground_odds = self._weigh_foregrounds()
        is_steady = torch.tensor([clip["steady"] for clip in clips], device=DEVICE)
        self._background_odds = is_steady * _weigh_groups(clips, "group")
        is_short = self._bank.lengths < RATE_HZ
        self._grain_odds = ((self._targets == 0).all(dim=1) & is_short).float()
        self._impulse_trains = _draw_impulse_trains(256)

    @torch.no_grad()
    def make_group(self, *, with_teacher: bool = True) -> Batch:
        """Return enough scenes to amortize the sequential part of the features."""
        part_count, part_size = (8, 192) if DEVICE == "cuda" else (32, 5)
        parts = [self._make_scenes(part_size, with_teacher) for _ in range(part_count)]
        group = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        group["levels"] = mixing.compute_relative_levels(group.pop("log_mel")).half()
        return group

    def _make_scenes(self, count: int, with_teacher: bool) -> Batch:
        recorders = mixing.draw_recorders(count)
        mix, is_ambiguous = self._draw_background(recorders)
        has_foreground = draw_flags(0.88, count, 1)
        layers = [
            self._draw_foreground(recorders, has_foreground & draw_flags(probability, count, 1))
            for probability in (1, 0.75, 0.5)[: random.choice((2, 2, 3))]
        ]
        mix = sum((layer["signal"] for layer in layers), mix)
        alerts, classes = _label_outputs(layers, mixing.compute_powers(mix, OUTPUT_COUNT))
        mix = mixing.apply_converters(mix)
        scenes = {
            "log_mel": mixing.apply_gain_control(self._acoustics.compute_log_mel(mix)),
            "alerts": alerts.masked_fill(is_ambiguous[:, None] & (alerts == 0), UNKNOWN).char(),
            "classes": classes,
        }
        return scenes | self._run_teacher(mix, alerts) if with_teacher else scenes

    def _run_teacher(self, mix: Tensor, alerts: Tensor) -> Batch:
        count = len(mix)
        # One patch ends in each equal part of the scene.
        span = OUTPUT_COUNT // _PATCHES_PER_SCENE
        positions = torch.randint(span, (count, _PATCHES_PER_SCENE), device=DEVICE)
        positions = (positions + torch.arange(0, OUTPUT_COUNT, span, device=DEVICE)).clamp(min=1)
        logits, embeddings = self._teacher.classify(mix, (positions + 1) * STRIDE_FRAMES)
        pooled_logits = pool_logits(logits)
        # The teacher takes a two-tone siren for music, so the label overrides it.
        column = COLUMNS.index("siren")
        is_siren = alerts[..., column].gather(1, positions) == 1
        sirens = pooled_logits[..., column]
        pooled_logits[..., column] = sirens.where(~is_siren, sirens.clamp(min=0))
        return {
            "positions": positions,
            "logits": logits.half(),
            "pooled_logits": pooled_logits.half(),
            "embeddings": embeddings.half(),
        }

    def _draw_background(self, recorders: Tensor) -> tuple[Tensor, Tensor]:
        """Return the backgrounds, and the columns (n_scenes, n_columns) that they may contain."""
        count = len(recorders)
        mix, is_ambiguous = self._draw_ambience(recorders)
        if random.random() < 0.35:
            # An abrupt change of background, or its start after silence, is no alert.
            second, is_second_ambiguous = self._draw_ambience(recorders)
            is_ambiguous |= is_second_ambiguous
            second = second * draw_gains(-25, 10, count) * draw_flags(0.7, count, 1)
            switch = draw_uniform(-0.3, 1, count, 1) * SCENE_SAMPLES
            is_before_switch = torch.arange(SCENE_SAMPLES, device=DEVICE) < switch
            mix = torch.where(is_before_switch, second, mix + second * draw_flags(0.5, count, 1))
        if random.random() < 0.18:
            # A short sound that repeats without end makes rain, crackle, steps or a machine.
            grains = torch.multinomial(self._grain_odds, count, True)
            whole_clips = torch.tensor([0, 0, RATE_HZ]).expand(count, -1)
            sample_count = random.choice(_SPEED_BLOCKS) * FFT_BLOCK_SAMPLES
            sources = self._bank.place_segments(grains, whole_clips, sample_count)
            trains = torch.randint(len(self._impulse_trains), (count,), device=DEVICE)
            texture = mixing.apply_filters(sources, recorders, self._impulse_trains[trains])
            mix = mix + mixing.normalize_power(texture) * draw_gains(-10, 25, count)
        gains = draw_gains(-48, 0, count) * draw_flags(0.9, count, 1)
        return mixing.normalize_power(mix) * gains, is_ambiguous

    def _draw_ambience(self, recorders: Tensor) -> tuple[Tensor, Tensor]:
        clips = torch.multinomial(self._background_odds, len(recorders), True)
        sample_count = random.choice((*_SPEED_BLOCKS, 20, 21, 42, 45)) * FFT_BLOCK_SAMPLES
        responses = recorders * mixing.draw_equalizers(len(recorders), 6)
        signals = mixing.apply_filters(self._bank.loop_clips(clips, sample_count), responses)
        return mixing.normalize_power(signals), self._targets[clips] != 0

    def _draw_foreground(self, recorders: Tensor, is_present: Tensor) -> Batch:
        count = len(recorders)
        is_extreme = random.random() < 0.12
        blocks = random.choice(_EXTREME_SPEED_BLOCKS if is_extreme else _SPEED_BLOCKS)
        scene_samples = round(SCENE_SAMPLES * blocks / FFT_BLOCKS)
        clips = torch.multinomial(self._foreground_odds, count, True)
        lengths = self._bank.lengths[clips, None]
        targets = self._targets[clips]
        classes = self._classes[clips]
        is_bang = targets[:, COLUMNS.index("bang"), None] == 1
        # Clips start at their onset, so a scene that starts with one has no lead-in.
        starts = draw_uniform(0, 0.85 * scene_samples, count, 1).long()
        starts = starts.where(draw_flags(0.85, count, 1), draw_uniform(0, 300, count, 1).long())
        skipped = (draw_uniform(0, 1, count, 1) * (lengths - RATE_HZ).clamp(min=0)).long()
        skipped = skipped * (draw_flags(0.5, count, 1) & ~is_bang)
        kept = draw_uniform(0.3 * RATE_HZ, 3 * RATE_HZ, count, 1).long()
        kept = kept.where(draw_flags(0.25, count, 1), lengths).minimum(scene_samples - starts)
        segments = torch.cat((starts, skipped, kept), dim=1)
        dry = self._bank.place_segments(clips, segments, blocks * FFT_BLOCK_SAMPLES)
        # A faster decay, as in an open field.
        is_damped = draw_uniform(0, 1, count) < torch.where(is_bang[:, 0], 0.25, 0.04)
        for index in is_damped.nonzero()[:, 0].tolist():
            tail = dry[index, starts[index, 0] + 800 :]
            decay_samples = mixing.draw_log_uniform(0.06, 0.6, 1) * RATE_HZ
            tail *= (-torch.arange(len(tail), device=DEVICE) / decay_samples).clamp(min=-20).exp()
        dry_powers = mixing.compute_powers(dry[:, :scene_samples]) * is_present
        responses = mixing.draw_equalizers(count, 6) * mixing.draw_low_passes(count, 0.3, 900, 6000)
        rooms = self._acoustics.draw_rooms(count, 0.4)
        wet = mixing.normalize_power(mixing.apply_filters(dry, recorders * responses, rooms))
        gains = dry_powers.amax(1, True).clamp(max=1).sqrt() * draw_gains(-14, 0, count)
        if is_extreme:
            targets = torch.where((targets != 0).any(dim=1, keepdim=True), UNKNOWN, targets)
            classes = torch.full_like(classes, UNKNOWN)
        return {
            "signal": wet * gains,
            "dry_powers": dry_powers,
            "targets": targets,
            "classes": classes,
        }

    def _weigh_foregrounds(self) -> Tensor:
        clips = self._bank.metadata
        durations_s = (self._bank.lengths / RATE_HZ).clamp(0.5, 4)
        is_alert = (self._targets[:, 1:] == 1).any(dim=1)
        odds = _weigh_groups(clips, "group") * _weigh_groups(clips, "label") ** 0.6
        odds = odds * torch.where(is_alert, 3, durations_s.sqrt())
        for pool, weight in _POOL_WEIGHTS.items():
            in_pool = torch.tensor([clip["pool"] == pool for clip in clips], device=DEVICE)
            odds = odds.where(~in_pool, odds * weight / odds[in_pool].sum().clamp(min=1e-9))
        return odds


def _get_target(clip: Metadata, column: str) -> int:
    if column == clip["label"]:
        return 1
    return UNKNOWN if column in clip["ambiguous"] else 0


def _label_outputs(layers: list[Batch], mix_powers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the alert targets (n_scenes, n_outputs, n_columns) and the dominant class."""
    count = len(mix_powers)
    is_on = torch.zeros(count, OUTPUT_COUNT, len(COLUMNS), dtype=torch.bool, device=DEVICE)
    is_unknown = is_on.clone()
    classes = torch.full((count, OUTPUT_COUNT), UNKNOWN, device=DEVICE)
    for layer in layers:
        dry = layer["dry_powers"]
        powers = mixing.compute_powers(layer["signal"], OUTPUT_COUNT)
        is_dominant = powers > 0.4 * mix_powers
        is_loud = _pool_outputs(dry > 0.04) & is_dominant
        is_struck = _pool_outputs((dry > 0.04) & (dry > -8 * _hold(-dry, 9)))
        is_active = is_loud[..., None].repeat(1, 1, len(COLUMNS))
        is_active[..., COLUMNS.index("bang")] = is_struck & is_dominant
        is_active[..., 0] = _pool_outputs(dry > 0.01) & (powers > 0.15 * mix_powers)
        # The first output has too little of the sound to decide.
        delayed = functional.pad(is_active.mT.float(), (1, -1))
        is_held = _hold(delayed.flatten(0, 1), _HOLD_OUTPUTS).unflatten(0, (count, -1)).mT > 0
        is_held[..., 0] = _hold(delayed[:, 0], 3) > 0
        is_near = _hold(_pool_outputs(dry > 1e-3).float(), 14) > 0
        is_on |= is_held & (layer["targets"][:, None] == 1)
        is_unknown |= is_near[..., None] & (layer["targets"][:, None] != 0)
        has_class = functional.pad(_hold(is_loud.float(), 4), (1, -1)) > 0
        classes = torch.where(has_class, layer["classes"][:, None], classes)
    return torch.where(is_on, 1, torch.where(is_unknown, UNKNOWN, 0)), classes


def _weigh_groups(clips: list[Metadata], key: str) -> Tensor:
    """Give clips that share their value of `key` less weight than as many different ones."""
    sizes = Counter(clip[key] for clip in clips)
    return torch.tensor([sizes[clip[key]] ** -0.5 for clip in clips], device=DEVICE)


def _hold(values: Tensor, length: int) -> Tensor:
    """Return the maximum of each value and the `length` - 1 before it."""
    return functional.max_pool1d(functional.pad(values, (length - 1, 0))[:, None], length, 1)[:, 0]


def _pool_outputs(flags: Tensor) -> Tensor:
    return flags.unflatten(1, (OUTPUT_COUNT, STRIDE_FRAMES)).any(dim=2)


def _draw_impulse_trains(count: int) -> Tensor:
    """Return the spectra of regular and of random trains, with 1.5 to 80 impulses a second."""
    intervals = RATE_HZ / mixing.draw_log_uniform(1.5, 80, count, 1)
    is_regular = draw_flags(0.35, count, 1)
    jitter = torch.where(
        is_regular, draw_uniform(0.96, 1.04, count, 800), -draw_uniform(1e-4, 1, count, 800).log()
    )
    positions = (intervals * jitter).cumsum(dim=1).long()
    amplitudes = (torch.randn(count, 800, device=DEVICE) * torch.where(is_regular, 0.2, 0.9)).exp()
    trains = torch.zeros(count, mixing.FFT_SAMPLES + 1, device=DEVICE)
    trains.scatter_add_(1, positions.clamp(max=mixing.FFT_SAMPLES), amplitudes)
    return torch.fft.rfft(trains[:, :-1])
