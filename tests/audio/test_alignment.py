import numpy as np

from streamspot.audio.alignment import TrackAligner
from streamspot.audio.blocks import Block


def create_block(value, sample_count):
    return Block(np.full(sample_count, value, np.float32))


def align(*steps):
    """Push each (track number, item), and return the samples of tracks 1 and 2."""
    aligner = TrackAligner([1, 2], max_block_samples=4, max_skew_samples=5)
    blocks = [block for number, item in steps for block in aligner.push(number, [item])]
    blocks += aligner.flush()
    return [
        "".join(f"{sample:.0f}" for block in blocks for sample in block.tracks[number].samples)
        for number in (1, 2)
    ]


def test_a_long_gap_in_one_track_waits_for_the_other_track():
    steps = (1, create_block(1, 2)), (1, 9), (1, create_block(1, 1)), (2, create_block(2, 3))
    assert align(*steps, (2, 8), (2, create_block(2, 1))) == ["110000000001", "222000000002"]


def test_a_track_that_starts_late_keeps_its_offset():
    steps = (1, create_block(1, 9)), (2, 10), (2, create_block(2, 2))
    assert align(*steps) == ["111111111000", "000000000022"]


def test_a_track_without_packets_does_not_delay_the_others():
    aligner = TrackAligner([1, 2], max_block_samples=10, max_skew_samples=5)
    assert list(aligner.push(1, [create_block(1, 6)]))
    assert list(aligner.push(1, [create_block(1, 1)]))
