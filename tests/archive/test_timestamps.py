import csv
from datetime import datetime
from pathlib import Path

import pytest
from support import run_ffmpeg

from streamspot import Archive, Settings
from streamspot.archive.timestamps import infer_start_time
from streamspot.settings import override_settings
from streamspot.util.errors import SettingsError

PARIS = Settings(timezone="Europe/Paris")
NEW_YORK = Settings(timezone="America/New_York")


def parse_utc(text):
    return datetime.fromisoformat(f"{text}Z") if text else None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gate_2026-01-04_22-15-00.wav", "2026-01-04 21:15"),
        ("gate_2026-07-04_22-15-00.wav", "2026-07-04 20:15"),
        ("ch01_20260104221507.mp4", "2026-01-04 21:15:07"),
        ("NVR_ch1_main_20260104221500_20260104230000.dav", "2026-01-04 21:15"),
        ("VID_20260104_221507123.mp4", "2026-01-04 21:15:07"),
        ("PXL_20260104_221507123.mp4", "2026-01-04 22:15:07"),
        ("20260104T221500Z.flac", "2026-01-04 22:15"),
        ("2026-01-04T22:15:00+05:30.wav", "2026-01-04 16:45"),
        ("2026-01-04T22:15:00-05:00.wav", "2026-01-05 03:15"),
        ("2026-01-04T22-15-00-0500.wav", "2026-01-05 03:15"),
        ("20260104-221500-0001.wav", "2026-01-04 21:15"),
        ("Memo 2026-01-04 at 9.15.00 PM.m4a", "2026-01-04 20:15"),
        ("Memo 2026-01-04 at 12.15.00\u202fAM.m4a", "2026-01-03 23:15"),
        ("2026-01-04/22.15.00.wav", "2026-01-04 21:15"),
        ("2026/01/04/22/15.00.mp4", "2026-01-04 21:15"),
        ("2026-01-04/22/gate/15.00.mp4", "2026-01-04 22:15"),
        ("25-01-2026 22.15.wav", "2026-01-25 21:15"),
        ("01-25-2026 22.15.wav", "2026-01-25 21:15"),
        ("04-04-2026 22.15.wav", "2026-04-04 20:15"),
        ("gate-1767564900.ts", "2026-01-04 22:15"),
        ("2026-01-04.wav", None),
        ("2026-13-45_22-15-00.wav", None),
        ("take 12.wav", None),
        ("export 2026-01-04 22.15/take 12.wav", None),
    ],
)
def test_start_time_is_parsed_from_the_path(name, expected):
    assert infer_start_time(Path("/", name), {}, PARIS) == (parse_utc(expected), None)


@pytest.mark.parametrize(
    "name", ["03-04-2026 10.00.wav", "2026-10-25 02-30-00.wav", "2026-03-29 02-30-00.wav"]
)
def test_ambiguous_name_gives_a_warning_and_no_time(name):
    start, warning = infer_start_time(Path("/", name), {}, PARIS)
    assert start is None
    assert "ambiguous" in warning


@pytest.mark.parametrize(
    ("tags", "timezone", "date_order", "expected"),
    [
        ({}, "Europe/Paris", "dmy", "2026-04-03 08:00"),
        ({}, "Europe/Paris", "mdy", "2026-03-04 09:00"),
        (
            {"creation_time": "2026-03-04T09:00:00.000000Z"},
            "Europe/Paris",
            None,
            "2026-03-04 09:00",
        ),
        ({"creation_time": "2026-03-04T09:00:00.000000Z"}, None, None, "2026-03-04 09:00"),
    ],
)
def test_date_order_or_metadata_resolves_an_ambiguous_date(tags, timezone, date_order, expected):
    path = Path("/03-04-2026 10.00.wav")
    settings = Settings(timezone=timezone, date_order=date_order)
    assert infer_start_time(path, tags, settings) == (parse_utc(expected), None)


