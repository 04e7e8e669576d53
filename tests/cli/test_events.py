import numpy as np
from support import PAPER, parse_json_lines, run_command, write_wav

from streamspot.audio import synthesis


def test_train_and_classify_work_with_the_paper_configuration(tmp_path):
    rng = np.random.default_rng(0)
    for label, slope in (("hiss", 0), ("rumble", 2)):
        (tmp_path / label).mkdir()
        for index in range(4):
            samples = synthesis.generate_noise(3, rng, slope=slope)
            write_wav(tmp_path / label / f"{index}.wav", samples)
    clip_path = write_wav(tmp_path / "clip.wav", synthesis.generate_noise(3, rng, slope=2))
    model_path = tmp_path / "model"
    assert run_command("train", tmp_path, "--output", model_path, "--config", PAPER).returncode == 0

    options = ("--model", model_path, "--config", PAPER, "--format", "jsonl")
    (prediction,) = parse_json_lines(run_command("classify", clip_path, *options))
    assert (prediction["path"], prediction["label"]) == (str(clip_path), "rumble")
    assert 0 < prediction["score"] <= 1
