"""Run chunk tasks in local processes, in threads or on a Dask cluster."""

import contextlib
import functools
import hashlib
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
lazy import multiprocessing
lazy import ssl
lazy from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from streamspot.archive.chunks import Task, process_batch
from streamspot.events.corrections import CorrectionFolder
from streamspot.events.model import EventModel
from streamspot.settings import ClusterSettings, Settings
from streamspot.spotter import Spotter
from streamspot.storage.files import BUNDLED_MODELS_DIRECTORY
from streamspot.storage.sqlite import translate_errors
from streamspot.stream_config import open_keyword_directory
from streamspot.util.errors import AudioError, MessageError, SettingsError
from streamspot.util.processes import pack, unpack
lazy from streamspot.util.net import describe_error, is_loopback

_CONNECT_TIMEOUT_S = 10
_WORKER_COUNT_INTERVAL_S = 5.0

_log = logging.getLogger(__name__)
_inherited_spotter: Spotter  # forked workers inherit its loaded models and compiled kernels


class Workers(NamedTuple):
    """An executor that is bound to one task and its models."""

    submit: Callable[[bytes], Future[bytes]]  # runs `process_batch` on a packed batch
    get_count: Callable[[], int]


@contextlib.contextmanager
def start_local_workers(task: Task[Any], spotter: Spotter, count: int) -> Generator[Workers]:
    """Start `count` forked processes, or threads where forking is unsafe."""
    global _inherited_spotter
    executor: Executor
    if sys.platform == "linux" and threading.active_count() == 1:
        spotter.warm_up()
        _inherited_spotter = spotter
        process = functools.partial(_process_in_fork, task)
        executor = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _initialize_fork)
        executor.submit(int)  # fork now, before a progress bar starts its thread
    else:
        process = functools.partial(process_batch, task, spotter)
        executor = ThreadPoolExecutor(count)  # most of the work releases the GIL
    try:
        yield Workers(functools.partial(executor.submit, process), lambda: count)
    except BaseException as error:
        if isinstance(executor, ProcessPoolExecutor):
            executor.kill_workers()
        if isinstance(error, BrokenExecutor):
            raise AudioError("a worker process died: run the command again to resume") from None
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _process_in_fork(task: Task[Any], packed_batch: bytes) -> bytes:
    return process_batch(task, _inherited_spotter, packed_batch)


