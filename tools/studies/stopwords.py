"""Repeat the stopword study of Kim et al. on folds 1 to 4 of ESC-50, and draw its figures."""

import itertools
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from streamspot import load_settings, read_audio
from streamspot.evaluation.plots import create_figure
from streamspot.events.codebook import Codebooks
from streamspot.events.latent import FeatureExtractor
from streamspot.events.lpi import LatentSpace, compute_word_importance, count_words
from streamspot.settings import StopwordMeasure, TrainingSettings, override_settings
from streamspot.util.arrays import Float32Array, Int64Array
from tools.training.corpus import CORPUS_DIRECTORY, list_training_rows, read_table
from tools.training.parallel import map_in_processes

ROOT = Path(__file__).resolve().parents[2]
GAMMAS = (0, 0.02, 0.05, 0.1, 0.15, 0.2)
MEASURES = get_args(StopwordMeasure.__value__)
LINE_STYLES = ("-", "--", "-.", ":")
# Model-labelled, one class at a time, from the names of the classes.
ONOMATOPOEIA = frozendict(
    bang="fireworks door_wood_knock", bark="dog coughing sneezing", beep="clock_alarm car_horn",
    buzz="insects chainsaw", caw="crow frog hen", chirp="chirping_birds crickets",
    clap="clapping", clink="glass_breaking can_opening", crackle="crackling_fire",
    creak="door_wood_creaks", ding="church_bells", glug="drinking_sipping pouring_water",
    grunt="pig snoring", haha="laughing", moo="cow sheep", plop="water_drops",
    rasp="hand_saw brushing_teeth breathing", rumble="thunderstorm train airplane",
    splash="rain sea_waves toilet_flush", tap="footsteps keyboard_typing",
    tick="clock_tick mouse_click", wail="siren crying_baby cat rooster",
    whir="engine helicopter vacuum_cleaner washing_machine", whoosh="wind",
)  # fmt: skip


class Collection(NamedTuple):
    settings: TrainingSettings
    counts: Float32Array  # (n_clips, n_words)
    labels: dict[str, Int64Array]  # by labeling scheme
    recordings: list[str]


def build_collection(rows: list[dict[str, str]], settings: TrainingSettings) -> Collection:
    """Count each clip's words. As in the paper, all folds share one unsupervised vocabulary."""
    extractor = FeatureExtractor.from_settings(settings.frames)
    clips = map_in_processes(
        lambda row: extractor.compute_rows(read_audio(CORPUS_DIRECTORY / row["path"])), rows
    )
    codebooks = Codebooks.fit(
        np.vstack(clips),
        codebook_count=settings.codebooks,
        word_count=settings.words,
        rng=np.random.default_rng(0),
    )
    counts = count_words([codebooks.quantize(clip) for clip in clips], codebooks.vocabulary_size)
    word_by_class = {name: word for word, names in ONOMATOPOEIA.items() for name in names.split()}
    classes = [row["label"] for row in rows]
    schemes = {"onomatopoeic": [word_by_class[name] for name in classes], "semantic": classes}
    labels = {scheme: np.unique_inverse(names).inverse_indices for scheme, names in schemes.items()}
    recordings = [Path(row["path"]).stem.split("-")[1] for row in rows]
    return Collection(settings, counts, labels, recordings)


def compute_f_measure(
    collection: Collection, scheme: str, measure: StopwordMeasure, gamma: float
) -> float:
    """Return the cross-validated macro F-measure in percent. A recording's clips share a fold."""
    settings = override_settings(collection.settings, stopwords=measure, gamma=gamma)
    labels = collection.labels[scheme]
    folds = StratifiedGroupKFold(10, shuffle=True, random_state=0)
    predictions = np.empty_like(labels)
    for train, test in folds.split(labels, labels, collection.recordings):
        space = LatentSpace.fit(collection.counts[train], labels[train], settings)
        vectors = space.fold_in_counts(collection.counts)
        predictions[test] = SVC(C=10).fit(vectors[train], labels[train]).predict(vectors[test])
    return 100 * f1_score(labels, predictions, average="macro")


def draw_frequencies(collection: Collection) -> None:
    idf, df = (
        compute_word_importance(collection.counts, collection.labels["semantic"], measure)
        for measure in ("idf", "df")
    )
    with create_figure(ROOT / "docs" / "word-frequencies.png", size_inches=(6, 3)) as figure:
        idf_axes = figure.subplots()
        idf_axes.plot(np.sort(idf), label="IDF")
        idf_axes.set(xlabel="Acoustic words, by rising IDF", ylabel="IDF")
        df_axes = idf_axes.twinx()
        df_axes.plot(df[np.argsort(idf)], "C1--", label="DF")
        df_axes.set(ylabel=f"DF, of {len(collection.counts):,} clips")
        figure.legend(loc="outside upper center", ncols=2)


def draw_f_measures(collections: dict[str, Collection]) -> None:
    measures, gammas = zip(*itertools.product(MEASURES, GAMMAS), strict=True)
    with create_figure(ROOT / "docs" / "stopword-study.png", size_inches=(8, 6)) as figure:
        for (name, collection), row in zip(collections.items(), figure.subplots(2, 2), strict=True):
            for scheme, axes in zip(collection.labels, row, strict=True):
                run_trial = partial(compute_f_measure, collection, scheme)
                results = map_in_processes(run_trial, measures, gammas)
                curves = np.reshape(results, (len(MEASURES), -1))
                for measure, curve, line_style in zip(MEASURES, curves, LINE_STYLES, strict=True):
                    axes.plot(GAMMAS, curve, line_style, marker=".", label=measure)
                    values = (f"{value:.1f}" for value in curve)
                    print(f"{name:<9}{scheme:<13}{measure:<12}", *values)
                axes.set(title=f"{name}: {scheme} labels", xlabel="γ", ylabel="F-measure, %")
        figure.legend(handles=axes.lines, loc="outside upper center", ncols=4)


def main() -> None:
    manifest = read_table("manifest.csv")
    rows = [row for row in manifest if row["set"] == "esc50" and row["split"] == "train"]
    # The default settings use the sound encoder, so its training clips are excluded there.
    encoder_paths = {row.path for row in list_training_rows() if not row.is_held_out}
    unseen_rows = [row for row in rows if row["path"] not in encoder_paths]
    collections = {
        "Paper": build_collection(rows, load_settings(ROOT / "configs" / "paper.toml").training),
        "Defaults": build_collection(unseen_rows, TrainingSettings()),
    }
    print(f"{len(rows)} and {len(unseen_rows)} clips; γ of {GAMMAS}")
    draw_frequencies(collections["Paper"])
    draw_f_measures(collections)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The least populated class")
    with threadpool_limits(1):
        main()
