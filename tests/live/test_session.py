"""Open events across cool-downs, restarts and changes of the spotter."""

from datetime import UTC, datetime

import numpy as np
import pytest

from streamspot import Spotter, demo
from streamspot.audio.blocks import Block
from streamspot.live.rules import Rules
from streamspot.live.session import DetectionSession, HitReport
from streamspot.settings import StreamSettings

SCENE = demo.generate_scene()


def create_session(spotter, **settings):
    rules = Rules(StreamSettings(**settings), None)
    return DetectionSession(spotter, rules, lambda _: datetime.now(UTC))


def push_blocks(session, samples):
    blocks = np.split(samples, len(samples) // 1600)
    return [report for block in blocks for report in session.push(Block(block))]


def get_hits(reports):
    return [report.hit for report in reports if isinstance(report, HitReport)]


@pytest.mark.parametrize("switch_s", [4.3, 4.8, 5.1, 5.3, 5.6, 6.5, 7, 8, 10.3, 10.9])
def test_switching_the_spotter_loses_no_keyword_and_splits_no_event(synthetic_keyword, switch_s):
    spotter = Spotter([synthetic_keyword], loud_noise=False)
    session = create_session(spotter.for_stream("a"))
    before, after = np.split(SCENE, [round(switch_s * 16_000)])
    reports = push_blocks(session, before)
    reports += session.switch_spotter(spotter.for_stream("a"))
    reports += push_blocks(session, after) + session.flush()
    hits = get_hits(reports)
    assert [(hit.label, hit.ongoing) for hit in hits] == [
        ("marina", False),
        ("siren", True),
        ("siren", False),
    ]
    word, onset, end = hits
    assert onset.id == end.id
    assert (word.start, end.end) == pytest.approx((4, 10), abs=0.5)


def test_the_end_of_an_event_is_reported_exactly_if_its_onset_was():
    session = create_session(Spotter(loud_noise=False), cool_down_s=60)
    onset, end = get_hits(push_blocks(session, np.tile(SCENE, 2)) + session.flush())
    assert (onset.ongoing, end.ongoing, end.id) == (True, False, onset.id)
    assert end.end < 12


def test_a_restart_ends_open_events():
    session = create_session(Spotter(loud_noise=False))
    (onset,) = get_hits(push_blocks(session, SCENE[: 9 * 16_000]))
    (end,) = get_hits(session.restart())
    assert (end.id, end.ongoing) == (onset.id, False)
    assert session.flush() == []