def _initialize_fork() -> None:
    """Leave Ctrl-C to the parent process, and exit if the parent dies."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextlib.contextmanager
def connect_cluster_workers(
    task: Task[Any], packed_bundle: bytes, address: str, settings: ClusterSettings
) -> Generator[Workers]:
    """Connect to the Dask scheduler at `address`. Its workers must see the same recording paths."""
    client = _connect_client(address, settings)
    thread_count = 0
    count_time_s = 0.0

    def get_thread_count() -> int:
        nonlocal thread_count, count_time_s
        if time.monotonic() - count_time_s > _WORKER_COUNT_INTERVAL_S:
            thread_count = sum(client.nthreads().values())
            count_time_s = time.monotonic()
        return max(thread_count, 1)

    with client:
        if not client.nthreads():
            _log.warning("the scheduler has no workers yet: waiting for one")
        # Submit the bundle as a task, because scattered data is lost with the worker that holds it.
        bundle_future = client.submit(bytes, packed_bundle)
        # Do not use `client.get_executor()`: its futures never complete if the scheduler is lost
        # while their result is being fetched. The client's futures raise an error in that case.
        submit = functools.partial(
            client.submit, _process_on_cluster, task, bundle_future, pure=False
        )
        try:
            yield Workers(submit, get_thread_count)
        except (_import_dask().KilledWorker, CancelledError, OSError) as error:
            raise MessageError(
                f"the cluster failed ({type(error).__name__}): run the command again to resume"
            ) from None


def _process_on_cluster(task: Task[Any], packed_bundle: bytes, packed_batch: bytes) -> bytes:
    return process_batch(task, _load_model_bundle(packed_bundle), packed_batch)


def _import_dask() -> Any:
    """Import the optional `distributed` package, whose type annotations are incomplete."""
    try:
        import distributed
    except ModuleNotFoundError:
        raise SettingsError("--scheduler requires Dask: install streamspot[cluster]") from None
    return distributed


def _connect_client(address: str, settings: ClusterSettings) -> Any:
    dask = _import_dask()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # relevant failures are raised
    url = _parse_scheduler_address(address, settings)
    try:
        security = _create_security(url, settings)
        return dask.Client(url, security=security, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MessageError(
            f"cannot reach the scheduler at {url}: {describe_error(error)}"
        ) from None


def _parse_scheduler_address(address: str, settings: ClusterSettings) -> str:
    """Return `address` as a URL. The default scheme is tls if a certificate is configured."""
    default_scheme = "tls" if settings.certificate else "tcp"
    url = address if "://" in address else f"{default_scheme}://{address}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("tcp", "tls") and parts.hostname and parts.port:
            return url
    raise SettingsError(f"--scheduler must be an address like tls://HOST:8786, not {address!r}")


def _create_security(url: str, settings: ClusterSettings) -> object:
    """Return Dask's TLS settings, or None for plain TCP on the loopback interface.

    Dask executes any code that its peer sends, so both sides must authenticate.
    """
    parts = urlsplit(url)
    if parts.scheme == "tcp" and is_loopback(parts.hostname or ""):
        return None
    if not (settings.ca_file and settings.certificate and parts.scheme == "tls"):
        raise SettingsError(
            f"{url} requires TLS: use tls://, and set ca_file, certificate and key in [cluster]"
        )
    security = _import_dask().Security(
        require_encryption=True,
        tls_ca_file=str(settings.ca_file),
        tls_client_cert=str(settings.certificate),
        tls_client_key=str(settings.key) if settings.key else None,
    )
    try:
        security.get_connection_args("client")
    except (OSError, ssl.SSLError) as error:
        raise SettingsError(f"cannot load the files in [cluster]: {error.strerror}") from None
    return security


class _ModelBundle(msgspec.Struct):
    """Everything that a cluster worker needs to build a `Spotter`."""

    version: str
    settings: Settings  # only the detector settings, so that no password is sent
    files: dict[str, bytes]  # by relative path


def pack_model_bundle(settings: Settings | None) -> bytes:
    """Serialize the keywords, corrections, event model and detector options of `settings`.

    For None, the result selects only the models that are installed with the package.
    """
    if not settings:
        return pack(_ModelBundle(_get_version(), Settings(), {}))
    paths = {}
    for path in open_keyword_directory(settings).list_files():
        paths[f"keywords/{path.name}"] = path
    for path in CorrectionFolder(settings.data).list_files():
        paths[f"corrections/{path.name}"] = path
    if settings.model:
        EventModel.load(settings.model)  # validate first: another file may be too large to read
        paths["model"] = settings.model
    files = {}
    for name, path in paths.items():
        with translate_errors(path):
            files[name] = path.read_bytes()
    detector_settings = Settings(
        threshold=settings.threshold,
        loud_noise=settings.loud_noise,
        labels=settings.labels,
        search=settings.search,
    )
    return pack(_ModelBundle(_get_version(), detector_settings, files))


@functools.lru_cache(2)
def _load_model_bundle(packed_bundle: bytes) -> Spotter:
    bundle = unpack(packed_bundle, _ModelBundle)
    if bundle.version != _get_version():
        raise SettingsError(
            f"a worker has streamspot {_get_version()}, but the client has {bundle.version}: "
            "install the same version on every machine"
        )
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "keywords").mkdir()
        (directory / "corrections").mkdir()
        for name, content in bundle.files.items():
            (directory / name).write_bytes(content)
        settings = replace(
            bundle.settings,
            keywords=directory / "keywords",
            data=directory,
            model=directory / "model" if "model" in bundle.files else None,
        )
        return Spotter.from_settings(settings)


@functools.cache
def _get_version() -> str:
    """Return the package version with a checksum of the installed models."""
    paths = [
        *BUNDLED_MODELS_DIRECTORY.glob("*.safetensors"),
        *BUNDLED_MODELS_DIRECTORY.glob("*.json"),
    ]
    checksum = hashlib.sha256()
    for path in sorted(paths):
        checksum.update(path.read_bytes())
    return f"{version('streamspot')} ({checksum.hexdigest()[:8]})"
