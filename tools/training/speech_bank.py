"""Random scenes of speech, each frame with the vector that the keyword encoder should give.

The teacher, whisper-base, encodes the clean utterance. The scene holds cuts of it, at another
speed, pitch and distance, among noise.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.ndimage import binary_closing, find_objects, label
from scipy.signal import lfilter

from streamspot.audio import synthesis
from streamspot.audio.augmentation import augment
from streamspot.audio.conversion import resample
from streamspot.audio.units import NATS_PER_DB, RATE_HZ, compute_envelope_dbfs
from streamspot.keywords.dtw import normalize_rows
from streamspot.keywords.encoder import DELAY_FRAMES, FEATURE_COUNT
from streamspot.keywords.verifier import download_checkpoint, read_encoder_tensors
from streamspot.keywords.whisper import WhisperEncoder
from streamspot.util.arrays import Float32Array
from tools.training.corpus import list_training_rows
from tools.training.discriminants import fit_projection, pair_takes
from tools.training.parallel import map_in_processes
from tools.training.spectrograms import (
    BANDS,
    Spectrogram,
    draw_filter,
    looped,
    recorded,
    shifted,
    spectrogram,
)
from tools.training.speech import (
    Utterance,
    load_recorded_speech,
    splice_utterance,
    synthesize_utterances,
)

TEACHER = "openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb"
SCENE_FRAMES = 400
NO_SPEECH = np.eye(FEATURE_COUNT, dtype=np.float32)[-1]  # a separate axis
_LEAD_FRAMES = 152
_TAKES = frozendict(recorded=7, spliced=2, synthetic=3)
_ODDS = frozendict(recorded=1, spliced=0.4, synthetic=0.5)  # for a second of each


@dataclass(frozen=True, eq=False)
class TrainingExample:
    targets: Float32Array  # 50 a second
    takes: list[tuple[float, Spectrogram]]  # each with its speed
    edges: np.ndarray  # (n_words, 2), in seconds


def teach(utterances: list[Utterance]) -> list[Float32Array]:
    teacher = WhisperEncoder(read_encoder_tensors(download_checkpoint(*TEACHER)))
    teacher_frames = map_in_processes(
        lambda u: teacher.encode_samples(u.samples[: 30 * RATE_HZ]).astype(np.float16), utterances
    )
    said = (
        (word, u.speaker, frames[round(start * 50) : round(end * 50)])
        for u, frames in zip(utterances, teacher_frames, strict=True)
        for word, start, end in u.words
        if word
    )
    mean, projection = fit_projection(pair_takes(said), FEATURE_COUNT - 1)

    def targets_of(utterance: Utterance, frames: np.ndarray) -> Float32Array:
        spoken = np.pad(normalize_rows((frames - mean) @ projection), ((0, 0), (0, 1)))
        targets = np.tile(NO_SPEECH, (len(frames), 1))
        for _, start, end in utterance.words:
            span = slice(round(start * 50), round(end * 50))
            targets[span] = spoken[span]
        return targets

    return map_in_processes(targets_of, utterances, teacher_frames)


def _build_example(utterance: Utterance, targets: Float32Array, rng: Generator) -> TrainingExample:
    takes = [(1.0, spectrogram(utterance.samples))]
    for _ in range(_TAKES[utterance.origin] - 1):
        rate_hz = 200 * int(rng.integers(68, 98))
        takes.append(
            (rate_hz / RATE_HZ, spectrogram(augment(resample(utterance.samples, rate_hz), rng)))
        )
    return TrainingExample(targets, takes, np.array([edges for _, *edges in utterance.words]))


def _with_phrases(utterance: Utterance) -> Utterance:
    """Where no word times are known, the stretches between pauses stand in, as nameless words."""
    levels = compute_envelope_dbfs(utterance.samples, 160)
    runs = find_objects(label(binary_closing(levels > levels.max() - 33, np.ones(15)))[0])
    spans = [(run.start / 100, run.stop / 100) for (run,) in runs if run.stop - run.start >= 20]
    return replace(utterance, words=[("", start, end) for start, end in spans])


class SpeechBank:
    def __init__(self) -> None:
        rng, spoken = np.random.default_rng(0), load_recorded_speech()
        everything = spoken + synthesize_utterances(spoken, count=600)
        utterances = [u if u.words else _with_phrases(u) for u in everything if not u.is_held_out]
        long = [u for u in utterances if u.origin == "recorded" and len(u.samples) > 3 * RATE_HZ]
        utterances += map_in_processes(splice_utterance, long, rng.spawn(len(long)))
        taught, rngs = teach(utterances), rng.spawn(len(utterances))
        self._examples = map_in_processes(_build_example, utterances, taught, rngs)
        odds = [len(u.samples) * _ODDS[u.origin] for u in utterances]
        self._odds = np.cumsum(odds) / sum(odds)
        rows = [
            r
            for r in list_training_rows()
            if r.set not in ("speech", "arabic") and not r.is_held_out
        ]
        sounds = dict(
            zip(rows, map_in_processes(lambda r: spectrogram(r.read_audio()), rows), strict=True)
        )
        self._backgrounds = [sounds[row] for row in rows if row.is_steady]
        self._backgrounds += [
            spectrogram(synthesis.generate_noise(6, rng, slope=s)) for s in np.linspace(0, 2, 60)
        ]
        self._sounds = [sounds[row] for row in rows if row.duration_s > 1 and row.label != "speech"]

    def scene(self, rng: Generator) -> tuple[Float32Array, Float32Array]:
        """Levels (SCENE_FRAMES, BANDS, 2), and targets (SCENE_FRAMES / 2, FEATURES)."""
        frames = SCENE_FRAMES + _LEAD_FRAMES * (rng.random() < 0.7)
        power = np.zeros((frames, BANDS), np.float32)
        targets = np.tile(NO_SPEECH, (frames, 1))
        at = rng.integers(40) * rng.integers(2)
        while at < frames - 20:
            sound, taught, tail = self._phrase(rng)
            room = frames - at
            power[at : at + len(sound)] += sound[:room]
            targets[at : at + len(taught)] = taught[:room]
            at += len(sound) - tail + rng.integers(60)
        if rng.random() < 0.85:
            background = self._backgrounds[rng.integers(len(self._backgrounds))]
            power += looped(background, frames, rng, below_db=(2, 12, 45))
        if rng.random() < 0.25:
            sound = self._sounds[rng.integers(len(self._sounds))]
            power += looped(sound, frames, rng, below_db=(0, 12, 30))
        # Fresh fluctuation within each band, because a looped background's could be memorized.
        power *= _grain(frames, rng)
        late = np.vstack((np.tile(NO_SPEECH, (2 * DELAY_FRAMES, 1)), targets))[:frames]
        return recorded(power, rng)[-SCENE_FRAMES:], late[-SCENE_FRAMES::2]

    def _phrase(self, rng: Generator) -> tuple[Float32Array, Float32Array, int]:
        """A run of words: band powers, a target for each 10 ms, and the frames of echo after it."""
        example = self._examples[np.searchsorted(self._odds, rng.random())]
        speed, log_mel = example.takes[rng.integers(len(example.takes))]
        first = rng.integers(len(example.edges))
        last = min(first + rng.choice([0, 1, 2, 4, 8, 12]), len(example.edges) - 1)
        start_s, end_s = example.edges[first, 0], example.edges[last, 1]
        # Uneven pace, slower on the whole: a word said alone is drawn out.
        pace = np.exp(np.repeat(rng.normal(rng.uniform(-0.4, 0.15), 0.15, 70), 12)) * speed / 100
        times_s = start_s + np.cumsum(pace) - pace[0]
        times_s = times_s[: max(2, np.searchsorted(times_s, end_s))]
        rows = np.minimum((times_s * 100 / speed - 0.75).astype(int), len(log_mel) - 1)
        voiced = shifted(log_mel[rows], rng.normal(0, 0.6) * _BOW)
        gain = np.float32(-rng.uniform(0, 5) * NATS_PER_DB)
        sound = np.exp(voiced + (draw_filter(rng, 3) + gain))
        taught = example.targets[
            np.minimum((times_s * 50).round().astype(int), len(example.targets) - 1)
        ]
        tail = 0
        if rng.random() < 0.3:
            tail = 30
            sound = _smeared(np.pad(sound, ((0, tail), (0, 0))), rng)
        return sound, taught, tail


_GRAIN = np.random.default_rng(0).uniform(0.65, 1.35, (5000, BANDS)).astype(np.float32)
_BOW = np.sqrt(np.abs(np.sin(np.linspace(0, np.pi, BANDS))))


def _grain(frames: int, rng: Generator) -> Float32Array:
    return _GRAIN[rng.integers(len(_GRAIN) - frames) :][:frames]


def _smeared(power: Float32Array, rng: Generator) -> Float32Array:
    """A room's echo, as a decay of each band's power."""
    keep = 10 ** (-6 / (100 * rng.uniform(0.2, 0.8)))
    echo = lfilter([0, 1 - keep], [1, -keep], power, axis=0) * _grain(len(power), rng) ** 2
    return (power + echo * 10 ** rng.uniform(-0.7, 0.3)).astype(np.float32) / 2
