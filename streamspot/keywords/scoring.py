"""A candidate's evidence, and the logistic models that convert it to a score.

The evidence keys are file format: they name the weights in `SCORING_FILE`, which
`tools.training.calibrate_keywords` fits.
"""

import functools
import math

import msgspec

from streamspot.keywords.encoder import get_non_speech_scores
from streamspot.keywords.keyword import Keyword
from streamspot.keywords.template import Match
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY

type Evidence = dict[str, float]

SCORING_FILE = BUNDLED_MODELS_DIRECTORY / "keyword_scoring.json"


class LogisticModel(msgspec.Struct, frozen=True):
    weights: dict[str, float]
    bias: float

    def compute_log_odds(self, evidence: Evidence) -> float:
        return self.bias + sum(weight * evidence[name] for name, weight in self.weights.items())

    def compute_score(self, evidence: Evidence) -> float:
        """Return a score from 0 to 1.

        Negative log odds are halved, so that the lowest threshold reaches every candidate that
        passes the screen.
        """
        log_odds = self.compute_log_odds(evidence)
        return 0.5 + math.tanh(max(log_odds, log_odds / 2) / 2) / 2


class ScoringModels(msgspec.Struct, frozen=True):
    screen: LogisticModel  # rejects candidates with negative log odds before the expensive stages
    encoder: LogisticModel  # scores a candidate without the verifier's evidence
    verifier: LogisticModel  # scores a candidate with it


@functools.cache
def load_scoring_models() -> ScoringModels:
    return msgspec.json.decode(SCORING_FILE.read_bytes(), type=ScoringModels)


def compute_keyword_evidence(keyword: Keyword) -> Evidence:
    """Return the prior evidence: a long word with many recorded takes is more reliable."""
    recorded_count = sum(take.role == "example" for take in keyword.takes)
    return {
        "log_length": math.log(min(keyword.length_s, 1.2)),
        "scarcity": 1 / min(recorded_count, 5) if recorded_count else 0.0,
        "typed": float(not recorded_count),
    }


def compute_quality_evidence(keyword: Keyword, match: Match, frame_count: int) -> Evidence:
    """Return how time-warped and how muffled a candidate of `frame_count` frames is.

    Fast or muffled speech can be close to any template, so its match is weaker evidence.
    """
    candidate_non_speech = get_non_speech_scores(match.aligned_frames).mean()
    template_non_speech = get_non_speech_scores(keyword.template.frames).mean()
    return {
        "stretch": abs(math.log(frame_count / len(match.aligned_frames))),
        "muffled": float(candidate_non_speech - template_non_speech),
    }


def get_match_evidence(match: Match, prefix: str = "") -> Evidence:
    return {
        f"{prefix}dtw_cost": match.cost,
        f"{prefix}rarity": match.z_score,
        f"{prefix}lead": match.near_miss_gap,
        f"{prefix}worst_cost": match.worst_cost,
        f"{prefix}svm_margin": match.svm_margin,
    }
