"""Playlists, authentication, SHOUTcast and HLS, against servers in this process."""

import contextlib
import hashlib
import logging
import threading
import time
from urllib.request import parse_http_list, parse_keqv_list

import numpy as np
import pytest
import servers
from support import mix_scene, run_ffmpeg

from streamspot import open_source, read_audio
from streamspot.audio.encoding import to_wav
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError, AuthenticationError

WAV = to_wav(mix_scene(1))


@contextlib.contextmanager
def serve_files(files, requests=None):
    """Yield the URL of a server for `files`, which maps a path to bytes or to a handler."""

    def handle_request(request):
        if requests is not None:
            requests.append(request)
        content = files.get(request.path)
        if content is None:
            request.reply(404)
        elif callable(content):
            content(request)
        else:
            request.reply(200, content, Content_Length=len(content))

    with servers.run_web_server(handle_request) as url:
        yield url


def read_until_error(source):
    """Return the samples that `source` yields before it fails, and its error message."""
    parts = [np.empty(0, np.float32)]
    with pytest.raises(AudioError) as exception_info:
        parts.extend(block.samples for block in open_source(source).blocks())
    return np.concatenate(parts), str(exception_info.value)


@pytest.fixture(scope="module")
def hls_files(tmp_path_factory, noise_wav):
    """Return 8 s of HLS by path: `/a.m3u8` has separate segments, `/one.m3u8` byte ranges."""
    directory = tmp_path_factory.mktemp("hls")
    options = "-hls_time", 2, "-hls_list_size", 0
    single_file = *options, "-hls_flags", "single_file"
    run_ffmpeg(
        *("-i", noise_wav, *options, directory / "a.m3u8"),
        *(*single_file, directory / "one.m3u8"),
        *(*single_file, "-hls_segment_type", "fmp4", directory / "mp4.m3u8"),
    )
    return {f"/{path.name}": path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("path", "playlist"),
    [
        ("/a.m3u", "{url}/a.wav"),
        ("/a.M3U", "# a comment\r\n\r\n  a.wav \r\n"),
        ("/a.m3u8", "\ufeff#EXTM3U\r\n#EXTINF:-1,Café\r\n{url}/a.wav\r\n"),
        ("/listen", "\n[Playlist]\nNumberOfEntries=1\nTitle1=a\nfile1 = {url}/a.wav\nLength1=-1"),
        ("/a.m3u", "#EXTM3U\ra.wav\r"),
        ("/a.pls", "[playlist]\r\nFile1={url}/nested.m3u\r\n"),
    ],
)
def test_a_playlist_is_followed_to_its_audio(path, playlist):
    files = {"/a.wav": WAV, "/nested.m3u": b"a.wav"}
    with serve_files(files) as url:
        files[path] = playlist.format(url=url).encode()
        assert len(read_audio(url + path)) == 16_000


def test_a_playlist_falls_back_to_a_mirror_and_plays_recordings_in_order():
    files = {
        "/a.wav": WAV,
        "/live": lambda request: request.reply(200, WAV[:40] + b"\xff" * 4 + WAV[44:]),
        "/mirrors.m3u": b"missing\nlive\nlive",
        "/recordings.m3u": b"a.wav\nmissing\na.wav",
    }
    with serve_files(files) as url:
        samples, message = read_until_error(f"{url}/mirrors.m3u")
        assert (len(samples), message) == (16_000, f"{url}: the server ended the stream")
        samples, message = read_until_error(f"{url}/recordings.m3u")
        assert (len(samples), message) == (32_000, f"{url}: the server answered 404")


@pytest.mark.parametrize(
    ("playlist", "expected"),
    [
        (b"#EXTM3U\n", "the playlist is empty"),
        (b"a.m3u", "refers to itself"),
        (b"a.wav\n" * 1001, "limit of 1000 entries"),
    ],
    ids=["empty", "circular", "long"],
)
def test_an_unusable_playlist_is_rejected(playlist, expected):
    with serve_files({"/a.m3u": playlist}) as url, pytest.raises(AudioError, match=expected):
        read_audio(f"{url}/a.m3u")


