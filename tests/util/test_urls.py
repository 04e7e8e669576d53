"""These tests only parse: none of their URLs is opened."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamspot.util.urls import parse_url, redact_path, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsps://192.0.2.1:7441/TOKEN?enableSrtp", "rtsps://192.0.2.1:7441"),
        ("http://tv.example/live/user/SECRET/1.ts", "http://tv.example"),
        ("rtsp://cam/stream;psw=SECRET", "rtsp://cam"),
        ("rtsp://cam;psw=SECRET", "rtsp://..."),
        ("http://cam/api_key=SECRET/audio", "http://cam"),
        ("http://cam?user=me@x&pw=SECRET", "http://cam"),
        ("rtsp://u:p%40w@cam:554/a?t=1#x", "rtsp://cam:554"),
        ("rtsp://u:p@ss@[::1]:554/a", "rtsp://[::1]:554"),
        ("rtsp://admin:SECRET/cam", "rtsp://..."),
        ("rtsp://admin:12345/cam", "rtsp://admin"),
        ("rtsp://admin:123#x@cam/a", "rtsp://..."),
    ],
)
def test_redact_url_keeps_only_the_scheme_and_host(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize(
    "credentials",
    [
        "admin:123#x",
        "admin:ab@9#x",
        "admin:123/x",
        "admin:123?x",
        "admin:/x",
        "admin:a@192.0.2.9/x",
        "john.doe:80/x",
        "DOMAIN/john:x",
        "ad#min:x",
        "admin:a\tb",
    ],
)
def test_parse_url_rejects_credentials_that_change_the_host(credentials):
    with pytest.raises(ValueError, match="percent-encode"):
        parse_url(f"rtsp://{credentials}@cam.example/stream")


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("rtsp://admin:p@ss:w0rd@cam/a", "cam"),
        ("rtsp://admin:123%23x@cam/a%40b", "cam"),
        ("https://cdn.example/i/stream_1@123/master.m3u8", "cdn.example"),
        ("https://api.example/bot1:TOKEN/send?chat=@name", "api.example"),
        ("http://192.0.2.1:8080/a?user=me@x.example", "192.0.2.1"),
        ("http://my_camera/a b.wav", "my_camera"),
    ],
)
def test_parse_url_accepts_an_unambiguous_host(url, host):
    assert parse_url(url).hostname == host


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"#/?@:[]%\\ .1a", "192.0.2.9", "[::1]"])).map("".join))
def test_no_raw_password_selects_another_host(password):
    url = f"rtsp://admin:{password}@cam.example/stream"
    try:
        host = parse_url(url).hostname
    except ValueError:
        assert redact_url(url) == "rtsp://..."
    else:
        assert (host, redact_url(url)) == ("cam.example", "rtsp://cam.example")


@pytest.mark.parametrize(
    "text",
    [
        "rtsps:/cam/SECRET",
        "rtsp//cam/SECRET",
        "rtsp;//cam/SECRET",
        " rtsp://cam/SECRET",
        "srt://cam/SECRET",
        "192.0.2.1:7441/SECRET",
        "cam.example:7441/SECRET",
        "admin:SECRET/cam",
        "admin:SECRET@cam/stream",
    ],
)
def test_redact_path_cuts_a_mistyped_url(tmp_path, text):
    assert "SECRET" not in redact_path(text) + redact_path(tmp_path / text)


@pytest.mark.parametrize("name", ["192.0.2.1/a.wav", "2024-05-01T10:00:00.wav", "calls/a=b@c.wav"])
def test_redact_path_keeps_an_ordinary_missing_path(tmp_path, name):
    (tmp_path / "192.0.2.1").mkdir()
    assert redact_path(tmp_path / name) == str(tmp_path / name)
