"""HTTP, HLS and ZeroMQ sources, against servers in this process."""

import contextlib
import functools
import http.server
import threading
import time
import traceback
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import servers
import zmq
from support import find_free_port, mix_scene, run_ffmpeg, write_wav

from streamspot import demo, open_source, read_audio
from streamspot.audio.encoding import to_wav
from streamspot.audio.sources.network.http import HttpStream
from streamspot.live.reader import Disconnect, SourceReader
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError


@pytest.fixture
def file_server(tmp_path):
    """Serve `tmp_path` over HTTP, and yield the server's HOST:PORT."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def read_until_disconnects(url, count):
    """Read `url` with reconnection; return the rounded seconds of audio and the disconnects."""
    reader = SourceReader(open_source(url, real_time=True), reconnect=True)
    sample_count = 0
    disconnects = []
    deadline = time.monotonic() + 30
    while len(disconnects) < count and time.monotonic() < deadline:
        for item in reader.read_pending():
            if isinstance(item, Disconnect):
                disconnects.append(item)
            else:
                sample_count += len(item.samples)
        time.sleep(0.002)
    reader.close()
    return round(sample_count / 16_000), disconnects


def test_http_decodes_the_same_samples_as_the_file(tmp_path, generate_sine, file_server):
    path = write_wav(tmp_path / "a.wav", generate_sine(3))
    url = f"http://user:secret@{file_server}/a.wav?token=secret"
    np.testing.assert_array_equal(read_audio(url), read_audio(path))
    assert open_source(url).name == f"http://{file_server}"


def test_errors_never_contain_a_password(tmp_path, file_server):
    (tmp_path / "page.html").write_text("<p>hello</p>")
    password = "MARK" + "ER"  # split, since a traceback quotes source lines
    for location, message in [
        (f"http://u:{password}@{file_server}/none?key={password}", "404"),
        (f"http://u:{password}@{file_server}/page.html", "did not answer with audio"),
        (f"rtsp://u:{password}@127.0.0.1:{find_free_port()}/x", "refused"),
        (f"gopher://u:{password}@{file_server}/", "scheme must be one of rtsp"),
        (f"u:{password}@camera/stream", "no such file"),
        (Path(f"rtsp://u:{password}@camera/stream?key={password}"), "no such file"),
    ]:
        with pytest.raises(AudioError, match=message) as exception_info:
            read_audio(location)
        assert password not in "".join(traceback.format_exception(exception_info.value))


def test_a_password_with_punctuation_reaches_the_server_unchanged():
    password = "@ : / # ? % %40 ü"
    expected_header = f"Basic {b64encode(f'a@b:{password}'.encode()).decode()}"
    wav = to_wav(mix_scene(1))

    def handle_request(request):
        status_code = 200 if request.headers["Authorization"] == expected_header else 401
        request.reply(status_code, wav, WWW_Authenticate="Basic realm=a", Content_Length=len(wav))

    with servers.run_web_server(handle_request) as url:
        url_with_credentials = url.replace("//", f"//a%40b:{quote(password, safe='')}@")
        for source in (StreamSettings(url, user="a@b", password=password), url_with_credentials):
            assert len(read_audio(source)) == 16_000


def test_a_login_page_is_rejected():
    with (
        servers.run_web_server(lambda request: request.reply(200, b"<html>Sign in</html>")) as url,
        pytest.raises(AudioError, match="did not answer with audio"),
    ):
        read_audio(url)


def test_an_unknown_codec_is_reported():
    wav = bytearray(to_wav(mix_scene(1)))
    wav[20:22] = b"\x77\x77"  # the format tag
    with (
        servers.run_web_server(lambda request: request.reply(200, wav)) as url,
        pytest.raises(AudioError, match="codec is unknown"),
    ):
        read_audio(url)


def test_a_recording_on_a_server_is_read_only_once():
    wav = to_wav(demo.generate_scene())
    with servers.run_web_server(
        lambda request: request.reply(200, wav, Content_Length=len(wav))
    ) as url:
        assert read_until_disconnects(url, 1) == (12, [Disconnect(None, True)])


def test_a_camera_that_declares_a_size_is_reconnected():
    wav = to_wav(mix_scene(1))

    def send_in_real_time(request):
        request.reply(200, wav[:100], Content_Length=len(wav))
        time.sleep(1)
        request.wfile.write(wav[100:])

    with servers.run_web_server(send_in_real_time) as url:
        duration_s, disconnects = read_until_disconnects(url, 2)
    assert duration_s == 2
    assert [disconnect.is_final for disconnect in disconnects] == [False, False]


def test_an_audio_stall_is_detected_while_video_continues(tmp_path, monkeypatch):
    monkeypatch.setattr(HttpStream, "stall_timeout_s", 1.5)
    video_input = "-f", "lavfi", "-i", "color=s=64x64:r=10:d=120"
    wav = write_wav(tmp_path / "a.wav", mix_scene(2))
    content = run_ffmpeg(*video_input, "-i", wav, tmp_path / "a.ts").read_bytes()

    def send_slowly(request):
        request.reply(200, content[:80_000])
        for offset in range(80_000, len(content), 376):
            request.wfile.write(content[offset : offset + 376])
            time.sleep(0.1)

    with servers.run_web_server(send_slowly) as url:
        _, disconnects = read_until_disconnects(url, 1)
    assert "no audio arrived" in str(disconnects[0].error)


def test_a_missing_hls_segment_is_reported(tmp_path, noise_wav, measure_source, file_server):
    run_ffmpeg("-i", noise_wav, "-hls_time", 2, "-hls_list_size", 0, tmp_path / "a.m3u8")
    url = f"http://{file_server}/a.m3u8"
    assert measure_source(url) == pytest.approx((8, 0), abs=0.1)
    (tmp_path / "a1.ts").unlink()
    assert measure_source(url) == pytest.approx((8, 2), abs=0.15)
    max(tmp_path.glob("*.ts")).unlink()
    with pytest.raises(AudioError, match="answered 404"):
        read_audio(url)


def test_a_live_playlist_that_ends_is_not_read_twice(tmp_path):
    wav = write_wav(tmp_path / "a.wav", mix_scene(2))
    run_ffmpeg("-i", wav, "-hls_time", 1, tmp_path / "a.m3u8")
    requested_paths = []

    def handle_request(request):
        requested_paths.append(request.path)
        content = (tmp_path / request.path[1:]).read_bytes()
        if len(requested_paths) == 1:  # the playlist is live only at first
            content = content.replace(b"#EXT-X-ENDLIST", b"")
        request.reply(200, content)

    with servers.run_web_server(handle_request) as url:
        duration_s, disconnects = read_until_disconnects(f"{url}/a.m3u8", 3)
    assert duration_s <= 2
    assert len(disconnects) == 3
    for disconnect in disconnects:
        assert "ended the stream" in str(disconnect.error)
        assert not disconnect.is_final


def test_zeromq_pcm_ignores_longer_topics_and_limits_the_message_size():
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = 0
        publisher.rcvtimeo = 20_000
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        blocks = open_source(StreamSettings(f"zmq://127.0.0.1:{port}/cam1", rate=16_000)).blocks()
        with ThreadPoolExecutor() as executor, contextlib.closing(blocks):
            first_block = executor.submit(next, blocks)
            publisher.recv()  # waits for the subscription
            publisher.send_multipart([b"cam10", bytes(20)])
            publisher.send_multipart([b"cam1", bytes(2)])
            assert len(first_block.result().samples) == 1
            publisher.send_multipart([b"cam1", bytes(4_000_000)])
            publisher.send_multipart([b"cam1", bytes(4_000_002)])
            assert len(next(blocks).samples) == 2_000_000
            with pytest.raises(AudioError, match="over the limit of 4 MB"):
                next(blocks)
