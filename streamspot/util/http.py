"""The HTTP client of sources and webhooks."""

import functools
import logging
import ssl
from contextvars import ContextVar
from pathlib import Path
from typing import Any, override

import httpx2

from streamspot.util.tls import create_ssl_context

_is_sending = ContextVar("is_sending", default=False)
# httpx logs each URL at level INFO. The other clients in this process may still do so.
logging.getLogger("httpx2").addFilter(lambda _: not _is_sending.get())


@functools.cache
def _get_system_ssl_context() -> ssl.SSLContext:
    """Return one context for all clients: loading the system's certificates is expensive."""
    return create_ssl_context(None)


class HttpClient(httpx2.Client):
    """A client that trusts `ca_file`, and never logs a URL, which may contain a secret."""

    def __init__(self, ca_file: Path | None, *, timeout_s: float) -> None:
        context = create_ssl_context(ca_file) if ca_file else _get_system_ssl_context()
        super().__init__(verify=context, timeout=timeout_s)

    @override
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        with _is_sending.set(True):
            return super().send(request, **options)
