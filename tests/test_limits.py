"""Input over each limit in docs/limits.md is rejected with a one-line error, in bounded memory."""

import contextlib
import os
import resource
import struct

import numpy as np
import pytest
import servers
from support import assert_refused, run_command, run_ffmpeg, write_wav

from streamspot import open_source, read_audio
from streamspot.util.errors import AudioError

ENROLL_ARGS = "enroll", "--no-verifier", "--keywords", "words"
SPARSE_FILE_BYTES = 10**10
MAX_MEMORY_BYTES = 1500 * 10**6


def run_with_memory_limit(*args, **options):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    return run_command(*args, preexec_fn=limit_memory, **options)


def write_sparse_file(path, header=b""):
    path.write_bytes(header)
    os.truncate(path, SPARSE_FILE_BYTES)
    return path


def build_wav_header(channels=1, rate_hz=16_000):
    """Build a 16-bit WAV header without a size, as a streaming recorder writes it."""
    frame_bytes = 2 * channels
    fields = struct.pack(
        "<IHHIIHH", 16, 1, channels, rate_hz, frame_bytes * rate_hz, frame_bytes, 16
    )
    return b"RIFF\xff\xff\xff\xffWAVEfmt " + fields + b"data\xff\xff\xff\xff"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    write_sparse_file(directory / "huge")
    write_sparse_file(directory / "days.wav", build_wav_header())
    write_sparse_file(directory / "channels.wav", build_wav_header(channels=65))
    write_sparse_file(directory / "rate.wav", build_wav_header(rate_hz=10**6))
    (directory / "rows.csv").write_text("path,label\n" + "days.wav,dog\n" * 500_000)
    (directory / "columns.csv").write_text("path" + ",label" * 10**6)
    (directory / "label.csv").write_text("path,label\ndays.wav," + "a" * 101)
    (directory / "streams.toml").write_text("".join(f"[streams.s{i}]\n" for i in range(5001)))
    return directory


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("classify", "days.wav"), "limit of 600 s"),
        (("classify", "days.wav@0-601"), "within 600 s"),
        (("scan", "channels.wav"), "65 channels, over the limit of 64"),
        (("scan", "rate.wav"), "outside 1 to 768 kHz"),
        (("scan", "days.wav", "--config", "huge"), "limit of 1 MB"),
        (("scan", "days.wav", "--config", "streams.toml"), "<= 5000"),
        (("classify", "days.wav@0-1", "--model", "huge"), "is not a streamspot event model"),
        (("scan", "days.wav", "--start", "1 " * 51), "100 characters"),
        (("search", "--like", "days.wav@0-1", "--index", "days.wav"), "not a database"),
        (("evaluate", "huge"), "limit of 50 MB"),
        (("evaluate", "rows.csv"), "limit of 500,000 rows"),
        (("evaluate", "columns.csv"), "limit of 1,000 columns"),
        (("evaluate", "label.csv"), "1 to 100 characters"),
        ((*ENROLL_ARGS, "word", "days.wav"), "limit of 30 s"),
        ((*ENROLL_ARGS, "a" * 101, "days.wav"), "1 to 100 characters"),
        ((*ENROLL_ARGS, "word", "--text", "a" * 101), "1 to 100 characters"),
    ],
    ids=lambda value: "" if isinstance(value, str) else " ".join(value)[:70],
)
def test_the_error_names_the_exceeded_limit(input_directory, args, message):
    assert_refused(run_with_memory_limit(*args, cwd=input_directory), message)


def test_blocks_stay_small_at_the_maximum_rate_and_channel_count(tmp_path):
    path = write_sparse_file(tmp_path / "a.wav", build_wav_header(channels=64, rate_hz=768_000))
    with contextlib.closing(open_source(path).blocks()) as blocks:
        assert 0 < len(next(blocks).samples) < 1000


@pytest.mark.parametrize(
    ("name", "message"), [("a.wav", "a WAV of 44100 Hz"), ("a.flac", "compressed audio")]
)
def test_an_audio_file_on_stdin_is_not_decoded_as_raw_pcm(tmp_path, name, message):
    path = run_ffmpeg("-i", write_wav(tmp_path / "in.wav", np.zeros(9), 44_100), tmp_path / name)
    with path.open("rb") as file:
        assert_refused(run_with_memory_limit("scan", "-", "--rate", 16_000, stdin=file), message)


@pytest.mark.parametrize(
    ("endless_suffix", "message"),
    [(".m3u8", "playlist is over the limit of 20 MB"), (".ts", "segment is over the limit of 100")],
)
def test_an_endless_hls_response_is_rejected(endless_suffix, message):
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST\n"

    def handle_request(request):
        request.reply(200, playlist if request.path.endswith(".m3u8") else b"")
        while request.path.endswith(endless_suffix):
            request.wfile.write(bytes(10**6))

    with servers.run_web_server(handle_request) as url, pytest.raises(AudioError, match=message):
        read_audio(f"{url}/a.m3u8")
