"""Run scans and updates on a real Dask scheduler and workers, with TLS on the loopback address."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from archives import assert_scans_agree, flatten_hits, read_embeddings, scan_paths, update_index
from msgspec.structs import asdict, replace
from support import ROOT, assert_refused, find_free_port, run_command, run_process, wait_until

from streamspot import Archive, ArchiveIndex, Effort, Settings
from streamspot.archive import executors
from streamspot.settings import ClusterSettings
from streamspot.util.errors import MessageError, SettingsError

distributed = pytest.importorskip("distributed")
trustme = pytest.importorskip("trustme")

STARTUP_TIMEOUT_S = 120


def create_credentials(directory):
    """Create a certificate authority, and a certificate that it has signed."""
    credentials = ClusterSettings(directory / "ca", directory / "certificate", directory / "key")
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(credentials.ca_file)
    certificate.cert_chain_pems[0].write_to_path(credentials.certificate)
    certificate.private_key_pem.write_to_path(credentials.key)
    return credentials


def run_dask(directory, credentials, *arguments):
    command = [sys.executable, "-m", "dask", *arguments]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command += ["--protocol", "tls", "--tls-ca-file", credentials.ca_file]
    command += ["--tls-cert", credentials.certificate, "--tls-key", credentials.key]
    environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory), "PYTHONPATH": str(ROOT)}
    return run_process(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def run_cluster(directory):
    """Start a scheduler and two workers, and connect a client for inspecting them."""
    credentials = create_credentials(directory)
    port = find_free_port()
    address = f"tls://127.0.0.1:{port}"
    worker_arguments = ("worker", address, "--nthreads", 1, "--no-nanny", "--name")
    with (
        run_dask(directory, credentials, "scheduler", "--port", port) as scheduler,
        run_dask(directory, credentials, *worker_arguments, "a") as worker_a,
        run_dask(directory, credentials, *worker_arguments, "b") as worker_b,
        distributed.Client(
            address,
            security=executors._create_security(address, credentials),
            timeout=STARTUP_TIMEOUT_S,
            set_as_default=False,
        ) as client,
    ):
        wait_until(lambda: len(client.nthreads()) == 2, STARTUP_TIMEOUT_S)
        yield SimpleNamespace(
            address=address,
            credentials=credentials,
            client=client,
            scheduler=scheduler,
            workers={"a": worker_a, "b": worker_b},
        )


def find_busiest_worker(cluster):
    """Return the process of the worker that has the most running and finished tasks."""
    running = cluster.client.processing()
    finished = cluster.client.has_what()
    address = max(running, key=lambda address: len(running[address]) + len(finished[address]))
    return cluster.workers[cluster.client.scheduler_info()["workers"][address]["name"]]


def write_config(path, credentials):
    lines = [f'{name} = "{value}"' for name, value in asdict(credentials).items()]
    path.write_text("\n".join(["[cluster]", *lines]))
    return path


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def disposable_cluster(tmp_path_factory):
    """Start a separate cluster for a test that kills one of its processes."""
    with run_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def test_cluster_builds_the_same_index(tmp_path, cluster, index, long_scene_path):
    update_index(index, long_scene_path)
    archive = Archive([long_scene_path], Settings(cluster=cluster.credentials))
    with ArchiveIndex(tmp_path / "cluster", create=True) as cluster_index:
        assert cluster_index.update(archive, Effort(scheduler=cluster.address)).indexed_count == 1
        for kind in ("words", "sounds"):
            differences = read_embeddings(cluster_index, kind) - read_embeddings(index, kind)
            assert abs(differences).mean() < 0.01


def test_scan_command_sends_relative_paths_to_the_cluster(tmp_path, cluster, scene_path):
    config = write_config(tmp_path / "cluster.toml", cluster.credentials)
    options = ("--scheduler", cluster.address, "--config", config)
    result = run_command("scan", scene_path.name, *options, cwd=scene_path.parent)
    assert (result.returncode, result.stderr) == (0, "")
    assert "siren" in result.stdout


def test_client_without_valid_credentials_is_rejected(tmp_path, cluster, scene_path, monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_S", 2)
    effort = Effort(scheduler=cluster.address)
    untrusted = create_credentials(tmp_path)
    for credentials in (untrusted, replace(untrusted, ca_file=cluster.credentials.ca_file)):
        with pytest.raises(MessageError, match="cannot reach the scheduler"):
            scan_paths([scene_path], Settings(cluster=credentials), effort)
    with pytest.raises(SettingsError, match="requires TLS"):
        scan_paths([scene_path], Settings(), effort)
    missing_key = replace(untrusted, key=tmp_path / "missing")
    with pytest.raises(SettingsError, match=r"\[cluster\]"):
        scan_paths([scene_path], Settings(cluster=missing_key), effort)


def test_scheduler_address_without_port_is_rejected(scene_path):
    with pytest.raises(SettingsError, match="like tls://"):
        scan_paths([scene_path], Settings(), Effort(scheduler="127.0.0.1"))


def test_worker_with_another_version_is_rejected(cluster, scene_path, monkeypatch):
    monkeypatch.setattr(executors, "_get_version", lambda: "0.0")
    settings = Settings(cluster=cluster.credentials)
    with pytest.raises(SettingsError, match=r"a worker has .* the client has 0\.0"):
        scan_paths([scene_path], settings, Effort(scheduler=cluster.address))


def test_killed_worker_loses_and_duplicates_no_hits(
    tmp_path, disposable_cluster, long_scene_path, scene_path, settings
):
    cluster = disposable_cluster
    killed_workers = []

    def kill_one_worker(processed_bytes, total_bytes):
        if not killed_workers:
            killed_workers.append(find_busiest_worker(cluster))
            killed_workers[0].kill()

    copy_path = long_scene_path.copy(tmp_path / "copy.wav")
    paths = [long_scene_path, copy_path, scene_path, tmp_path / "missing.wav"]
    effort = Effort(scheduler=cluster.address, progress=kill_one_worker)
    results = scan_paths(paths, replace(settings, cluster=cluster.credentials), effort)
    assert killed_workers[0].poll() is not None
    assert_scans_agree(flatten_hits(results), flatten_hits(scan_paths(paths, settings)))
    assert [bool(recording.problem) for recording, _ in results] == [False, False, False, True]


def test_lost_scheduler_gives_one_error_line(
    tmp_path, disposable_cluster, long_scene_path, scene_path
):
    cluster = disposable_cluster
    cluster.client.close()
    effort = Effort(scheduler=cluster.address, progress=lambda *_: cluster.scheduler.kill())
    with pytest.raises(MessageError, match="run the command again to resume"):
        scan_paths([long_scene_path], Settings(cluster=cluster.credentials), effort)

    config = write_config(tmp_path / "cluster.toml", cluster.credentials)
    options = ("--scheduler", cluster.address.removeprefix("tls://"), "--config", config)
    assert_refused(run_command("scan", scene_path, *options), "cannot reach the scheduler")
