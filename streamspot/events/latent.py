"""The stages before the SVM: from frames to feature rows, and from rows to latent vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from streamspot.audio.units import LEVELS_PER_SECOND, NATS_PER_DB, RATE_HZ
from streamspot.events.codebook import Codebooks
from streamspot.events.lpi import LatentSpace, RollingFoldIn, count_words
from streamspot.features.frontend import FrontEnd, get_hop_s
from streamspot.features.normalization import TO_LOG_MEL, MfccEncoder
from streamspot.nn.network import NETWORK_FORMAT, Network
from streamspot.settings import STANDARD_FRAMES, FrameSettings, TrainingSettings
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.util.arrays import BoolArray, Float32Array

HOP_S = 0.16
TAIL_S = 0.64  # the silence appended to audio, so that its last sound is scored too
SAMPLES_PER_LEVEL = RATE_HZ // LEVELS_PER_SECOND  # a "level" is one 10 ms step of an envelope
_INITIAL_FRAMES = 56  # inspected at the start of a stream for a decaying sound
_MIN_DECAY_NATS = 12 * NATS_PER_DB
_MAX_SVD_DOCUMENTS = 12_000


@dataclass(frozen=True)
class Windows:
    """The size and hop of the sliding windows, in feature rows. Window i ends at hop i + 1."""

    window_frames: int
    hop_frames: int
    hop_s: float

    @classmethod
    def from_durations(cls, *, window_s: float, step_s: float) -> Windows:
        hop_frames = max(1, round(HOP_S / step_s))
        return cls(max(1, round(window_s / step_s)), hop_frames, hop_frames * step_s)

    @property
    def window_s(self) -> float:
        return self.window_frames * self.hop_s / self.hop_frames

    def split_hops(self, rows: Float32Array) -> Float32Array:
        """Return the complete hops of `rows`, (n_hops, hop_frames, n_features)."""
        hop_count = len(rows) // self.hop_frames
        return rows[: hop_count * self.hop_frames].reshape(-1, self.hop_frames, rows.shape[1])

    def locate_rows(self, window_index: int) -> slice[int, int, None]:
        """Return the rows of the hops that a window overlaps."""
        hop_count = -(-self.window_frames // self.hop_frames)
        first_hop = max(window_index + 1 - hop_count, 0)
        return slice(first_hop * self.hop_frames, (window_index + 1) * self.hop_frames)

    def find_following(
        self, level_mask: BoolArray, window_count: int, *, min_delay_s: float, max_delay_s: float
    ) -> BoolArray:
        """Return a mask of the windows that end within the delays after a level in `level_mask`."""
        ends_s = np.arange(1, window_count + 1) * self.hop_s
        cumulative = np.append(0, np.cumsum(level_mask))
        stops, starts = (
            np.clip(np.round((ends_s - delay_s) * LEVELS_PER_SECOND), 0, len(level_mask))
            for delay_s in (min_delay_s, max_delay_s)
        )
        return np.asarray(cumulative[stops.astype(int)] > cumulative[starts.astype(int)])

    def find_loud(
        self, levels_db: Float32Array, window_count: int, *, range_db: float = 14
    ) -> BoolArray:
        """Return a mask of the windows whose middle has a level within `range_db` of the peak."""
        return self.find_following(
            levels_db > levels_db.max() - range_db,
            window_count,
            min_delay_s=0.2 * self.window_s,
            max_delay_s=0.8 * self.window_s,
        )


def to_log_odds(outputs: Float32Array) -> Float32Array:
    """Convert the bundled encoder's first outputs, for speech and then each alert, to log odds."""
    return outputs * 1.5 - 5


class _PrimedEncoder:
    """Runs the sound encoder, and primes it if the stream starts on a decaying sound.

    The encoder compares a sound with the audio before it, which a tightly trimmed clip lacks. Such
    a stream is therefore preceded by the quietest of its initial frames.
    """

    def __init__(self, network: Network) -> None:
        self._encoder = MfccEncoder(network)
        self._priming_frames = 2 * network.stride_frames
        self._initial_blocks: list[Float32Array] | None = []

    def push(self, frames: Float32Array) -> Float32Array:
        if self._initial_blocks is None:
            return self._encoder.push(frames)
        self._initial_blocks.append(frames)
        if sum(map(len, self._initial_blocks)) < _INITIAL_FRAMES:
            return self._encoder.push(frames[:0])
        frames = np.concatenate(self._initial_blocks)
        self._initial_blocks = None
        powers = np.exp(frames[:_INITIAL_FRAMES] @ TO_LOG_MEL).sum(axis=1).reshape(-1, 4)
        levels = np.log(powers.mean(axis=1))
        if levels[0] - levels.min() > _MIN_DECAY_NATS:
            quietest = frames[4 * levels.argmin() :][:4]
            self._encoder.push(np.resize(quietest, (self._priming_frames, frames.shape[1])))
        return self._encoder.push(frames)


