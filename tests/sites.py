"""Runs real monitors for tests: in a subprocess with ZeroMQ cameras, or in this process."""

import contextlib
import json
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx2
import numpy as np
import zmq
from support import COMMAND, find_free_port, run_process, wait_until

from streamspot import Hit, Monitor, Subscriber
from streamspot.console.server import serve_console
from streamspot.journal.writer import JournalWriter

CAMERA_PASSWORD = "hunter2-camera"


class Site:
    """A monitor's configuration, with cameras that send PCM over ZeroMQ and a subscriber.

    `top` is TOML for the top level, and `extra` is TOML that follows the streams.
    """

    def __init__(self, directory, keywords, streams=("gate",), extra="", top=""):
        self.directory = directory
        self.config = directory / "site.toml"
        self.data_directory = directory / "data"
        self.log_path = directory / "monitor.log"
        self.port = find_free_port()  # of the console
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self.endpoint = f"tcp://127.0.0.1:{find_free_port()}"
        self.received = []
        self._stack = contextlib.ExitStack()
        self._cameras = self._stack.enter_context(zmq.Context.instance().socket(zmq.PUB))
        self._cameras.linger = 0
        self.camera_port = self._cameras.bind_to_random_port("tcp://127.0.0.1")
        stream_tables = "".join(map(self.format_camera_table, streams))
        self.config.write_text(
            f'keywords = {json.dumps(str(keywords))}\ndata = "data"\npublish = "{self.endpoint}"\n'
            f'console = "{self.address}"\n{top}\n{stream_tables}\n{extra}'
        )
        self.subscriber = self._stack.enter_context(Subscriber(self.endpoint))

    def format_camera_table(self, name):
        source = f"zmq://127.0.0.1:{self.camera_port}/{_get_camera_topic(name)}"
        return format_stream_table(json.dumps(name), source, rate=16_000, encoding="f32le")

    def start(self, **options):
        log = self._stack.enter_context(self.log_path.open("a"))
        command = [*COMMAND, "monitor", "--config", self.config]
        self.process = self._stack.enter_context(
            run_process(command, stdin=subprocess.DEVNULL, stderr=log, **options)
        )
        return self

    def send(self, name, samples, speed=20):
        """Send `samples` to the stream `name`, at `speed` times real time."""
        for offset in range(0, len(samples), 8000):
            block = np.float32(samples[offset : offset + 8000]).tobytes()
            self._cameras.send_multipart([_get_camera_topic(name).encode(), block])
            time.sleep(0.5 / speed)

    def wait_for_message(self, condition, timeout_s=90, on_poll=lambda: None):
        """Return the next message that meets `condition`. All up to it are added to `received`."""

        def receive_match():
            on_poll()
            while message := self.subscriber.receive(0):
                self.received.append(message)
                if condition(message):
                    return True
            return False

        wait_until(receive_match, timeout_s)
        return self.received[-1]

    def wait_until_up(self, name):
        """Discard the pending messages, and send quiet noise until the stream `name` is up."""
        noise = np.random.default_rng(0).normal(0, 0.002, 1600)
        while self.subscriber.receive(0):
            pass
        self.wait_for_message(has_state(name, "up"), on_poll=lambda: self.send(name, noise))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def _get_camera_topic(name):
    return f"{name.encode().hex()}-"  # the terminator keeps one topic from being another's prefix


def format_stream_table(name, source, **settings):
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())
    return f'[streams.{name}]\nsource = "{source}"\n{"".join(lines)}'


def has_state(stream, state):
    """Return a condition for `Site.wait_for_message`."""
    return lambda message: (message.stream, getattr(message, "state", "")) == (stream, state)


def write_console_config(directory, extra="", console="127.0.0.1:0"):
    """Write a configuration with one stream, `gate`, whose camera refuses connections."""
    (directory / "keywords").mkdir(exist_ok=True)
    camera = f"admin:{CAMERA_PASSWORD}@127.0.0.1:{find_free_port()}/a?token={CAMERA_PASSWORD}"
    config = directory / "site.toml"
    config.write_text(
        'keywords = "keywords"\ndata = "data"\npublish = "tcp://127.0.0.1:*"\n'
        f'console = "{console}"\n[streams.gate]\nsource = "rtsp://{camera}"\n{extra}'
    )
    return config


@contextlib.contextmanager
def run_console(directory, extra=""):
    """Serve a console in this process. Yield its monitor, not yet running, and an HTTP client."""
    with (
        Monitor(write_console_config(directory, extra)) as monitor,
        serve_console(monitor) as url,
        httpx2.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        yield monitor, client


def store_hits(monitor, label, count=1, end=10):
    """Write event hits on `gate` to the journal of a monitor that is not running. Return them."""
    fields = {"stream": "gate", "kind": "event", "label": label, "score": 0.9, "peak": 7}
    hits = [Hit(**fields, start=6, end=end, time=datetime.now(UTC)) for _ in range(count)]
    with open_writer(monitor.data_directory) as writer:
        return writer.store(hits)


def open_writer(data_directory, **options):
    return contextlib.closing(JournalWriter(data_directory, **options))


def list_descendants(pid):
    """Return the ids of all processes below `pid`."""
    descendants = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent_pid = int(path.read_text().rpartition(")")[2].split()[1])
            if parent_pid == pid:
                child_pid = int(path.parent.name)
                descendants += [child_pid, *list_descendants(child_pid)]
    return descendants
