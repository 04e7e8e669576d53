"""A reconnection neither repeats nor loses a hit."""

import time

import numpy as np
import pytest
import servers
from support import mix_scene, run_ffmpeg, wait_until, write_wav

from streamspot import Spotter, demo, open_source
from streamspot.audio.sources.network.repeats import CONTEXT_S
from streamspot.live import reader
from streamspot.live.rules import Rules
from streamspot.live.session import HitReport
from streamspot.live.stream import LiveStream
from streamspot.util.errors import AudioError

DURATION_S = 16
WORD_STARTS_S = 1, 5, 9, 13


@pytest.fixture(scope="module")
def scene_wav(tmp_path_factory):
    word = demo.generate_takes()[1][4800:-4800]
    samples = mix_scene(DURATION_S, *((start_s, word) for start_s in WORD_STARTS_S))
    return write_wav(tmp_path_factory.mktemp("scene") / "scene.wav", samples)


@pytest.fixture
def detect_words(synthetic_keyword, monkeypatch):
    """Return a function that counts the keyword's hits until `is_done(reconnection count)`."""
    monkeypatch.setattr(reader, "_INITIAL_BACKOFF_S", 0.01)

    def detect(url, is_done):
        source = open_source(url)
        spotter = Spotter([synthetic_keyword])
        spotter.warm_up()
        stream = LiveStream(source, spotter, Rules(source.settings, None), reconnect=True)
        reports = []

        def poll():
            reports.extend(stream.poll())
            return is_done(stream.get_status().reconnections) and not stream._reader.has_pending

        wait_until(poll, 60)
        reports.extend(stream.finish())
        hits = [report.hit for report in reports if isinstance(report, HitReport)]
        return len({hit.id for hit in hits if hit.label == demo.WORD})

    return detect


@pytest.mark.parametrize(
    ("suffix", "spans_s"),
    [
        ("aac", [(0, 7), (0.5, 16)]),
        ("mp3", [(0, 5.4), (3, 16)]),
        ("mp3", [(0, 7), (3, 6.5), (4, 11), (4.5, 16)]),
        ("aac", [(0, 7), (8, 16)]),
    ],
    ids=["long burst", "cut within a word", "short connections", "no overlap"],
)
def test_each_word_is_reported_once_across_bursts(
    tmp_path, scene_wav, detect_words, suffix, spans_s
):
    options = ("-write_xing", 0) if suffix == "mp3" else ()
    content = run_ffmpeg("-i", scene_wav, *options, tmp_path / f"a.{suffix}").read_bytes()
    bytes_per_s = len(content) / DURATION_S
    bodies = [content[int(a * bytes_per_s) : int(b * bytes_per_s)] for a, b in spans_s]

    def send_next_span(request):
        if bodies:
            request.reply(200, bodies.pop(0))

    with servers.run_web_server(send_next_span) as url:
        assert detect_words(url, lambda count: count >= len(spans_s)) == len(WORD_STARTS_S)


def test_the_newest_hls_segment_is_not_reported_again(tmp_path, scene_wav, detect_words):
    run_ffmpeg("-i", scene_wav, "-hls_time", 4, "-hls_list_size", 0, tmp_path / "a.m3u8")
    header = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n"  # short durations make FFmpeg reload early
    entries = [f"#EXTINF:0.01,\n{path.name}\n" for path in sorted(tmp_path.glob("*.ts"))]
    segment_counts = [1, 2, 0, 2, 2, 3, 0, 3, 5]  # of each response; 0 is an outage

    def handle_request(request):
        if request.path.endswith(".ts"):
            request.reply(200, (tmp_path / request.path[1:]).read_bytes())
        elif segment_counts and (count := segment_counts.pop(0)):
            request.reply(200, (header + "".join(entries[:count])).encode())
        else:
            request.reply(503)

    with servers.run_web_server(handle_request) as url:
        assert detect_words(f"{url}/a.m3u8", lambda count: count >= 3) == len(WORD_STARTS_S)


def test_an_interrupted_download_continues_after_its_last_packet(tmp_path, scene_wav):
    content = run_ffmpeg("-i", scene_wav, tmp_path / "a.flac").read_bytes()
    bodies = [content[: len(content) * 3 // 4], content]

    def send_next_body(request):
        request.reply(200, bodies.pop(0), Content_Length=len(content))

    with servers.run_web_server(send_next_body) as url:
        source = open_source(url)
        with pytest.raises(AudioError, match="connection was lost"):
            list(source.blocks())
        duration_s = sum(len(block.samples) for block in source.resume()) / 16_000
    assert duration_s - source.repeated_s == pytest.approx(DURATION_S / 4, abs=0.2)


def test_a_burst_from_icecast_is_recognized(noise_wav):
    with servers.run_icecast(burst_bytes=65_535) as port:
        output = "-content_type", "application/ogg", "-f", "ogg", "-page_duration", 50_000
        mount = f"icecast://source:source@127.0.0.1:{port}/live"
        with servers.run_camera(noise_wav, "-c:a", "libopus", *output, mount):
            source = open_source(f"http://127.0.0.1:{port}/live")

            def read_seconds(connect, duration_s):
                sample_count = 0
                try:
                    for block in connect():
                        sample_count += len(block.samples)
                        if sample_count >= duration_s * 16_000:
                            return True
                except AudioError:  # the mount does not exist yet
                    return False

            wait_until(lambda: read_seconds(source.blocks, 1.5))
            assert read_seconds(source.resume, 0.1)
    assert source.repeated_s == pytest.approx(1.5, abs=0.2)


def test_identical_packets_that_arrive_in_real_time_are_not_dropped():
    def send_silence(request):
        request.reply(200, Content_Type="audio/L16; rate=8000")
        request.wfile.write(bytes(16_000 * 60) if not request_times else b"")
        request_times.append(time.monotonic())
        while len(request_times) > 1:
            request.wfile.write(bytes(1600))
            time.sleep(0.1)

    request_times = []
    with servers.run_web_server(send_silence) as url:
        source = open_source(url)
        with pytest.raises(AudioError, match="ended"):
            list(source.blocks())
        blocks = source.resume()
        assert not np.any(next(blocks).samples)
        blocks.close()
    assert source.repeated_s < CONTEXT_S
