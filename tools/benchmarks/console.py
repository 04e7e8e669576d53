"""Benchmarks the console in Chromium, with forty streams and a million hits in the journal.

The monitor is real, except for its workers. Synthetic hits and clips go directly into its inbox.
"""

import base64
import contextlib
import os
import queue
import random
import shutil
import socket
import threading
import time
from collections.abc import Generator, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx2
from playwright.sync_api import Page, sync_playwright

from streamspot import Hit, Monitor, Status, Subscriber, demo
from streamspot.audio.encoding import to_wav
from streamspot.console.server import serve_console
from streamspot.journal.writer import JournalWriter
from streamspot.live.session import HitReport
from streamspot.live.stream import StatusReport
from streamspot.monitor.config import ResolvedConfig
from streamspot.monitor.pool import Workers
from streamspot.outputs.clips import ClipData
from streamspot.settings import Settings, StreamSettings
from tools.benchmarks.context import WAKE_WORDS, BenchmarkContext, list_take_paths, list_test_paths
from tools.benchmarks.measurement import print_latencies

_STREAMS = [f"camera {number}" for number in range(1, 41)]
_LABELS = ["dog", "siren", "glass_break", "loud_noise"]
_STORED_HIT_COUNT = 1_000_000
_STORED_HIT_INTERVAL = timedelta(seconds=10)
_STORE_BATCH_SIZE = 50_000


def _create_hit(hit_time: datetime, **fields: object) -> Hit:
    fields = {"stream": random.choice(_STREAMS), "label": random.choice(_LABELS)} | fields
    score = random.uniform(0.5, 0.99)
    return Hit(kind="event", score=score, start=9, end=10, peak=9, time=hit_time, **fields)


class FakeWorkers(Workers):
    """Reports every stream as up, and reports a hit on request."""

    is_running = False

    def __init__(self) -> None:
        self.inbox = queue.Queue()
        self._clip_wav = to_wav(demo.generate_scene()[:104_000])
        self._next_heartbeat_time = 0.0

    def report_hit(self) -> Hit:
        hit = _create_hit(datetime.now(UTC))
        self.inbox.put([HitReport(hit), ClipData(hit.id, self._clip_wav)])
        return hit

    def supervise(self) -> None:
        now = time.monotonic()
        if now >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + 1
            fields = {"state": "up", "time": datetime.now(UTC), "audio_s": now, "level_dbfs": -40}
            self.inbox.put([StatusReport(Status(stream=name, **fields)) for name in _STREAMS])

    def assign(self, config: ResolvedConfig) -> None: ...
    def finish(self) -> None: ...
    def kill(self) -> None: ...


class Console(NamedTuple):
    page: Page
    workers: FakeWorkers
    endpoint: str


def _fill_journal(data_directory: Path) -> None:
    """Store the hits. The oldest has a unique stream and label: the worst case for a search."""
    first_time = datetime.now(UTC) - _STORED_HIT_COUNT * _STORED_HIT_INTERVAL
    with contextlib.closing(JournalWriter(data_directory)) as writer:
        writer.store([_create_hit(first_time, stream="attic", label="rare")])
        for start in range(1, _STORED_HIT_COUNT, _STORE_BATCH_SIZE):
            numbers = range(start, min(start + _STORE_BATCH_SIZE, _STORED_HIT_COUNT))
            times = (first_time + number * _STORED_HIT_INTERVAL for number in numbers)
            writer.store(list(map(_create_hit, times)))


@contextlib.contextmanager
def _open_console(context: BenchmarkContext) -> Generator[Console]:
    random.seed(0)
    directory = context.temporary_directory / "site"
    if not directory.exists():
        (directory / "keywords").mkdir(parents=True)
        _fill_journal(directory)
    settings = Settings(
        keywords=directory / "keywords",
        data=directory,
        publish=f"ipc://{directory}/hits",
        console="0",
        streams={name: StreamSettings("rtsp://127.0.0.1/never-opened") for name in _STREAMS},
    )
    workers = FakeWorkers()
    with (
        sync_playwright() as playwright,
        Monitor(settings, workers) as monitor,
        serve_console(monitor) as url,
    ):
        thread = threading.Thread(target=monitor.run)
        thread.start()
        try:
            with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                page = browser.new_page()
                page.goto(url)
                page.locator("#feed li").first.wait_for()
                yield Console(page, workers, settings.publish)
        finally:
            monitor.stop()
            thread.join()


def _print_response_times(name: str, responses: Iterable[httpx2.Response]) -> None:
    times_s = [response.raise_for_status().elapsed.total_seconds() for response in responses]
    print_latencies(name, times_s)


def _measure_filters(client: httpx2.Client) -> None:
    def format_days_ago(days: float) -> str:
        return (datetime.now(UTC) - timedelta(days)).isoformat()

    filters = {
        "the feed": {},
        "a stream": {"stream": _STREAMS[0]},
        "a stream with one old hit": {"stream": "attic"},
        "a label": {"label": "dog"},
        "a label with one old hit": {"label": "rare"},
        "a stream and a label with no common hit": {"stream": _STREAMS[0], "label": "rare"},
        "a search with many hits": {"text": "era 1"},
        "a search with one old hit": {"text": "att"},
        "a search with no hit": {"text": "nothing"},
        "open hits": {"verdict": "open"},
        "a verdict with no hit": {"verdict": "confirmed"},
        "a score with no hit": {"least_score": 1},
        "the last minute": {"since": format_days_ago(1 / 1440)},
        "a day, 110 days ago": {"since": format_days_ago(111), "until": format_days_ago(110)},
        "before the first hit": {"until": format_days_ago(200)},
        "four filters combined": {
            "text": "a",
            "label": "dog",
            "verdict": "confirmed",
            "since": format_days_ago(200),
        },
    }
    requests = {name: ("api/hits", parameters) for name, parameters in filters.items()}
    requests["a threshold preview"] = "api/labels/preview", {"label": "dog", "threshold": 0.7}
    for name, (path, parameters) in requests.items():
        _print_response_times(name, (client.get(path, params=parameters) for _ in range(10)))


