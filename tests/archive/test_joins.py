import csv
import itertools
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from archives import AAC_OPTIONS, flatten_hits, mix_long_scene, scan_paths, update_index
from msgspec.structs import replace
from support import (
    assert_same_hits,
    detect_all,
    exclude_loud_noise,
    get_labels,
    run_ffmpeg,
    write_wav,
)

from streamspot import (
    Archive,
    ArchiveIndex,
    Effort,
    KeywordFolder,
    Settings,
    Span,
    Spotter,
    demo,
    enroll,
    read_audio,
    search_sound,
    search_word,
)
from streamspot.archive.joins import Joiner
from streamspot.archive.recordings import Recording, SegmentReader
from streamspot.archive.timestamps import infer_start_time
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.messages import shift_hit

START = datetime(2026, 8, 9, 17, tzinfo=UTC)


def write_segments(directory, samples, boundaries_s, name="cam_{:%Y%m%d_%H%M%S}Z.wav"):
    """Write `samples` as a recorder would, with names that are truncated to whole seconds."""
    directory.mkdir(exist_ok=True)
    return [
        write_wav(
            directory / name.format(START + timedelta(seconds=start_s)),
            samples[to_samples(start_s) : to_samples(end_s)],
        )
        for start_s, end_s in itertools.pairwise([0, *boundaries_s, len(samples) / RATE_HZ])
    ]


def to_stream_time(results, boundaries_s):
    offsets_s = [0, *boundaries_s]
    return [
        shift_hit(hit, offset_s)
        for (_, hits), offset_s in zip(results, offsets_s, strict=True)
        for hit in hits
    ]


def list_joined_names(names, duration_s=10):
    """Return the pairs of names that are joined if every file lasts `duration_s`."""
    settings = Settings(timezone="UTC")

    def read_metadata(recording):
        start, _ = infer_start_time(recording.path, {}, settings)
        assert start
        return replace(recording, start=start, duration_s=duration_s)

    recordings = [Recording(Path("/", name)) for name in names]
    joiner = Joiner(recordings, settings, read_metadata)
    return [
        (str(recording.path)[1:], str(recording.next_paths[0])[1:])
        for recording in map(joiner.load_recording, recordings)
        if recording.next_paths
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("cam_2026-08-09_17-00-00.flac", "cam_2026-08-09_17-00-11.flac"),
        ("2026-08-09/23/door/59.50.mp4", "2026-08-10/00/door/00.00.mp4"),
        ("2026/12/31/c1_20261231235950.ts", "2027/01/01/c1_20270101000000.ts"),
        ("c1_20260809170000_20260809170010.dav", "c1_20260809170010_20260809170020.dav"),
        ("20260809_170000_170010.mp4", "20260809_170010_170020.mp4"),
        ("2026-08-09_17-00-00-123456.mp4", "2026-08-09_17-00-10-234567.mp4"),
        ("door-1786309600.ts", "door-1786309610.ts"),
        ("2026Y08M09D17H/59M50S.mp4", "2026Y08M09D18H/00M00S.mp4"),
        (
            "2026-08-09/001/dav/17/17.59.50-18.00.00[R][0@0][0].mp4",
            "2026-08-09/001/dav/18/18.00.00-18.00.10[M][0@0][0].mp4",
        ),
    ],
)
def test_consecutive_files_of_one_camera_are_joined(names):
    assert list_joined_names(reversed(names)) == [names]


@pytest.mark.parametrize(
    "names",
    [
        ("cam_20260809_170000.wav", "cam_20260809_170012.wav"),
        ("cam_20260809_170000.wav", "cam_20260809_170008.wav"),
        ("cam1_20260809_170000.wav", "cam2_20260809_170010.wav"),
        ("20260809_170000_1.wav", "20260809_170010_2.wav"),
        ("gate/20260809_170000.wav", "yard/20260809_170010.wav"),
        ("2026-08-09/17/20260809_175950.wav", "2026-08-09/18/20260809_180000.wav"),
        ("2026-08-09/17/gate/00.00.mp4", "2026-08-09/17/yard/00.10.mp4"),
        ("2026-08-09/gate/17.00.00.mp4", "2026-08-09/yard/17.00.10.mp4"),
        ("1012-1786309600_770000000.wav", "1013-1786309610_770000000.wav"),
        ("1555123456_20260809_170000.wav", "1555123466_20260809_170010.wav"),
        ("20260809_170000.1.wav", "20260809_170010.2.wav"),
        ("20260809_170000.001.wav", "20260809_170000.002.wav", "20260809_170010.001.wav"),
        ("2026-08-09-birdnet-RTSP_1-17:00:00.wav", "2026-08-09-birdnet-RTSP_2-17:00:10.wav"),
        (
            "2026-08-09/001/dav/17/17.00.00-17.00.10[R][0@0][0].mp4",
            "2026-08-09/002/dav/17/17.00.10-17.00.20[R][0@0][0].mp4",
        ),
    ],
)
def test_other_cameras_pauses_and_overlaps_are_not_joined(names):
    assert list_joined_names(names) == []