@pytest.mark.parametrize(
    "response",
    [
        "#EXTM3U\nfile://{path}",
        "#EXTM3U\n{path}",
        "[playlist]\nFile1=concat:{path}",
        "#EXTM3U\n#EXT-X-TARGETDURATION:8\n#EXTINF:8,\nfile://{path}\n#EXT-X-ENDLIST",
        "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nfile:{path}",
        "ffconcat version 1.0\nfile {path.name}",
    ],
)
def test_a_response_cannot_open_a_local_file(noise_wav, monkeypatch, response):
    monkeypatch.chdir(noise_wav.parent)
    with serve_files({"/": response.format(path=noise_wav).encode()}) as url:
        samples, _ = read_until_error(url)
    assert len(samples) == 0


def test_a_shoutcast_response_is_decoded(tmp_path, noise_wav):
    mp3 = run_ffmpeg("-i", noise_wav, "-write_xing", 0, tmp_path / "a.mp3").read_bytes()
    header = b"ICY 200 OK\r\nicy-notice1:<BR>Winamp<BR>\r\nicy-name:Caf\xe9\r\n\r\n"
    with serve_files({"/;": lambda request: request.wfile.write(header + mp3[1000:])}) as url:
        samples, message = read_until_error(f"{url}/;")
    assert len(samples) / 16_000 == pytest.approx(7.8, abs=0.3)
    assert "ended the stream" in message


@pytest.mark.parametrize(("suffix", "content_type"), [("mp3", "audio/mpeg"), ("aac", "audio/aacp")])
def test_a_stream_that_starts_within_a_frame_is_decoded_without_delay(
    tmp_path, noise_wav, suffix, content_type
):
    content = run_ffmpeg("-i", noise_wav, "-b:a", "32k", tmp_path / f"a.{suffix}").read_bytes()
    is_decoded = threading.Event()

    def send_two_seconds(request):
        request.reply(200, content[1001:9001], Content_Type=content_type)
        is_decoded.wait(20)

    with servers.run_web_server(send_two_seconds) as url:
        source = open_source(url)
        with contextlib.closing(source.blocks()) as blocks:
            start_time = time.monotonic()
            next(blocks)
            is_decoded.set()
    assert time.monotonic() - start_time < source.stall_timeout_s


def test_a_wrong_content_type_is_ignored():
    def reply(request):
        request.reply(200, WAV, Content_Type="audio/mpeg", Content_Length=len(WAV))

    with servers.run_web_server(reply) as url:
        assert len(read_audio(url)) == 16_000


def test_raw_pcm_is_decoded_as_its_content_type_declares():
    def reply(request):
        request.reply(200, bytes(32_000), Content_Type="audio/L16; rate=8000; channels=2")

    with servers.run_web_server(reply) as url:
        samples, _ = read_until_error(url)
    assert len(samples) == 16_000


