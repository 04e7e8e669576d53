import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from streamspot import Archive, Span
from streamspot.util.errors import SettingsError

PARIS = ZoneInfo("Europe/Paris")


def test_archive_accepts_one_path_or_any_iterable(scene_path, monkeypatch):
    monkeypatch.chdir(scene_path.parent)
    for paths in (scene_path.name, Path(scene_path.name), iter([scene_path.name])):
        archive = Archive(paths)
        for _ in range(2):
            assert [recording.name for recording in archive.list_recordings()] == [scene_path.name]


def test_list_recordings_skips_link_cycles_duplicates_and_other_files(tmp_path, scene_path):
    directory = tmp_path / "a" / "b"
    directory.mkdir(parents=True)
    scene_path.copy(directory / "audio.wav")
    links = {"here": ".", "up": "..", "top": tmp_path, "loop": "loop", "duplicate": "audio.wav"}
    for name, target in links.items():
        (directory / name).symlink_to(target)
    (directory / "device.wav").symlink_to(os.devnull)
    os.mkfifo(directory / "pipe.wav")
    for name in (".hidden.wav", "notes.txt", "photo.JPG"):
        (directory / name).write_text("not audio")
    (recording,) = Archive([directory.parent, directory]).list_recordings()
    assert recording.path.name == "audio.wav"
    assert recording.problem is None


def test_list_recordings_reports_broken_links_and_empty_directories(tmp_path, scene_path):
    (tmp_path / "broken.wav").symlink_to("missing")
    (tmp_path / "empty").mkdir()
    _, broken, empty = Archive([tmp_path, tmp_path / "empty"]).list_recordings()
    assert broken.problem.endswith("broken.wav: no such file or directory")
    assert empty.problem.endswith("contains no recordings")


@pytest.mark.parametrize(
    ("text", "expected_utc"),
    [
        ("2026-01-04 22:15", "2026-01-04 21:15"),
        ("2026-01-04", "2026-01-03 23:00"),
        ("20260104", "2026-01-03 23:00"),
        ("4 Jan 2026 10:15 pm", "2026-01-04 21:15"),
        ("25/01/2026 22:15", "2026-01-25 21:15"),
        ("2026-01-04T22:15Z", "2026-01-04 22:15"),
        ("2026-01-04 22:15 UTC+2", "2026-01-04 20:15"),
        ("2026-10-25 02:30+02:00", "2026-10-25 00:30"),
    ],
)
def test_span_parses_clock_times(text, expected_utc):
    assert Span.parse(text, None, PARIS).since == datetime.fromisoformat(f"{expected_utc}Z")


@pytest.mark.parametrize(
    ("text", "expected_s"),
    [("90", 90), (" 90s ", 90), ("83,5", 83.5), ("+1:30", 90), ("+2:00:00.5", 7200.5)],
)
def test_span_parses_offsets(text, expected_s):
    assert Span.parse(text, None, PARIS).since == expected_s


def test_span_parses_an_age():
    age = datetime.now(UTC) - Span.parse("2h", None, PARIS).since
    assert abs(age - timedelta(hours=2)) < timedelta(minutes=5)


@pytest.mark.parametrize(
    ("since", "until", "message"),
    [
        ("03/04/2026 10:00", None, "ambiguous"),
        ("2026-10-25 02:30", None, "clocks changed"),
        ("22:15", None, "ambiguous: write [+]22:15"),
        ("soon", None, "is not a valid time"),
        ("", None, "is not a valid time"),
        ("2026-01-04 22:15 XYZ", None, "is not a valid time"),
        ("2026-01-04 22:15+99:00", None, "is not a valid time"),
        ("0001-01-01 00:00", None, "is not a valid time"),
        ("+1:30", "90", "must be later"),
        ("2026-01-05", "2026-01-04", "must be later"),
    ],
)
def test_span_rejects_invalid_text(since, until, message):
    with pytest.raises(SettingsError, match=message):
        Span.parse(since, until, PARIS)


def test_span_rejects_reversed_offsets():
    with pytest.raises(SettingsError, match="must be later"):
        Span(5, 3)


def test_span_offsets_are_elapsed_seconds_across_a_daylight_saving_change():
    span = Span.parse("2026-10-25 04:00", "+5:00:00", PARIS)
    start = datetime(2026, 10, 25, 1, tzinfo=PARIS)
    assert span.to_offsets(start) == (4 * 3600, 5 * 3600)
