"""RTSP's fallbacks, against mediamtx and a mock camera."""

import contextlib
import socket
import socketserver
import struct
import threading

import pytest
import servers
from support import find_free_port, wait_until

from streamspot import open_source
from streamspot.audio.sources import read_segment
from streamspot.audio.sources.network.rtsp import RtspStream
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError, AuthenticationError

SDP = (
    "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 26\r\na=control:video\r\n"
    "m=audio 0 RTP/AVP 0\r\na=control:audio\r\n"
)


class CameraHandler(socketserver.StreamRequestHandler):
    """Sends G.711 only if video is also requested. Otherwise the server's `fault` applies."""

    def handle(self):
        self.tracks = []
        with contextlib.suppress(OSError):
            while request_line := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                self.headers = dict(line.split(": ", 1) for line in lines)
                self.handle_request(*request_line.split()[:2])

    def handle_request(self, method, url):
        if self.server.fault == "password":
            self.server.login_count += "Authorization" in self.headers
            self.reply(401, 'WWW-Authenticate: Basic realm="camera"\r\n')
        elif method == "DESCRIBE":
            self.reply(200, f"Content-Length: {len(SDP)}\r\n", SDP)
        elif method == "SETUP":
            self.tracks.append(url.rpartition("/")[2])
            self.reply(200, f"Session: 1\r\nTransport: {self.headers['Transport']}\r\n")
        elif method == "PLAY":
            self.play()
        else:
            self.reply(200)

    def play(self):
        self.server.requested_tracks.append(self.tracks)
        if "video" in self.tracks:
            self.reply(200)
            for index in range(100):
                packet = struct.pack(">BBHII", 0x80, 0, index, index * 320, 1) + bytes(
                    [index] * 320
                )
                self.wfile.write(struct.pack(">cBH", b"$", 2, len(packet)) + packet)
            self.connection.shutdown(socket.SHUT_WR)
        elif self.server.fault == "close":
            raise ConnectionError
        elif self.server.fault != "no reply":
            self.reply(500 if self.server.fault == "reject" else 200)

    def reply(self, status_code, headers="", body=""):
        start = f"RTSP/1.0 {status_code} Status\r\nCSeq: {self.headers['CSeq']}\r\n"
        self.wfile.write(f"{start}{headers}\r\n{body}".encode())


@contextlib.contextmanager
def run_mock_camera(fault):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.fault = fault
        server.login_count = 0
        server.requested_tracks = []
        server.url = f"rtsp://cam:secret@127.0.0.1:{server.server_address[1]}/stream"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def publish_noise(directory, noise_wav, tls=None, **overrides):
    """Yield a mediamtx server that has audio at the path `a`."""
    with servers.run_mediamtx(directory, "secret", tls, **overrides) as server:
        transport = overrides.get("rtspTransports", ["tcp"])[0]
        output = "-f", "rtsp", "-rtsp_transport", transport, f"rtsp://127.0.0.1:{server.rtsp}/a"
        with servers.run_camera(noise_wav, "-c:a", "pcm_mulaw", *output):
            wait_until(lambda: "is publishing" in server.log.read_text())
            yield server


@pytest.mark.parametrize("fault", ["no packets", "no reply", "close", "reject"])
def test_the_full_stream_is_requested_when_audio_only_fails(monkeypatch, fault):
    monkeypatch.setattr(RtspStream, "stall_timeout_s", 1.0)
    with run_mock_camera(fault) as camera:
        source = open_source(camera.url)
        for connect in source.blocks, source.resume:
            sample_count = 0
            with pytest.raises(AudioError):
                for block in connect():
                    sample_count += len(block.samples)
            assert sample_count / 16_000 == pytest.approx(4, abs=0.1)
    assert camera.requested_tracks == [["audio"], ["video", "audio"], ["video", "audio"]]


def test_a_refused_password_is_sent_only_once():
    with run_mock_camera("password") as camera, pytest.raises(AuthenticationError):
        read_segment(camera.url, 0, 1)
    assert camera.login_count == 1


def test_udp_is_used_when_the_server_refuses_tcp(tmp_path, noise_wav):
    rtp_port = find_free_port() & ~1
    overrides = {
        "rtspTransports": ["udp"],
        "rtpAddress": f"127.0.0.1:{rtp_port}",
        "rtcpAddress": f"127.0.0.1:{rtp_port + 1}",
    }
    with publish_noise(tmp_path, noise_wav, **overrides) as server:
        assert len(read_segment(f"rtsp://cam:secret@127.0.0.1:{server.rtsp}/a", 0, 0.5)) == 8000
    assert "is reading from path 'a', with UDP" in server.log.read_text()


def test_rtsps_accepts_only_the_pinned_certificate(tmp_path, noise_wav):
    tls = servers.create_self_signed_certificate(tmp_path, "camera")
    other = servers.create_self_signed_certificate(tmp_path / "other", "camera")
    with publish_noise(tmp_path, noise_wav, tls) as server:
        url = f"rtsps://cam:secret@127.0.0.1:{server.rtsps}/a"
        assert len(read_segment(StreamSettings(url, ca_file=tls.chain), 0, 0.5)) == 8000
        for ca_file in other.chain, None:
            with pytest.raises(AudioError, match=r"certificate is not trusted \(self-signed"):
                read_segment(StreamSettings(url, ca_file=ca_file), 0, 0.5)