@dataclass(frozen=True)
class FeatureExtractor:
    """Produces the feature rows that the codebooks quantize: frames, or an encoder's outputs.

    Extractors that produce the same rows are equal, so that models can share the computation.
    """

    frame_settings: FrameSettings
    encoder: Network | None

    @classmethod
    def from_settings(cls, frame_settings: FrameSettings | None) -> FeatureExtractor:
        """Return an extractor of plain frames or, for None, of the bundled encoder's outputs."""
        if frame_settings:
            return cls(frame_settings, None)
        layers, arrays = NETWORK_FORMAT.load(BUNDLED_MODELS_DIRECTORY / "sound_encoder.safetensors")
        return cls(STANDARD_FRAMES, Network.from_arrays(layers, arrays))

    @property
    def step_s(self) -> float:
        """The time between two rows."""
        return get_hop_s(self.frame_settings) * (self.encoder.stride_frames if self.encoder else 1)

    def create_stream(self) -> Callable[[Float32Array], Float32Array]:
        """Return a stateful function that converts each block of one stream's frames to rows."""
        return _PrimedEncoder(self.encoder).push if self.encoder else lambda frames: frames

    def compute_rows(self, samples: Float32Array) -> Float32Array:
        """Return all rows of a complete signal, (n_rows, n_features)."""
        frames = FrontEnd(self.frame_settings).compute_frames(samples)
        blocks = np.array_split(frames, len(frames) // 1000 + 1)
        return np.concatenate(list(map(self.create_stream(), blocks)))


@dataclass(frozen=True)
class LatentEncoder:
    """Converts feature rows to latent vectors, through the codebooks and the latent space."""

    settings: TrainingSettings
    extractor: FeatureExtractor
    codebooks: Codebooks
    space: LatentSpace

    @classmethod
    def fit(
        cls,
        clips: Sequence[tuple[int, Float32Array]],
        extractor: FeatureExtractor,
        settings: TrainingSettings,
        rng: Generator,
    ) -> LatentEncoder:
        """Fit the codebooks and the space to `clips`, each a label index with its feature rows."""
        codebooks = Codebooks.fit(
            np.concatenate([rows for _, rows in clips]),
            codebook_count=settings.codebooks,
            word_count=settings.words,
            rng=rng,
        )
        documents = [(label, codebooks.quantize(rows)) for label, rows in clips]
        if settings.documents == "windows":
            windows = Windows.from_durations(window_s=settings.window_s, step_s=extractor.step_s)
            documents = [
                (label, words[start : start + windows.window_frames])
                for label, words in documents
                for start in range(0, len(words), windows.window_frames)
            ]
        indexes = rng.permutation(len(documents))[:_MAX_SVD_DOCUMENTS]
        labels, sampled_words = zip(*(documents[index] for index in indexes), strict=True)
        counts = count_words(sampled_words, codebooks.vocabulary_size)
        space = LatentSpace.fit(counts, np.array(labels), settings)
        return cls(settings, extractor, codebooks, space)

    @property
    def windows(self) -> Windows:
        return Windows.from_durations(window_s=self.settings.window_s, step_s=self.extractor.step_s)

    def create_rolling_fold_in(self) -> RollingFoldIn:
        return RollingFoldIn(
            self.space,
            codebook_count=len(self.codebooks.words),
            window_frames=self.windows.window_frames,
            hop_frames=self.windows.hop_frames,
        )

    def encode_windows(self, rows: Float32Array) -> Float32Array:
        """Return the vector of each sliding window, (n_windows, rank)."""
        return self.create_rolling_fold_in().push(self.codebooks.quantize(rows))

    def encode_clip(self, rows: Float32Array) -> Float32Array:
        """Return one vector for all the rows, (rank,)."""
        return self.space.fold_in_document(self.codebooks.quantize(rows))

    def encode_documents(self, rows: Float32Array) -> Float32Array:
        """Return the SVM's inputs, (n_documents, rank): one per window, or one for the clip."""
        if self.settings.documents == "clips":
            return self.encode_clip(rows)[None]
        return self.encode_windows(rows)
