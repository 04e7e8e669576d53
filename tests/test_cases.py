"""Small recordings as recorders really write them, from ../shared/cases."""

import csv

import pytest
from support import run_command

from streamspot import Archive, KeywordFolder, Settings, enroll, scan_archive

FILE_NAMES = [
    "bursty-timestamps.mkv", "second-track.mkv", "changed-pid.ts", "stereo-call.ogg", "hole.ts",
    "hole.mp3", "one-nan.wav", "call.ulaw", "late-audio.mp4",
]  # fmt: skip
LOST_S = {"hole.ts": 3, "hole.mp3": 3}


@pytest.fixture(scope="module")
def settings(tmp_path_factory, corpus):
    directory = tmp_path_factory.mktemp("keywords")
    takes = corpus.list_paths("wake", "computer")[:5]
    KeywordFolder(directory).save(enroll("computer", takes, verifier=False))
    return Settings(keywords=directory)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_each_case_has_its_expected_hits_and_errors(shared, settings, caplog, name):
    with (shared / "cases" / "expected.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["path"] == name)
    ((recording, hits),) = scan_archive(Archive(shared / "cases" / name, settings))
    hits = [hit for hit in hits if hit.label == row["label"]]
    if name == "hole.ts":  # the word at 7.4 s is at the edge of the hole, and may be lost
        hits = [hit for hit in hits if not 7 < hit.start < 8]
    expected_starts_s = [float(text) for text in row["starts_s"].split()]
    assert [hit.start for hit in hits] == pytest.approx(expected_starts_s, abs=0.2)
    assert recording.lost_s == pytest.approx(LOST_S.get(name, 0), abs=0.1)
    assert bool(recording.problem) == (name in LOST_S)
    assert ("NaN" in caplog.text) == (name == "one-nan.wav")
    assert {hit.track for hit in hits} <= {2 if name == "second-track.mkv" else None}
    assert {hit.channel for hit in hits} <= {2 if name == "stereo-call.ogg" else None}


def test_scan_shows_the_track_and_the_channel_and_can_select_a_track(shared, settings):
    paths = [shared / "cases" / name for name in ("second-track.mkv", "stereo-call.ogg")]
    arguments = "scan", *paths, "--keywords", settings.keywords, "--jobs", 1
    result = run_command(*arguments, "--format", "csv", encoding="utf-8-sig")
    rows = [row for row in csv.DictReader(result.stdout.splitlines()) if row["kind"] == "keyword"]
    assert [(row["track"], row["channel"]) for row in rows] == [("2", ""), *[("", "2")] * 4]
    table = run_command(*arguments, "--track", 1).stdout
    assert table.count("computer") == table.count("stereo-call.ogg (channel 2)") == 4
