"""Access control for the console: its address, its password and the checks of each request."""

import contextlib
import hashlib
import hmac
import os
import secrets
import socket
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from itsdangerous import TimestampSigner
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamspot.settings import Secret, Settings, WebSettings, read_secret
from streamspot.util.errors import SettingsError
from streamspot.util.net import is_loopback, parse_ip_address

SESSION_LIFETIME_S = 7 * 86_400
_MIN_PASSWORD_LENGTH = 10
_FAILURE_WINDOW_S = 60
_MAX_FAILURES_PER_CLIENT = 10
_MAX_FAILING_CLIENTS = 10_000
_MAX_UPLOAD_MB = 30
_MAX_REQUEST_MB = 1
_PUBLIC_PATHS = ("/", "/health", "/api/session")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class ConsoleAddress:
    """Where the console listens. An address that other machines reach needs a password and TLS."""

    host: str
    port: int
    web: WebSettings

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        text = (settings.console or "").removeprefix("http://").removeprefix("https://")
        with contextlib.suppress(ValueError):
            url = urlsplit(f"//:{text}" if text.isdigit() else f"//{text}")
            if url.port is not None:
                return cls(url.hostname or "127.0.0.1", url.port, settings.web)
        raise SettingsError(f"console must have the form '127.0.0.1:8080', not {text!r}")

    def __post_init__(self) -> None:
        if self.web.password is not None:
            _read_password(self.web.password)
        if not self.is_exposed:
            return
        if self.web.password is None:
            raise SettingsError("other machines could reach the console: set `password` in [web]")
        if not (self.web.certificate or self.web.proxy):
            raise SettingsError(
                "the console's password and audio would be sent unencrypted: in [web], set "
                "`certificate` and `key`, or set `proxy` to the HTTPS proxy in front of it"
            )

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach the console."""
        return not is_loopback(self.host) or bool(self.web.proxy or self.web.hosts)

    @property
    def scheme(self) -> str:
        return "https" if self.web.certificate else "http"

    def format_url(self, port: int) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{port}/"

    def create_server_socket(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            server = socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0].lower()
            url = self.format_url(self.port)
            raise SettingsError(f"the console cannot use {url}: {cause}") from None
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # saves 40 ms per response
        return server

    def accepts_host(self, host_header: str) -> bool:
        """Check a `Host` header. DNS rebinding needs a host name, so an IP address is safe."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        configured_hosts = (self.host, urlsplit(self.web.proxy or "").hostname, *self.web.hosts)
        if is_loopback(name) or name in (host.lower() for host in configured_hosts if host):
            return True
        return self.is_exposed and parse_ip_address(name) is not None

    def accepts_origin(self, origin: str, host_header: str) -> bool:
        origins = [f"{self.scheme}://{host_header.lower()}"]
        if self.web.proxy:
            origins.append(self.web.proxy.lower().removesuffix("/").removesuffix(":443"))
        return origin.lower() in origins


class Authenticator:
    """Checks passwords and session cookies. Without a password, every request is authenticated."""

    def __init__(self, password: Secret | None, data_directory: Path) -> None:
        self.requires_password = password is not None
        self._password = password or ""
        self._signing_key = b""
        if self.requires_password:
            self._signing_key = _load_or_create_key(data_directory / "console.secret")
        # Browsers share a host's cookies between its ports, which may serve other consoles.
        suffix = hmac.digest(self._signing_key, b"name", "sha256").hex()[:8]
        self.cookie_name = f"streamspot-{suffix}"
        self._failure_counts: Counter[str] = Counter()
        self._window_started_at = 0.0

    def is_authenticated(self, request: Request) -> bool:
        """Check the request's bearer token or, if it has none, its session cookie."""
        if not self.requires_password:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.check_password(token.encode("latin-1"), request)
        cookie = request.cookies.get(self.cookie_name, "")
        return self._create_signer().validate(cookie, max_age=SESSION_LIFETIME_S)

    def check_password(self, password: bytes, request: Request) -> bool:
        """Return whether `password` is correct. Raise HTTP 429 after too many failures."""
        if not self.requires_password:
            return True
        if time.monotonic() - self._window_started_at > _FAILURE_WINDOW_S:
            self._failure_counts.clear()
            self._window_started_at = time.monotonic()
        client = request.client.host if request.client else ""
        if (
            self._failure_counts[client] >= _MAX_FAILURES_PER_CLIENT
            or len(self._failure_counts) > _MAX_FAILING_CLIENTS
        ):
            raise HTTPException(429, "too many wrong passwords: wait a minute")
        is_correct = hmac.compare_digest(password, self._read_current_password().encode())
        if not is_correct:
            self._failure_counts[client] += 1
        return is_correct

    def create_cookie(self) -> str:
        return self._create_signer().sign("session").decode()

    def _create_signer(self) -> TimestampSigner:
        """Use the password as the salt, so that a new password ends every session."""
        return TimestampSigner(
            self._signing_key,
            salt=self._read_current_password(),
            key_derivation="hmac",
            digest_method=hashlib.sha256,
        )

    def _read_current_password(self) -> str:
        """Read the password again, since its file can change. An empty file must grant nothing."""
        try:
            return _read_password(self._password)
        except SettingsError:
            raise HTTPException(503, "the console's password is unreadable or too short") from None


class SecurityMiddleware:
    """Checks each request before its body is read, and adds security headers to each response."""

    def __init__(self, app: ASGIApp, address: ConsoleAddress, authenticator: Authenticator) -> None:
        self._app = app
        self._address = address
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self._app
        try:
            self._check_request(Request(scope))
        except HTTPException as error:
            app = JSONResponse({"detail": error.detail}, error.status_code)
        await app(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> None:
        headers = request.headers
        host = headers.get("host", "")
        path = request.scope["path"]
        if not self._address.accepts_host(host):
            raise HTTPException(421, "unknown host name: add it to `hosts` in [web]")
        if "origin" in headers and not self._address.accepts_origin(headers["origin"], host):
            raise HTTPException(403, "a page from another origin may not use the console")
        is_proxied = any(name in headers for name in _PROXY_HEADERS)
        if is_proxied and not self._authenticator.requires_password:
            raise HTTPException(403, "behind a proxy, set `proxy` and `password` in [web]")
        is_public = path in _PUBLIC_PATHS or path.startswith("/page/")
        if not is_public and not self._authenticator.is_authenticated(request):
            raise HTTPException(401, "sign in first")
        if "transfer-encoding" in headers:
            raise HTTPException(411, "a request body needs a Content-Length header")
        max_megabytes = _MAX_UPLOAD_MB if path.startswith("/api/drafts") else _MAX_REQUEST_MB
        if int(headers.get("content-length", 0)) > max_megabytes * 10**6:
            raise HTTPException(413, f"the request exceeds the limit of {max_megabytes} MB")


def _read_password(secret: Secret) -> str:
    password = read_secret(secret)
    if len(password) < _MIN_PASSWORD_LENGTH:
        raise SettingsError(f"web.password needs at least {_MIN_PASSWORD_LENGTH} characters")
    return password


def _load_or_create_key(path: Path) -> bytes:
    """Return the signing key. It is stored if possible, so that sessions survive a restart."""
    new_key = secrets.token_bytes(32)
    with (
        contextlib.suppress(OSError),
        open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        file.seek(0)
        stored_key = file.read()
        if len(stored_key) >= len(new_key):
            return stored_key
        file.truncate(0)
        file.write(new_key)
    return new_key
