import pytest

from streamspot.util.times import parse_seconds


@pytest.mark.parametrize("text", ["83.5", "83,5 s", "+83.5s", "1:23.5", "+0:01:23.5", "8.35e1"])
def test_parse_seconds_accepts_each_spelling_of_an_offset(text):
    assert parse_seconds(text) == 83.5


@pytest.mark.parametrize("text", ["", "-1", "2h", "nan", "1:2:3:4", "2027-01-04"])
def test_parse_seconds_rejects_dates_ages_and_other_text(text):
    assert parse_seconds(text) is None
