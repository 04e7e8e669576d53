"""Cool-downs and active hours."""

import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from support import create_hit

from streamspot.live.rules import Rules
from streamspot.settings import StreamSettings


@pytest.fixture
def rules():
    return Rules(StreamSettings(cool_down_s=60), None)


def test_a_cool_down_suppresses_only_its_own_label_and_kind(rules):
    assert rules.admit(create_hit(kind="keyword", label="siren"))
    assert rules.admit(create_hit(kind="keyword", label="help"))
    assert rules.admit(create_hit(kind="event", label="siren"))
    assert not rules.admit(create_hit(kind="keyword", label="siren", start=30))


def test_a_cool_down_ends_by_audio_time(rules):
    admitted = [rules.admit(create_hit(start=start_s)) for start_s in (1, 30, 62)]
    assert admitted == [True, False, True]


def test_a_cool_down_ends_by_real_time_during_an_outage(rules, monkeypatch):
    assert rules.admit(create_hit(start=62))
    an_hour_later = time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: an_hour_later)
    assert rules.admit(create_hit(start=65))


@pytest.mark.parametrize(
    ("utc_time", "is_active"),
    [
        ("2027-03-26 20:59", False),  # a Friday, when Berlin is at UTC+1
        ("2027-03-26 21:00", True),
        ("2027-03-27 04:59", True),
        ("2027-03-27 21:00", False),
        ("2027-03-29 20:00", True),  # in daylight saving time
    ],
)
def test_active_hours_span_midnight_in_the_time_zone_of_the_site(utc_time, is_active):
    rules = Rules(StreamSettings(hours=("Mon-Fri 22:00-06:00",)), ZoneInfo("Europe/Berlin"))
    hit = create_hit(time=datetime.fromisoformat(utc_time).replace(tzinfo=UTC))
    assert rules.admit(hit) is is_active