def test_name_overrides_metadata_with_a_warning():
    tags = {"creation_time": "2026-02-01T09:00:00Z"}
    start, warning = infer_start_time(Path("/2026-01-04 22.15.mp4"), tags, PARIS)
    assert start == parse_utc("2026-01-04 21:15")
    assert "2026-02-01 09:00:00 UTC" in warning


@pytest.mark.parametrize(
    ("name", "tags", "expected"),
    [
        ("a.m4a", ["creation_time=2026-05-06T07:08:09Z"], "2026-05-06 07:08:09"),
        ("a.mkv", ["creation_time=2026-05-06T07:08:09Z"], "2026-05-06 07:08:09"),
        ("a.wav", ["origination_date=2026:02:03", "origination_time=04-05-00"], "2026-02-03 03:05"),
        ("a.flac", ["date=2026-02-03 04:05:06"], "2026-02-03 03:05:06"),
        ("a.flac", ["date=2026-02-03"], None),
        ("a.mkv", ["creation_time=1970-01-01T00:00:05Z"], None),
    ],
)
def test_start_time_is_parsed_from_metadata(tmp_path, name, tags, expected):
    options = ["-write_bext", 1]
    for tag in tags:
        options += ["-metadata", tag]
    path = run_ffmpeg("-f", "lavfi", "-i", "sine=d=0.2", *options, tmp_path / name)
    archive = Archive([path], Settings(timezone="Europe/Paris"))
    (recording,) = archive.list_recordings()
    assert archive.read_metadata(recording).start == parse_utc(expected)


def test_names_of_the_shared_cases_give_their_times(shared):
    with (shared / "cases" / "clock-times.csv").open(encoding="utf-8") as file:
        expected = {row["path"]: row["start_utc"].removesuffix("Z") for row in csv.DictReader(file)}
    actual = {name: infer_start_time(Path("/", name), {}, NEW_YORK) for name in expected}
    assert len(actual) >= 10
    assert actual == {name: (parse_utc(text), None) for name, text in expected.items()}


