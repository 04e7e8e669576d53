"""Run a soak test on a real monitor. It prints its results, and exits with 1 if it fails.

The tests need Linux, and the programs that .ci/run installs.
"""

import argparse
import contextlib
import errno
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import httpx2
import numpy as np
import servers
from sites import Site, format_stream_table, has_state, list_descendants
from support import find_free_port, mix_scene, run_command, run_ffmpeg, wait_until, write_wav

from streamspot import Filter, Hit, Journal, demo
from streamspot.messages import Message
from tools.benchmarks.crashes import (
    SCENE_SAMPLES,
    WORD_SAMPLES,
    check_delivery,
    check_kills,
    enroll_demo_word,
)

_MARKER = "MARKER7f3a"
_CORRECT_PASSWORD = f"{_MARKER}@#!"
_WRONG_PASSWORD = f"a:{_MARKER}/? %"


def _read_resource_usage(pid: int) -> dict[str, float]:
    """Return the totals of a process and its descendants."""
    paths = [Path(f"/proc/{process_id}") for process_id in (pid, *list_descendants(pid))]
    page_count = sum(int((path / "statm").read_text().split()[1]) for path in paths)
    return {
        "MB": round(page_count * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        "threads": sum(len(list((path / "task").iterdir())) for path in paths),
        "files": sum(len(list((path / "fd").iterdir())) for path in paths),
        "processes": len(paths),
    }


def check_memory(directory: Path, hours: float, reconnections: int) -> None:
    """Send AAC over HTTP at full speed, with a word and a siren every 36 s, and check for leaks."""
    wav_path = write_wav(directory / "scene.wav", np.concatenate((SCENE_SAMPLES, mix_scene(24))))
    # Each connection must deliver over a minute of audio, or the reconnect backoff would grow.
    repeat_count = max(round(hours * 100 / reconnections), 2)
    report_interval = max(reconnections // 10, 1)
    usages = []
    finished = threading.Event()

    def serve_audio(request: BaseHTTPRequestHandler) -> None:
        if finished.is_set():
            return
        connection_index = len(usages)
        usages.append(_read_resource_usage(site.process.pid))  # at the same point of each cycle
        if connection_index % report_interval == 0:
            print(f"after {connection_index} reconnections: {usages[-1]}", flush=True)
        if connection_index == reconnections:
            finished.set()
            return
        # Vary the gain, or the monitor would skip the packets as a repeat of a recent connection.
        gain_filter = f"volume={1 - connection_index % 20 / 100}"
        aac_path = directory / "scene.aac"
        audio = run_ffmpeg("-i", wav_path, "-af", gain_filter, "-ar", 32_000, aac_path).read_bytes()
        partial_packet = audio[:100] if connection_index % 2 == 0 else b""
        request.reply(200, audio * repeat_count + partial_packet)

    with (
        servers.run_web_server(serve_audio) as camera_url,
        servers.run_web_server(lambda request: request.reply(503)) as webhook_url,
    ):
        tables = format_stream_table("gate", camera_url)
        tables += format_stream_table("unreachable", f"rtsp://127.0.0.1:{find_free_port()}/a")
        tables += f'[clips]\nmegabytes = 20\n[webhooks.failing]\nurl = "{webhook_url}"\n'
        with Site(directory, enroll_demo_word(directory), (), tables) as site:
            site.start()
            status = None
            while not finished.is_set():
                assert site.process.poll() is None, "the monitor has exited"
                message = site.subscriber.receive(1)
                if message and message.kind == "status" and message.stream == "gate":
                    status = message
            word_count = len(list(Journal(site.data_directory).entries(Filter(labels=[demo.WORD]))))
    baseline = usages[report_interval]
    peak_megabytes = max(usage["MB"] for usage in usages[report_interval:])
    print(f"{status.audio_s / 3600:.2f} h processed, {status.lost_s} s lost")
    print(f"{word_count} of {repeat_count * reconnections} words in the journal")
    print(f"after a tenth: {baseline}\nat the end: {usages[-1]}")
    print(f"peak: {peak_megabytes / baseline['MB'] - 1:+.1%}")
    assert word_count >= repeat_count * (reconnections - 1)  # the last may still be in progress
    assert peak_megabytes <= 1.1 * baseline["MB"]
    # Compare minimums, because the unreachable camera and the webhook briefly hold a socket.
    for name in ("threads", "files", "processes"):
        counts = [usage[name] for usage in usages]
        assert min(counts[-report_interval:]) <= min(counts[report_interval : 2 * report_interval])


def _fill_disk(path: Path) -> None:
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC


def _list_stored_hits(site: Site) -> list[Hit]:
    return [message for message in site.received if isinstance(message, Hit) and message.stored]


def _expect_hit(site: Site, title: str, *, stored: bool) -> None:
    """Send the word until a hit has `stored`. SQLite can have free pages on a full disk."""
    last_stored_seq = max((hit.seq for hit in _list_stored_hits(site)), default=0)
    site.wait_until_up("gate")
    hit = site.wait_for_message(
        lambda message: message.kind == "keyword" and message.stored is stored,
        on_poll=lambda: site.send("gate", WORD_SAMPLES),
    )
    status = site.wait_for_message(
        lambda message: message.kind == "status" and bool(message.problems) is not stored
    )
    response = httpx2.get(site.url, trust_env=False)
    print(f"{title}: hit {hit.seq}, stored: {hit.stored}, page: {response.status_code}")
    for problem in status.problems:
        print(f"    {problem}")
    assert response.is_success
    assert hit.seq > last_stored_seq


def check_full_disk(directory: Path) -> None:
    """Fill a private 8 MB tmpfs that holds the data and the log, and check that hits continue."""
    posted_ids = set()

    def handle_request(request: BaseHTTPRequestHandler) -> None:
        posted_ids.add(json.loads(request.body).get("id"))
        request.reply()

    with (
        servers.run_web_server(handle_request) as url,
        Site(directory, enroll_demo_word(directory), extra=f'[webhooks.a]\nurl = "{url}"') as site,
    ):
        mount_point = site.data_directory
        mount_point.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", mount_point], check=True)
        site.log_path = mount_point / "monitor.log"
        filler_path = mount_point / "filler"
        try:
            _fill_disk(filler_path)
            site.start()
            _expect_hit(site, "first start on a full disk", stored=False)
            filler_path.unlink()
            _expect_hit(site, "space freed", stored=True)
            _fill_disk(filler_path)
            _expect_hit(site, "full while running", stored=False)
            site.process.terminate()
            site.process.wait(30)
            _fill_disk(filler_path)
            site.start()
            _expect_hit(site, "restart on a full disk", stored=False)
            filler_path.unlink()
            _expect_hit(site, "space freed", stored=True)
            assert all(Journal(mount_point).find_entry(hit.id) for hit in _list_stored_hits(site))
            hit_ids = {message.id for message in site.received if isinstance(message, Hit)}
            wait_until(lambda: hit_ids <= posted_ids)
            print(f"the webhook received all {len(hit_ids)} hits")
        finally:
            subprocess.run(["umount", "--lazy", mount_point], check=True)


def _collect_api_and_command_output(site: Site, env: dict[str, str]) -> dict[str, bytes]:
    outputs = {}
    headers = {"Authorization": f"Bearer {_CORRECT_PASSWORD}"}
    for path in ("", "health", "metrics", "api/streams", "api/hits", "api/labels"):
        response = httpx2.get(f"{site.url}/{path}", headers=headers, trust_env=False, timeout=60)
        assert response.status_code in (200, 503)
        outputs[f"/{path}"] = response.content
    for pid in list_descendants(site.process.pid):
        outputs[f"command line {pid}"] = Path(f"/proc/{pid}/cmdline").read_bytes()
    for command, *arguments in (("doctor",), ("hits", "--format", "csv")):
        result = run_command(command, *arguments, "--config", site.config, env=env)
        outputs[command] = (result.stdout + result.stderr).encode()
    return outputs


def _get_reload_errors(message: Message) -> tuple[str, ...]:
    problems = getattr(message, "problems", ())
    return tuple(problem for problem in problems if "previous settings" in problem)


def _apply_invalid_edits(site: Site, rtsp_address: str) -> None:
    """Write invalid configurations with the marker, and wait until each one is rejected."""
    valid_config = site.config.read_text()
    seen_errors = {()}
    for edit in (
        f'[streams.new]\nsource = "rtsp://cam:{_WRONG_PASSWORD}@{rtsp_address}"',
        f'[streams.new]\nsource = "rstp://cam:{_CORRECT_PASSWORD}@{rtsp_address}"',
        f"[streams.new]\npassword = {_MARKER}",
        f'[streams.new]\npassword.{_MARKER[:2]} = "{_MARKER}"',
        f'[webhooks.new]\nurl = "ftp://{_MARKER}"',
    ):
        site.config.write_text(f"{valid_config}\n{edit}")
        status = site.wait_for_message(lambda item: _get_reload_errors(item) not in seen_errors)
        seen_errors.add(_get_reload_errors(status))


def check_password(directory: Path) -> None:
    """Put a marker in every secret of working and failing connections, and check for leaks."""
    tls = servers.create_certificates(directory)
    broker_port = find_free_port()
    word_path = write_wav(directory / "word.wav", WORD_SAMPLES)
    (directory / "secret").write_text(f"{_CORRECT_PASSWORD}\n")
    env = os.environ | {"CAMERA": _CORRECT_PASSWORD}
    outputs = {"webhooks": b""}

    def handle_request(request: BaseHTTPRequestHandler) -> None:
        outputs["webhooks"] += request.body + str(request.headers["Streamspot-Signature"]).encode()
        request.reply(200 if "good" in request.path else 401, request.path.encode())

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(servers.run_mediamtx(directory, _CORRECT_PASSWORD, tls))
        rtsp_arguments = servers.build_rtsp_arguments(server, "a")
        stack.enter_context(servers.run_camera(word_path, "-c:a", "aac", *rtsp_arguments))
        stack.enter_context(servers.run_mosquitto(directory, broker_port, _CORRECT_PASSWORD, tls))
        mqtt_messages = stack.enter_context(
            servers.record_mqtt_messages(broker_port, _CORRECT_PASSWORD, tls)
        )
        web_address = stack.enter_context(servers.run_web_server(handle_request))
        web_address = web_address.removeprefix("http://")
        rtsp_address = f"127.0.0.1:{server.rtsp}/a"
        hls_address = f"127.0.0.1:{server.hls}/a/index.m3u8"
        closed_address = f"127.0.0.1:{find_free_port()}"
        correct_login = f"cam:{quote(_CORRECT_PASSWORD, safe='')}@"
        wrong_login = f"cam:{quote(_WRONG_PASSWORD, safe='')}@"
        working_streams = {
            "url": {"source": f"rtsp://{correct_login}{rtsp_address}?token={_MARKER}"},
            "env": {"source": f"rtsp://{rtsp_address}", "user": "cam", "password.env": "CAMERA"},
            "hls": {
                "source": f"https://{correct_login}{hls_address}?token={_MARKER}",
                "ca_file": tls.ca,
            },
        }
        failing_streams = {
            "wrong": {
                "source": f"rtsp://{rtsp_address}",
                "user": "cam",
                "password": _WRONG_PASSWORD,
            },
            "closed": {"source": f"rtsp://{wrong_login}{closed_address}/user=a&password={_MARKER}"},
            "http": {"source": f"http://{wrong_login}{web_address}/a?key={_MARKER}"},
            "list": {"source": f"http://{wrong_login}{web_address}/a.m3u8?key={_MARKER}"},
            "tls": {"source": f"https://{correct_login}{hls_address}"},
        }
        streams = working_streams | failing_streams
        tables = "".join(format_stream_table(name, **streams[name]) for name in streams)
        tables += (
            '[web]\npassword.file = "secret"\n'
            f'[mqtt]\nurl = "mqtts://site:{quote(_CORRECT_PASSWORD)}@127.0.0.1:{broker_port}"\n'
            'ca_file = "ca.pem"\n'
            f'[webhooks.good]\nurl = "http://{web_address}/good/{_MARKER}"\n'
            f'secret = "{_WRONG_PASSWORD}"\n'
            f'[webhooks.bad]\nurl = "http://{wrong_login}{web_address}/{_MARKER}?key={_MARKER}"\n'
        )
        site = stack.enter_context(Site(directory, enroll_demo_word(directory), (), tables))
        site.start(env=env)

        def have_all_streams_reported(_: Message) -> bool:
            detected = {message.stream for message in site.received if message.kind == "keyword"}
            return detected >= working_streams.keys() and all(
                any(map(has_state(name, "down"), site.received)) for name in failing_streams
            )

        site.wait_for_message(have_all_streams_reported)
        outputs |= _collect_api_and_command_output(site, env)
        _apply_invalid_edits(site, rtsp_address)
        site.process.terminate()
        assert site.process.wait(30) == 0
        outputs["log"] = site.log_path.read_bytes()
        outputs["ZeroMQ"] = repr(site.received).encode()
        outputs["MQTT"] = repr(mqtt_messages).encode()
        for path in site.data_directory.rglob("*"):
            outputs[str(path)] = os.fsencode(path) + (path.read_bytes() if path.is_file() else b"")
    leaks = [name for name, data in outputs.items() if _MARKER.lower().encode() in data.lower()]
    byte_count = sum(map(len, outputs.values()))
    print(f"searched {len(outputs)} outputs of {byte_count:,} bytes; the marker is in: {leaks}")
    assert all(outputs.values())
    assert mqtt_messages
    assert not leaks


def main() -> None:
    checks = {
        "memory": check_memory,
        "kills": check_kills,
        "delivery": check_delivery,
        "full-disk": check_full_disk,
        "password": check_password,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="name", required=True)
    parsers = {name: subparsers.add_parser(name, help=checks[name].__doc__) for name in checks}
    parsers["memory"].add_argument("--hours", type=float, default=24)
    parsers["memory"].add_argument("--reconnections", type=int, default=200)
    for name in ("kills", "delivery"):
        parsers[name].add_argument("--kills", type=int, default=50)
    parsers["full-disk"].add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    name = options.pop("name")
    if name == "full-disk" and not options.pop("in_namespace"):
        # Restart in a private namespace, where any user may mount a tmpfs.
        command = [sys.executable, *sys.orig_argv[1:], "--in-namespace"]
        os.execvp("unshare", ["unshare", "-rm", *command])
    with tempfile.TemporaryDirectory() as directory:
        checks[name](Path(directory), **options)


if __name__ == "__main__":
    main()