def _measure_drafts(client: httpx2.Client) -> None:
    def encode_upload(path: Path) -> dict[str, str]:
        return {"content": base64.b64encode(path.read_bytes()).decode()}

    word = WAKE_WORDS[0]
    request = {"name": word, "takes": list(map(encode_upload, list_take_paths(word)))}
    responses = [client.post("api/drafts", json=request) for _ in range(3)]
    _print_response_times("a keyword from five takes", responses)
    trial_path = f"api/drafts/{responses[0].json()['id']}/trials"
    sentence = encode_upload(list_test_paths("speech")[0])
    responses = [client.post(trial_path, json=sentence) for _ in range(10)]
    _print_response_times("its test on a sentence", responses)


def _measure_hit_latency(console: Console, name_suffix: str = "") -> None:
    """Measure from the monitor's inbox, before the journal write, to the frame with the row."""
    page = console.page
    page.evaluate("""() => {
        window.renderTimes = {};
        window.feedObserver = new MutationObserver(() => {
            const key = document.querySelector("#feed li").dataset.key;
            requestAnimationFrame(() => (renderTimes[key] ??= Date.now() / 1000));
        });
        feedObserver.observe(document.getElementById("feed"), { childList: true });
    }""")
    page_latencies_s = []
    zeromq_latencies_s = []
    with Subscriber(console.endpoint) as subscriber:
        while not subscriber.receive(0.1):
            pass
        for _ in range(50):
            hit = console.workers.report_hit()
            while not isinstance(subscriber.receive(1), Hit):
                pass
            zeromq_latencies_s.append(time.time() - hit.time.timestamp())
            time.sleep(0.4)
            while not (render_time := page.evaluate("key => renderTimes[key]", hit.id)):
                time.sleep(0.1)
            page_latencies_s.append(render_time - hit.time.timestamp())
    page.evaluate("feedObserver.disconnect()")
    print_latencies(f"hit to ZeroMQ{name_suffix}", zeromq_latencies_s)
    print_latencies(f"hit to page{name_suffix}", page_latencies_s)


def _measure_during_export(console: Console) -> None:
    with console.page.expect_download() as download:
        console.page.evaluate("document.getElementById('export-csv').click()")
    _measure_hit_latency(console, ", during an export")
    download.value.cancel()


def _measure_with_stalled_clients(console: Console) -> None:
    """Fill the buffers of ten event streams and ten exports whose clients never read."""
    address = urlsplit(console.page.url)
    with contextlib.ExitStack() as stack:
        for path in ["news", "hits/export"] * 10:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect((address.hostname, address.port))
            client.sendall(f"GET /api/{path} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n".encode())
        for _ in range(40):
            reports = [HitReport(_create_hit(datetime.now(UTC))) for _ in range(500)]
            console.workers.inbox.put(reports)
            time.sleep(0.5)
        time.sleep(10)
        _measure_hit_latency(console, ", 20 stalled clients")


def _read_memory_megabytes(pid: int) -> tuple[float, float]:
    """Return private and shared memory. Chromium's discardable image cache is shared memory."""
    resident_pages, shared_pages = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
    page_megabytes = os.sysconf("SC_PAGE_SIZE") / 1e6
    return (resident_pages - shared_pages) * page_megabytes, shared_pages * page_megabytes


def _measure_memory_growth(console: Console) -> None:
    """Send up to fifty hits per second, with clips. The renderer grows only under Playwright."""
    page = console.page
    page_devtools = page.context.new_cdp_session(page)
    browser_devtools = page.context.browser.new_browser_cdp_session()
    for hit_count in range(0, 10_001, 2000):
        for _ in range(2000 if hit_count else 100):
            console.workers.report_hit()
            time.sleep(0.02)
        page.wait_for_timeout(3000)
        page_devtools.send("HeapProfiler.collectGarbage")
        heap_megabytes = page_devtools.send("Runtime.getHeapUsage")["usedSize"] / 1e6
        counters = page_devtools.send("Memory.getDOMCounters")
        private_megabytes, shared_megabytes = max(
            _read_memory_megabytes(process["id"])
            for process in browser_devtools.send("SystemInfo.getProcessInfo")["processInfo"]
            if process["type"] == "renderer"
        )
        print(
            f"after {hit_count:>5} hits: heap {heap_megabytes:.1f} MB, {counters['nodes']} nodes, "
            f"{counters['jsEventListeners']} listeners, "
            f"renderer {private_megabytes:.0f} + {shared_megabytes:.0f} MB, "
            f"monitor {_read_memory_megabytes(os.getpid())[0]:.0f} MB"
        )


def measure_api(context: BenchmarkContext) -> None:
    """Time the console's filters on a million hits, and its enrollment."""
    with (
        _open_console(context) as console,
        httpx2.Client(base_url=console.page.url, trust_env=False, timeout=60) as client,
    ):
        _measure_filters(client)
        _measure_drafts(client)


def measure_page(context: BenchmarkContext) -> None:
    """Measure the latency from a hit to the page, and the page's memory over 10,000 hits."""
    with _open_console(context) as console:
        _measure_hit_latency(console)
        _measure_during_export(console)
        _measure_with_stalled_clients(console)
        _measure_memory_growth(console)


BENCHMARKS = {"api": measure_api, "console": measure_page}