def test_word_across_the_shared_segments_belongs_to_the_first_file(
    shared, corpus, verifier, tmp_path, index
):
    with (shared / "cases" / "expected.csv").open(encoding="utf-8") as file:
        (case,) = (row for row in csv.DictReader(file) if row["path"] == "segments")
    keyword = enroll(case["label"], corpus.list_paths("wake", case["label"])[:5])
    KeywordFolder(tmp_path / "keywords").save(keyword)
    directory = shared / "cases" / "segments"
    results = scan_paths([directory], Settings(tmp_path / "keywords"))
    (scan_hit,) = (hit for hit in flatten_hits(results) if hit.kind == "keyword")
    update_index(index, directory)
    ((recording, search_hit),) = search_word(index, keyword)
    for hit in (scan_hit, search_hit):
        assert hit.stream == str(min(directory.iterdir()))
        assert hit.start == pytest.approx(float(case["starts_s"]), abs=0.2)
        assert hit.end > 10
    assert search_hit.score == pytest.approx(scan_hit.score, abs=0.02)
    with SegmentReader(recording) as reader:
        samples, _ = reader.read_clip(search_hit)
    assert len(samples) / RATE_HZ == pytest.approx(search_hit.end - search_hit.start + 4, abs=0.01)


@pytest.mark.parametrize(
    "boundaries_s",
    [
        (3.3, 22, 24, 40, 60, 79.5, 80.91, 118.03, 120, 122, 150.05),  # some inside a batch
        (60.4, 110.02),  # in files that have their own batches
        (79.08, 125),  # after a file of two chunks
    ],
)
def test_segments_give_the_hits_of_one_file(
    tmp_path, index, settings, synthetic_keyword, boundaries_s
):
    samples = mix_long_scene()
    paths = write_segments(tmp_path / "cam", samples, boundaries_s)
    results = scan_paths([tmp_path / "cam"], settings)
    expected = exclude_loud_noise(detect_all(Spotter.from_settings(settings), samples))
    actual = exclude_loud_noise(to_stream_time(results, boundaries_s))
    assert_same_hits(actual, expected, score_tolerance=0.05, time_tolerance_s=0.2)
    for recording, hits in results:
        assert all(0 <= hit.start < recording.duration_s for hit in hits)
        assert all(hit.time == recording.start + timedelta(seconds=hit.start) for hit in hits)

    update_index(index, tmp_path / "cam")
    offsets_s = dict(zip(paths, [0, *boundaries_s], strict=True))
    starts_s = sorted(
        hit.start + offsets_s[recording.path]
        for recording, hit in search_word(index, synthetic_keyword)
    )
    expected_starts_s = [hit.start for hit in expected if hit.kind == "keyword"]
    assert starts_s == pytest.approx(expected_starts_s, abs=0.1)


def test_interleaved_cameras_share_batches_and_keep_the_order_of_files(
    tmp_path, settings, processed_chunks
):
    samples = demo.generate_scene()
    write_segments(tmp_path / "in", samples, [4.3, 8], "{:%Y%m%d_%H%M%S}Z_gate.wav")
    write_segments(tmp_path / "in", samples * 0, [4.3, 8], "{:%Y%m%d_%H%M%S}Z_yard.wav")
    paths = sorted((tmp_path / "in").iterdir(), reverse=True)
    results = scan_paths(paths, settings)
    assert [recording.path for recording, _ in results] == paths
    assert [chunk.recording.path.stem[-4:] for chunk in processed_chunks] == [
        *["yard"] * 3,
        *["gate"] * 3,
    ]
    labels = [get_labels(exclude_loud_noise(hits)) for _, hits in results]
    assert labels == [[], [], [], [demo.SOUND], [], [demo.WORD]]


