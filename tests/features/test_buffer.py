import numpy as np
import pytest
from hypothesis import given, strategies
from support import split_blocks, split_fractions

from streamspot.features.buffer import RingBuffer


@pytest.fixture
def buffer():
    """Return a buffer that holds rows 12 to 19. Each row's value is its index."""
    buffer = RingBuffer(history_length=3)
    for block in np.arange(20, dtype=np.float32).reshape(4, 5):
        buffer.push(block)
    return buffer


def test_rows_are_addressed_by_stream_index(buffer):
    assert buffer[12:14].tolist() == [12, 13]
    assert buffer[18:25].tolist() == [18, 19]


def test_slice_of_discarded_rows_raises_index_error(buffer):
    with pytest.raises(IndexError):
        buffer[11:14]


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [(10, 14, [0, 0, 12, 13]), (2, 5, [0, 0, 0]), (18, 25, [18, 19]), (22, 25, [])],
)
def test_read_padded_returns_zeros_for_discarded_rows(buffer, start, stop, expected):
    assert buffer.read_padded(start, stop).tolist() == expected


@given(split_fractions, strategies.integers(-10, 60), strategies.integers(0, 80))
def test_read_padded_returns_zeros_before_the_stream_for_any_split(fractions, start, length):
    samples = np.arange(1, 51, dtype=np.float32)
    buffer = RingBuffer(len(samples))
    for block in split_blocks(samples, fractions):
        buffer.push(block)
    expected = np.pad(samples, (10, 0))[start + 10 :][:length]
    np.testing.assert_array_equal(buffer.read_padded(start, start + length), expected)
