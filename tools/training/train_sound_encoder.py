"""Train the sound encoder on YAMNet's outputs and on the alert labels."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from streamspot.nn.network import Layer
from tools.training import yamnet
from tools.training.clip_bank import DEVICE
from tools.training.optimization import (
    Batch,
    Encoder,
    create_parser,
    generate_batches,
    make_residual_pairs,
    train_model,
)
from tools.training.sound_scenes import CLASS_COUNT, COLUMNS, UNKNOWN, SoundScenes

GENERAL_FEATURES = 124
LAYERS = (
    Layer(16, size=(4, 4), stride=(2, 2), band_padding=1),
    Layer(32, size=(4, 3), stride=(2, 2), band_padding=1),
    Layer(32, size=(3, 3), band_padding=1, residual=True),
    Layer(64, size=(4, 3), stride=(2, 2), band_padding=1),
    Layer(64, size=(3, 3), dilation=2, band_padding=1, residual=True),
    Layer(128, size=(1, 5)),
    *make_residual_pairs(128, 128, (1, 2, 4, 5)),
    Layer(256, size=(1, 1)),
    *make_residual_pairs(256, 192, (1, 3)),
    Layer(2 * len(COLUMNS) + GENERAL_FEATURES, size=(1, 1), rectified=False),
)
_TEMPERATURE = 2  # so that the ranking of unlikely classes counts too


class SoundStudent(nn.Module):
    """The encoder gives two logits for each column, from the labels and from the teacher.

    The rest of a frame is a general embedding, from which linear heads predict the teacher.
    """

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder(LAYERS)
        self.teacher_head = nn.Linear(GENERAL_FEATURES, yamnet.CLASS_COUNT + yamnet.EMBEDDING_SIZE)
        self.class_head = nn.Linear(GENERAL_FEATURES, CLASS_COUNT)

    def split_frames(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the labels, the pooled logits of the teacher, and the embedding."""
        labels, pooled, general = frames.split([len(COLUMNS), len(COLUMNS), GENERAL_FEATURES], -1)
        return 2.5 * labels - 7, 4 * pooled - 11, general

    def predict_teacher(self, general: Tensor) -> tuple[Tensor, Tensor]:
        """Return the teacher's logits and the direction of its embedding."""
        outputs = self.teacher_head(general).float()
        return 3 * outputs[..., : yamnet.CLASS_COUNT] - 13, outputs[..., yamnet.CLASS_COUNT :]

    def forward(self, batch: Batch) -> list[Tensor]:
        frames = self.encoder(batch["levels"].float()).float()
        label_logits, _, general = self.split_frames(frames)
        patches = frames.gather(1, batch["positions"][..., None].expand(-1, -1, frames.shape[2]))
        _, pooled_logits, patch_general = self.split_frames(patches)
        logits, embeddings = self.predict_teacher(patch_general)
        expected = batch["embeddings"].float().sqrt()
        expected = expected - expected.mean(dim=(0, 1))
        alerts = batch["alerts"]
        # Soft targets bound the logits, which would otherwise grow on the memorized clips.
        label_losses = functional.binary_cross_entropy_with_logits(
            label_logits, alerts.clamp(min=0) * 0.97 + 0.0003, reduction="none"
        )
        class_losses = functional.cross_entropy(
            self.class_head(functional.dropout(general, 0.1)).float().flatten(0, 1),
            batch["classes"].flatten(),
            ignore_index=UNKNOWN,
            label_smoothing=0.1,
            reduction="none",
        )
        return [
            _compute_divergence(logits, batch["logits"]),
            4 * _compute_divergence(pooled_logits, batch["pooled_logits"]),
            4 * (1 - functional.cosine_similarity(embeddings, expected, dim=2).mean()),
            4 * (label_losses * (alerts != UNKNOWN)).sum(dim=2).mean(),
            4 * class_losses.mean(),
        ]


def _compute_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence of independent classes, summed over them."""
    softened = teacher_logits.float() / _TEMPERATURE
    cross_entropy, entropy = (
        functional.binary_cross_entropy_with_logits(values, softened.sigmoid(), reduction="none")
        for values in (logits / _TEMPERATURE, softened)
    )
    return (cross_entropy - entropy).sum(dim=-1).mean()


def main() -> None:
    parser = create_parser(__doc__, minutes=110)
    parser.add_argument("bank", type=Path, help="the directory that prepare_sounds wrote")
    parser.add_argument("--initial", type=Path, help="an earlier sound encoder to start from")
    arguments = parser.parse_args()
    batch_size, uses = (384, 3) if DEVICE == "cuda" else (20, 8)
    scenes = SoundScenes(arguments.bank)
    batches = generate_batches(scenes.make_group, batch_size=batch_size, uses=uses)
    student = SoundStudent().to(DEVICE)
    if arguments.initial:
        levels = torch.cat([next(batches)["levels"] for _ in range(3)]).float()
        student.encoder.load_leading_layers(load_file(arguments.initial, DEVICE), levels)
    train_model(student, batches, arguments.checkpoint, arguments.minutes)


if __name__ == "__main__":
    main()
