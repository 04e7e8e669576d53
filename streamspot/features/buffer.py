"""A bounded buffer of a stream's recent rows."""

import numpy as np

from streamspot.util.arrays import Float32Array


class RingBuffer:
    """Holds the latest block of a stream and the `history_length` rows before it.

    A row is a sample or a frame, and is addressed by its index in the whole stream. Rows are never
    overwritten, so a slice stays valid after later pushes.
    """

    def __init__(self, history_length: int) -> None:
        self._history_length = history_length
        self._storage: Float32Array = np.empty(0, np.float32)
        self._storage_start = 0  # the stream index of `_storage[0]`
        self._oldest_index = 0
        self.count = 0  # rows pushed so far

    def push(self, rows: Float32Array) -> None:
        self._oldest_index = max(self.count - self._history_length, 0)
        stop = self.count + len(rows)
        if stop - self._storage_start > len(self._storage) or not self.count:
            history = self[self._oldest_index : self.count]
            row_shape = rows.shape[1:]
            # With spare capacity, most live blocks need no reallocation.
            capacity = stop - self._oldest_index + self._history_length // 2
            self._storage = np.empty((capacity, *row_shape), np.float32)
            self._storage_start = self._oldest_index
            self._storage[: len(history)] = history.reshape(-1, *row_shape)
        self._storage[self.count - self._storage_start : stop - self._storage_start] = rows
        self.count = stop

    def __getitem__(self, span: slice[int, int, None]) -> Float32Array:
        """Return a view of `span`, clamped to the stream. Raise IndexError for discarded rows."""
        start = max(span.start, 0)
        if start < self._oldest_index:
            raise IndexError(
                f"start={start} precedes the oldest buffered index {self._oldest_index}"
            )
        stop = min(span.stop, self.count)
        return self._storage[start - self._storage_start : max(stop - self._storage_start, 0)]

    def read_padded(self, start: int, stop: int) -> Float32Array:
        """Return a copy of rows `start` to `min(stop, count)`.

        Rows that were discarded, or that precede the stream, are zeros.
        """
        rows = self[max(start, self._oldest_index) : stop]
        missing_count = max(min(self._oldest_index, stop) - start, 0)
        return np.concatenate((np.zeros((missing_count, *rows.shape[1:]), np.float32), rows))
