"""`listen`, `watch` and `devices`, with a real sound server, an RTSP server and plain pyzmq."""

import contextlib
import json
import signal
import subprocess
import time
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import servers
import zmq
from scipy.signal import resample_poly
from support import (
    COMMAND,
    assert_refused,
    assert_same_hits,
    exclude_loud_noise,
    find_free_port,
    get_labels,
    mix_scene,
    parse_json_lines,
    run_command,
    run_process,
    wait_until,
    write_wav,
)

from streamspot import Hit, KeywordFolder, Subscriber, demo


class Subscription:
    """Records the (topic, fields) pairs that a plain SUB socket receives."""

    def __init__(self, socket, endpoint):
        self.endpoint = endpoint
        self.received = []
        self._socket = socket

    def wait_for_message(self, **fields):
        """Receive until the latest message has all `fields`, and return that message."""
        while not (self.received and fields.items() <= self.received[-1][1].items()):
            topic, body = self._socket.recv_multipart()
            self.received.append((topic, json.loads(body)))
        return self.received[-1][1]

    def get_hit_messages(self):
        return [message for topic, message in self.received if topic.startswith(b"hit/")]

    def get_finished_hits(self):
        hits = self.get_hit_messages()
        assert [hit["seq"] for hit in hits] == list(range(1, len(hits) + 1))
        return [SimpleNamespace(**hit) for hit in exclude_loud_noise(hits) if not hit["ongoing"]]


@pytest.fixture
def subscription():
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.rcvtimeo = 90_000
        socket.linger = 0
        socket.subscribe("")
        socket.connect(endpoint)
        yield Subscription(socket, endpoint)


@pytest.fixture
def start_listen(subscription, keyword_directory):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            command = [*COMMAND, "listen", *arguments, "--publish", subscription.endpoint]
            command += ["--keywords", keyword_directory, "--format", "jsonl"]
            return stack.enter_context(run_process(command, stdout=subprocess.PIPE, **options))

        yield start


@pytest.fixture
def sound_environment():
    with servers.create_sound_environment() as env, servers.run_pulseaudio(env):
        yield env


@pytest.fixture
def rtsp_server(tmp_path):
    with servers.run_mediamtx(tmp_path, "s3cret") as server:
        server.url = f"rtsp://cam:s3cret@127.0.0.1:{server.rtsp}/gate"
        yield server


def scan_real_scene(path, keyword_directory):
    result = run_command("scan", path, "--keywords", keyword_directory, "--format", "jsonl")
    hits = [SimpleNamespace(**hit) for hit in exclude_loud_noise(parse_json_lines(result))]
    assert get_labels(hits) == ["jarvis", "dog"]
    return hits


def assert_same_hits_after_alignment(actual, expected):
    """Compare with tolerances: a listener starts at an arbitrary sample, so its frames differ."""
    shift_s = expected[0].start - actual[0].start
    assert_same_hits(actual, expected, shift_s=shift_s, score_tolerance=0.1, time_tolerance_s=0.1)


def test_a_microphone_gives_the_hits_that_scan_prints(
    tmp_path, sound_environment, subscription, start_listen, real_scene, keyword_directory
):
    path = write_wav(tmp_path / "scene.wav", real_scene)
    listener = start_listen(env=sound_environment)
    assert subscription.wait_for_message(state="up")["stream"].startswith("mic:")
    servers.play_to_microphone(path, sound_environment)
    listener.send_signal(signal.SIGINT)
    subscription.wait_for_message(state="ended")
    expected = scan_real_scene(path, keyword_directory)
    assert_same_hits_after_alignment(subscription.get_finished_hits(), expected)
    assert [json.loads(line) for line in listener.stdout] == subscription.get_hit_messages()
    assert listener.wait() == 0


def test_devices_are_listed_and_an_unknown_one_is_rejected(sound_environment):
    assert "mic:pulse  (44100 Hz" in run_command("devices", env=sound_environment).stdout
    result = run_command("listen", "mic:headset", env=sound_environment)
    assert_refused(result, "no microphone is named", "pulse")


def test_enroll_records_takes_from_the_microphone(tmp_path, sound_environment):
    first, second, _ = demo.generate_takes()
    path = write_wav(tmp_path / "takes.wav", mix_scene(6, (1, first), (3.5, second)))
    command = [*COMMAND, "enroll", "said", "--record", "--takes", 2, "--no-verifier"]
    command += ["--keywords", tmp_path]
    with run_process(command, env=sound_environment, stderr=subprocess.PIPE) as process:
        assert b"(1 of 2)" in process.stderr.readline()
        servers.play_to_microphone(path, sound_environment)
        assert process.wait(60) == 0
    takes = KeywordFolder(tmp_path).load("said").takes
    assert [take.end_s - take.start_s for take in takes] == pytest.approx([0.7, 0.84], abs=0.08)


