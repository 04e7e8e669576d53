"""Open every sample in `tests/stored`, unmodified, as a user's files are opened after an upgrade.

Never regenerate or edit a sample: add a new one for a new format. All audio is synthetic.

`journal-1-outbox.sqlite3` has undelivered messages for two outputs. The other files at the top
level predate the first release. `release-0.1.0` was written by that release, with its bundled
encoders:

- `journal.sqlite3`, `choices.json` and `clips`: the data directory of a monitor with the streams
  "gate" and "Hof ü", which was killed during a siren. Only one clip was kept.
- `keywords`: "marina" has the verifier, one example, and a wrong take from a false alarm verdict.
  "Hilfe ü" has no verifier, and the first two takes of the typed text "help me".
- `beeps.model.safetensors`: `train --keep-shipped` on beeps near 3 kHz, with the default encoder,
  `codebooks = 4`, `words = 32` and `rank = 16`.
- `index.sqlite3`: the index of one recording, which `restore_indexed_recording` recreates.

That release writes the sample in `corrections` byte for byte, so there is no second one.
"""

import os
from datetime import UTC, datetime

import httpx2
import pytest
from sites import Site, open_writer
from support import ROOT, generate_beeps, mix_scene

import streamspot

STORED_DIRECTORY = ROOT / "tests" / "stored"
RELEASE = "release-0.1.0"
CLIP_HIT_ID = "1c73013d592a4f818b750ebe5abc5e10"
# 9.5 s long, with "marina" at 2 s and a siren from 4 s to 8 s.
CLIP = f"{RELEASE}/clips/{CLIP_HIT_ID}.wav"
CORRECTION = "corrections/1799337682254402181-0793036c.correction.safetensors"
SPOKEN_KEYWORD = f"{RELEASE}/keywords/marina-8d3e0bf6.keyword.safetensors"
TYPED_KEYWORD = f"{RELEASE}/keywords/Hilfe_ü-99f72c6b.keyword.safetensors"

tested_samples = set()


def uses_samples(*names):
    """Record that the decorated test opens these files, relative to `tests/stored`."""
    tested_samples.update(names)
    return lambda test: test


def copy_sample(name, directory, target_name=None):
    directory.mkdir(parents=True, exist_ok=True)
    source = STORED_DIRECTORY / name
    return source.copy(directory / (target_name or source.name))


def restore_indexed_recording(directory):
    """Recreate the recording of the released index, with the same name, content and mtime."""
    path = copy_sample(CLIP, directory, "2027-01-04 10.00.00.wav")
    os.utime(path, (1_800_000_000, 1_800_000_000))
    return path


def detect_hits(samples, keywords=(), model=None):
    spotter = streamspot.Spotter(keywords, model=model, loud_noise=False)
    hits = spotter.push(samples) + spotter.flush()
    return [hit for hit in hits if not hit.ongoing]


def detect_labels(samples, keywords=(), model=None):
    return [hit.label for hit in detect_hits(samples, keywords, model)]


def get_near_miss_scores(data_directory):
    return streamspot.Journal(data_directory).list_near_miss_scores(streamspot.Filter())


def get_thresholds(site):
    """Return each label's thresholds by stream. A stream is absent if the label is off in it."""
    response = httpx2.get(f"{site.url}/api/labels", trust_env=False, timeout=60)
    return {label["name"]: label["thresholds"] for label in response.json()}


@pytest.fixture(scope="module")
def clip_samples():
    return streamspot.read_audio(STORED_DIRECTORY / CLIP)


@pytest.fixture(scope="module")
def released_site(tmp_path_factory):
    """Run a monitor on a copy of the released data directory."""
    directory = tmp_path_factory.mktemp("site")
    copy_sample(TYPED_KEYWORD, directory / "keywords")
    retention = "[journal]\ndays = 36500\n[clips]\ndays = 36500"
    with Site(directory, directory / "keywords", ("gate", "Hof ü"), retention) as site:
        copy_sample(f"{RELEASE}/journal.sqlite3", site.data_directory)
        copy_sample(f"{RELEASE}/choices.json", site.data_directory)
        copy_sample(CLIP, site.data_directory / "clips")
        site.start()
        site.wait_for_message(lambda message: message.kind == "status")
        yield site


def test_every_sample_has_a_test():
    paths = (path for path in STORED_DIRECTORY.rglob("*") if path.is_file())
    assert {path.relative_to(STORED_DIRECTORY).as_posix() for path in paths} == tested_samples


@uses_samples("format-1.keyword.safetensors")
def test_keyword_from_earlier_encoder_is_detected(tmp_path, clip_samples):
    path = copy_sample("format-1.keyword.safetensors", tmp_path)
    (keyword,) = streamspot.KeywordFolder(tmp_path)
    assert detect_labels(clip_samples, [keyword]) == ["marina", "siren"]
    assert path.read_bytes() == (STORED_DIRECTORY / path.name).read_bytes()


