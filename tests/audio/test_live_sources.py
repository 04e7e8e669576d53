"""One monitor process reads every kind of live source at once, from real servers."""

import contextlib
import signal
import time

import pytest
import servers
from sites import Site, format_stream_table, has_state
from support import find_free_port, run_command, run_ffmpeg, wait_until, write_wav

from streamspot import Hit, KeywordFolder, demo

PASSWORD = "p@ss#w0rd"
CODEC_ARGS = {
    "aac": ("-c:a", "aac", "-ar", 48_000, "-ac", 2),
    "aac-8k": ("-c:a", "aac", "-ar", 8000),
    "a-law": ("-c:a", "pcm_alaw", "-ar", 8000),
    "mu-law": ("-c:a", "pcm_mulaw", "-ar", 8000),
    "g726": ("-c:a", "g726", "-ar", 8000, "-b:a", "32k"),
}
WORKING_STREAMS = [*CODEC_ARGS, "rtsps", "hls", "icecast", "rtp", "sdp"]
ERRORS_BY_STREAM = {
    "video": "has no audio track",
    "wrong-password": "refused the user name or password",
    "unreachable": "Connection refused",
    "missing-path": "404",
    "untrusted-rtsps": "ca_file",
    "untrusted-hls": "ca_file",
    "unset": "STREAMSPOT_UNSET is not set",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, keyword_directory, real_scene):
    """Run a monitor on every stream above. The working ones repeat the keyword "jarvis"."""
    directory = tmp_path_factory.mktemp("sources")
    keyword_wav = write_wav(directory / "keyword.wav", real_scene[:64_000])
    video_input = "-f", "lavfi", "-i", "color=s=64x64:r=5:d=2"
    silent_video = run_ffmpeg(*video_input, "-g", 5, directory / "video.mp4")
    tls = servers.create_certificates(directory)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(servers.run_mediamtx(directory, PASSWORD, tls))
        icecast_port = stack.enter_context(servers.run_icecast())
        rtp_port = find_free_port()
        sdp_port = find_free_port()

        output_args = []
        for name, codec_args in CODEC_ARGS.items():
            output_args += *codec_args, *servers.build_rtsp_arguments(server, name)
        icecast_url = f"icecast://source:source@127.0.0.1:{icecast_port}/live"
        output_args += "-f", "mp3", "-ar", 44_100, icecast_url
        output_args += *CODEC_ARGS["mu-law"], "-f", "rtp", f"rtp://127.0.0.1:{rtp_port}"
        output_args += "-c:a", "pcm_s16be", "-f", "rtp", f"rtp://127.0.0.1:{sdp_port}"
        stack.enter_context(servers.run_camera(keyword_wav, *output_args))
        video_args = "-c", "copy", *servers.build_rtsp_arguments(server, "video")
        stack.enter_context(servers.run_camera(silent_video, *video_args))
        wait_until(lambda: server.log.read_text().count("is publishing") > len(CODEC_ARGS), 60)

        (directory / "l16.sdp").write_text(
            f"v=0\nc=IN IP4 127.0.0.1 \nm=audio {sdp_port} RTP/AVP 97\na=rtpmap:97 L16/16000/1 \n"
        )
        rtsp_url = f"rtsp://127.0.0.1:{server.rtsp}"
        rtsps_url = f"rtsps://127.0.0.1:{server.rtsps}/aac"
        hls_url = f"https://127.0.0.1:{server.hls}/aac/index.m3u8"
        credentials = {"user": "cam", "password": PASSWORD}
        rtsp_paths = *CODEC_ARGS, "video", "missing-path"
        tables = [
            *(
                format_stream_table(name, f"{rtsp_url}/{name}", **credentials)
                for name in rtsp_paths
            ),
            format_stream_table(
                "rtsps", rtsps_url.replace("//", "//cam:p%40ss%23w0rd@"), ca_file=tls.ca
            ),
            format_stream_table("hls", hls_url, ca_file=tls.ca, **credentials),
            format_stream_table("icecast", f"http://127.0.0.1:{icecast_port}/live"),
            format_stream_table("rtp", f"rtp://127.0.0.1:{rtp_port}"),
            format_stream_table("sdp", "l16.sdp"),
            format_stream_table("wrong-password", f"{rtsp_url}/aac", user="cam", password="w0rd"),
            format_stream_table(
                "unreachable", f"rtsp://127.0.0.1:{find_free_port()}/a", **credentials
            ),
            format_stream_table("untrusted-rtsps", rtsps_url, **credentials),
            format_stream_table("untrusted-hls", hls_url, **credentials),
            format_stream_table("unset", f"{rtsp_url}/aac") + 'password.env = "STREAMSPOT_UNSET"\n',
        ]
        site = Site(directory, keyword_directory, (), "".join(tables), "workers = 1")
        site.server = server
        yield stack.enter_context(site).start()


