"""Test what all commands share: error reporting, optional libraries, raw input and imports."""

import os
import re
import socket

import numpy as np
import pytest
from scipy.signal import resample_poly
from support import assert_refused, run_command, write_wav

from streamspot import demo

PUBLISH_OPTIONS = ("--publish", "tcp://127.0.0.1:*")


def list_imported_modules(*arguments):
    result = run_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    modules = set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "streamspot.cli" in modules
    return modules


def test_help_lists_the_commands_without_importing_heavy_libraries():
    assert "enroll" in run_command("--help").stdout
    assert not list_imported_modules("--help") & {"numpy", "numba", "scipy", "av", "zmq"}


def test_scan_without_keywords_imports_no_unused_library(tmp_path, scene_path):
    (tmp_path / "keywords").mkdir()
    modules = list_imported_modules("scan", scene_path, "--keywords", tmp_path / "keywords")
    assert not modules & {"dask", "distributed", "jinja2", "httpx2"}
    keyword_modules = {name for name in modules if name.startswith("streamspot.keywords.")}
    assert keyword_modules <= {"streamspot.keywords.store"}


def test_invalid_input_gives_one_error_line(tmp_path, scene_path, subtests):
    truncated_path = tmp_path / "truncated.wav"
    truncated_path.write_bytes(scene_path.read_bytes()[:20])
    config = tmp_path / "typo.toml"
    config.write_text("treshold = 0.4")
    silent_path = write_wav(tmp_path / "silent.wav", np.zeros(16_000))
    with socket.create_server(("127.0.0.1", 0)) as server:
        busy_endpoint = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        for arguments, message in [
            (("scan", truncated_path), "truncated.wav: it is corrupt"),
            (("classify", tmp_path / "missing.wav"), "no such file"),
            (("enroll", "x", silent_path, "--no-verifier"), "silent.wav is silent"),
            (("enroll", "x"), "give recordings"),
            (("listen", scene_path, "--publish", busy_endpoint), "port"),
            (("scan", scene_path, "--config", config), "did you mean 'threshold'"),
            (("scan", "-"), "--rate"),
            (("scan", "-", "--rate", 8000, "--from", 1), "only with files"),
            (("scan", scene_path, "--threshold", 7), "threshold"),
            (("scan", scene_path, "--keywords", tmp_path / "missing"), "missing: no such"),
            (("scan", scene_path, "--model", scene_path), "not a streamspot event model"),
            (("train", tmp_path / "missing", "--output", tmp_path / "model"), "no such directory"),
        ]:
            with subtests.test(message):
                assert_refused(run_command(*arguments), message)


def test_only_microphones_require_portaudio(tmp_path, scene_path, detect_labels):
    # sitecustomize also applies to the subprocess that opens a microphone.
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes.util\nctypes.util.find_library = lambda name: None"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert detect_labels("scan", scene_path, env=environment) == [demo.SOUND]
    for arguments in (("listen", *PUBLISH_OPTIONS), ("devices",)):
        assert_refused(run_command(*arguments, env=environment), "PortAudio", "libportaudio2")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("scan",), [demo.WORD, demo.SOUND]),
        (("listen", *PUBLISH_OPTIONS), [demo.WORD, demo.SOUND, demo.SOUND]),  # onset and end
    ],
)
def test_raw_pcm_is_read_from_standard_input(
    tmp_path, keyword_directory, detect_labels, command, expected
):
    stereo_samples = np.outer(resample_poly(demo.generate_scene(), 3, 1), [1, -1]) * 32767
    path = tmp_path / "stereo.raw"
    path.write_bytes(stereo_samples.astype("<i2").tobytes())
    options = ("--rate", 48_000, "--channels", 2, "--keywords", keyword_directory)
    with path.open("rb") as stdin:
        assert detect_labels(*command, "-", *options, stdin=stdin) == expected
