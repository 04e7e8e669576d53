"""Repeat the comparison of features by Vavrek et al., by average minimum-cost alignment (avgMCA).

The cost alone favors any feature with small values, so this also prints the cost against another
word, and how often the same word has the lower cost of the two.
"""

from collections import defaultdict

import numpy as np
from msgspec.structs import replace

from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.features.frontend import FrontEnd
from streamspot.keywords.segments import compute_alignment_cost, get_query_frame_settings
from streamspot.settings import SearchSettings
from tools.training.speech import load_recorded_speech

DESCRIPTORS = ("envelope", "centroid", "spread", "flatness")
FEATURE_SETS = (
    ("mfcc",),
    ("zcr",),
    *((name,) for name in DESCRIPTORS),
    ("mfcc", "zcr"),
    ("mfcc", "zcr", *DESCRIPTORS),
)


def main() -> None:
    takes_by_word = defaultdict(dict)
    for utterance in load_recorded_speech():
        for word, start_s, end_s in utterance.words:
            if end_s - start_s >= 0.4 and word.isalpha():
                take = utterance.samples[to_samples(start_s) :], end_s - start_s
                takes_by_word[word][utterance.speaker] = take
    pairs = [list(takes.values())[:2] for takes in takes_by_word.values() if len(takes) > 1]
    print(f"{len(pairs)} words, each a query against another speaker's take\n")
    print("| Features | avgMCA, same word | Another word | Same word lower |\n|" + " --- |" * 4)
    defaults = SearchSettings()
    for features in FEATURE_SETS:
        search = replace(defaults, frames=replace(defaults.frames, features=features))
        costs = []
        for index, ((query, duration_s), (same_word, _)) in enumerate(pairs):
            _, (other_word, _) = pairs[index - len(pairs) // 2]
            length = to_samples(duration_s)
            front_end = FrontEnd(get_query_frame_settings(search, length / RATE_HZ))
            query_frames, *segments = (
                front_end.compute_frames(np.resize(samples, length))
                for samples in (query, same_word, other_word)
            )
            costs.append([compute_alignment_cost(query_frames, segment) for segment in segments])
        same_costs, other_costs = np.transpose(costs)
        cells = (
            ", ".join(features),
            f"{same_costs.mean():.3g}",
            f"{other_costs.mean():.3g}",
            f"{np.mean(same_costs < other_costs):.0%}",
        )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