@pytest.mark.parametrize(
    "name",
    [
        "out-2125551234-1001-20260809-170656-1786309616.1.wav",
        "q-2001-1001-20260809-170656.wav",
        "201012121234_20260809170656.wav",
        "2026/08/09/101200-1786309616_770000000.wav",
        "20260809_1012_1786309616.wav",
        "2026-08-09/1786309616.123456-a1b2c3.mp4",
        "1786309616-1786309676.ts",
        "RecM01_20260809_170656_170756_6732830_1A468F9.mp4",
        "RecM02_DST20260809_170656_170756_6D28808_1A468F9.mp4",
        "Cam1.20260809_210656Z.mp4",
        "GMT20260809-210656_Recording.m4a",
        "Call-20260809_210656UTC-Meeting Recording.mp4",
        "UTC-20260809-210656.wav",
        "door@20260809210656+0000.mp4",
        "Door 8-9-2026, 5.06.56pm EDT 1786309616.mp4",
        "Door 2026-08-10, 02.36.56 GMT+5.30.mp4",
        "Door 2026-08-10 02.51.56 (UTC+0545).mp4",
        "Door 2026-08-09, 14.06.56 GMT-7 - 2026-08-09, 14.07.56 GMT-7.mp4",
        "Swift_20260809_140656(-0700).wav",
        "Swift_20260809_140656-0700.wav",
        "20260809-170656-0400.wav",
        "2026-08-09T14:06:56-07.wav",
        "2026-08-09T14-06-56-07-00.wav",
        "2026-08-09T23-06-56+02-00.wav",
        "2026-08-09T21-06-56-123Z.webm",
        "2026-08-09T21:06:56.123456789Z.wav",
        "20260809_170656_+15551234567.wav",
        "20260809_170656_WEST.wav",
        "20260809_170656_Z1.wav",
        "20260809_050656_PM.wav",
        "2026-08-09-05-06-56-PM.wav",
        "2026-08-09 at 5.06.56 p.m..m4a",
        "2026-8-9_17-06-56.wav",
        "2026-08-09-17h06m56s.wav",
        "2026-08-09_17-06-56-123456.mp4",
        "2026-08-09-17-06-56-17-07-56.mp4",
        "2026-08-09-birdnet-RTSP_1-17:06:56.wav",
        "2026080917/06M56S_1786309616.mp4",
        "20260809/170656.mp4",
        "20260809/17/170656.mp4",
        "20260809/210656Z.mp4",
        "2026-08-09/door/17.06.56.mp4",
        "2026-08-09/door_17-06-56.mp4",
        "2025-01-01/cam_20260809_170656.mp4",
    ],
)
def test_recorder_names_give_the_same_instant(name):
    start, _ = infer_start_time(Path("/", name), {}, NEW_YORK)
    assert start == parse_utc("2026-08-09 21:06:56")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("record/20260809/17/06.mp4", "2026-08-09 21:06"),
        ("202608091706-123456-1234.mp3", "2026-08-09 21:06"),
        ("20260809T1706.mp3", "2026-08-09 21:06"),
        ("20260809_2106Z.mp3", "2026-08-09 21:06"),
        ("2026-08-09_17-06.mp3", "2026-08-09 21:06"),
        ("2026-08-09 09.00-10.00.mp3", "2026-08-09 13:00"),
        ("2026-08-09 09:00-10:00.mp3", "2026-08-09 13:00"),
        ("abc (2026-08-09 14:06 GMT-7).mp4", "2026-08-09 21:06"),
        ("2026-11-01 01.30.00 EDT.wav", "2026-11-01 05:30"),
        ("2026-11-01 01.30.00 EST.wav", "2026-11-01 06:30"),
        ("20261101-013000-1793514600.1.wav", "2026-11-01 06:30"),
        ("2026/10/12/1012.wav", None),
        ("2026/10/12/1012_770000000.wav", None),
        ("2026-08-09/123456/123456-video.mp4", None),
        ("2026-08-09/01/02.mp4", None),
        ("2026-08-09/01-02.mp4", None),
        ("2026-08/09/17/door/06.56.mp4", None),
        ("2026-08-09/17/06.56/notes.mp4", None),
        ("AUD-20260809-WA0012.opus", None),
        ("20260809_1555123456.wav", None),
        ("1555123456-1786309616.wav", None),
        ("+1555123456.wav", None),
        ("19700101_000012.wav", None),
        ("260809_170656.wav", None),
    ],
)
def test_only_a_whole_timestamp_gives_a_time(name, expected):
    assert infer_start_time(Path("/", name), {}, NEW_YORK) == (parse_utc(expected), None)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("rec_20260809_0001.wav", "--time-pattern"),
        ("2026-08-09_01_02.wav", "--time-pattern"),
        ("2026-08-09-01-17-06-56.wav", "--time-pattern"),
        ("2026-08-09_01-17.06.56.wav", "--time-pattern"),
        ("20260809-170656-1000.wav", "--time-pattern"),
        ("20260809-170656-0300.wav", "--time-pattern"),
        ("export 20260901_080000 of 20260809_170656.mp4", "--time-pattern"),
        ("2026-08-09 17.06.56 CST.wav", "--timezone"),
    ],
)
def test_digits_with_two_meanings_give_advice_and_no_time(name, advice):
    export_tags = {"creation_time": "2026-12-01T09:00:00Z"}
    start, warning = infer_start_time(Path("/", name), export_tags, NEW_YORK)
    assert start is None
    assert advice in warning


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("%Y%m%d_%H%M", "radio_20260809_1706.mp3", "2026-08-09 21:06"),
        ("%d%m%y_%H%M%S.wav", "cam1_090826_170656.WAV", "2026-08-09 21:06:56"),
        ("%Y-%m/%d/%H/*/%M.%S", "2026-08/09/17/door/06.56.mp4", "2026-08-09 21:06:56"),
        ("%b %d, %Y %I.%M %p", "Memo aug 9, 2026 5.06 pm.m4a", "2026-08-09 21:06"),
        ("%Y.%j.%H%M-%H%M", "2026.221.1706-1806.wav", "2026-08-09 21:06"),
        ("%F-*-%H-%M-%S", "2026-08-09-01-17-06-56.wav", "2026-08-09 21:06:56"),
        ("%Y%m%d-%H%M%S%z", "20260809-110656-1000.wav", "2026-08-09 21:06:56"),
        ("id%s", "id1786309616.wav", "2026-08-09 21:06:56"),
        ("%y%m%d_%H%M%S", "20260809_170656.wav", "2026-08-09 21:06:56"),
        ("%y%m%d_%H%M", "261309_1706.wav", None),
    ],
)
def test_time_pattern_reads_other_names(pattern, name, expected):
    settings = override_settings(NEW_YORK, time_pattern=pattern)
    assert infer_start_time(Path("/", name), {}, settings) == (parse_utc(expected), None)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("%H%M%S", "no year"),
        ("YYYYMMDD", "no year"),
        ("%Y%m%d", "no hour"),
        ("%Y%m%d%I%M", "without %p"),
        ("%Y%m%d%H%M%Q", "contains '%Q'"),
        ("%Y%m%d%H%M%", "use only"),
        ("*%Y*%m*%d*%H*%M", "more than 4"),
    ],
)
def test_incomplete_time_pattern_is_rejected(pattern, message):
    with pytest.raises(SettingsError, match=message):
        override_settings(Settings(), time_pattern=pattern)


