"""The inputs that benchmarks share: audio, keywords and the speeds of the reference programs."""

import functools
import json
import subprocess
import wave
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from support import Corpus

from streamspot import Keyword, KeywordFolder, enroll, read_audio
from streamspot.audio.units import RATE_HZ
from streamspot.util.arrays import Float32Array
from tools.training.corpus import CORPUS_DIRECTORY, list_training_rows, read_table

WAKE_WORDS = "alexa", "computer", "jarvis", "smart_mirror"
TAKE_COUNT = 5  # the first recordings of a wake word are its takes, and the others are test audio
_SAMPLES_PER_HOUR = 3600 * RATE_HZ

list_test_paths = functools.cache(Corpus(CORPUS_DIRECTORY).list_paths)


def list_take_paths(word: str) -> list[Path]:
    return list_test_paths("wake", word)[:TAKE_COUNT]


def read_concatenated(paths: Iterable[Path]) -> Float32Array:
    return np.concatenate([read_audio(path) for path in paths]).clip(-1, 1)


def generate_hour(seed: int) -> Float32Array:
    """Return one hour of half speech and half street sounds, with each wake word three times."""
    rng = np.random.default_rng(seed)
    read_cached = functools.cache(read_audio)
    clips = []
    for word in WAKE_WORDS:
        clips += map(read_cached, rng.choice(list_test_paths("wake", word)[TAKE_COUNT:], 3))
    for set_name, target_count in (
        ("speech", _SAMPLES_PER_HOUR // 2),
        ("urban", _SAMPLES_PER_HOUR),
    ):
        paths = list_test_paths(set_name)
        while sum(map(len, clips)) < target_count:
            clips.append(read_cached(paths[rng.integers(len(paths))]))
    shuffled_clips = [clips[index] for index in rng.permutation(len(clips))]
    return np.concatenate(shuffled_clips)[:_SAMPLES_PER_HOUR]


def enroll_corpus_words(count: int) -> list[Keyword]:
    """Enroll `count` long words, each from one segment of training speech."""
    training_paths = {row.path for row in list_training_rows()}
    segments = {
        row["word"]: f"{CORPUS_DIRECTORY / row['path']}@{row['start']}-{row['end']}"
        for row in read_table("words.csv")
        if len(row["word"]) > 7 and row["path"] in training_paths
    }
    return [enroll(word, [segments[word]]) for word in list(segments)[:count]]


@dataclass(frozen=True)
class BenchmarkContext:
    """The directories and command-line options of one run."""

    temporary_directory: Path
    audio_directory: Path
    hours: int
    loads: tuple[str, ...]
    peers_python: Path | None

    def write_wav(self, name: str, blocks: Iterable[Float32Array]) -> Path:
        """Return the path of `name`. `blocks` is read only if the file does not exist yet."""
        path = self.audio_directory / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path = path.with_name(".partial")
            with wave.open(str(partial_path), "wb") as file:
                file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
                for block in blocks:
                    file.writeframes((block.clip(-1, 1) * 32767).astype("<i2").tobytes())
            partial_path.rename(path)
        return path

    def write_hour_files(self, count: int) -> list[Path]:
        return [
            self.write_wav(f"hours/{seed:02}.wav", map(generate_hour, [seed]))
            for seed in range(count)
        ]

    def enroll_wake_words(self, *, verifier: bool = True) -> Path:
        """Return a keyword directory that holds the four wake words."""
        name = "verified" if verifier else "unverified"
        keywords = KeywordFolder(self.temporary_directory / name)
        for word in WAKE_WORDS:
            if word not in keywords:
                keywords.save(enroll(word, list_take_paths(word), verifier=verifier))
        return keywords.path

    @functools.cached_property
    def peer_speeds(self) -> dict[str, int]:
        if not self.peers_python:
            return {}
        script_path = CORPUS_DIRECTORY.parent / "peers.py"
        command = [self.peers_python, script_path, *self.write_hour_files(1)]
        speeds = json.loads(subprocess.check_output(command))
        print(f"reference programs, in seconds of audio per CPU second: {speeds}")
        return speeds

    def format_speed(self, audio_s: float, cpu_s: float, *, live: bool = False) -> str:
        """Format seconds of audio per CPU second, and their ratio to the reference program's."""
        speed = audio_s / cpu_s
        peer_speed = self.peer_speeds.get("openwakeword_live" if live else "speech_embedding_batch")
        if not peer_speed:
            return f"{speed:,.0f}"
        return f"{speed:,.0f} ({speed / peer_speed:.1f}×)"
