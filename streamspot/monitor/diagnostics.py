"""Tests each source and output of a configuration once, for `streamspot doctor`."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamspot.audio.units import RATE_HZ, compute_level_dbfs
from streamspot.journal.database import JOURNAL_SCHEMA, get_journal_path
from streamspot.live.health import MIN_PEAK_TO_PEAK, WARNING_DESCRIPTIONS, Health
from streamspot.monitor.config import ModelCache, open_live_source, resolve_monitor_config
from streamspot.outputs.mqtt_connection import MqttConnection
from streamspot.outputs.publisher import Publisher
from streamspot.outputs.webhooks import create_webhook_client, post_message
from streamspot.settings import MqttSettings, Settings, StreamSettings, WebhookSettings
from streamspot.storage.files import resolve_data_directory
from streamspot.storage.locks import DirectoryLockedError, lock_directory
from streamspot.stream_config import list_label_names
from streamspot.util.errors import AudioError, StorageError, StreamspotError

type Check = Callable[[], str]  # returns a description of its success, or raises

_STREAM_SAMPLE_S = 3.2
_MIN_FREE_MB = 100


class CheckResult(NamedTuple):
    component: str
    ok: bool
    description: str


def run_diagnostics(
    settings: Settings, port_checks: Mapping[str, Check] = frozendict()
) -> Iterator[CheckResult]:
    """Run all checks in parallel. `port_checks` bind a port, so a running monitor skips them."""
    data_directory = resolve_data_directory(settings.data)
    checks: dict[str, Check] = {
        "settings": partial(_check_settings, settings),
        "data": partial(_check_data_directory, data_directory),
    }
    for name, stream_settings in settings.streams.items():
        checks[f"stream {name}"] = partial(_check_stream, stream_settings)
    port_checks = {"ZeroMQ": partial(_check_zeromq, settings), **port_checks}
    if _is_monitor_running(data_directory):
        port_checks = dict.fromkeys(port_checks, lambda: "in use by the running monitor")
    checks |= port_checks
    if settings.mqtt:
        checks["MQTT"] = partial(_check_mqtt, settings.mqtt)
    for name, webhook_settings in settings.webhooks.items():
        checks[f"webhook {name}"] = partial(_check_webhook, webhook_settings)
    with ThreadPoolExecutor(64) as executor:
        yield from executor.map(_run_check, checks, checks.values())


def _run_check(component: str, check: Check) -> CheckResult:
    try:
        return CheckResult(component, True, check())
    except StreamspotError as error:
        return CheckResult(component, False, str(error))
    except Exception as error:  # its text may contain a password
        return CheckResult(component, False, f"failed ({type(error).__name__})")


def _is_monitor_running(data_directory: Path) -> bool:
    try:
        with lock_directory(data_directory):
            return False
    except StorageError as error:
        return isinstance(error, DirectoryLockedError)


def _check_settings(settings: Settings) -> str:
    config = resolve_monitor_config(settings, ModelCache())
    if config.models.keyword_errors:
        raise StorageError("; ".join(config.models.keyword_errors))
    labels = (label for stream in config.streams.values() for label in stream.thresholds)
    return f"can detect {', '.join(list_label_names(labels))}"


def _check_data_directory(directory: Path) -> str:
    try:
        tempfile.TemporaryFile(dir=directory).close()
        free_mb = shutil.disk_usage(directory).free // 10**6
    except OSError as error:
        raise StorageError(f"cannot write in {directory}: {error.strerror}") from None
    if free_mb < _MIN_FREE_MB:
        raise StorageError(f"the disk of {directory} has only {free_mb} MB free")
    journal_path = get_journal_path(directory)
    if journal_path.exists():
        JOURNAL_SCHEMA.connect(journal_path).close()
    return f"{directory} has {free_mb:,} MB free"


def _check_stream(settings: StreamSettings) -> str:
    source = open_live_source(settings)
    health = Health()
    received = []
    with contextlib.closing(source.blocks()) as blocks:
        for block in blocks:
            health.push(block, lost_s=source.lost_s)
            received.append(block.samples)
            if sum(map(len, received)) >= _STREAM_SAMPLE_S * RATE_HZ:
                break
    samples = np.concatenate(received)
    if not len(samples) or np.ptp(samples) < MIN_PEAK_TO_PEAK:
        raise AudioError("only digital silence arrives: check whether the source is muted")
    if health.warnings:
        raise AudioError(WARNING_DESCRIPTIONS[health.warnings[0]])
    return f"audio arrives at {compute_level_dbfs(samples):.0f} dBFS"


def _check_zeromq(settings: Settings) -> str:
    with Publisher(settings.publish, settings.zeromq) as publisher:
        return f"can publish on {publisher.endpoint}"


def _check_mqtt(settings: MqttSettings) -> str:
    with contextlib.closing(MqttConnection(settings)) as connection:
        connection.open()
    return "the broker accepted the connection"


def _check_webhook(settings: WebhookSettings) -> str:
    with create_webhook_client(settings) as client:
        post_message(client, settings, b'{"version":1,"kind":"test"}')
    return "the server accepted a test message"
