"""Train the keyword encoder. Needs the train extra, espeak-ng, and whisper-base from the hub."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from streamspot.keywords.encoder import ENCODER_FILE, FEATURE_COUNT
from streamspot.nn.network import Layer
from tools.training.clip_bank import DEVICE
from tools.training.export import save_network, to_network
from tools.training.optimization import (
    Batch,
    Encoder,
    create_parser,
    generate_batches,
    make_residual_pairs,
    train_model,
)
from tools.training.speech_bank import SpeechBank

LAYERS = (
    Layer(16, size=(4, 4), stride=(2, 2), band_padding=1),
    Layer(32, size=(4, 3), stride=(2, 2), band_padding=1),
    Layer(32, size=(3, 3), band_padding=1, residual=True),
    Layer(128, size=(1, 10)),
    *make_residual_pairs(128, 192, (1, 1, 2, 1, 2, 1, 1)),
    Layer(2 * FEATURE_COUNT, size=(1, 1), rectified=False),  # two frames for each step
)
_CONTRASTED_FRAMES = 768
_GROUP_SIZE = 400


class KeywordStudent(nn.Module):
    """Each frame must point where its teacher's does, and nearer to it than to any other's."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder(LAYERS)

    def forward(self, batch: Batch) -> list[Tensor]:
        frames = normalize(self.encoder(batch["levels"].float()).float().reshape(-1, FEATURE_COUNT))
        targets = batch["targets"].float().flatten(0, 1)
        is_speech = targets[:, -1] == 0
        # Silence is easy and frequent, and must not outweigh the frames that are hard to recognize.
        weights = torch.where(is_speech, 1.0, 0.3)
        similarity = ((frames * targets).sum(dim=1) * weights).sum() / weights.sum()
        chosen = (torch.rand_like(weights) * is_speech).topk(_CONTRASTED_FRAMES).indices
        logits = (frames[chosen] @ targets[chosen].T).float() / 0.1
        contrast = cross_entropy(logits, torch.arange(len(chosen), device=DEVICE))
        return [4 * (1 - similarity), contrast / 4]


def main() -> None:
    arguments = create_parser(__doc__, minutes=110).parse_args()
    bank = SpeechBank()
    rng = np.random.default_rng()

    def make_group() -> Batch:
        scenes = zip(*(bank.scene(rng) for _ in range(_GROUP_SIZE)), strict=True)
        levels, targets = (torch.from_numpy(np.stack(part)).half().to(DEVICE) for part in scenes)
        return {"levels": levels, "targets": targets}

    student = KeywordStudent()
    batches = generate_batches(make_group, batch_size=32, uses=2)
    train_model(student, batches, arguments.checkpoint, arguments.minutes)
    network = to_network(student.encoder)
    levels = next(batches)["levels"][:1].float().cpu()
    expected = student.encoder(levels)[0].detach().numpy()
    save_network(network, ENCODER_FILE, levels[0].numpy(), expected)


if __name__ == "__main__":
    main()
