import csv
import os

import numpy as np
import pytest
from archives import (
    AAC_OPTIONS,
    OPUS_OPTIONS,
    WORD_STARTS_S,
    assert_scans_agree,
    flatten_hits,
    mix_long_scene,
    scan_in_one_pass,
    scan_paths,
)
from support import exclude_loud_noise, get_labels, run_ffmpeg, write_wav

from streamspot import Settings, Span, demo, read_audio
from streamspot.archive.recordings import SegmentReader
from streamspot.audio import synthesis
from streamspot.audio.sources.file import AudioFile
from streamspot.audio.units import RATE_HZ
from streamspot.settings import StreamSettings

VIDEO_OPTIONS = ("-f", "lavfi", "-i", "color=s=16x16:r=5:d=170", "-g", 25)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", ("-ar", 44_100, "-ac", 2)),
        ("a.flac", ()),
        ("a.mp3", ("-q:a", 5)),
        ("a.opus", OPUS_OPTIONS),
        ("a.mp4", (*VIDEO_OPTIONS, *AAC_OPTIONS, "-movflags", "frag_keyframe+empty_moov")),
        ("a.mkv", (*VIDEO_OPTIONS, *AAC_OPTIONS)),
        ("late.mkv", ("-c:a", "flac", "-output_ts_offset", 600)),
        ("a.ts", (*VIDEO_OPTIONS, *AAC_OPTIONS)),
        ("no-duration.mkv", ("-c:a", "flac", "-live", 1)),
    ],
)
def test_chunks_seek_and_agree_with_one_pass(
    tmp_path, long_scene_path, settings, processed_chunks, name, options
):
    path = run_ffmpeg("-i", long_scene_path, *options, tmp_path / name)
    ((recording, hits),) = scan_paths([path], settings)
    assert_scans_agree(hits, scan_in_one_pass(path, settings))
    assert get_labels(hits).count(demo.WORD) >= len(WORD_STARTS_S) - 1
    assert len(processed_chunks) == 4
    assert all(chunk.seek for chunk in processed_chunks[1:])
    assert recording.problem is None
    assert recording.seekable


@pytest.mark.parametrize(
    ("suffix", "options", "split_s"),
    [(".opus", OPUS_OPTIONS, 70), (".ogg", (), 135), (".ts", AAC_OPTIONS, 50)],
)
def test_file_whose_timestamps_restart_is_decoded_sequentially(
    tmp_path, long_scene_path, settings, suffix, options, split_s
):
    first = run_ffmpeg("-i", long_scene_path, "-t", split_s, *options, tmp_path / f"1{suffix}")
    second = run_ffmpeg("-ss", split_s, "-i", long_scene_path, *options, tmp_path / f"2{suffix}")
    path = tmp_path / f"concatenated{suffix}"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    expected = scan_in_one_pass(path, settings)

    ((recording, hits),) = scan_paths([path], settings)
    assert_scans_agree(hits, expected)
    assert round(recording.duration_s) == 170
    assert not recording.seekable
    assert recording.problem is None

    # This span starts after the duration in the header.
    late_hits = flatten_hits(scan_paths([path], settings, span=Span(145.0)))
    assert_scans_agree(late_hits, [hit for hit in expected if hit.start > 145])
    with SegmentReader(recording) as reader:
        segment = reader.read(150, 151)
    np.testing.assert_array_equal(segment, read_audio(path)[150 * RATE_HZ : 151 * RATE_HZ])


def test_event_longer_than_a_chunk_agrees_with_one_pass_at_low_threshold(tmp_path, settings):
    samples = mix_long_scene().copy()
    siren = synthesis.generate_siren(100, np.random.default_rng(1), period_s=2.5)
    samples[30 * RATE_HZ : 130 * RATE_HZ] += siren / 8
    path = write_wav(tmp_path / "a.wav", samples)
    sensitive_settings = Settings(settings.keywords, threshold=0.1)
    hits = flatten_hits(scan_paths([path], sensitive_settings))
    assert_scans_agree(hits, scan_in_one_pass(path, sensitive_settings))
    assert max(hit.end - hit.start for hit in hits) > 80


