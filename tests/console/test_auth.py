"""The console's access control: address, password, cookies, and checks of each request."""

import contextlib
import http.client
import socket
import time

import pytest
from sites import run_console, write_console_config
from support import assert_refused, run_command

from streamspot.console.auth import SESSION_LIFETIME_S, Authenticator, ConsoleAddress
from streamspot.settings import Settings, WebSettings
from streamspot.util.errors import SettingsError

PASSWORD = "night shift 1"
PROXY = "https://console.example"


@pytest.fixture(scope="module")
def open_client(tmp_path_factory):
    with run_console(tmp_path_factory.mktemp("open")) as (_, client):
        yield client


@pytest.fixture
def locked_client(tmp_path):
    (tmp_path / "password").write_text(PASSWORD)
    web_table = f'[web]\npassword.file = "password"\nproxy = "{PROXY}"'
    with run_console(tmp_path, web_table) as (_, client):
        yield client


def sign_in(client):
    """Return the name and the value of a new session cookie."""
    (cookie,) = client.post("/api/session", json={"password": PASSWORD}).cookies.items()
    return cookie


def get_status_with_cookie(client, name, value):
    return client.get("/api/hits", headers={"Cookie": f"{name}={value}"}).status_code


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "rebound.example"}, 421),
        ({"Host": "localhost.rebound.example"}, 421),
        ({"Host": "["}, 421),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
)
def test_host_and_origin_are_checked(open_client, headers, status_code):
    for path in ("/", "/api/streams"):
        response = open_client.get(path, headers=headers)
        assert response.status_code == status_code
        assert "default-src 'self'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("path", "header", "status_code"),
    [
        ("/api/drafts", ("Content-Length", "30000001"), 413),
        ("/api/session", ("Content-Length", "1000001"), 413),
        ("/api/drafts", ("Transfer-Encoding", "chunked"), 411),
    ],
)
def test_a_body_is_rejected_before_it_is_read(open_client, path, header, status_code):
    connection = http.client.HTTPConnection("127.0.0.1", open_client.base_url.port)
    with contextlib.closing(connection):
        connection.putrequest("POST", path)
        connection.putheader(*header)
        connection.endheaders()
        assert connection.getresponse().status == status_code


def test_consoles_on_one_host_use_different_cookie_names(tmp_path_factory):
    first, second = (Authenticator(PASSWORD, tmp_path_factory.mktemp("data")) for _ in range(2))
    assert first.cookie_name != second.cookie_name


def test_every_route_except_the_page_and_health_needs_the_password(locked_client):
    bearer = {"Authorization": f"Bearer {PASSWORD}"}
    assert locked_client.get("/openapi.json").status_code == 401
    for path, methods in locked_client.get("/openapi.json", headers=bearer).json()["paths"].items():
        if path not in ("/health", "/api/session"):
            assert {locked_client.request(method, path).status_code for method in methods} == {401}
    assert locked_client.get("/page/%2e%2e/api/hits").status_code == 404
    assert "gate" not in locked_client.get("/health").text
    proxied = bearer | {"Host": "console.example", "Origin": PROXY}
    assert locked_client.get("/api/hits", headers=proxied).status_code == 200


def test_only_an_unaltered_cookie_is_accepted(locked_client):
    name, value = sign_in(locked_client)
    assert get_status_with_cookie(locked_client, name, value) == 200
    for altered in (f"9{value}", "9999999999.0", "session.zzzzzzzzzzz.0", ""):
        assert get_status_with_cookie(locked_client, name, altered) == 401


def test_a_cookie_expires_after_seven_days(locked_client, monkeypatch):
    cookie = sign_in(locked_client)
    expires_at = time.time() + SESSION_LIFETIME_S
    monkeypatch.setattr(time, "time", lambda: expires_at - 60)
    assert get_status_with_cookie(locked_client, *cookie) == 200
    monkeypatch.setattr(time, "time", lambda: expires_at + 60)
    assert get_status_with_cookie(locked_client, *cookie) == 401


def test_a_new_password_ends_every_session(locked_client, tmp_path):
    cookie = sign_in(locked_client)
    (tmp_path / "password").write_text("day shift 22")
    assert get_status_with_cookie(locked_client, *cookie) == 401


def test_wrong_passwords_are_rate_limited(locked_client):
    responses = [locked_client.post("/api/session", json={"password": "guess"}) for _ in range(21)]
    assert {response.status_code for response in responses} == {401, 429}


def test_an_empty_or_missing_password_file_denies_all_access(locked_client, tmp_path):
    path = tmp_path / "password"
    for break_file in (lambda: path.write_text(""), path.unlink):
        break_file()
        assert locked_client.post("/api/session", json={"password": ""}).status_code == 503
        assert locked_client.get("/api/hits").status_code == 503


@pytest.mark.parametrize(
    ("address", "web", "phrase"),
    [
        ("0.0.0.0:8080", {}, "set `password`"),
        ("[::]:8080", {"password": PASSWORD}, "unencrypted"),
        ("8080", {"proxy": PROXY}, "set `password`"),
        ("8080", {"password": PASSWORD, "hosts": ("monitor",)}, "unencrypted"),
        ("8080", {"password": "short"}, "at least 10"),
        ("localhost", {}, "must have the form"),
    ],
)
def test_an_unsafe_or_invalid_address_is_rejected(address, web, phrase):
    with pytest.raises(SettingsError, match=phrase):
        ConsoleAddress.from_settings(Settings(console=address, web=WebSettings(**web)))


def test_the_monitor_reports_a_console_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = write_console_config(tmp_path, console=server.getsockname()[1])
        result = run_command("monitor", "--config", config)
    assert_refused(result, "the console cannot use", "in use")
