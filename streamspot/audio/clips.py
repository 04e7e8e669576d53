"""References to audio files and their segments, and the search for audio files in a directory."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from streamspot.audio.sources import MAX_CLIP_DURATION_S, read_audio, read_segment
from streamspot.audio.units import to_samples
from streamspot.messages import Hit
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError
from streamspot.util.times import parse_seconds
from streamspot.util.urls import redact_path

type ClipLike = Clip | Hit | str | os.PathLike[str]
type SegmentReadFunction = Callable[[Path, float, float], Float32Array]  # (path, start_s, end_s)

_NON_AUDIO_SUFFIXES = frozenset({
    ".bmp", ".csv", ".db", ".doc", ".docx", ".gif", ".htm", ".html", ".ini", ".jpeg", ".jpg",
    ".json", ".jsonl", ".log", ".m3u", ".m3u8", ".md", ".pdf", ".png", ".safetensors", ".sqlite3",
    ".sqlite3-shm", ".sqlite3-wal", ".srt", ".thm", ".toml", ".tsv", ".txt", ".vtt", ".webp",
    ".xls", ".xlsx", ".xml", ".yaml", ".yml",
})  # fmt: skip
_RANGE_SEPARATOR = re.compile(r"(?<![eE])[-\u2013]")  # a dash, except in an exponent such as 1e-05


@dataclass(frozen=True)
class Clip:
    """An audio file, or a segment of one."""

    path: Path
    span_s: tuple[float, float] | None = None  # None: the whole file

    @classmethod
    def parse(cls, value: ClipLike) -> Clip:
        """Create a clip from a path, a segment such as `FILE@12.3-13.1`, or a hit in a file."""
        if isinstance(value, Clip):
            return value
        if isinstance(value, Hit):
            return cls(Path(value.stream), (value.start, value.end))
        name, _, range_text = os.fspath(value).rpartition("@")
        match [parse_seconds(text) for text in _RANGE_SEPARATOR.split(range_text)]:
            case [float(start_s), float(end_s)] if name and not Path(value).exists():
                return cls(Path(name), (start_s, end_s))
        return cls(Path(value))

    def __str__(self) -> str:
        name = redact_path(self.path)
        return f"{name}@{self.start_s}-{self.end_s}" if self.span_s else name

    @property
    def start_s(self) -> float:
        return self.span_s[0] if self.span_s else 0.0

    @property
    def end_s(self) -> float:
        return self.span_s[1] if self.span_s else math.inf

    def read(self) -> Float32Array:
        """Decode the clip to 16 kHz mono, (n_samples,)."""
        return self.read_with_context((0, 0))[0]

    def read_with_context(
        self,
        context_s: tuple[float, float],
        *,
        max_duration_s: float = MAX_CLIP_DURATION_S,
        read: SegmentReadFunction = read_segment,
    ) -> tuple[Float32Array, slice]:
        """Decode the clip with up to `context_s` seconds before and after it.

        Return the samples, and the slice of them that is the clip.
        """
        if not self.span_s:
            samples = read_audio(self.path, max_duration_s=max_duration_s)
            return samples, slice(0, len(samples))
        start_s, end_s = self.span_s
        if not 0 <= start_s < end_s <= start_s + max_duration_s:
            raise AudioError(
                f"{self}: a segment must end after it starts, and within {max_duration_s:g} s"
            )
        before_s, after_s = context_s
        context_start_s = max(start_s - before_s, 0)
        samples = read(self.path, context_start_s, end_s + after_s)
        start_index = to_samples(start_s) - to_samples(context_start_s)
        end_index = to_samples(end_s) - to_samples(context_start_s)
        if start_index >= len(samples):
            raise AudioError(f"{self} starts past the end of the recording")
        return samples, slice(start_index, min(end_index, len(samples)))


def expand_clips(values: Iterable[ClipLike] | str | os.PathLike[str]) -> Iterator[Clip]:
    """Yield a clip for each file or segment, and for each audio file under a directory."""
    if isinstance(values, str | os.PathLike):
        values = [values]
    for clip in map(Clip.parse, values):
        if clip.path.is_dir():
            yield from map(Clip, list_audio_files(clip.path))
        else:
            yield clip


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _raise_audio_error(error: OSError) -> None:
    raise AudioError(f"{redact_path(error.filename)}: {str(error.strerror).lower()}")


def list_audio_files(
    directory: Path, on_error: Callable[[OSError], None] = _raise_audio_error
) -> list[Path]:
    """List the files under `directory`, sorted, except hidden files and known non-audio types.

    Symbolic links are followed, but no directory is visited twice.
    """
    audio_paths: list[Path] = []
    visited = {os.path.realpath(directory)}
    for parent, directory_names, file_names in directory.walk(
        on_error=on_error, follow_symlinks=True
    ):
        # In reverse order, so that the first of several links to one directory is kept.
        names_by_target = {
            os.path.realpath(parent / name): name
            for name in sorted(directory_names, reverse=True)
            if not is_hidden(name)
        }
        # A link to an ancestor would add all the siblings of `directory`.
        unvisited = {
            target: name
            for target, name in names_by_target.items()
            if target not in visited and not directory.resolve().is_relative_to(target)
        }
        directory_names[:] = sorted(unvisited.values())
        visited.update(unvisited)
        for path in (parent / name for name in file_names if not is_hidden(name)):
            # Keep a broken link, so that it is reported. Skip a pipe, which may never end.
            is_file_or_broken_link = path.is_file() or not path.exists()
            if is_file_or_broken_link and path.suffix.lower() not in _NON_AUDIO_SUFFIXES:
                audio_paths.append(path)
    return sorted(audio_paths)
