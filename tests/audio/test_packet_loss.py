"""Live sources that lose packets or bytes."""

import contextlib
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from support import find_free_port

from streamspot import open_source
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError


def read_samples(source, sample_count):
    samples = np.empty(0, np.float32)
    with contextlib.closing(source.blocks()) as blocks:
        while len(samples) < sample_count:
            samples = np.append(samples, next(blocks).samples)
    return samples[:sample_count]


def publish_messages(messages, sample_count, **settings):
    """Return the first samples that a ZeroMQ source yields for `messages`, and its `lost_s`."""
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = 0
        publisher.rcvtimeo = 20_000
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        source = open_source(StreamSettings(f"zmq://127.0.0.1:{port}", rate=16_000, **settings))
        with ThreadPoolExecutor() as executor:
            future = executor.submit(read_samples, source, sample_count)
            publisher.recv()  # waits for the subscription
            for message in messages:
                publisher.send(message)
            return future.result(), source.lost_s


@pytest.mark.parametrize("index", [0, 1200, 3200])
def test_a_stray_byte_in_zeromq_pcm_is_removed_and_counted(generate_sine, index):
    expected = (generate_sine(0.3) * 32_768).astype("<i2")
    first, second, third = (part.tobytes() for part in np.split(expected, 3))
    corrupt = second[:index] + b"\x7f" + second[index:]
    samples, lost_s = publish_messages([first, corrupt, third], len(expected))
    errors = np.abs(samples - expected / 32_768)
    assert np.count_nonzero(errors) <= 2  # the position of the byte is inferred
    assert errors.max() < 0.1
    assert lost_s == 0.1


def test_a_nan_sample_does_not_end_a_connection(generate_sine):
    samples = generate_sine(0.1)
    messages = [samples.tobytes(), np.float32([np.nan]).tobytes(), samples.tobytes()]
    decoded, lost_s = publish_messages(messages, 3201, encoding="f32le")
    np.testing.assert_array_equal(decoded, [*samples, 0, *samples])
    assert lost_s > 0


def test_integers_that_are_read_as_floats_are_rejected(generate_sine):
    message = (generate_sine() * 3000).astype("<i2").tobytes()
    with pytest.raises(AudioError, match="not f32le"):
        publish_messages([message], 1, encoding="f32le")


def test_lost_rtp_packets_are_concealed_and_counted():
    port = find_free_port()
    source = open_source(f"rtp://127.0.0.1:{port}")
    payload = b"\xb0\xb0\x30\x30" * 40  # 20 ms of a 2 kHz tone in mu-law
    with ThreadPoolExecutor() as executor, socket.socket(type=socket.SOCK_DGRAM) as sender:
        future = executor.submit(read_samples, source, 4 * 16_000)
        sequence_number = 0
        while not future.done():
            header = struct.pack(">BBHII", 0x80, 0, sequence_number, 160 * sequence_number, 1)
            sender.sendto(header + payload, ("127.0.0.1", port))
            sequence_number += 2
            time.sleep(0.005)
        levels = future.result().reshape(-1, 160).std(axis=1)
    assert source.lost_s == pytest.approx(2, abs=0.25)
    assert levels.min() > levels.max() / 2
