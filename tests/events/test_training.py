import dataclasses

import numpy as np
import pytest
from support import DOG, PAPER, detect, generate_beeps, get_labels, mix_scene, write_wav

from streamspot import EventModel, Spotter, demo, load_settings, train
from streamspot.events.training import find_training_warnings
from streamspot.util.errors import ExampleError

ESC10_LABELS = ("chainsaw", "clock_tick", "rooster", "sneezing")


@pytest.fixture(scope="module")
def ten_clip_model(corpus):
    clips = {
        label: corpus.list_paths("esc10", label.lower(), "train")[::3][:10]
        for label in ("rooster", "Dog")
    }
    return train(clips, keep_shipped=True)


@pytest.mark.parametrize(
    ("config", "min_accuracy"), [(None, 0.8), (PAPER, 0.6)], ids=["default", "paper"]
)
def test_saved_and_loaded_model_classifies_real_clips(tmp_path, corpus, config, min_accuracy):
    clips = {label: corpus.list_paths("esc10", label, "train")[::2] for label in ESC10_LABELS}
    settings = load_settings(config).training if config else None
    train(clips, settings).save(tmp_path / "model")
    model = EventModel.load(tmp_path / "model")
    is_correct = [
        model.classify(corpus.read_audio(path))[0] == label
        for label in ESC10_LABELS
        for path in corpus.list_paths("esc10", label)
    ]
    assert np.mean(is_correct) >= min_accuracy
    assert model.classify(np.zeros(0, np.float32))[0] in ESC10_LABELS


def test_model_from_directory_detects_its_label_and_recognizes_background(tmp_path):
    (tmp_path / "пищит").mkdir()
    (tmp_path / "Background").mkdir()
    for index in range(4):
        write_wav(tmp_path / "пищит" / f"{index}.wav", generate_beeps(2900 + 60 * index) / 2)
        write_wav(tmp_path / "Background" / f"{index}.wav", demo.generate_takes()[index % 3] / 2)
    model = train(tmp_path)
    scene = mix_scene(12, (2, demo.generate_takes()[0]), (7, generate_beeps(3000)))
    (hit,) = detect(Spotter(model=model), scene)
    assert hit.label == "пищит"
    assert hit.start == pytest.approx(7, abs=0.1)
    assert model.classify(generate_beeps(3000))[0] == "пищит"
    assert model.classify(demo.generate_takes()[1])[0] == "background"


def test_train_rejects_missing_empty_or_silent_directory(tmp_path):
    with pytest.raises(ExampleError, match="no such directory"):
        train(tmp_path / "missing")
    (tmp_path / "a").mkdir()
    write_wav(tmp_path / "a" / "1.wav", generate_beeps(1000))
    (tmp_path / "b").mkdir()
    with pytest.raises(ExampleError, match="'b' has no clips"):
        train(tmp_path)
    write_wav(tmp_path / "b" / "mute.wav", np.zeros(16_000))
    with pytest.raises(ExampleError, match=r"mute\.wav is silent"):
        train(tmp_path)


def test_ten_clips_without_background_give_usable_detector(corpus, ten_clip_model):
    spotter = Spotter(model=ten_clip_model)

    def count_detections(paths):
        scenes = (mix_scene(9, (2, corpus.read_audio(path)[:80_000])) for path in paths)
        return sum("rooster" in get_labels(detect(spotter, scene)) for scene in scenes)

    assert count_detections(corpus.list_paths("esc10", "rooster")) >= 6
    assert (
        count_detections(corpus.list_paths("speech")[::20] + corpus.list_paths("urban")[::15]) <= 1
    )


def test_cross_validation_counts_each_clip_once(ten_clip_model):
    clip_counts = [
        (counts.label, counts.found + counts.missed) for counts in ten_clip_model.figures
    ]
    assert clip_counts == [("Dog", 10), ("rooster", 10)]
    assert all(counts.f_measure > 0.7 for counts in ten_clip_model.figures)


def test_dissimilar_clips_get_advice_and_similar_clips_none(corpus, ten_clip_model):
    labels = ("cat", "rain", "chainsaw", "door_wood_knock", "church_bells")
    model = train({"mixed": [corpus.list_paths("esc50", label)[0] for label in labels]})
    assert "only" in next(find_training_warnings(model))
    assert "Add clips" in next(find_training_warnings(model))
    assert model.figures[0].hours > 1  # false alarms are counted in the bundled background too
    assert [w for w in find_training_warnings(ten_clip_model) if "Add clips" in w] == []


def test_bundled_labels_are_detected_beside_trained_labels(tmp_path, corpus, ten_clip_model):
    ten_clip_model.save(tmp_path / "model")
    spotter = Spotter(model=EventModel.load(tmp_path / "model"))
    scene = mix_scene(18, (1, corpus.read_audio(DOG)[:40_000])) + np.pad(
        demo.generate_scene(), (96_000, 0)
    )
    assert get_labels(detect(spotter, scene)) == ["Dog", "siren"]


def test_sound_in_site_background_is_not_reported(tmp_path):
    clips = [
        write_wav(tmp_path / f"{index}.wav", generate_beeps(1500 + 20 * index) / 2)
        for index in range(4)
    ]
    site_beeps = generate_beeps(1100)
    site_scene = mix_scene(30, (2, site_beeps), (12, site_beeps), (22, site_beeps))
    model = train({"oven": clips}, background=write_wav(tmp_path / "site.wav", site_scene))
    (hit,) = detect(Spotter(model=model), mix_scene(12, (2, site_beeps), (7, generate_beeps(1530))))
    assert hit.start == pytest.approx(7, abs=0.1)


def test_bundled_models_have_expected_labels_and_settings():
    paper_settings = load_settings(PAPER)
    paper_model = EventModel.load(paper_settings.model)
    expected = ("baby_cry", "bang", "car_horn", "dog", "glass_break", "knock", "siren")
    assert paper_model.labels == expected
    assert set(EventModel.load().default_labels) == {*expected, "scream", "smoke_alarm"}
    assert paper_model.latent.settings == paper_settings.training
    assert paper_model.latent.space.is_stopword.sum() == 100


def test_margin_offsets_do_not_affect_choice_among_labels(tmp_path, corpus):
    model = EventModel.load()
    model = model.select_labels(model.default_labels)
    offsets = 5 * (np.array(model.labels) == "dog")
    dataclasses.replace(
        model,
        has_background=False,
        classifier=model.classifier.shift_margins(-offsets),
        margin_offsets=tuple(offsets.tolist()),
    ).save(tmp_path / "model")
    assert EventModel.load(tmp_path / "model").classify(corpus.read_audio(DOG))[0] == "dog"
