"""Parses and redacts URLs, whose user information, path and query may all contain secrets."""

import os
import re
from urllib.parse import SplitResult, urlsplit

from streamspot.util.net import parse_ip_address

_HOST_NAME_PATTERN = re.compile(r"[\w.-]+")
# The start of a URL that was mistyped, or typed where a path is expected.
_URL_START_PATTERN = re.compile(
    r"""(?ix)
    [^\w/]* (?:rtsp|rtmp|rtp|http|mqtt|zmq)s? (?: : | ;?/ )
    | [a-z][a-z0-9+]+ :/
    | [^/]* : .* [@=]
    | \s* (?: \d+ (?:\.\d+){3} (?::\d+)? | [a-z][\w.-]* : [^/]+ | \[ [^/]+ ) /
    """
)


def parse_url(url: str) -> SplitResult:
    """Split `url`; raise ValueError if its host is invalid or may be a part of its password.

    The error's message does not quote `url`.
    """
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        parts = None
    if parts is None or not url.isprintable() or not _has_valid_host(parts):
        raise ValueError(
            "the URL is not of the form SCHEME://USER:PASSWORD@HOST:PORT/PATH: check its host and "
            "port, and percent-encode any punctuation in its password"
        )
    if _is_ambiguous(parts):
        raise ValueError(
            "the URL's host is ambiguous: percent-encode the punctuation in its password "
            "(# as %23, / as %2F, ? as %3F), and any @ after its host as %40"
        )
    return parts


def redact_url(url: str) -> str:
    """Return only the scheme and host of `url`, or only its scheme if it is invalid."""
    scheme = re.split(r"[^\w+.-]", url, maxsplit=1)[0]
    try:
        parts = parse_url(url)
    except ValueError:
        return f"{scheme}://..."
    host = parts.hostname or ""
    if "@" in parts.netloc or _is_address(host):
        return f"{scheme}://{parts.netloc.rpartition('@')[2]}"
    # In the typo rtsp://admin:12345/camera, the port is the password.
    return f"{scheme}://{host}"


def redact_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as valid Unicode, cut where its nonexistent part resembles a URL."""
    name = os.fsencode(path).decode(errors="replace")
    for component in re.finditer(r"[^/]+", name):
        url_start = _URL_START_PATTERN.match(name, component.start())
        if url_start and not os.path.lexists(name[: component.end()]):
            prefix = name[: component.start()]
            return f"{prefix}[redacted URL]"
    return name


def _is_address(host: str) -> bool:
    return host == "localhost" or parse_ip_address(host) is not None


def _has_valid_host(parts: SplitResult) -> bool:
    host = parts.hostname
    if not host:
        return parts.scheme == "rtp"  # whose host is the local address, with a default
    return _is_address(host) or _HOST_NAME_PATTERN.fullmatch(host) is not None


def _is_ambiguous(parts: SplitResult) -> bool:
    """Return whether an @ after the parsed host may instead end a password that has #, / or ?."""
    if "@" in parts.fragment:
        return True
    before_at_sign, at_sign, _ = (parts.path + parts.query).rpartition("@")
    if not at_sign:
        return False
    if "@" in parts.netloc:
        return True
    if _is_address(parts.hostname or ""):  # which is no one's user name
        return False
    if ":" in parts.netloc:
        return True
    # DOMAIN/user:password@host is ambiguous, but api.example/bot1:token?chat=@name is not.
    return "." not in parts.netloc and ":" in before_at_sign