def test_span_selects_the_overlapping_hits_of_a_full_scan(
    long_scene_path, settings, processed_chunks
):
    hits = flatten_hits(scan_paths([long_scene_path], settings, span=Span(120.0, 155.0)))
    assert get_labels(exclude_loud_noise(hits)) == [demo.SOUND, demo.WORD]  # a siren from 115 s
    all_hits = scan_in_one_pass(long_scene_path, settings)
    assert_scans_agree(hits, [hit for hit in all_hits if hit.end > 120 and hit.start < 155])
    assert scan_paths([long_scene_path], settings, span=Span(171.0))[0].hits == []
    assert len(processed_chunks) == 1


def test_span_past_the_real_end_is_not_an_error(tmp_path, settings):
    noise = synthesis.generate_noise(60, np.random.default_rng(0)) / 2
    wav_path = write_wav(tmp_path / "a.wav", np.append(np.zeros(20 * RATE_HZ), noise))
    path = run_ffmpeg("-i", wav_path, "-q:a", 0, "-write_xing", 0, tmp_path / "a.mp3")
    # FFmpeg estimates the duration from the low bit rate of the initial silence.
    assert AudioFile(StreamSettings(str(path))).read_header().duration_s > 200
    ((recording, hits),) = scan_paths([path], settings, span=Span(190.0))
    assert recording.problem is None
    assert hits == []


def test_unusual_formats_do_not_abort_a_scan(shared):
    directory = shared / "formats"
    with (directory / "expected.csv").open() as file:
        expected = {directory / row["path"]: row["outcome"] for row in csv.DictReader(file)}
    results = scan_paths(expected, Settings())
    assert len(results) == len(expected)
    for recording, _ in results:
        outcome = "refuse" if recording.problem else "read"
        assert outcome in expected[recording.path], recording


@pytest.mark.parametrize("suffix", [".flac", ".mka", ".m4a"])
def test_corrupt_audio_is_measured_and_the_rest_is_scanned(
    tmp_path, long_scene_path, settings, suffix
):
    options = () if suffix == ".flac" else (*AAC_OPTIONS, "-movflags", "faststart")
    content = run_ffmpeg("-i", long_scene_path, *options, tmp_path / f"a{suffix}").read_bytes()
    offset = round(0.57 * len(content))
    zero_count = len(content) // 50
    truncated_path = tmp_path / f"truncated{suffix}"
    truncated_path.write_bytes(content[:offset])
    zeroed_path = tmp_path / f"zeroed{suffix}"
    zeroed_path.write_bytes(content[:offset] + bytes(zero_count) + content[offset + zero_count :])

    truncated, zeroed = scan_paths([truncated_path, zeroed_path], settings)
    assert truncated.recording.lost_s == pytest.approx(73, abs=8)
    assert "is corrupt" in truncated.recording.problem
    assert 80 < truncated.hits[-1].start < 100
    assert zeroed.recording.lost_s == pytest.approx(6, abs=4)
    assert "is corrupt" in zeroed.recording.problem
    assert_scans_agree(zeroed.hits, scan_in_one_pass(zeroed_path, settings))


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mkv"])
def test_file_with_invalid_utf8_tags_is_scanned(tmp_path, scene_path, suffix):
    tags = ("-metadata", os.fsdecode(b"title=caf\xe9"), "-metadata", os.fsdecode(b"k\xe9y=1"))
    path = run_ffmpeg("-i", scene_path, *tags, tmp_path / f"tagged{suffix}")
    hits = flatten_hits(scan_paths([path], Settings()))
    assert get_labels(exclude_loud_noise(hits)) == [demo.SOUND]
