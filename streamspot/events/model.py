"""An event model: all stages from frames to scores, and its file format."""

import os
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
from scipy.special import expit

from streamspot.audio.units import compute_envelope_dbfs, to_samples
from streamspot.events.classifier import Classifier, RbfKernel
from streamspot.events.codebook import Codebooks
from streamspot.events.corrections import Correction, SuppressionFilter
from streamspot.events.latent import SAMPLES_PER_LEVEL, TAIL_S, FeatureExtractor, LatentEncoder
from streamspot.events.loudness import LOUD_NOISE
from streamspot.events.lpi import LatentSpace
from streamspot.labels.counts import DetectionCounts
from streamspot.labels.dataset import BACKGROUND
from streamspot.labels.names import normalize_label
from streamspot.nn.network import Layer, Network
from streamspot.settings import DEFAULT_THRESHOLD, MIN_THRESHOLD, FrameSettings, TrainingSettings
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.storage.tensors import TensorFormat
from streamspot.util.arrays import Float32Array

BUNDLED_MODEL_PATH = BUNDLED_MODELS_DIRECTORY / "events.safetensors"
LOG_ODDS_PER_MARGIN = 4.0  # converts an SVM margin to a score


class _Header(msgspec.Struct):
    """The encoded field names are file format."""

    labels: tuple[str, ...]
    has_background: bool = msgspec.field(name="knows_background")
    settings: TrainingSettings
    frames: FrameSettings
    encoder: tuple[Layer, ...] | None
    svm_gamma: float
    figures: tuple[DetectionCounts, ...] = ()
    includes_bundled: bool = msgspec.field(default=False, name="keeps_shipped")
    margin_offsets: tuple[float, ...] = msgspec.field(default=(), name="cuts")
    optional_labels: tuple[str, ...] = ()
    model_labeled: tuple[str, ...] = ()


_FORMAT = TensorFormat("event model", 1, _Header)


