"""Audio in corrupt, joined and multitrack files stays at its offset."""

import os

import numpy as np
import pytest
import servers
from scipy.io import wavfile
from support import run_ffmpeg, write_wav

from streamspot import open_source, read_audio
from streamspot.audio.sources.file import AudioFile
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError

VIDEO_INPUT = "-f", "lavfi", "-i", "color=s=32x32:r=10:d=12"


@pytest.fixture(scope="module")
def marked_wav(tmp_path_factory, generate_sine):
    """Return 12 s of noise, with a tone at 11 s."""
    samples = np.random.default_rng(0).uniform(-0.05, 0.05, 12 * 16_000)
    samples[11 * 16_000 :][:3200] += generate_sine(0.2)
    return write_wav(tmp_path_factory.mktemp("marked") / "marked.wav", samples)


def find_tones_s(samples):
    """Return the offset of each tone that `marked_wav` contains."""
    frames = samples[: len(samples) // 320 * 320].reshape(-1, 320)
    amplitudes = np.abs(frames @ np.exp(2j * np.pi * 440 * np.arange(320) / 16_000)) / 160
    is_tone = (amplitudes > 0.2) & (amplitudes > frames.std(axis=1))
    return list(np.flatnonzero(is_tone[1:] & ~is_tone[:-1]) / 50 + 0.02)


def decode_file(path, **settings):
    source = open_source(StreamSettings(str(path), **settings))
    return np.concatenate([block.samples for block in source.blocks()]), source.lost_s


def decode_over_http(path):
    content = path.read_bytes()
    with servers.run_web_server(
        lambda request: request.reply(200, content, Content_Length=len(content))
    ) as url:
        return decode_file(url)


def join_files(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize(
    "output_args",
    [
        "a.mp3", "-q:a 4 a.mp3", "-write_xing 0 a.mp3", "a.mp2", "a.aac", "-ar 48000 a.ac3",
        "-ar 48000 a.ts", "-ar 48000 a.mpg", "-ar 48000 -b:a 240k a.ogg", "-b:a 256k a.opus",
        "-c:a aac a.flv", "-c:a mp3 a.avi", "-frag_duration 500000 -movflags empty_moov a.m4a",
    ],
)  # fmt: skip
def test_audio_after_a_hole_keeps_its_offset(tmp_path, marked_wav, subtests, output_args):
    *options, name = output_args.split()
    path = run_ffmpeg("-i", marked_wav, *options, tmp_path / name)
    content = path.read_bytes()
    samples, lost_s = decode_file(path)
    assert lost_s == 0
    expected_s = find_tones_s(samples)
    assert expected_s == pytest.approx([11], abs=0.1)
    start = len(content) // 4
    size = len(content) // 3
    tolerance_s = 0.2 if name == "a.aac" else 0.07  # its bit rate varies, and it has no header
    for kind, filler in ("zeros", bytes(size)), ("random", np.random.default_rng(0).bytes(size)):
        with subtests.test(kind):
            path.write_bytes(content[:start] + filler + content[start + size :])
            corrupt_samples, lost_s = decode_file(path)
            assert find_tones_s(corrupt_samples) == pytest.approx(expected_s, abs=tolerance_s)
            assert 3.8 < lost_s < 6.1  # 4 s, and the rest of the pages or fragments at both ends


def test_a_hole_in_a_variable_bit_rate_mp3_is_measured_by_its_header(tmp_path, marked_wav):
    samples = read_audio(marked_wav)
    samples[: 5 * 16_000] = 0  # needs far fewer bytes per second than the hole
    path = run_ffmpeg("-i", write_wav(tmp_path / "a.wav", samples), "-q:a", 2, tmp_path / "a.mp3")
    content = bytearray(path.read_bytes())
    content[-25_000:-10_000] = bytes(15_000)
    path.write_bytes(content)
    assert find_tones_s(read_audio(path)) == pytest.approx([11], abs=0.05)


def test_a_hole_in_an_mp3_on_a_server_is_measured(tmp_path, marked_wav):
    path = run_ffmpeg("-i", marked_wav, "-b:a", "32k", tmp_path / "a.mp3")
    content = bytearray(path.read_bytes())
    content[10_000:22_000] = bytes(12_000)
    path.write_bytes(content)
    samples, lost_s = decode_over_http(path)
    assert find_tones_s(samples) == pytest.approx([11], abs=0.05)
    assert lost_s == pytest.approx(3, abs=0.1)


def test_a_change_of_rate_on_a_server_is_not_a_gap(tmp_path, marked_wav):
    parts = [
        run_ffmpeg("-i", marked_wav, "-t", 2, "-ar", rate_hz, tmp_path / f"{rate_hz}.aac")
        for rate_hz in (16_000, 48_000)
    ]
    samples, lost_s = decode_over_http(join_files(tmp_path / "joined.aac", *parts))
    assert (len(samples) / 16_000, lost_s) == (pytest.approx(4.1, abs=0.1), 0)


@pytest.mark.parametrize("decode", [decode_file, decode_over_http])
def test_tags_between_concatenated_mp3_files_are_not_holes(tmp_path, marked_wav, decode):
    content = run_ffmpeg("-i", marked_wav, "-id3v2_version", 0, tmp_path / "a.mp3").read_bytes()
    picture = np.random.default_rng(0).bytes(3 << 14)
    path = tmp_path / "joined.mp3"
    path.write_bytes(content + b"TAG".ljust(128) + b"ID3\4\0\0\0\3\0\0" + picture + content)
    samples, lost_s = decode(path)
    assert find_tones_s(samples) == pytest.approx([11, 23.1], abs=0.1)
    assert lost_s == 0


@pytest.mark.parametrize(
    "output_args",
    [
        "-c:a aac a.flv", "-ar 44100 -flvflags no_duration_filesize a.flv", "-ar 48000 a.mpg",
        "-ar 48000 -c:a pcm_s16be a.vob", "-ar 44100 a.ac3", "-ar 48000 a.eac3", "a.mp2", "a.aac",
    ],
)  # fmt: skip
def test_a_file_that_ends_inside_a_packet_is_reported(tmp_path, noise_wav, output_args):
    *options, name = output_args.split()
    path = run_ffmpeg("-i", noise_wav, *options, tmp_path / name)
    assert decode_file(path)[1] == 0
    for fraction in 0.7, 0.5, 0.3:
        os.truncate(path, round(path.stat().st_size * fraction) | 1)
        assert decode_file(path)[1] >= 0.02


def test_joined_transport_streams_may_change_their_pids_and_codecs(tmp_path, marked_wav):
    aac = run_ffmpeg("-i", marked_wav, "-c:a", "aac", tmp_path / "aac.ts")
    other_options = {
        "pid": ("-c:a", "aac", "-mpegts_start_pid", 0x200),
        "codec": ("-c:a", "ac3", "-ar", 48_000),
        "video": (*VIDEO_INPUT, "-c:a", "aac"),
        "program": ("-c:a", "aac", "-mpegts_service_id", 7, "-mpegts_pmt_start_pid", 0x600),
    }
    for name, options in other_options.items():
        other = run_ffmpeg("-i", marked_wav, *options, tmp_path / f"{name}.ts")
        path = join_files(tmp_path / "joined.ts", aac, other, aac)
        samples, lost_s = decode_file(path)
        assert find_tones_s(samples) == pytest.approx([11.06, 23.15, 35.25], abs=0.13), name
        assert lost_s == 0
        file = AudioFile(StreamSettings(str(path)), start_s=20)
        assert file.measure_duration_s() == pytest.approx(len(samples) / 16_000, abs=0.1)
        tail = np.concatenate([block.samples for block in file.blocks()])
        np.testing.assert_array_equal(tail, samples[20 * 16_000 :])


def test_a_pause_at_a_change_of_pid_is_kept(tmp_path, marked_wav):
    first = run_ffmpeg("-i", marked_wav, "-c:a", "aac", tmp_path / "first.ts")
    options = "-c:a", "aac", "-mpegts_start_pid", 0x200, "-output_ts_offset", 20
    second = run_ffmpeg("-i", marked_wav, *options, tmp_path / "second.ts")
    samples = read_audio(join_files(tmp_path / "joined.ts", first, second))
    assert find_tones_s(samples) == pytest.approx([11.06, 31], abs=0.08)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_all_tracks_are_decoded_unless_one_is_selected(tmp_path, marked_wav, name):
    inputs = "-i", marked_wav, "-itsoffset", 3, "-i", marked_wav, "-map", 0, "-map", 1
    path = run_ffmpeg(*inputs, "-c:a", "aac", "-ar:1", 48_000, "-ac:1", 2, tmp_path / name)
    blocks = [block for block in open_source(path).blocks() if block.tracks]
    for number, expected_s in (1, 11), (2, 14):
        samples = np.concatenate([block.tracks[number].samples for block in blocks])
        assert find_tones_s(samples) == pytest.approx([expected_s], abs=0.1)
        selected_samples, lost_s = decode_file(path, track=number)
        assert find_tones_s(selected_samples) == pytest.approx([expected_s], abs=0.1)
        assert lost_s == 0
    assert find_tones_s(decode_file(path, channel=2)[0]) == pytest.approx([14], abs=0.1)
    with pytest.raises(AudioError, match="no audio track 3: it has 2"):
        decode_file(path, track=3)


def test_invalid_samples_become_zeros_with_a_warning(tmp_path, generate_sine, caplog):
    samples = generate_sine()
    samples[[100, 200, 300]] = np.nan, np.inf, -1e30
    wavfile.write(tmp_path / "a.wav", 16_000, samples)
    decoded = read_audio(tmp_path / "a.wav")
    samples[[100, 200, 300]] = 0
    np.testing.assert_array_equal(decoded, samples)
    assert "a.wav contains a few NaN or infinite samples" in caplog.text

    samples[:8000] = np.nan
    wavfile.write(tmp_path / "a.wav", 16_000, samples)
    assert decode_file(tmp_path / "a.wav")[1] == 0.5


@pytest.mark.parametrize(
    ("name", "muxer", "rate_hz"),
    [
        ("a.ulaw", "mulaw", 8000), ("a.UL", "mulaw", 8000), ("a.alaw", "alaw", 8000),
        ("a.sln", "s16le", 8000), ("a.sln16", "s16le", 16_000), ("a.sln44", "s16le", 44_100),
        ("a.g722", "g722", 16_000), ("wav.ulaw", "wav", 22_050),
    ],
)  # fmt: skip
def test_headerless_calls_are_identified_by_suffix(tmp_path, marked_wav, name, muxer, rate_hz):
    path = run_ffmpeg("-i", marked_wav, "-ar", rate_hz, "-f", muxer, tmp_path / name)
    samples, lost_s = decode_file(path)
    assert find_tones_s(samples) == pytest.approx([11], abs=0.03)
    assert lost_s == 0
