"""Matching, metrics and plots of an evaluation."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import assert_refused, create_hit, parse_json_lines, run_command, write_wav

from streamspot import KeywordFolder, Spotter, demo, enroll, explain
from streamspot.audio.clips import Clip
from streamspot.evaluation.evaluate import match_hits
from streamspot.evaluation.metrics import LabelScores, Report


def create_hits(kind, *spans):
    return [
        create_hit(kind=kind, score=score, start=start, end=end, peak=start)
        for start, end, score in spans
    ]


def create_targets(*spans_s):
    return [Clip(Path("a"), span_s) for span_s in spans_s]


def read_svg_texts(path):
    return {text.strip() for text in ElementTree.parse(path).getroot().itertext()}


def test_each_keyword_occurrence_matches_one_hit():
    hits = create_hits("keyword", (1, 1.5, 0.6), (1.1, 1.6, 0.9), (9, 9.5, 0.7))
    target_scores, false_alarms = match_hits(hits, create_targets((1, 1.5), (5, 5.5)))
    assert target_scores == [0.9, -1]
    assert [hit.start for hit in false_alarms] == [1, 9]


def test_events_match_labels_that_are_segmented_differently():
    hits = create_hits("event", (0, 5, 0.8), (10, 11, 0.6), (12, 13, 0.7))
    assert match_hits(hits, create_targets((0, 1), (3, 4), (10, 13))) == ([0.8, 0.8, 0.7], [])


def test_metrics_match_worked_example():
    scores = LabelScores("x", np.array([-1, 0.4, 0.6, 0.9]), np.array([0.3, 0.55]), hours=2)
    report = Report(0.5, [scores], {}, [])
    (counts,) = report.tallies
    assert (counts.precision, counts.recall, counts.f_measure) == pytest.approx((2 / 3, 0.5, 4 / 7))
    assert counts.false_alarms_an_hour == 0.5
    assert report.term_weighted_value == pytest.approx(0.5 - 999.9 / 7196)
    assert report.find_optimum() == pytest.approx((0.75 - 999.9 / 7196, 0.4))


def test_evaluate_command_scores_events_and_keywords_from_table(tmp_path, keyword_directory):
    write_wav(tmp_path / "a.wav", np.tile(demo.generate_scene(), 2))
    table = tmp_path / "labels.csv"
    table.write_text(
        "file,label,start,end\na.wav,Marina,4,4.8\na.wav,marina,16,16.8\na.wav,marina,11,11.5\n"
        "a.wav,siren,6,10\na.wav,yeti,18,22\n"
    )
    arguments = "evaluate", table, "--keywords", keyword_directory
    result = run_command(*arguments, "--format", "jsonl", "--plot", tmp_path / "a.svg")
    (report,) = parse_json_lines(result)
    counts = {
        row["label"]: (row["found"], row["missed"], row["false_alarms"]) for row in report["labels"]
    }
    assert counts == {"marina": (2, 1, 0), "siren": (1, 0, 1)}
    assert report["confusion"]["yeti"] == {"marina": 0, "siren": 1, "missed": 0}
    assert "counted as other sound: yeti" in result.stderr
    assert {"marina", "F-measure", "Term-weighted value"} <= read_svg_texts(tmp_path / "a.svg")
    assert "marina      2       1      0       1.00    0.67  0.80" in run_command(*arguments).stdout
    assert_refused(run_command(*arguments, "--plot", tmp_path / "a.bmp"), ".png")


@pytest.mark.filterwarnings("error", "ignore::av.error.UnusedOptionWarning")  # as `decoder` does
def test_explain_draws_keyword_name_as_literal_text(tmp_path, synthetic_keyword):
    name = "_$x^$ <b> 水"
    KeywordFolder(tmp_path).save(enroll(name, synthetic_keyword.takes, verifier=False))
    scene = write_wav(tmp_path / "a.wav", demo.generate_scene())
    explain(f"{scene}@3-11", tmp_path / "a.svg", Spotter(KeywordFolder(tmp_path)))
    assert {name, "siren", "Stopword fraction"} <= read_svg_texts(tmp_path / "a.svg")


@pytest.mark.parametrize("sample_count", [1, 16_000])
def test_explain_command_draws_silence(tmp_path, sample_count):
    silence = write_wav(tmp_path / "a.wav", np.zeros(sample_count))
    result = run_command("explain", silence, "--output", tmp_path / "a.png")
    assert result.returncode == 0, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
