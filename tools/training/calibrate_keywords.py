"""Fit the logistic models that convert a candidate's evidence to a score, on held-out speakers.

Run it after make_keyword_reference. It also prints the miss rate after each stage.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from streamspot.features.frontend import SharedFrontEnds
from streamspot.keywords.detector import KeywordDetector
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.scoring import SCORING_FILE, Evidence, LogisticModel, ScoringModels
from streamspot.settings import SearchSettings
from tools.training.keyword_trials import Trials, create_trials
from tools.training.parallel import map_in_processes

# False candidates that pass the screen, per keyword in continuous speech. This sets the CPU cost.
SCREENED_PER_HOUR = 150
FALSE_ALARMS_PER_HOUR = 1.0  # per keyword, at a score of 0.5
_GROUP_COUNT = 4  # of keywords, to distribute among the processes
_MAX_FALSE_ALARM_RATIO = 3  # one keyword counts for at most this multiple of the mean

_KEYWORD_KEYS = ("log_length", "scarcity", "typed")
_MATCH_KEYS = ("dtw_cost", "rarity", "lead", "worst_cost")
_DTW_KEYS = (*_KEYWORD_KEYS, *_MATCH_KEYS, "stretch", "muffled", "alone")
_SCREEN_KEYS = (*_DTW_KEYS, "svm_margin")
_ENCODER_KEYS = (*_SCREEN_KEYS, "misclassification")
_VERIFIER_DTW_KEYS = tuple(f"verifier_{key}" for key in _MATCH_KEYS)
_VERIFIER_KEYS = (*_ENCODER_KEYS, *_VERIFIER_DTW_KEYS, "verifier_svm_margin")


@dataclass(frozen=True)
class LabeledCandidate:
    name: str
    occurrence: int | None  # its index in `Trials.occurrences`, or None for a false alarm
    evidence: Evidence


def collect_candidates(
    trials: Trials, keywords: list[Keyword], screen: LogisticModel | None
) -> list[LabeledCandidate]:
    """Return the candidates that pass `screen`, with all evidence.

    Without `screen`, return every candidate with only its inexpensive evidence.
    """
    detector = KeywordDetector(keywords, SearchSettings())
    front_ends = SharedFrontEnds(detector.frame_settings)
    similar_words = defaultdict(list)
    for keyword in keywords:
        for index, (word, start_s, end_s) in enumerate(trials.occurrences):
            if keyword.name[:6] in word:
                similar_words[keyword.name].append((index, word, start_s - 0.2, end_s + 0.2))
    candidates = []
    for block in trials.blocks:
        frames = detector.encode_block(front_ends.push(block))
        for candidate, match in detector.screener.propose_candidates(frames):
            name = candidate.keyword.name
            middle_s = sum(candidate.span_s) / 2
            overlapping = [
                (index, word)
                for index, word, start_s, end_s in similar_words[name]
                if start_s <= middle_s <= end_s
            ]
            occurrence = next((index for index, word in overlapping if word == name), None)
            if overlapping and occurrence is None:
                continue  # "little" in "belittled" is neither a hit nor a false alarm
            if screen:
                if not (candidate.passes_screen(screen) and detector.verify_candidate(candidate)):
                    continue
                detector.screener.add_misclassification(candidate, match)
            candidates.append(LabeledCandidate(name, occurrence, candidate.evidence))
    return candidates


def fit_model(
    candidates: list[LabeledCandidate], keys: Sequence[str], *, false_alarm_count: float
) -> LogisticModel:
    """Fit a logistic regression on `keys`, with the bias that admits `false_alarm_count`."""
    best = {}
    for index, candidate in enumerate(candidates):  # one candidate represents each occurrence
        group = index if candidate.occurrence is None else (candidate.name, candidate.occurrence)
        if group not in best or candidate.evidence["dtw_cost"] < best[group].evidence["dtw_cost"]:
            best[group] = candidate
    rows = np.array([[candidate.evidence[key] for key in keys] for candidate in best.values()])
    is_hit = np.array([candidate.occurrence is not None for candidate in best.values()])
    deviations = rows.std(axis=0)
    standardized = (rows - rows.mean(axis=0)) / deviations
    weights = LogisticRegression(alpha=3).fit(standardized, is_hit).coef_[0] / deviations
    false_log_odds = defaultdict(list)
    for candidate, log_odds in zip(best.values(), rows @ weights, strict=True):
        if candidate.occurrence is None:
            false_log_odds[candidate.name].append(log_odds)
    # A few words have near-homophones in the stream. They must not raise the threshold for all.
    keyword_count = len({candidate.name for candidate in candidates})
    max_count = round(_MAX_FALSE_ALARM_RATIO * false_alarm_count / keyword_count)
    capped = np.concatenate([np.sort(values)[-max_count:] for values in false_log_odds.values()])
    bias = -np.sort(capped)[-round(false_alarm_count)]
    named_weights = dict(zip(keys, weights.round(4).tolist(), strict=True))
    return LogisticModel(named_weights, round(float(bias), 4))


def select_accepted(
    candidates: list[LabeledCandidate], model: LogisticModel
) -> list[LabeledCandidate]:
    return [
        candidate for candidate in candidates if model.compute_log_odds(candidate.evidence) >= 0
    ]


def print_miss_rates(title: str, accepted: list[LabeledCandidate], trials: Trials) -> None:
    detected = {(candidate.name, candidate.occurrence) for candidate in accepted}
    misses = defaultdict(list)
    for index, (word, _, _) in enumerate(trials.occurrences):
        misses[word].append((word, index) not in detected)
    rates = defaultdict(list)
    for name, takes in trials.takes.items():
        enrollment = "one take" if len(takes) == 1 else "more takes"
        if takes[0].role == "typed":
            enrollment = "typed"
        for group in ("all", enrollment, "phrases" if " " in name else "words"):
            rates[group].append(np.mean(misses[name]))
    columns = (f"{group} {100 * np.mean(rates[group]):.1f}" for group in sorted(rates))
    print(f"{title:<28}", ", ".join(columns), flush=True)


def calibrate_models(trials: Trials) -> ScoringModels:
    fit_keyword = partial(Keyword.fit, verifier=True)
    keywords = map_in_processes(fit_keyword, list(trials.takes), list(trials.takes.values()))
    # The first group runs before the fork, so it has only one keyword.
    groups = [
        keywords[:1],
        *(keywords[start::_GROUP_COUNT] for start in range(1, _GROUP_COUNT + 1)),
    ]

    def collect_all(screen: LogisticModel | None) -> list[LabeledCandidate]:
        results = map_in_processes(lambda group: collect_candidates(trials, group, screen), groups)
        return [candidate for candidates in results for candidate in candidates]

    keyword_hours = trials.hours * len(keywords)
    print(f"{len(keywords)} keywords in {trials.hours:.1f} hours; % missed:")
    candidates = collect_all(None)
    print_miss_rates("proposed", candidates, trials)
    screen = fit_model(
        candidates, _SCREEN_KEYS, false_alarm_count=SCREENED_PER_HOUR * keyword_hours
    )
    candidates = collect_all(screen)
    screened = select_accepted(candidates, screen)
    print_miss_rates("screened", screened, trials)
    models = {}
    for title, keys in (
        ("DTW alone", _DTW_KEYS),
        ("and the near-miss SVM", _SCREEN_KEYS),
        ("and misclassification", _ENCODER_KEYS),
        ("DTW and verifier, no SVM", (*_DTW_KEYS, *_VERIFIER_DTW_KEYS)),
        ("everything", _VERIFIER_KEYS),
    ):
        # Only the verifier also receives the isolated words that fail the screen.
        inputs = candidates if _VERIFIER_DTW_KEYS[0] in keys else screened
        models[keys] = fit_model(
            inputs, keys, false_alarm_count=FALSE_ALARMS_PER_HOUR * keyword_hours
        )
        print_miss_rates(title, select_accepted(inputs, models[keys]), trials)
    return ScoringModels(screen, models[_ENCODER_KEYS], models[_VERIFIER_KEYS])


def main() -> None:
    with threadpool_limits(1):
        models = calibrate_models(create_trials())
    SCORING_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(models)) + b"\n")


if __name__ == "__main__":
    main()
