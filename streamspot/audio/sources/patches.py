"""Corrects the size fields at which FFmpeg would stop reading a file. The file is not modified."""

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from streamspot.audio.sources.containers import SIZE_TOLERANCE_BYTES, parse_uint32, read_bytes

_BOX_TYPE_PATTERN = re.compile(rb"[a-z][a-z0-9 ]{3}")
_FRAGMENT_PATTERN = re.compile(rb"moof\0\0\0\x10mfhd")
_SEARCH_BYTES = 1 << 20
_MAX_PATCHES = 1000


def patch_file(path: Path) -> Path | io.FileIO:
    """Return `path`, or a file object that reads it with corrected size fields."""
    header = read_bytes(path, 0, 1 << 16)
    patches: dict[int, bytes] = {}
    if header[:4] == b"RIFF" and header[8:12] == b"WAVE":
        patches = dict(_patch_wav_size(path, header))
    elif header[4:8] == b"ftyp" and b"mvex" in header:
        patches = dict(islice(_patch_mp4_fragments(path), _MAX_PATCHES))
    return _PatchedFile(path, patches) if patches else path


def _patch_wav_size(path: Path, header: bytes) -> Iterator[tuple[int, bytes]]:
    """Set the data size to "until the end" if the file understates it.

    That happens if the recorder crashed, and always above 4 GB.
    """
    declared_size = parse_uint32(header, 4) + 8
    excess = read_bytes(path, declared_size, SIZE_TOLERANCE_BYTES)
    if len(excess) < SIZE_TOLERANCE_BYTES or excess.startswith(b"ID3"):
        return
    chunk_offset = 12
    while chunk_offset < len(header):
        if header.startswith(b"data", chunk_offset):
            yield chunk_offset + 4, b"\xff" * 4
            return
        chunk_size = parse_uint32(header, chunk_offset + 4)
        chunk_offset += 8 + chunk_size + chunk_size % 2  # chunks are padded to an even size


def _patch_mp4_fragments(path: Path) -> Iterator[tuple[int, bytes]]:
    """Replace each corrupt box of a fragmented MP4 with padding up to the next fragment."""
    offset = 0
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        while len(header := file.read(16)) == 16:
            size = int.from_bytes(header[:4])
            if size == 1:
                size = int.from_bytes(header[8:])
            if size < 8 or not _BOX_TYPE_PATTERN.fullmatch(header[4:8]):
                fragment_offset = _find_fragment(path, offset + 16)
                if fragment_offset is None:
                    return
                size = fragment_offset - offset
                yield offset, b"\0\0\0\1free" + size.to_bytes(8)
            offset = file.seek(min(offset + size, 1 << 62))


def _find_fragment(path: Path, offset: int) -> int | None:
    """Return the offset of the first `moof` box that starts at or after `offset`."""
    while window := read_bytes(path, offset + 4, _SEARCH_BYTES + 16):
        if match := _FRAGMENT_PATTERN.search(window):
            return offset + match.start()
        offset += _SEARCH_BYTES
    return None


class _PatchedFile(io.FileIO):
    """A file in which each of `patches` replaces the bytes at its offset."""

    def __init__(self, path: Path, patches: Mapping[int, bytes]) -> None:
        super().__init__(path)
        self._patches = patches

    def read(self, size: int | None = -1, /) -> bytes:
        read_offset = self.tell()
        content = bytearray(super().read(size))
        for offset, patch in self._patches.items():
            start = offset - read_offset
            for index in range(max(start, 0), min(start + len(patch), len(content))):
                content[index] = patch[index - start]
        return bytes(content)

    def __del__(self) -> None:
        self.close()  # PyAV releases a file object without closing it