@pytest.mark.parametrize(
    ("name", "comment_time"),
    [
        ("20260809_210656.WAV", "21:06:56 09/08/2026 (UTC)"),
        ("20260809_140656T.WAV", "14:06:56 09/08/2026 (UTC-7)"),
        ("20260810_023656.WAV", "02:36:56 10/08/2026 (UTC+5:30)"),
        ("20260809_183656.WAV", "18:36:56 09/08/2026 (UTC-2:30)"),
        ("20260809_170656.WAV", "21:06:56 09/08/2026 (UTC)"),
        ("20260809_210656.WAV", "14:06:56 09/08/2026 (UTC-7)"),
        ("6A78EBF0.WAV", "21:06:56 09/08/2026 (UTC)"),
    ],
)
def test_audiomoth_comment_overrides_the_configured_zone(tmp_path, name, comment_time):
    comment = f"comment=Recorded at {comment_time} by AudioMoth 24E144085F256A2A at medium gain"
    path = run_ffmpeg("-f", "lavfi", "-i", "sine=d=0.2", "-metadata", comment, tmp_path / name)
    archive = Archive([path], NEW_YORK)
    recording = archive.read_metadata(*archive.list_recordings())
    assert (recording.start, recording.warning) == (parse_utc("2026-08-09 21:06:56"), None)


def test_later_part_of_an_audiomoth_recording_keeps_the_time_in_its_name():
    tags = {"comment": "Recorded at 14:00:00 09/08/2026 (UTC-7) by AudioMoth 24E144085F256A2A"}
    start, warning = infer_start_time(Path("/20260809_141500.WAV"), tags, NEW_YORK)
    assert start == parse_utc("2026-08-09 21:15")
    assert "21:00:00 UTC" in warning


@pytest.mark.parametrize("wall_time", ["140656", "210656"])
def test_unix_time_in_the_name_resolves_an_unspecified_zone(wall_time):
    path = Path(f"/out-1001-20260809-{wall_time}-1786309616.1.wav")
    assert infer_start_time(path, {}, Settings()) == (parse_utc("2026-08-09 21:06:56"), None)
