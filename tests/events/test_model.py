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

from streamspot import Correction, EventModel, Spotter, evaluate, read_audio, scan
from streamspot.settings import StreamSettings
from streamspot.stream_config import LabelKey

REQUIRED_LABELS = (
    "speech shout music alarm car_alarm doorbell cough laughter footsteps engine chainsaw cat "
    "running_water"
)


@pytest.fixture(scope="module")
def speech_then_dog(corpus):
    speech = corpus.read_audio(corpus.list_paths("speech")[0])[:48_000]
    return mix_scene(12, (1, speech), (7, corpus.read_audio(DOG)[:40_000]))


def test_bundled_model_offers_over_100_optional_labels_with_metrics():
    model = EventModel.load()
    assert len(model.optional_labels) >= 100
    assert set(REQUIRED_LABELS.split()) <= model.optional_labels
    assert [counts.label for counts in model.figures] == list(model.labels)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(None, ["dog"]), ("Speech", ["speech"]), (["default", "speech"], ["speech", "dog"])],
)
def test_optional_label_is_detected_only_when_named(speech_then_dog, labels, expected):
    assert get_labels(detect(Spotter(labels=labels), speech_then_dog)) == expected


def test_threshold_for_an_optional_label_enables_it():
    settings = StreamSettings(thresholds={"cat": 0.7})
    thresholds = Spotter().models.resolve_stream_config("", settings).thresholds
    assert thresholds[LabelKey("event", "cat")] == 0.7
    assert LabelKey("event", "dog") in thresholds
    assert LabelKey("event", "music") not in thresholds


def test_commands_list_and_detect_optional_labels(tmp_path, speech_then_dog):
    path = write_wav(tmp_path / "a.wav", speech_then_dog)
    hits = parse_json_lines(run_command("scan", path, "--label", "speech", "--format", "jsonl"))
    assert [hit["label"] for hit in hits] == ["speech"]
    assert_refused(run_command("scan", path, "--label", "speach"), "'speach'", "are speech,")
    default_line, *rows = run_command("events").stdout.splitlines()
    assert "dog" in default_line
    assert "speech" not in default_line
    assert any(row.split()[:2] == ["speech", "off"] and "model-labeled" in row for row in rows)


def test_evaluate_enables_the_optional_labels_of_its_clips(corpus):
    report = evaluate({"speech": corpus.list_paths("speech")[:2]})
    assert [(counts.label, counts.found) for counts in report.tallies] == [("speech", 2)]


def test_correction_suppresses_an_optional_label(tmp_path, speech_then_dog):
    path = write_wav(tmp_path / "a.wav", speech_then_dog)
    (hit,) = scan(path, Spotter(labels=["speech"]))
    model = EventModel.load().corrected([Correction.of("speech", hit)])
    assert list(scan(path, Spotter(model=model, labels=["speech"]))) == []


def test_bang_on_the_first_sample_is_detected(shared):
    hits = detect(Spotter(), read_audio(shared / "cases" / "starts-on-bang.flac"))
    assert [(hit.label, round(hit.start, 1)) for hit in hits] == [("bang", 0)]


def test_score_of_a_bang_does_not_depend_on_its_phase(shared):
    shot = read_audio(shared / "cases" / "starts-on-bang.flac")
    spotter = Spotter(labels=["bang"], threshold=0.05)
    scores = [
        max(hit.score for hit in detect(spotter, mix_scene(8, (2 + shift_s, shot))))
        for shift_s in np.arange(8) * 0.02
    ]
    assert min(scores) >= 0.5
    assert np.ptp(scores) < 0.15


def test_second_bang_is_reported_under_its_own_label(shared):
    shot = read_audio(shared / "cases" / "starts-on-bang.flac")
    scene = mix_scene(30, *((start_s, shot) for start_s in (2, 9, 16, 23)))
    starts = [hit.start for hit in detect(Spotter(labels=["bang"]), scene)]
    assert starts == pytest.approx([2, 9, 16, 23], abs=0.1)
