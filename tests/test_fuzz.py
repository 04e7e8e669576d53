"""For any input, each parser returns a valid value or raises a `StreamspotError`."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ROOT, run_ffmpeg, write_wav

from streamspot import Hit, Span, load_settings, open_source
from streamspot.archive.timestamps import infer_start_time
from streamspot.audio.clips import Clip
from streamspot.audio.sources.decoder import Upload
from streamspot.console.auth import ConsoleAddress
from streamspot.labels.dataset import read_table
from streamspot.messages import VERSION, decode_message, encode_message, to_wire_fields
from streamspot.settings import Settings, StreamSettings, WebSettings
from streamspot.settings.hours import is_within_hours, parse_hours
from streamspot.settings.loading import get_setting_choices
from streamspot.util.errors import StreamspotError
from streamspot.util.times import parse_seconds, parse_time
from streamspot.util.urls import redact_url

PARIS = ZoneInfo("Europe/Paris")
HIT = Hit(id="1", kind="event", label="dog", score=1, start=0, end=1, peak=0)
SPECIAL_TOKENS = st.sampled_from(
    [*"\0\n\r\t \xa0\"'\\,;.:-+@/=[]{}#%²٣İ", "9" * 30, "0", "nan", "1e999"]
)

many_examples = settings(max_examples=300)


def join_tokens(*tokens, max_count=8):
    """Return a strategy for text made of `tokens`, numbers and special characters."""
    numbers = st.integers(0, 70).map("{:02}".format) | st.integers(0, 10**6).map(str)
    any_token = st.sampled_from(tokens) | numbers | SPECIAL_TOKENS
    return st.lists(any_token, max_size=max_count).map("".join)


@st.composite
def mutate_input(draw, value, replacements):
    """Replace up to three short slices of `value`, often within its header."""
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, min(len(value), 60)) | st.integers(0, len(value)))
        value = value[:offset] + draw(replacements) + value[offset + draw(st.integers(0, 4)) :]
    return value


TOML_VALUES = st.recursive(
    join_tokens("~", "dmy", "https://", max_count=3).map(json.dumps)
    | st.sampled_from(["0", "-1", "1.5", "inf", "nan", "true", "2027-01-04", "22:00:00", "9" * 30]),
    lambda inner: inner.map("[{}]".format) | inner.map("{{file = {}}}".format),
    max_leaves=2,
)
JSON_VALUES = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(),
        st.text(max_size=5),
        st.sampled_from(["status", "2027-01-04T22:15:00", "0001-01-01T00:00:00+01:00"]),
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
ADDRESSES = join_tokens(
    "rtsp://", "http://", "rtp://", "zmq://", "[::1]", "127.0.0.1", ".m3u8", "mic:"
)


@contextlib.contextmanager
def allow_rejection():
    """Suppress a `StreamspotError` whose message is short enough to show."""
    try:
        yield
    except StreamspotError as error:
        assert 0 < len(str(error)) < 1000


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    write_wav(directory / "a.wav", np.random.default_rng(0).uniform(-0.3, 0.3, 8000))
    return directory


@many_examples
@given(join_tokens("2027-01-04", "T", "22:15", "pm", "Z", "utc", "yesterday", "jan", "w", "h", "s"))
@example("999999w")
@example("1" * 40 + "m")
def test_any_time_is_in_range_or_rejected(text):
    with allow_rejection():
        assert 1900 <= parse_time(text, PARIS).astimezone(UTC).year <= 9000
    with allow_rejection():
        Span.parse(text, None, PARIS)


@given(
    st.datetimes(datetime(1971, 1, 1), datetime(2099, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
    st.sampled_from(["%Y-%m-%d %H:%M:%S", "%Y%m%dT%H%M%S", "%Y-%m-%d %I:%M:%S %p"]),
)
def test_a_formatted_time_parses_to_the_same_value(timestamp, time_format):
    timestamp = timestamp.replace(microsecond=0)
    text = timestamp.strftime(time_format)
    assert parse_time(text, UTC) == timestamp
    path = Path(f"/gate_{text.replace(':', '.')}.wav")
    assert infer_start_time(path, {}, Settings(timezone="UTC")) == (timestamp, None)


@many_examples
@given(
    mutate_input("gate_2026-01-04T22-15-00+0100", join_tokens("pm", "Z", "utc", max_count=2)),
    mutate_input("2026-05-06T07:08:09+02:00", join_tokens("9999", "0001", max_count=2)),
)
@example("a", "9999-12-31T23:59:59Z")
def test_any_file_name_and_tag_give_a_usable_start_time_or_none(name, tag):
    start, _ = infer_start_time(
        Path(f"/in/{name}.wav"), {"creation_time": tag}, Settings(timezone=PARIS.key)
    )
    assert start is None or (start + timedelta(days=365)).tzinfo == UTC


@many_examples
@given(join_tokens("mon", "fri", "s", "am", "pm", " to ", "22:00", "-"))
def test_any_hours_give_intervals_of_at_most_a_day_or_are_rejected(text):
    try:
        intervals = parse_hours(text)
    except ValueError as error:
        assert "is not a valid range of hours" in str(error)
    else:
        assert intervals
        assert all(0 < minutes <= 24 * 60 for _, minutes in intervals)


@given(st.integers(0, 1439), st.integers(1, 1439), st.integers(0, 7 * 1440 - 1))
def test_hours_contain_exactly_the_minutes_of_their_interval(start_minute, minutes, test_minute):
    monday = datetime(2027, 1, 4, tzinfo=UTC)
    start = monday + timedelta(minutes=start_minute)
    end = start + timedelta(minutes=minutes)
    now = monday + timedelta(minutes=test_minute)
    for time_format in ("%H:%M", "%I.%M %p"):
        hours = (f"Mon {start:{time_format}} - {end:{time_format}}",)
        assert is_within_hours(hours, now) == (start <= now < end)


@many_examples
@given(join_tokens("a.wav", "@", "-", "1.5", "e", "s"))
def test_any_clip_text_is_a_segment_or_a_plain_path(text):
    seconds = parse_seconds(text)
    assert seconds is None or 0 <= seconds < math.inf
    clip = Clip.parse(text)
    assert clip.span_s or clip.path == Path(text)


@given(st.floats(0, 1e8), st.floats(0, 1e8))
def test_a_formatted_segment_parses_to_the_same_clip(start_s, end_s):
    clip = Clip(Path("me@home-1.wav"), (round(abs(start_s), 7), round(abs(end_s), 7)))
    assert Clip.parse(str(clip)) == clip


@many_examples
@given(
    mutate_input(
        'path,label,start,end\na.wav,"dog, siren",1.5,1:02\na.wav@1-2,,,\n', SPECIAL_TOKENS
    )
)
def test_any_table_gives_existing_files_and_clean_labels_or_is_rejected(directory, text):
    path = directory / "labels.csv"
    path.write_text(text, "utf-8")
    with allow_rejection():
        for clip, labels in read_table(path):
            assert clip.path.is_file()
            assert all(label == label.strip() and "\0" not in label for label in labels)


@given(
    st.lists(st.tuples(st.text("aé \"'", min_size=1).map("x{}x".format), st.text()), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_in_any_csv_dialect_keeps_its_labels(directory, rows, separator, newline, quoting):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows([("path", "label", "notes"), *(("a.wav", *row) for row in rows)])
    path = directory / "labels.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert [labels for _, labels in read_table(path)] == [[label] for label, _ in rows]


@many_examples
@given(mutate_input((ROOT / "configs" / "cameras.toml").read_text("utf-8"), SPECIAL_TOKENS))
def test_any_configuration_is_valid_or_rejected(directory, text):
    path = directory / "site.toml"
    path.write_text(text, "utf-8")
    with allow_rejection():
        assert 0 <= load_settings(path).threshold <= 1


@pytest.mark.parametrize("key_prefix", ["", "streams.a.", "web.", "training.", "search.frames."])
@settings(max_examples=6)
@given(TOML_VALUES)
def test_any_value_of_any_setting_is_valid_or_rejected(directory, key_prefix, value):
    path = directory / "site.toml"
    for name in get_setting_choices():
        path.write_text(f"{key_prefix}{name} = {value}")
        with allow_rejection():
            assert 0 <= load_settings(path).threshold <= 1


@many_examples
@given(ADDRESSES)
@example("rtp://[")
def test_any_source_or_console_address_is_parsed_or_rejected(text):
    with allow_rejection():
        source = open_source(StreamSettings(text, rate=16_000), real_time=True)  # does not connect
        assert source.settings.source == text
    with allow_rejection():
        assert 0 <= ConsoleAddress.from_settings(Settings(console=text)).port < 2**16


@many_examples
@given(ADDRESSES)
@example("127.0.0.1:8080")
@example("[::1]:8080")
@example("127.0.0.1.example")
@example("127.0.0.1@example")
@example("192.0.2.1")
def test_a_loopback_console_accepts_only_loopback_host_headers(host_header):
    is_accepted = ConsoleAddress("127.0.0.1", 80, WebSettings()).accepts_host(host_header)
    if re.fullmatch(r"(127\.0\.0\.1|\[::1\])(:[0-9]+)?", host_header):
        assert is_accepted
    if is_accepted:
        authority = re.split(r"[/?#]", re.sub(r"[\t\r\n]", "", host_header))[0]
        host_and_port = authority.rpartition("@")[2]
        assert re.fullmatch(r"(127(\.[0-9]+){3}|\[::1\])(:.*)?", host_and_port)


@many_examples
@given(join_tokens("?", "@", "/", "#", "&", max_count=4), join_tokens("?", "@", "/", max_count=4))
def test_redact_url_removes_any_password(prefix, suffix):
    assert "MARK" not in redact_url(f"rtsp://user:{prefix}MARK{suffix}@camera/stream?a=1")


@many_examples
@given(
    mutate_input(encode_message(HIT), st.binary(max_size=4))
    | st.dictionaries(st.sampled_from(Hit.__struct_fields__), JSON_VALUES, max_size=2).map(
        lambda fields: json.dumps(to_wire_fields(HIT) | fields).encode()
    )
)
@example(b'{"a": ' + b"[" * 900_000)
@example(encode_message(HIT).replace(b"null", b'"0001-01-01T00:00:00+01:00"'))
@example(encode_message(HIT).replace(b"null", b'"2027-01-04T22:15:00"'))
def test_any_message_can_be_published_again_or_is_rejected(data):
    with allow_rejection():
        if message := decode_message(data):
            assert re.fullmatch(rb"[!-~]+/", message.topic)
            assert message.time is None or message.time.tzinfo
            assert msgspec.json.decode(encode_message(message))["version"] == VERSION


@pytest.mark.parametrize(
    "suffix", ["wav", "w64", "aiff", "flac", "mp3", "opus", "m4a", "mka", "ts"]
)
def test_any_corrupt_audio_file_gives_finite_samples_or_is_rejected(directory, suffix):
    original = run_ffmpeg("-i", directory / "a.wav", directory / f"original.{suffix}").read_bytes()
    replacements = st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, bytes(4)])
    path = directory / f"mutated.{suffix}"

    @given(mutate_input(original, replacements), st.floats(0.5, 2))
    def check_file(content, kept_fraction):
        path.write_bytes(content[: round(kept_fraction * len(content))])
        for source in (open_source(path), Upload("upload", content)):
            with allow_rejection(), contextlib.closing(source.blocks()) as blocks:
                for block in itertools.islice(blocks, 3):
                    assert np.isfinite(block.samples).all()
            assert 0 <= source.lost_s < math.inf

    check_file()
