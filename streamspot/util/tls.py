"""The TLS client context of all sources and outputs, with certificate pinning."""

import base64
import contextlib
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, override

from streamspot.util.errors import SettingsError

_IP_ADDRESS_MISMATCH = 64  # OpenSSL's X509_V_ERR_IP_ADDRESS_MISMATCH
_PEM_CERTIFICATE_PATTERN = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END")


class _ClientContext(ssl.SSLContext):
    """Verifies a server as usual, but also accepts two kinds of certificate that sites create.

    OpenSSL aborts a handshake that fails verification, so each kind needs another connection.
    """

    _ca_file: Path | None = None
    _pinned_certificates: frozenset[bytes] = frozenset()  # in DER format

    def load_ca_file(self, ca_file: Path | None) -> None:
        _load_trusted_certificates(self, ca_file)
        self._ca_file = ca_file
        if ca_file:
            encoded = _PEM_CERTIFICATE_PATTERN.findall(ca_file.read_bytes())
            self._pinned_certificates = frozenset(map(base64.b64decode, encoded))

    @override
    def wrap_socket(  # type: ignore[override]
        self, sock: socket.socket, *, server_hostname: str | None, **_: object
    ) -> ssl.SSLSocket:
        """Complete a client handshake, on `sock` or on a new connection to the same address."""
        connect = partial(socket.create_connection, sock.getpeername()[:2], sock.gettimeout())
        try:
            return super().wrap_socket(sock, server_hostname=server_hostname)
        except ssl.SSLCertVerificationError as error:
            for context, is_accepted in self._iter_fallbacks(error, server_hostname):
                with contextlib.suppress(OSError):
                    connection = context.wrap_socket(connect(), server_hostname=server_hostname)
                    if is_accepted(connection):
                        return connection
                    connection.close()
            raise

    def _iter_fallbacks(
        self, error: ssl.SSLCertVerificationError, host: str | None
    ) -> Iterator[tuple[ssl.SSLContext, Callable[[ssl.SSLSocket], bool]]]:
        """Yield contexts that verify less, each with the check that replaces what it omits."""
        if self._pinned_certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            yield context, self._is_pinned
        if self._ca_file and error.verify_code == _IP_ADDRESS_MISMATCH:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            _load_trusted_certificates(context, self._ca_file)
            yield context, partial(_has_only_common_name, host)

    def _is_pinned(self, connection: ssl.SSLSocket) -> bool:
        return connection.getpeercert(binary_form=True) in self._pinned_certificates


def _has_only_common_name(host: str | None, connection: ssl.SSLSocket) -> bool:
    """Match `host` as Mosquitto does. OpenSSL never compares an IP address with the common name."""
    certificate: dict[str, Any] = connection.getpeercert() or {}
    subject = certificate.get("subject", ())
    return "subjectAltName" not in certificate and (("commonName", host),) in subject


def _load_trusted_certificates(context: ssl.SSLContext, ca_file: Path | None) -> None:
    # Unlike ssl.create_default_context, this omits VERIFY_X509_STRICT. That rejects every CA
    # without a key usage extension, such as one that `openssl req -x509` creates.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()


def create_ssl_context(ca_file: Path | None) -> ssl.SSLContext:
    """Create a client context that trusts `ca_file`, or the system's certificates for None.

    A server whose own certificate is in `ca_file` is accepted regardless of its names and dates.
    """
    context = _ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_ca_file(ca_file)
    except OSError as error:
        raise SettingsError(f"cannot read certificates from {ca_file}: {error.strerror}") from None
    return context
