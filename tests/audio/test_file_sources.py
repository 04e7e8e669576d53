import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_ffmpeg, write_wav

from streamspot import read_audio
from streamspot.audio.sources.file import AudioFile
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError


def test_unusual_formats_are_decoded_or_rejected_as_expected(shared, subtests):
    with (shared / "formats" / "expected.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 30
    for row in rows:
        with subtests.test(row["path"]):
            path = shared / "formats" / row["path"]
            try:
                duration_s = len(read_audio(path)) / 16_000
            except AudioError as error:
                assert "refuse" in row["outcome"]
                assert path.name in str(error)
            else:
                assert "read" in row["outcome"]
                if row["seconds"]:
                    assert duration_s == pytest.approx(float(row["seconds"]), abs=0.006)


def test_big_endian_and_little_endian_files_decode_equally(shared):
    directory = shared / "formats" / "scipy"
    big_endian = read_audio(directory / "test-8000Hz-be-3ch-5S-24bit.wav")
    little_endian = read_audio(directory / "test-8000Hz-le-3ch-5S-24bit.wav")
    assert big_endian.any()
    np.testing.assert_array_equal(big_endian, little_endian)


def test_rate_and_layout_may_change_mid_stream(tmp_path, generate_sine):
    wav = write_wav(tmp_path / "a.wav", generate_sine(2))
    mono = run_ffmpeg("-i", wav, "-ar", 16_000, tmp_path / "mono.aac")
    stereo = run_ffmpeg("-i", wav, "-ar", 48_000, "-ac", 2, tmp_path / "stereo.aac")
    path = tmp_path / "concatenated.aac"
    path.write_bytes(mono.read_bytes() + stereo.read_bytes())
    samples = read_audio(path)
    assert len(samples) / 16_000 == pytest.approx(4.1, abs=0.1)
    assert np.abs(np.fft.rfft(samples[-24_000:-8000])).argmax() == 440


def test_offsets_are_preserved_after_corrupt_packets(tmp_path, generate_sine, caplog):
    wav = write_wav(tmp_path / "a.wav", np.append(generate_sine(20) / 10, generate_sine(1)))
    path = run_ffmpeg("-i", wav, tmp_path / "a.flac")
    content = bytearray(path.read_bytes())
    content[30_000:40_000] = bytes(10_000)
    path.write_bytes(content)
    samples = read_audio(path)
    assert len(samples) == 21 * 16_000
    assert np.argmax(samples[15 * 16_000 :] > 0.3) / 16_000 == pytest.approx(5, abs=0.01)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_audio_that_starts_after_the_video_keeps_its_offset(tmp_path, generate_sine):
    wav = write_wav(tmp_path / "a.wav", generate_sine())
    video_input = "-f", "lavfi", "-i", "color=s=16x16:d=4"
    path = run_ffmpeg(
        *video_input, "-itsoffset", 2.5, "-i", wav, "-c:a", "flac", tmp_path / "a.mkv"
    )
    assert np.argmax(read_audio(path) > 0.1) / 16_000 == pytest.approx(2.5, abs=0.01)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.wav", "no such file"),
        (".", "is a directory"),
        ("text.wav", "corrupt"),
        ("long.wav", "longer than the limit"),
    ],
)
def test_invalid_files_are_rejected_with_the_cause(tmp_path, generate_sine, name, message):
    (tmp_path / "text.wav").write_text("not audio at all")
    write_wav(tmp_path / "long.wav", generate_sine(3))
    with pytest.raises(AudioError, match=message):
        read_audio(tmp_path / name, max_duration_s=2)


@pytest.mark.parametrize("name", ["12:30:00.wav", "concat:a|b.wav", "-", "звук 1.wav", "a%02d.wav"])
def test_a_path_object_is_always_a_file(tmp_path, generate_sine, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / name, generate_sine())
    assert len(read_audio(Path(name))) == 16_000


@pytest.mark.parametrize(
    "output_args",
    [
        "a.wav", "-rf64 always a.wav", "-c:a adpcm_ima_wav a.wav", "a.w64", "a.aiff", "a.au",
        "a.flac", "a.mp3", "-q:a 4 a.mp3", "-c:a pcm_s16le a.avi", "-c:a flac a.mka",
        "-movflags faststart a.m4a", "a.ogg", "a.opus", "a.ts", "a.m2ts",
    ],
)  # fmt: skip
def test_truncation_is_reported(tmp_path, noise_wav, measure_source, caplog, output_args):
    *options, name = output_args.split()
    path = run_ffmpeg("-i", noise_wav, *options, tmp_path / name)
    assert measure_source(path) == (pytest.approx(8, abs=0.2), 0)

    os.truncate(path, path.stat().st_size // 2 + 1)
    decoded_s, lost_s = measure_source(path)
    declares_duration = path.suffix not in (".ogg", ".opus", ".ts", ".m2ts")
    assert 2 < decoded_s < 5
    assert lost_s == (pytest.approx(8 - decoded_s, abs=0.3) if declares_duration else 0.02)
    read_audio(path)
    assert f"{name} is corrupt or truncated" in caplog.text


@pytest.mark.parametrize("suffix", ["m4a", "mka", "mp3", "ts"])
def test_a_trimmed_or_delayed_track_is_not_truncated(tmp_path, noise_wav, measure_source, suffix):
    original = run_ffmpeg("-i", noise_wav, tmp_path / f"original.{suffix}")
    for options in (("-ss", 2.3, "-t", 3), ("-itsoffset", 2.5)):
        edited = run_ffmpeg(*options, "-i", original, "-c", "copy", tmp_path / f"edited.{suffix}")
        _, lost_s = measure_source(edited)
        assert lost_s == 0, options


@pytest.mark.parametrize("data_size", [0, 32_000, 0x7FFFF000, 2**31, 2**32 - 37])
def test_a_wav_with_a_wrong_size_is_decoded_fully(tmp_path, noise_wav, measure_source, data_size):
    content = bytearray(noise_wav.read_bytes())
    content[4:8] = (data_size + 36).to_bytes(4, "little")
    content[40:44] = data_size.to_bytes(4, "little")
    path = tmp_path / "a.wav"
    path.write_bytes(content)
    np.testing.assert_array_equal(read_audio(path), read_audio(noise_wav))
    assert measure_source(path) == (8, 0)


def test_a_wav_above_4_gb_has_its_true_duration(tmp_path, noise_wav):
    path = noise_wav.copy(tmp_path / "a.wav")
    os.truncate(path, path.stat().st_size + 2**32)  # sparse
    assert AudioFile(StreamSettings(str(path))).read_header().duration_s == 8 + 2**32 / 32_000


def test_an_id3_tag_after_a_wav_is_not_decoded(tmp_path, noise_wav, measure_source):
    path = tmp_path / "a.wav"
    path.write_bytes(noise_wav.read_bytes() + b"ID3" + b"picture" * 9000)
    assert measure_source(path) == (8, 0)


def test_reading_a_mono_file_imports_no_compiler_or_network_client(noise_wav):
    program = "import sys, streamspot; streamspot.read_audio(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, noise_wav], text=True).split()
    assert {"av", "numba", "httpx2", "zmq"}.intersection(modules) == {"av"}
