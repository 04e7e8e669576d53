"""The wire format of hits and statuses, and the escaping of their text."""

import json
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, strategies
from support import create_hit, create_status

from streamspot.formatting.text import HitFormatter, HitPrinter, OutputFormat
from streamspot.messages import decode_message, encode_message
from streamspot.util.errors import MessageError


def test_a_hit_is_encoded_as_documented():
    time = datetime(2027, 1, 4, 23, 16, 18, 420_999, timezone(timedelta(hours=1)))
    evidence = {"dtw_cost": np.float32(0.21)}
    hit = create_hit(id="a", seq=412, stream="gate", time=time, evidence=evidence)
    assert json.loads(encode_message(hit)) == {
        "version": 1,
        "id": "a",
        "seq": 412,
        "stream": "gate",
        "kind": "keyword",
        "label": "help",
        "score": 0.93,
        "start": 1.0,
        "end": 2.0,
        "peak": 1.5,
        "time": "2027-01-04T22:16:18.420Z",
        "ongoing": False,
        "evidence": {"dtw_cost": 0.21},
    }


def test_topics_are_percent_encoded():
    hit = create_hit(label="a/ü", stream="rtsp://c/1")
    assert hit.topic == b"hit/keyword/a%2F%C3%BC/rtsp%3A%2F%2Fc%2F1/"
    assert create_status(stream="front door").topic == b"status/front%20door/"


@given(strategies.text(), strategies.text())
def test_any_label_and_stream_name_survive_a_round_trip(label, stream):
    hit = create_hit(label=label, stream=stream)
    assert decode_message(encode_message(hit)) == hit
    assert b"\n" not in encode_message(hit)
    assert hit.topic.count(b"/") == 4


def test_a_status_survives_a_round_trip():
    assert decode_message(encode_message(create_status())) == create_status()


def test_an_unknown_kind_is_ignored():
    assert decode_message(b'{"version": 1, "kind": "weather"}') is None


@pytest.mark.parametrize(
    "data",
    [b"\xff", b"[]", b'{"version": 2, "kind": "event"}', b'{"version": 1, "kind": "event"}'],
)
def test_an_invalid_message_raises_an_error(data):
    with pytest.raises(MessageError):
        decode_message(data)


def test_a_printed_table_escapes_control_characters(capsys):
    hit = create_hit(label="a\x1b[2J\nb", start=3599.999, end=3601)
    HitPrinter(HitFormatter(OutputFormat.table)).print(hit)
    _, row = capsys.readouterr().out.splitlines()
    assert row.split()[:5] == ["1:00:00.00", "1.00", "s", "keyword", "a\\x1b[2J\\x0ab"]
