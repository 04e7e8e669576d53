import numpy as np
import pytest
from support import (
    DOG,
    assert_refused,
    detect,
    get_labels,
    mix_scene,
    parse_json_lines,
    run_command,
    write_wav,
)

from streamspot import Correction, Spotter, demo, scan
from streamspot.audio import synthesis


def test_correction_suppresses_its_sound_but_not_others_of_its_label(tmp_path, corpus):
    sound = corpus.read_audio(DOG)[:40_000]
    hits = scan(write_wav(tmp_path / "a.wav", mix_scene(9, (5, sound))), Spotter(loud_noise=False))
    original = Spotter()
    corrections = [Correction.of(hit.label, hit) for hit in hits]
    corrected = Spotter(model=original.models.event_model.corrected(corrections))
    hum = synthesis.generate_hum(9, np.random.default_rng(0))
    recurrence = mix_scene(9, (2.07, sound)) / 3 + hum / 1000
    assert get_labels(detect(original, recurrence)) == ["dog"]
    assert detect(corrected, recurrence) == []

    other_paths = corpus.list_paths("urban", "dog_bark")[:20]
    scenes = [mix_scene(7, (1, corpus.read_audio(path)[:64_000])) for path in other_paths]
    original_count, corrected_count = (
        sum("dog" in get_labels(detect(spotter, scene)) for scene in scenes)
        for spotter in (original, corrected)
    )
    assert corrected_count >= original_count - 1 > 10  # the worst case: the correction is a dog


@pytest.mark.parametrize("label", ["siren", "loud_noise"])
def test_events_command_adds_lists_and_undoes_correction(tmp_path, label):
    scene = write_wav(tmp_path / "a.wav", mix_scene(12, (6, demo.generate_scene()[96_000:160_000])))
    config = tmp_path / "site.toml"
    config.write_text('data = "data"')

    def run_with_config(*arguments):
        return run_command(*arguments, "--config", config)

    def scan_labels():
        hits = parse_json_lines(run_with_config("scan", scene, "--format", "jsonl"))
        return {hit["label"] for hit in hits}

    assert run_with_config("events", "wrong", label.upper(), f"{scene}@6-10").returncode == 0
    assert scan_labels() == {"siren", "loud_noise"} - {label}
    assert f"1  not {label}  {scene}@6" in run_with_config("events").stdout
    assert run_with_config("events", "undo").returncode == 0
    assert scan_labels() == {"siren", "loud_noise"}
    assert_refused(run_with_config("events", "undo"), "has 0 corrections")
    assert_refused(run_with_config("events", "wrong", "yeti", scene), "no event label 'yeti'")
