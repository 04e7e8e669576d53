"""Relays a TLS connection to FFmpeg, which cannot pin a certificate or use a Python socket."""

import contextlib
import selectors
import socket
import ssl
import threading

from streamspot.audio.sources.base import STALL_TIMEOUT_S

_BUFFER_SIZE = 65_536  # larger than a TLS record, so no decrypted bytes remain after a read


def start_tunnel(server: ssl.SSLSocket) -> int:
    """Return a loopback port whose first connection is relayed to `server` until either closes."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(STALL_TIMEOUT_S)
    port: int = listener.getsockname()[1]
    threading.Thread(target=_run_tunnel, args=(listener, server), daemon=True).start()
    return port


def _run_tunnel(listener: socket.socket, server: ssl.SSLSocket) -> None:
    with contextlib.suppress(OSError), server:  # FFmpeg reports the closed connection
        with listener:
            client, _ = listener.accept()
        with client, selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_READ, (client, server, STALL_TIMEOUT_S))
            # FFmpeg stops reading while detection is behind, so sending to it has no timeout.
            selector.register(server, selectors.EVENT_READ, (server, client, None))
            while all(_relay_bytes(*key.data) for key, _ in selector.select()):
                pass


def _relay_bytes(sender: socket.socket, receiver: socket.socket, timeout_s: float | None) -> bool:
    """Copy the available bytes. Return whether `sender` is still open."""
    sender.setblocking(False)
    try:
        data = sender.recv(_BUFFER_SIZE)
    except ssl.SSLWantReadError:  # an incomplete record, or one without application data
        return True
    receiver.settimeout(timeout_s)
    receiver.sendall(data)
    return bool(data)