def test_span_that_starts_in_a_later_file_reports_a_continuing_event(tmp_path, settings):
    write_segments(tmp_path / "cam", demo.generate_scene(), [8])
    span = Span(START + timedelta(seconds=8))
    first, second = scan_paths([tmp_path / "cam"], settings, span=span)
    assert first.hits == []
    assert [(hit.label, hit.start) for hit in exclude_loud_noise(second.hits)] == [(demo.SOUND, 0)]


def test_unreadable_file_does_not_affect_the_files_around_it(tmp_path, settings):
    paths = write_segments(tmp_path / "cam", demo.generate_scene(), [2, 3])
    paths[1].write_text("no audio")
    results = scan_paths([tmp_path / "cam"], settings)
    assert [bool(recording.problem) for recording, _ in results] == [False, True, False]
    assert get_labels(exclude_loud_noise(flatten_hits(results))) == [demo.WORD, demo.SOUND]


def test_wrong_duration_estimate_does_not_prevent_a_join(tmp_path):
    samples = mix_long_scene()[: 24 * RATE_HZ].copy()
    samples[: 3 * RATE_HZ] = 0  # FFmpeg estimates the duration from this low bit rate
    paths = [
        run_ffmpeg("-i", path, "-q:a", 0, "-write_xing", 0, path.with_suffix(".mp3"))
        for path in write_segments(tmp_path / "cam", samples, [20])
    ]
    archive = Archive(paths)
    first, second = archive.list_recordings()
    assert archive.read_metadata(first).duration_s > 22
    joiner = Joiner([first, second], archive.settings, archive.read_metadata)
    assert joiner.load_recording(first).next_paths == (second.path,)


def test_word_across_segments_of_an_aac_stream_is_detected_once(tmp_path, scene_path, settings):
    segment_options = ("-f", "segment", "-segment_times", 4.3, "-reset_timestamps", 1)
    run_ffmpeg("-i", scene_path, *AAC_OPTIONS, *segment_options, tmp_path / "%d.mp4")
    directory = tmp_path / "2026-08-09" / "17" / "door"
    directory.mkdir(parents=True)
    (tmp_path / "0.mp4").rename(directory / "00.00.mp4")
    (tmp_path / "1.mp4").rename(directory / "00.04.mp4")
    results = scan_paths([directory], settings, Effort(1))
    labels = [get_labels(exclude_loud_noise(hits)) for _, hits in results]
    assert labels == [[demo.WORD], [demo.SOUND]]


def test_index_joins_files_that_arrive_and_disappear_later(tmp_path, index, synthetic_keyword):
    def find_word():
        return [
            (item.path, round(hit.start)) for item, hit in search_word(index, synthetic_keyword)
        ]

    first, second, third = write_segments(tmp_path / "cam", demo.generate_scene(), [4.3, 8])
    assert update_index(index, first) == (1, 0, 0, 0)
    assert update_index(index, second) == (2, 0, 0, 0)
    assert find_word() == [(first, 4)]
    assert update_index(index, tmp_path / "cam") == (2, 1, 0, 0)
    assert update_index(index, tmp_path / "cam") == (0, 3, 0, 0)
    assert find_word() == [(first, 4)]

    query = write_wav(tmp_path / "query.wav", read_audio(second)[-RATE_HZ:])
    times = sorted(hit.time for _, hit in search_sound(index, query))
    assert all(
        later - earlier > timedelta(seconds=1) for earlier, later in itertools.pairwise(times)
    )

    first.unlink()
    assert update_index(index, tmp_path / "cam") == (0, 2, 1, 0)
    third.unlink()
    assert update_index(index, tmp_path / "cam") == (1, 0, 1, 0)


def test_index_of_ten_second_files_stays_within_15_mb_per_hour(tmp_path):
    write_segments(tmp_path / "cam", mix_long_scene(), range(10, 170, 10))
    with ArchiveIndex(tmp_path / "index", create=True) as index:
        assert update_index(index, tmp_path / "cam") == (17, 0, 0, 0)
    assert index.path.stat().st_size / 170 * 3600 < 15e6