def test_a_recording_with_its_index_at_the_end_is_read_by_ranges(
    tmp_path, noise_wav, reply_with_range
):
    path = run_ffmpeg("-i", noise_wav, "-c:a", "alac", tmp_path / "a.m4a")
    with servers.run_web_server(
        lambda request: reply_with_range(request, path.read_bytes())
    ) as url:
        np.testing.assert_array_equal(read_audio(url), read_audio(path))


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("path", ["/one.m3u8", "/mp4.m3u8"])
@pytest.mark.parametrize("is_live", [True, False])
def test_hls_byte_ranges_yield_each_segment_once(
    hls_files, reply_with_range, supports_ranges, path, is_live
):
    playlists = [hls_files[path]]
    if is_live:  # at first, it has only one segment
        playlists.insert(0, b"#EXTINF".join(hls_files[path].split(b"#EXTINF")[:2]))
        playlists[0] = playlists[0].replace(b"#EXTINF:2.0", b"#EXTINF:0.0")  # reloads at once

    def handle_request(request):
        if request.path == path:
            request.reply(200, playlists.pop(0) if len(playlists) > 1 else playlists[0])
        elif supports_ranges:
            reply_with_range(request, hls_files[request.path])
        else:
            request.reply(200, hls_files[request.path])

    with servers.run_web_server(handle_request) as url, serve_files(hls_files) as reference_url:
        expected = read_audio(f"{reference_url}/a.m3u8")
        samples = read_until_error(url + path)[0] if is_live else read_audio(url + path)
    assert len(samples) == pytest.approx(len(expected), abs=2048)
    np.testing.assert_allclose(samples[-90_000:-10_000].std(), 0.17, atol=0.05)
    assert len({segment.tobytes() for segment in np.split(samples[:98_304], 96)}) == 96


def test_hls_needs_no_extensions(hls_files):
    files = {path.removesuffix(".ts"): content for path, content in hls_files.items()}
    files["/live"] = hls_files["/a.m3u8"].replace(b".ts", b"")
    with serve_files(files | hls_files) as url:
        np.testing.assert_array_equal(read_audio(f"{url}/live"), read_audio(f"{url}/a.m3u8"))


@pytest.mark.parametrize("path", ["/a.m3u8", "/a0.ts", "/redirect"])
def test_digest_authentication_never_sends_the_password(hls_files, path):
    def compute_md5(*fields):
        return hashlib.md5(":".join(fields).encode()).hexdigest()

    def handle_request(request):
        scheme, _, parameters = request.headers.get("Authorization", "").partition(" ")
        schemes.add(scheme)
        fields = parse_keqv_list(parse_http_list(parameters)) if scheme == "Digest" else {}
        nonce_fields = "n", fields.get("nc", ""), fields.get("cnonce", ""), "auth"
        user_hash = compute_md5("cam", "site", "p#ss")
        expected = compute_md5(user_hash, *nonce_fields, compute_md5("GET", request.path))
        if request.path == "/redirect":
            request.reply(302, Location="/a.m3u8")
        elif fields.get("response") == expected:
            request.reply(200, hls_files[request.path], Content_Length=len(hls_files[request.path]))
        else:
            request.reply(401, WWW_Authenticate='Digest realm="site", nonce="n", qop="auth"')

    schemes = set()
    with servers.run_web_server(handle_request) as url:
        assert len(read_audio(StreamSettings(url + path, user="cam", password="p#ss"))) >= 32_000
        with pytest.raises(AuthenticationError):
            read_audio(StreamSettings(url + path, user="cam", password="wrong"))
    assert schemes == {"", "Digest"}


def test_credentials_are_not_sent_to_another_origin():
    requests = []
    challenge = {"/": lambda request: request.reply(401, WWW_Authenticate="Basic realm=a")}
    with serve_files(challenge, requests) as other_url:
        files = {
            "/a.m3u": other_url.encode(),
            "/redirect": lambda request: request.reply(302, Location=other_url),
        }
        with serve_files(files) as url:
            for path in files:
                with pytest.raises(AuthenticationError):
                    read_audio(StreamSettings(url + path, user="cam", password="secret"))
    assert [request.headers["Authorization"] for request in requests] == [None, None]


def test_a_token_in_the_path_is_never_logged(caplog):
    with caplog.at_level(logging.DEBUG), serve_files({}) as url:
        _, message = read_until_error(f"{url}/live/user/SECRET/1.ts")
    assert "SECRET" not in message + caplog.text


def test_an_ambiguous_url_is_rejected_before_any_connection():
    with pytest.raises(AudioError, match=r"^rtsp://\.\.\.: the URL's host is ambiguous"):
        open_source("rtsp://admin:123#x@cam.example/stream")  # only parses