def find_or_wait(site, predicate):
    """Return the first matching message that was already received, or wait for the next one."""
    for message in site.received:
        if predicate(message):
            return message
    return site.wait_for_message(predicate, 60)


def match_keyword_hit(stream_name):
    """Return a predicate that matches a hit of "jarvis" on the stream."""
    return lambda message: (
        isinstance(message, Hit) and message.stream == stream_name and message.label == "jarvis"
    )


@pytest.mark.parametrize("stream_name", WORKING_STREAMS)
def test_the_keyword_is_detected_on_each_source(site, stream_name):
    assert find_or_wait(site, match_keyword_hit(stream_name)).stored


@pytest.mark.parametrize("stream_name", ERRORS_BY_STREAM)
def test_each_failure_is_reported_with_its_cause(site, stream_name):
    def has_expected_error(message):
        error = getattr(message, "error", None) or ""
        return message.stream == stream_name and ERRORS_BY_STREAM[stream_name] in error

    assert find_or_wait(site, has_expected_error).state == "down"
    assert "w0rd" not in site.log_path.read_text() + repr(site.received)


def test_a_stalled_camera_is_reported_and_recovers_without_blocking_other_streams(site):
    is_down = has_state("aac", "down")
    find_or_wait(site, match_keyword_hit("aac"))
    site.server.send_signal(signal.SIGSTOP)
    try:
        assert "no audio" in site.wait_for_message(is_down).error
        site.wait_for_message(match_keyword_hit("icecast"))
        site.wait_for_message(lambda message: is_down(message) and message.reconnections)
    finally:
        site.server.send_signal(signal.SIGCONT)
    site.wait_for_message(has_state("aac", "up"))
    hit = site.wait_for_message(match_keyword_hit("aac"))
    assert abs(hit.time.timestamp() - time.time()) < 20
    assert "aac: up again" in site.log_path.read_text()


def test_doctor_distinguishes_working_and_failing_streams(site):
    top_level, *stream_tables = site.config.read_text().split("[streams.")
    selected_names = "icecast", "video", "unreachable"
    selected_tables = [text for text in stream_tables if text.startswith(selected_names)]
    config = site.config.with_name("subset.toml")
    config.write_text("[streams.".join([top_level, *selected_tables]))
    find_or_wait(site, match_keyword_hit("icecast"))
    result = run_command("doctor", "--config", config)
    assert (result.returncode, result.stderr) == (1, "")
    assert "ok    stream icecast: audio arrives" in result.stdout
    assert "ok    ZeroMQ: in use by the running monitor" in result.stdout
    assert "WRONG stream unreachable" in result.stdout
    assert "w0rd" not in result.stdout


def test_a_microphone_is_retried_until_it_is_available(tmp_path, synthetic_keyword):
    KeywordFolder(tmp_path).save(synthetic_keyword)
    keyword_wav = write_wav(tmp_path / "keyword.wav", demo.generate_scene()[48_000:88_000])
    tables = format_stream_table("desk", "mic:PULSE") + format_stream_table(
        "missing", "mic:headset"
    )
    with servers.create_sound_environment() as env, Site(tmp_path, tmp_path, (), tables) as site:
        site.start(env=env).wait_for_message(has_state("desk", "down"))
        with servers.run_pulseaudio(env):
            site.wait_for_message(has_state("desk", "up"))
        assert "unplugged" in site.wait_for_message(has_state("desk", "down")).error
        with servers.run_pulseaudio(env):
            site.wait_for_message(has_state("desk", "up"))
            servers.play_to_microphone(keyword_wav, env)
            assert site.wait_for_message(lambda message: message.kind == "keyword").stream == "desk"
    assert not any(map(has_state("missing", "up"), site.received))
