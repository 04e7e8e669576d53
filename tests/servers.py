"""Runs real servers on loopback for tests. Each is stopped by its own process id."""

import contextlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import trustme
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from support import find_free_port, require_programs, run_process, wait_until

NO_STDIO = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def create_certificates(directory):
    """Write a CA and its certificate for 127.0.0.1. Return the paths `ca`, `chain` and `key`."""
    paths = SimpleNamespace(
        ca=directory / "ca.pem", chain=directory / "tls.pem", key=directory / "tls.key"
    )
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(paths.ca)
    certificate.cert_chain_pems[0].write_to_path(paths.chain)
    certificate.private_key_pem.write_to_path(paths.key)
    return paths


def create_self_signed_certificate(directory, common_name):
    """Write a certificate as a camera creates it. Return the paths `chain` and `key`."""
    require_programs("openssl")
    directory.mkdir(exist_ok=True)
    paths = SimpleNamespace(chain=directory / "tls.pem", key=directory / "tls.key")
    command = [
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-subj", f"/CN={common_name}", "-keyout", paths.key, "-out", paths.chain),
    ]
    subprocess.run(command, check=True, **NO_STDIO)
    return paths


@contextlib.contextmanager
def run_mediamtx(directory, password, tls=None, **overrides):
    """Run an RTSP server, where anyone may publish and the user `cam` may read.

    With `tls`, it also serves RTSPS and HLS. The yielded process has the ports `rtsp`, `rtsps` and
    `hls`, and the path of its `log`.
    """
    require_programs("mediamtx", "ffmpeg")
    rtsp_port, rtsps_port, hls_port = (find_free_port() for _ in range(3))
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{rtsp_port}",
        "rtspTransports": ["tcp"],
        "readTimeout": "120s",  # so that publishers stay connected while the server is suspended
        "paths": {"all_others": {}},
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "cam", "pass": password, "permissions": [{"action": "read"}]},
        ],
    }
    if tls:
        settings |= {
            "rtspEncryption": "optional",
            "rtspsAddress": f"127.0.0.1:{rtsps_port}",
            "rtspServerCert": tls.chain,
            "rtspServerKey": tls.key,
            "hls": True,
            "hlsAddress": f"127.0.0.1:{hls_port}",
            "hlsEncryption": True,
            "hlsServerCert": tls.chain,
            "hlsServerKey": tls.key,
        }
    config_path = directory / "mediamtx.yml"
    config_path.write_text(json.dumps(settings | overrides, default=str))
    log_path = directory / "mediamtx.log"
    with log_path.open("w") as log, run_process(["mediamtx", config_path], stdout=log) as server:
        wait_until(lambda: is_listening(hls_port if tls else rtsp_port))
        server.rtsp = rtsp_port
        server.rtsps = rtsps_port
        server.hls = hls_port
        server.log = log_path
        yield server


def run_camera(path, *output_arguments):
    """Play a file with ffmpeg, in real time and in a loop."""
    require_programs("ffmpeg")
    command = ["ffmpeg", "-re", "-stream_loop", -1, "-i", path, *output_arguments]
    return run_process(command, **NO_STDIO)


def build_rtsp_arguments(server, name):
    """Return the ffmpeg arguments that publish to the path `name` of a mediamtx server."""
    return "-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{server.rtsp}/{name}"


@contextlib.contextmanager
def run_icecast(burst_bytes=0):
    """Run Icecast, with the source password `source`, and yield its port."""
    require_programs("icecast2")
    port = find_free_port()
    change_owner = ""
    if os.geteuid() == 0:
        change_owner = "<changeowner><user>nobody</user><group>nogroup</group></changeowner>"
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "icecast.xml")
        config_path.write_text(f"""<icecast>
            <listen-socket><port>{port}</port><bind-address>127.0.0.1</bind-address></listen-socket>
            <authentication><source-password>source</source-password></authentication>
            <limits><burst-size>{burst_bytes}</burst-size></limits>
            <logging><accesslog>-</accesslog><errorlog>-</errorlog></logging>
            <security>{change_owner}</security>
        </icecast>""")
        with run_process(["icecast2", "-c", config_path], **NO_STDIO):
            wait_until(lambda: is_listening(port))
            yield port