@uses_samples(SPOKEN_KEYWORD)
@pytest.mark.usefixtures("verifier")
def test_released_keyword_accepts_its_word_and_rejects_its_wrong_take(tmp_path, clip_samples):
    copy_sample(SPOKEN_KEYWORD, tmp_path)
    keyword = streamspot.KeywordFolder(tmp_path).load("marina")
    example, wrong_take = keyword.takes
    assert (example.role, example.origin) == ("example", "marina.wav")
    assert (example.start_s, example.end_s) == pytest.approx((0.3, 1.14))
    assert wrong_take.role == "wrong"
    assert wrong_take.origin == "hit 8640ad45e8f5485ea21fc29a755a9072 on Hof ü"

    hit, _ = detect_hits(clip_samples, [keyword])
    assert hit.label == "marina"
    assert hit.start == pytest.approx(2, abs=0.2)
    assert set(hit.evidence) == {"dtw_cost", "misclassification", "svm_margin", "verifier_dtw_cost"}
    assert "marina" not in detect_labels(wrong_take.samples, [keyword])


@uses_samples(TYPED_KEYWORD)
def test_released_typed_keyword_is_detected(tmp_path):
    copy_sample(TYPED_KEYWORD, tmp_path)
    keyword = streamspot.KeywordFolder(tmp_path).load("Hilfe ü")
    assert [(take.role, take.origin) for take in keyword.takes] == [
        ("typed", "'help me' said by en-us+m1"),
        ("typed", "'help me' said by en-us+f1"),
    ]
    samples = mix_scene(5, (2, keyword.takes[0].samples))
    assert detect_labels(samples, [keyword]) == ["Hilfe ü"]


@uses_samples("format-1.model.safetensors")
def test_model_without_encoder_detects_its_label(tmp_path):
    model = streamspot.EventModel.load(copy_sample("format-1.model.safetensors", tmp_path))
    assert detect_labels(mix_scene(6, (3, generate_beeps(3000))), model=model) == ["beeps"]


@uses_samples(f"{RELEASE}/beeps.model.safetensors")
def test_released_model_detects_its_label_and_bundled_labels(tmp_path, clip_samples):
    model = streamspot.EventModel.load(copy_sample(f"{RELEASE}/beeps.model.safetensors", tmp_path))
    assert "beeps" in detect_labels(mix_scene(6, (3, generate_beeps(3000))), model=model)
    assert detect_labels(clip_samples, model=model) == ["siren"]
    (counts,) = model.figures
    assert (counts.label, counts.precision, counts.recall) == ("beeps", 1, 1)


@uses_samples(CORRECTION)
def test_correction_suppresses_its_event(tmp_path):
    copy_sample(CORRECTION, tmp_path / "corrections")
    (correction,) = streamspot.CorrectionFolder(tmp_path)
    assert (correction.label, correction.origin) == ("siren", "a made-up siren")
    assert (correction.start_s, correction.end_s) == (2, 5)
    assert detect_labels(correction.samples) == ["siren"]
    model = streamspot.EventModel.load().corrected([correction])
    assert detect_labels(correction.samples, model=model) == []


@uses_samples("journal-1.sqlite3")
def test_early_journal_is_read(tmp_path):
    copy_sample("journal-1.sqlite3", tmp_path, "journal.sqlite3")
    keyword, event = streamspot.Journal(tmp_path).entries(streamspot.Filter())
    assert (keyword.hit.label, keyword.verdict) == ("help", "confirmed")
    assert keyword.hit.evidence == {"dtw_cost": 0.21}
    assert keyword.hit.time == datetime(2027, 1, 4, 22, 16, 18, 420_000, UTC)
    assert (event.hit.stream, event.hit.end, event.verdict) == ("Hof ü", 70, None)
    assert get_near_miss_scores(tmp_path) == [0.3]


@uses_samples(f"{RELEASE}/journal.sqlite3")
def test_released_journal_is_read(tmp_path):
    copy_sample(f"{RELEASE}/journal.sqlite3", tmp_path)
    journal = streamspot.Journal(tmp_path)
    entries = list(journal.entries(streamspot.Filter()))
    assert [
        (entry.hit.seq, entry.hit.stream, entry.hit.label, entry.hit.ongoing, entry.verdict)
        for entry in entries
    ] == [
        (1, "gate", "marina", False, "confirmed"),
        (3, "gate", "siren", False, "acknowledged"),
        (4, "Hof ü", "marina", False, "false_alarm"),
        (6, "Hof ü", "loud_noise", False, None),
        (7, "gate", "siren", True, None),
        (9, "gate", "loud_noise", False, None),
    ]
    hit = entries[0].hit
    assert (hit.score, hit.start, hit.end, hit.peak) == (0.9995, 4.1, 4.9, 4.5)
    assert hit.time == datetime(2027, 1, 8, 15, 34, 15, 866_000, UTC)
    assert hit.evidence["verifier_dtw_cost"] == 0.2001
    (entry,) = journal.entries(streamspot.Filter(streams=["Hof ü"], labels=["marina"]))
    assert entry == entries[2]
    assert get_near_miss_scores(tmp_path) == [0.272, 0.9869]


