"""Synthetic audio for `streamspot demo`: one scene, and a site whose streams arrive over ZeroMQ."""

import contextlib
import itertools
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zmq
from msgspec.structs import replace

from streamspot.audio import synthesis
from streamspot.audio.encoding import to_wav
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.events.model import EventModel
from streamspot.keywords.enrollment import enroll
from streamspot.keywords.store import KeywordFolder
from streamspot.live.listener import Listener
from streamspot.messages import Hit
from streamspot.outputs.publisher import Publisher
from streamspot.outputs.sockets import Socket
from streamspot.outputs.subscriber import Subscriber
from streamspot.settings import Settings, StreamSettings
from streamspot.spotter import Spotter
from streamspot.util.arrays import Float32Array

WORD = "marina"
SOUND = "siren"
SCENE_DURATION_S = 12
_PHONES = "mariina"
_BLOCK_SAMPLES = RATE_HZ // 10


def generate_takes() -> list[Float32Array]:
    """Return three takes of `WORD`, at different pitches and speeds."""
    words = [
        synthesis.generate_speech(_PHONES, pitch_hz=pitch_hz, phone_s=phone_s)
        for pitch_hz, phone_s in ((105, 0.1), (120, 0.12), (140, 0.11))
    ]
    return [np.pad(word / 2, to_samples(0.3)) for word in words]


def generate_scene() -> Float32Array:
    """Return two other words, `WORD` at 4 s in a voice unlike any take, and a siren from 6 s."""
    rng = np.random.default_rng(0)
    samples = synthesis.generate_noise(SCENE_DURATION_S, rng, slope=1) / 200
    for start_s, sound in (
        (0.8, synthesis.generate_speech("lemon", pitch_hz=130)),
        (2.2, synthesis.generate_speech("uloro", pitch_hz=130)),
        (4.0, synthesis.generate_speech(_PHONES, pitch_hz=130, phone_s=0.115)),
        (6.0, synthesis.generate_siren(4, rng, period_s=2.5)),
    ):
        samples[to_samples(start_s) :][: len(sound)] += sound / 3
    return samples.astype(np.float32)


def run_scene(settings: Settings) -> Iterator[Hit]:
    """Play the scene in real time, and yield its hits as a ZeroMQ subscriber receives them."""
    spotter = Spotter(
        [enroll(WORD, generate_takes(), verifier=False)],
        model=EventModel.load(settings.model),
        threshold=settings.threshold,
        search=settings.search,
        loud_noise=False,
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        Publisher("tcp://127.0.0.1:*") as publisher,
        Subscriber(publisher.endpoint) as subscriber,
        ThreadPoolExecutor(1) as executor,
    ):
        path = Path(directory, "scene.wav")
        path.write_bytes(to_wav(generate_scene()))
        listener = Listener(path, spotter, name="demo")

        def publish_messages() -> None:
            for message in listener:
                publisher.publish(message)

        publishing = executor.submit(publish_messages)
        try:
            while (message := subscriber.receive(timeout_s=0.5)) or not publishing.done():
                if isinstance(message, Hit):
                    yield message
        finally:
            listener.stop()
        publishing.result()


@contextlib.contextmanager
def run_synthetic_site(user_settings: Settings) -> Generator[Settings]:
    """Send synthetic streams, and yield the settings of a monitor with temporary storage."""
    loops = _generate_loops()
    stopped = threading.Event()
    context: zmq.Context[Socket] = zmq.Context()
    with tempfile.TemporaryDirectory() as directory, context, context.socket(zmq.PUB) as socket:
        socket.linger = 0
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        keywords = KeywordFolder(Path(directory, "keywords"))
        keywords.save(enroll(WORD, generate_takes(), verifier=False))
        streams = {
            name: StreamSettings(f"zmq://127.0.0.1:{port}/{name}", rate=RATE_HZ, encoding="f32le")
            for name in (*loops, "roof")  # the roof gets no audio, to show a stream that is down
        }
        # Synthetic speech is not classified as speech, so each word would also be a loud noise.
        streams["reception"] = replace(streams["reception"], labels=())
        sender = threading.Thread(target=_send_loops, args=(socket, loops, stopped))
        sender.start()
        try:
            yield Settings(
                keywords=keywords.path,
                data=Path(directory),
                publish="tcp://127.0.0.1:*",
                console=user_settings.console or "127.0.0.1:0",
                web=user_settings.web,
                streams=streams,
            )
        finally:
            stopped.set()
            sender.join()


def _generate_loops() -> dict[str, Float32Array]:
    """Return each stream's audio. The lengths differ, so that their sounds seldom coincide."""
    rng = np.random.default_rng(0)

    def generate_room(duration_s: int, start_s: float, sound: Float32Array) -> Float32Array:
        samples = synthesis.generate_noise(duration_s, rng, slope=1) / 200
        samples[to_samples(start_s) :][: len(sound)] = sound
        return samples.astype(np.float32)

    words, siren = np.split(generate_scene(), [to_samples(5.8)])
    crash = synthesis.generate_noise(0.6, rng, slope=1) * np.geomspace(0.8, 0.005, to_samples(0.6))
    return {
        "reception": generate_room(23, 1, words),
        "car park": generate_room(41, 8, siren),
        "loading bay": generate_room(31, 16, crash.astype(np.float32)),
        "stairwell": generate_room(10, 0, np.empty(0, np.float32)),
        "basement": np.zeros(RATE_HZ, np.float32),
    }


def _send_loops(socket: Socket, loops: dict[str, Float32Array], stopped: threading.Event) -> None:
    started_at = time.monotonic()
    for offset in itertools.count(0, _BLOCK_SAMPLES):
        if stopped.wait(started_at + offset / RATE_HZ - time.monotonic()):
            return
        for name, samples in loops.items():
            block = samples[offset % len(samples) :][:_BLOCK_SAMPLES]
            socket.send_multipart([name.encode(), block.tobytes()])
