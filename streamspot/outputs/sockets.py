"""Creates ZeroMQ sockets with common limits, and manages their CURVE keys."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator

from streamspot.settings import DEFAULT_ENDPOINT, ZeromqSettings
from streamspot.util.errors import MessageError, StorageError
from streamspot.util.net import is_loopback

type Socket = zmq.Socket[bytes]

HIGH_WATER_MARK = 10_000
_MAX_MESSAGE_BYTES = 1 << 20
_KEY_LENGTH = 40  # 32 bytes in Z85


class _KeyPair(NamedTuple):
    public: bytes
    secret: bytes | None


def generate_keys(stem: Path) -> tuple[Path, Path]:
    """Write STEM.key (public) and STEM.key_secret (mode 0600), and return both paths."""
    public_path = stem.with_name(f"{stem.name}.key")
    secret_path = stem.with_name(f"{stem.name}.key_secret")
    try:
        if public_path.exists() or secret_path.exists():
            raise StorageError(f"{public_path} or {secret_path} exists already: use another name")
        os.close(os.open(secret_path, os.O_CREAT | os.O_EXCL, 0o600))
        zmq.auth.create_certificates(stem.parent, stem.name)
    except OSError as error:
        raise StorageError(f"cannot write {secret_path}: {error.strerror}") from None
    return public_path, secret_path


class SocketFactory:
    """Owns a ZeroMQ context, and creates sockets that have the same limits and keys."""

    def __init__(self, settings: ZeromqSettings) -> None:
        self._keys = _load_keys(settings.key) if settings.key else None
        if self._keys and not self._keys.secret:
            raise MessageError(f"{settings.key} is a public key: set `key` to its .key_secret file")
        if not self._keys and (settings.clients or settings.server):
            raise MessageError("[zeromq] has `clients` or `server`, so it also needs `key`")
        self._client_keys = {_load_keys(path).public for path in settings.clients}
        self._server_key = _load_keys(settings.server).public if settings.server else None
        self._context = zmq.Context()
        self._authenticator: ThreadAuthenticator | None = None

    def bind(self, socket_type: int, endpoint: str) -> Socket:
        """Bind a socket. A TCP endpoint beyond loopback requires a list of client keys."""
        # Not urlsplit, which parses `@` and `;` differently from ZeroMQ.
        host = endpoint.removeprefix("tcp://").rpartition(":")[0]
        if endpoint.startswith("tcp://") and not is_loopback(host) and not self._client_keys:
            raise MessageError(
                f"other machines could reach {endpoint}: set `key` and `clients` in [zeromq], "
                "with files from `streamspot keys`"
            )
        if self._keys and not self._authenticator:  # without one, CURVE accepts any client
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=self)
        socket = self._create_socket(socket_type, endpoint)
        socket.curve_server = bool(self._keys)
        # ZeroMQ connects to host names, but binds only to addresses.
        _attach_socket(socket.bind, endpoint.replace("//localhost:", "//127.0.0.1:"))
        return socket

    def connect(self, socket_type: int, endpoint: str) -> Socket:
        socket = self._create_socket(socket_type, endpoint)
        # Not ZMTP heartbeats: if they time out while the receive queue is full, libzmq aborts.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 5
        socket.tcp_keepalive_intvl = 5
        socket.tcp_keepalive_cnt = 3
        if self._keys:
            socket.curve_serverkey = self._server_key or self._keys.public
        # The endpoint may come from a monitor's configuration, which binds to a wildcard.
        _attach_socket(socket.connect, endpoint.replace("//*:", "//127.0.0.1:"))
        return socket

    def callback(self, _domain: str, key: bytes) -> bool:
        """Return whether a client's public `key` is authorized. pyzmq calls this method by name."""
        return key in self._client_keys or (self._keys is not None and key == self._keys.public)

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()

    def _create_socket(self, socket_type: int, endpoint: str) -> Socket:
        socket: Socket = self._context.socket(socket_type)
        socket.linger = 0
        socket.maxmsgsize = _MAX_MESSAGE_BYTES
        socket.hwm = HIGH_WATER_MARK
        socket.ipv6 = "[" in endpoint
        if self._keys and self._keys.secret:
            socket.curve_publickey = self._keys.public
            socket.curve_secretkey = self._keys.secret
        return socket


def _load_keys(path: Path) -> _KeyPair:
    try:
        keys = _KeyPair(*zmq.auth.load_certificate(path))
    except OSError, ValueError, IndexError:
        raise MessageError(
            f"cannot read a key from {path}: create one with `streamspot keys`"
        ) from None
    if any(len(key) != _KEY_LENGTH for key in keys if key is not None):
        raise MessageError(f"{path} is corrupt: a key must have {_KEY_LENGTH} characters")
    return keys


def _attach_socket(bind_or_connect: Callable[[str], object], endpoint: str) -> None:
    try:
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise zmq.ZMQError(zmq.EINVAL)
        bind_or_connect(endpoint)
    except zmq.ZMQError as error:
        if error.errno == zmq.EADDRINUSE:
            cause = "another program is using that port; publish on a different one"
        else:
            cause = f"{zmq.strerror(error.errno or 0)}; an endpoint looks like {DEFAULT_ENDPOINT}"
        raise MessageError(f"cannot use {endpoint}: {cause}") from None