@uses_samples("journal-1-outbox.sqlite3")
def test_outbox_is_resumed(tmp_path):
    copy_sample("journal-1-outbox.sqlite3", tmp_path, "journal.sqlite3")
    with open_writer(tmp_path) as writer:
        webhook_cursor = writer.outbox.open_cursor("webhook guards")
        records = webhook_cursor.read_page()
        mqtt_state = writer.outbox.open_cursor("MQTT").state
    assert [(record.message.kind, record.message.seq, record.is_update) for record in records] == [
        ("event", 1, False),
        ("event", 2, True),
        ("status", 2, False),
    ]
    assert webhook_cursor.state.dropped_count == 1
    assert (mqtt_state.position, mqtt_state.output_state) == (3, b'["streamspot/status/gate"]')


def test_monitor_resumes_released_journal_and_ends_its_ongoing_event(released_site):
    hits = []
    with streamspot.Subscriber(released_site.endpoint, after=0) as subscriber:
        for _ in range(100):
            message = subscriber.receive(30)
            assert message, "no message within 30 s"
            if message.kind != "status":
                hits.append(message)
            if len(hits) == 10:
                break
    assert [hit.seq for hit in hits] == list(range(1, 11))
    onset = hits[6]
    end = hits[9]
    assert (onset.ongoing, end.ongoing) == (True, False)
    assert end.id == onset.id


@uses_samples(CLIP)
def test_console_serves_released_clip(released_site, clip_samples):
    url = f"{released_site.url}/api/hits/{CLIP_HIT_ID}/clip.wav"
    response = httpx2.get(url, trust_env=False, timeout=60)
    assert response.content == (STORED_DIRECTORY / CLIP).read_bytes()
    assert len(clip_samples) == 152_000


@uses_samples(f"{RELEASE}/choices.json")
def test_released_choices_override_configuration(released_site):
    thresholds = get_thresholds(released_site)
    assert thresholds["siren"] == {"gate": 0.5, "Hof ü": 1.0}
    assert thresholds["dog"] == {"Hof ü": 0.5}
    assert thresholds["Hilfe ü"] == {"gate": 0.7}


@uses_samples("choices-1.json")
def test_early_choices_override_configuration(tmp_path):
    (tmp_path / "keywords").mkdir()
    with Site(tmp_path, tmp_path / "keywords") as site:
        copy_sample("choices-1.json", site.data_directory, "choices.json")
        site.start()
        site.wait_for_message(lambda message: message.kind == "status")
        thresholds = get_thresholds(site)
    assert thresholds["siren"] == {"gate": 0.8}
    assert thresholds["dog"] == {}


@uses_samples("index-1.sqlite3")
def test_index_from_earlier_encoder_opens_and_requires_reindexing(tmp_path):
    query = f"{STORED_DIRECTORY / CLIP}@5-7"
    with (
        streamspot.ArchiveIndex(copy_sample("index-1.sqlite3", tmp_path)) as index,
        pytest.raises(streamspot.StreamspotError, match=r"encoder.*2026-01-04 10\.00\.00\.wav"),
    ):
        streamspot.search_sound(index, query)


@uses_samples(f"{RELEASE}/index.sqlite3")
def test_released_index_is_searched(tmp_path):
    recording_path = restore_indexed_recording(tmp_path / "recordings")
    copy_sample("format-1.keyword.safetensors", tmp_path / "keywords")
    (keyword,) = streamspot.KeywordFolder(tmp_path / "keywords")
    with streamspot.ArchiveIndex(copy_sample(f"{RELEASE}/index.sqlite3", tmp_path)) as index:
        ((recording, word_hit),) = streamspot.search_word(index, keyword)
        (_, sound_hit), *_ = streamspot.search_sound(index, f"{recording_path}@5-7")
    assert recording.path.name == recording_path.name
    assert recording.problem is None
    # These fields have defaults, so a renamed field would be dropped without an error.
    assert recording.size == recording_path.stat().st_size
    assert recording.modified_ns == recording_path.stat().st_mtime_ns
    assert (recording.duration_s, recording.seekable) == (9.5, True)
    assert word_hit.start == pytest.approx(2, abs=0.2)
    assert word_hit.time.replace(microsecond=0) == datetime(2027, 1, 4, 10, 0, 2, tzinfo=UTC)
    assert 4 < sound_hit.peak < 8
    assert sound_hit.score > 0.8
