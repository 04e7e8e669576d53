"""Build the package, install it in a separate directory, and run it in a minimal environment."""

import ast
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from support import ROOT, assert_refused, parse_json_lines, write_wav

from streamspot import demo

# Runs the installed command without PortAudio, Dask or a network.
MINIMAL_PROGRAM = """
import ctypes.util, sys

def block_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise OSError("no network")

sys.addaudithook(block_network)
ctypes.util.find_library = lambda name: None
sys.modules["distributed"] = None
import streamspot.cli
assert streamspot.__file__.startswith(sys.path[0])
streamspot.cli.main()
"""


def parse_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*command, "--target", directory, ROOT], check=True)
    # Make the cache directories unusable. Unlike permissions, a file of that name also blocks root.
    for path in directory.rglob("__init__.py"):
        (path.parent / "__pycache__").touch()
    return directory


@pytest.fixture(scope="module")
def distribution(install_directory):
    (distribution,) = metadata.distributions(path=[str(install_directory)])
    return distribution


@pytest.fixture(scope="module")
def run_installed(install_directory, tmp_path_factory):
    """Return a function that runs a command for a user who can write only temporary files."""
    directory = tmp_path_factory.mktemp("user")
    write_wav(directory / "take.wav", demo.generate_takes()[0])
    environment = {
        "PYTHONPATH": str(install_directory),
        "HOME": os.devnull,
        "TMPDIR": str(directory),
    }
    for name in {"PATH", "LD_LIBRARY_PATH"} & os.environ.keys():
        environment[name] = os.environ[name]

    def run_installed(*arguments, **variables):
        command = [sys.executable, "-P", "-c", MINIMAL_PROGRAM, *arguments]
        return subprocess.run(
            command, cwd=directory, env=environment | variables, capture_output=True, text=True
        )

    return run_installed


def test_demo_runs_and_caches_its_compiled_code(run_installed):
    hits = parse_json_lines(run_installed("demo", "--format", "jsonl"))
    expected = [(demo.WORD, False), (demo.SOUND, True), (demo.SOUND, False)]
    assert [(hit["label"], hit["ongoing"]) for hit in hits] == expected

    arguments = ("enroll", "word", "take.wav", "--no-verifier", "--keywords", "words")
    result = run_installed(*arguments, NUMBA_DEBUG_CACHE="1")
    assert result.returncode == 0, result.stderr
    assert "data loaded" in result.stdout
    assert "data saved" not in result.stdout


def test_compiled_code_is_not_cached_in_a_world_writable_directory(run_installed, tmp_path):
    cache_directory = tmp_path / f"streamspot-{os.getuid()}"
    cache_directory.mkdir()
    cache_directory.chmod(0o777)
    assert run_installed("events", TMPDIR=str(tmp_path)).returncode == 0
    assert not any(cache_directory.iterdir())
    cache_directory.chmod(0o700)
    assert run_installed("events", TMPDIR=str(tmp_path)).returncode == 0
    assert any(cache_directory.iterdir())


def test_optional_features_name_their_missing_dependency(run_installed, distribution):
    result = run_installed("enroll", "word", "--text", "word", "--no-verifier", PATH="")
    assert_refused(result, "espeak-ng")
    result = run_installed("scan", "take.wav", "--scheduler", "127.0.0.1:1")
    assert_refused(result, "streamspot[cluster]")
    assert "cluster" in distribution.metadata.get_all("Provides-Extra")


def test_offline_enroll_reports_the_missing_verifier_before_recording(run_installed):
    result = run_installed("enroll", "word", "--record", "--keywords", "words2", HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert "--no-verifier" in result.stderr.splitlines()[-1]


def test_distribution_contains_every_file_the_license_and_the_credits(run_installed, distribution):
    expected = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "streamspot").rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {"streamspot/py.typed", "streamspot/models/credits.csv"} <= expected
    assert expected <= set(map(str, distribution.files))
    assert "Apache License" in distribution.read_text("licenses/LICENSE")
    assert run_installed("--version").stdout == f"streamspot {distribution.version}\n"


def test_declared_dependencies_equal_the_imported_ones(install_directory, distribution):
    modules = set()
    for path in (install_directory / "streamspot").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                modules.add(module.partition(".")[0])
    distributions_by_module = metadata.packages_distributions()
    imported = {
        parse_distribution_name(distributions_by_module[module][0])
        for module in modules - sys.stdlib_module_names - {"streamspot"}
    }
    declared = {
        parse_distribution_name(requirement)
        for requirement in distribution.requires
        if not re.search("'(dev|train)'", requirement)
    }
    assert imported == declared