@contextlib.contextmanager
def run_mosquitto(directory, port, password, tls, extra_config=""):
    """Run an MQTT broker over TLS, for the user `site`."""
    program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    require_programs(program, "mosquitto_passwd")
    users_path = directory / "mosquitto.users"
    users_path.unlink(missing_ok=True)
    command = ["mosquitto_passwd", "-b", "-c", users_path, "site", password]
    subprocess.run(command, check=True, **NO_STDIO)
    config_path = directory / "mosquitto.conf"
    # `user root` only stops root from switching to a user that cannot read these files.
    config_path.write_text(
        f"user root\npassword_file {users_path}\nlistener {port} 127.0.0.1\n"
        f"certfile {tls.chain}\nkeyfile {tls.key}\n{extra_config}"
    )
    with run_process([program, "-c", config_path], **NO_STDIO) as broker:
        wait_until(lambda: is_listening(port))
        yield broker


@contextlib.contextmanager
def record_mqtt_messages(port, password, tls, session_id=""):
    """Subscribe to every topic, and yield a list that receives (topic, payload) pairs.

    With a `session_id`, the broker keeps the messages that arrive while this client reconnects.
    """
    received = []
    subscribed = threading.Event()
    client = Client(CallbackAPIVersion.VERSION2, session_id, clean_session=not session_id)
    client.reconnect_delay_set(1, 2)
    client.tls_set(str(tls.ca))
    client.username_pw_set("site", password)
    client.on_connect = lambda *_: client.subscribe("#", 1)
    client.on_subscribe = lambda *_: subscribed.set()
    client.on_message = lambda _, __, message: received.append((message.topic, message.payload))
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        assert subscribed.wait(20)
        yield received
    finally:
        client.disconnect()
        client.loop_stop()


@contextlib.contextmanager
def run_web_server(handle_request, tls=None, port=0):
    """Yield the URL of a server that calls `handle_request(request)` for each GET and POST.

    The request has its `body`, and a method `reply`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(OSError):
                handle_request(self)

        def do_POST(self):
            self.do_GET()

        def reply(self, code=200, body=b"", **headers):
            self.send_response(code)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.chain, tls.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def run_tcp_proxy(target_port):
    """Forward connections to `target_port`. Yield an object with the proxy's `port`.

    Its `stall()` makes the existing connections discard all data without closing, as a failed
    network link does. New connections still work.
    """
    sockets = []
    stalled = set()

    def forward(source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                if source not in stalled:
                    destination.sendall(data)
            if source not in stalled:
                destination.shutdown(socket.SHUT_WR)

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                target = socket.create_connection(("127.0.0.1", target_port))
                sockets.extend((client, target))
                for pair in ((client, target), (target, client)):
                    threading.Thread(target=forward, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        try:
            yield SimpleNamespace(
                port=listener.getsockname()[1], stall=lambda: stalled.update(sockets)
            )
        finally:
            for connection in (listener, *sockets):
                with connection, contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def create_sound_environment():
    """Yield the environment variables for a private sound server and its clients."""
    with tempfile.TemporaryDirectory() as home:  # the path of a Unix socket must be short
        yield os.environ | {"HOME": home, "XDG_RUNTIME_DIR": home}


@contextlib.contextmanager
def run_pulseaudio(env):
    """Run a sound server whose default microphone records what is played to the sink `mic`."""
    require_programs("pulseaudio", "paplay")
    socket_path = Path(env["HOME"], "pulse", "native")
    socket_path.unlink(missing_ok=True)
    command = [
        *("pulseaudio", "-n", "--exit-idle-time=-1", "--use-pid-file=no"),
        "--load=module-null-sink sink_name=mic norewinds=1",
        "--load=module-native-protocol-unix",
    ]
    with run_process(command, env=env, **NO_STDIO):
        wait_until(socket_path.exists)
        yield


def play_to_microphone(path, env):
    subprocess.run(["paplay", "-d", "mic", path], env=env, check=True)