def test_rtsp_gives_the_hits_that_scan_prints(
    tmp_path, rtsp_server, subscription, start_listen, real_scene, keyword_directory
):
    expected = scan_real_scene(write_wav(tmp_path / "scene.wav", real_scene), keyword_directory)
    command = [
        *("ffmpeg", "-v", "error"),
        *("-f", "f32le", "-ar", 48_000, "-probesize", 32, "-analyzeduration", 1, "-i", "-"),
        *("-c:a", "aac", "-b:a", "128k", "-f", "rtsp", "-rtsp_transport", "tcp", rtsp_server.url),
    ]
    with run_process(command, stdin=subprocess.PIPE) as camera:

        def send(samples):
            for block in np.split(np.float32(resample_poly(samples, 3, 1)), len(samples) // 1600):
                camera.stdin.write(block.tobytes())
                camera.stdin.flush()
                time.sleep(0.1)

        send(mix_scene(1))
        wait_until(lambda: "is publishing" in rtsp_server.log.read_text())
        wrong_url = rtsp_server.url.replace("s3cret", "wr0ng")
        result = run_command("listen", wrong_url, "--publish", "tcp://127.0.0.1:*")
        assert_refused(result, "refused the user name or password")
        assert "wr0ng" not in result.stderr
        listener = start_listen(f"{rtsp_server.url}?token=s3cret", stderr=subprocess.PIPE)
        subscription.wait_for_message(state="starting")
        send(mix_scene(2))
        send(real_scene)
        camera.stdin.close()
        subscription.wait_for_message(state="down")
    assert_same_hits_after_alignment(subscription.get_finished_hits(), expected)
    stream_names = {message["stream"] for _, message in subscription.received}
    assert stream_names == {f"rtsp://127.0.0.1:{rtsp_server.rtsp}"}
    assert listener.wait() == 1  # a camera that disconnects is an error
    assert b"s3cret" not in listener.stdout.read() + listener.stderr.read()


def test_a_configured_file_plays_in_real_time_to_watch(tmp_path, subscription, start_listen):
    write_wav(tmp_path / "word.wav", np.outer(demo.generate_scene()[48_000:88_000], [0, 1]))
    config = tmp_path / "site.toml"
    config.write_text('loud_noise = false\n[streams."a/b"]\nsource = "word.wav"\nchannel = 2')
    command = [*COMMAND, "watch", subscription.endpoint, "--format", "jsonl"]
    with run_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        assert b"Watching" in watcher.stderr.readline()
        listener = start_listen("a/b", "--config", config)
        up = subscription.wait_for_message(state="up")
        hit = subscription.wait_for_message(kind="keyword")
        assert subscription.received[-1][0] == b"hit/keyword/marina/a%2Fb/"
        ended = subscription.wait_for_message(state="ended")
        assert (listener.wait(), json.loads(watcher.stdout.readline())) == (0, hit)
    up_at, hit_at, ended_at = (datetime.fromisoformat(item["time"]) for item in (up, hit, ended))
    assert up_at < hit_at < ended_at
    assert (ended_at - up_at).total_seconds() > 2


def test_listen_resolves_its_zeromq_filter_and_a_subscriber_counts_no_loss(
    tmp_path, subscription, start_listen
):
    path = write_wav(tmp_path / "scene.wav", demo.generate_scene()[56_000:128_000])
    config = tmp_path / "site.toml"
    config.write_text('zeromq.labels = ["Siren"]')
    hits = []
    with Subscriber(subscription.endpoint) as subscriber:
        listener = start_listen(path, "--config", config)
        while getattr(message := subscriber.receive(90), "state", "") != "ended":
            assert message, "no message within 90 s"
            if isinstance(message, Hit):
                hits.append(message)
    assert [(hit.seq, hit.label) for hit in hits] == [(1, "siren"), (2, "siren")]
    assert subscriber.lost_count == 0
    assert demo.WORD in [json.loads(line)["label"] for line in listener.stdout]


@pytest.mark.parametrize("setting", ["labels", "streams"])
def test_listen_rejects_an_unknown_name_in_its_zeromq_filter(tmp_path, setting):
    path = write_wav(tmp_path / "scene.wav", mix_scene(1))
    config = tmp_path / "site.toml"
    config.write_text(f'publish = "tcp://127.0.0.1:*"\nzeromq.{setting} = ["sirene"]')
    assert_refused(run_command("listen", path, "--config", config), "zeromq: ", "'sirene'")