@dataclass(frozen=True)
class EventModel:
    """Scores sound events. `train` creates one, and `load()` returns the bundled one."""

    labels: tuple[str, ...]
    has_background: bool  # whether it was trained with background clips
    latent: LatentEncoder
    classifier: Classifier
    figures: tuple[DetectionCounts, ...] = ()  # measured on clips that it was not fitted to
    # What was subtracted from each label's margin, to limit false alarms.
    margin_offsets: tuple[float, ...] = ()
    bundled: EventModel | None = None  # runs alongside, for the labels that this model lacks
    suppression_filters: Mapping[str, SuppressionFilter] = field(default_factory=dict)
    optional_labels: frozenset[str] = frozenset()  # off unless a stream names them
    # The labels whose `figures` count agreement with another model, not with people.
    model_labeled: frozenset[str] = frozenset()

    @property
    def parts(self) -> list[EventModel]:
        """This model, and the bundled one if it runs alongside."""
        return [self, self.bundled] if self.bundled else [self]

    @property
    def all_labels(self) -> list[str]:
        return [label for part in self.parts for label in part.labels]

    @property
    def default_labels(self) -> list[str]:
        return [
            label
            for part in self.parts
            for label in part.labels
            if label not in part.optional_labels
        ]

    def select_labels(self, labels: Container[str]) -> EventModel:
        """Return this part of the model with only the SVMs of `labels`."""
        columns = [column for column, label in enumerate(self.labels) if label in labels]
        if len(columns) == len(self.labels):
            return self
        return replace(
            self,
            labels=tuple(self.labels[column] for column in columns),
            classifier=self.classifier.select_labels(columns),
        )

    def with_bundled_model(self) -> EventModel:
        """Return a model that also detects the bundled labels that this one lacks."""
        bundled = EventModel.load()
        replaced_labels = set(map(normalize_label, self.labels))
        return replace(self, bundled=bundled.select_labels(set(bundled.labels) - replaced_labels))

    def corrected(self, corrections: Iterable[Correction]) -> EventModel:
        """Return a model that suppresses `corrections`, in place of any earlier corrections."""
        corrections = list(corrections)
        filters = {}
        for label in (*self.labels, LOUD_NOISE):
            label_corrections = [
                correction
                for correction in corrections
                if normalize_label(correction.label) == normalize_label(label)
            ]
            if label_corrections:
                filters[label] = SuppressionFilter.fit(label_corrections, self.latent)
        bundled = self.bundled.corrected(corrections) if self.bundled else None
        return replace(self, suppression_filters=filters, bundled=bundled)

    def compute_scores(self, vectors: Float32Array) -> Float32Array:
        """Take document vectors (n_documents, rank); return (n_documents, n_labels)."""
        scores: Float32Array = expit(LOG_ODDS_PER_MARGIN * self.classifier.compute_margins(vectors))
        scores[~vectors.any(axis=1)] = 0  # documents with only stopwords
        return scores

    def apply_corrections(
        self, scores: Float32Array, get_rows: Callable[[int], Float32Array]
    ) -> None:
        """Zero the `scores` of the documents in which a label's likeliest hop is corrected.

        `get_rows(i)` returns the feature rows of document i.
        """
        for label, suppression in self.suppression_filters.items():
            if label not in self.labels:
                continue
            column = self.labels.index(label)
            for index in np.flatnonzero(scores[:, column] >= MIN_THRESHOLD).tolist():
                hops = self.latent.windows.split_hops(get_rows(index))
                if len(hops):
                    vectors = np.array([self.latent.encode_clip(hop) for hop in hops])
                    margins = self.classifier.compute_margins(vectors)[:, column]
                    scores[index, column] *= not suppression.is_suppressed(hops[margins.argmax()])

    def classify(self, samples: Float32Array) -> tuple[str, float]:
        """Return the most likely label of a whole 16 kHz clip, and its score."""
        if self.latent.settings.documents == "windows" or not len(samples):
            samples = np.pad(samples, (0, to_samples(TAIL_S)))
        if self.has_background or self.bundled:  # the answer that a scan would give
            default_labels = set(self.default_labels)
            parts = [part.select_labels(default_labels) for part in self.parts]
            scores = np.concatenate([part._compute_peak_scores(samples) for part in parts])
            if scores.max() < DEFAULT_THRESHOLD:
                return BACKGROUND, 1 - float(scores.max())
        else:
            scores = self._compute_closed_set_scores(samples)
        return self.default_labels[scores.argmax()], float(scores.max())

    def _compute_peak_scores(self, samples: Float32Array) -> Float32Array:
        rows = self.latent.extractor.compute_rows(samples)
        scores = self.compute_scores(self.latent.encode_documents(rows))
        if self.latent.settings.documents == "clips":
            self.apply_corrections(scores, lambda _: rows)
        else:
            self.apply_corrections(scores, lambda i: rows[self.latent.windows.locate_rows(i)])
        return np.asarray(scores.max(axis=0))

    def _compute_closed_set_scores(self, samples: Float32Array) -> Float32Array:
        """Score each label by its mean margin, for a clip that must have one of the labels."""
        vectors = self.latent.encode_documents(self.latent.extractor.compute_rows(samples))
        margins = self.classifier.compute_margins(vectors)
        if self.latent.settings.documents == "windows":
            levels_db = compute_envelope_dbfs(samples, SAMPLES_PER_LEVEL)
            is_loud = self.latent.windows.find_loud(levels_db, len(margins), range_db=25)
            if is_loud.any():
                margins = margins[is_loud]
        # The offsets are undone: in a choice among labels, they would only favor a wrong label.
        offsets = np.array(self.margin_offsets or 0)
        return np.asarray(expit(LOG_ODDS_PER_MARGIN * (margins.mean(axis=0) + offsets)))

    def save(self, path: str | os.PathLike[str]) -> None:
        latent = self.latent
        encoder = latent.extractor.encoder
        header = _Header(
            labels=self.labels,
            has_background=self.has_background,
            settings=latent.settings,
            frames=latent.extractor.frame_settings,
            encoder=encoder.layers if encoder else None,
            svm_gamma=self.classifier.kernel.gamma,
            figures=self.figures,
            includes_bundled=self.bundled is not None,
            margin_offsets=self.margin_offsets,
            optional_labels=tuple(sorted(self.optional_labels)),
            model_labeled=tuple(sorted(self.model_labeled)),
        )
        arrays = {
            "projection": latent.codebooks.projection,
            "words": latent.codebooks.words,
            "basis": latent.space.basis,
            "stopped": latent.space.is_stopword,
            "landmarks": self.classifier.kernel.landmarks,
            "weights": self.classifier.weights,
            "intercepts": self.classifier.intercepts,
        }
        _FORMAT.save(Path(path), header, arrays | dict(encoder.to_arrays() if encoder else {}))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> EventModel:
        """Load a model that `train` created or, without `path`, the bundled model."""
        header, arrays = _FORMAT.load(Path(path or BUNDLED_MODEL_PATH))
        encoder = Network.from_arrays(header.encoder, arrays) if header.encoder else None
        latent = LatentEncoder(
            header.settings,
            FeatureExtractor(header.frames, encoder),
            Codebooks(arrays["projection"], arrays["words"]),
            LatentSpace(arrays["basis"], arrays["stopped"], header.settings.term_weight == "root"),
        )
        kernel = RbfKernel(arrays["landmarks"], header.svm_gamma)
        classifier = Classifier(kernel, arrays["weights"], arrays["intercepts"])
        model = cls(
            header.labels,
            header.has_background,
            latent,
            classifier,
            header.figures,
            header.margin_offsets,
            optional_labels=frozenset(header.optional_labels),
            model_labeled=frozenset(header.model_labeled),
        )
        return model.with_bundled_model() if header.includes_bundled else model
