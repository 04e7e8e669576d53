"""Isolates the tests from the user's files, and defines the fixtures that several packages use."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Lazy, because the environment below must be set before numpy and streamspot load.
lazy from servers import create_certificates
lazy from support import DOG, Corpus, mix_scene, write_wav

lazy from streamspot import KeywordFolder, demo, enroll
lazy from streamspot.keywords.verifier import install_verifier
lazy from streamspot.util.errors import StorageError

# The user's keywords, verifier and scan checkpoints must be neither read nor written.
_DATA_HOME = tempfile.mkdtemp(prefix="streamspot-tests-")
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))  # downloads are kept
os.environ["XDG_DATA_HOME"] = _DATA_HOME
os.environ["XDG_CACHE_HOME"] = f"{_DATA_HOME}/cache"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped: {report.longrepr}"
    return report


def pytest_unconfigure():
    shutil.rmtree(_DATA_HOME)


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the corpus in ../shared")
    return directory


@pytest.fixture(scope="session")
def corpus(shared):
    return Corpus(shared / "corpus")


@pytest.fixture(scope="session")
def verifier():
    try:
        install_verifier()
    except StorageError as error:
        pytest.skip(f"needs whisper-tiny: {error}")


@pytest.fixture(scope="session")
def synthetic_keyword():
    return enroll(demo.WORD, demo.generate_takes(), verifier=False)


@pytest.fixture(scope="session")
def jarvis(corpus):
    return enroll("jarvis", corpus.list_paths("wake", "jarvis")[:5], verifier=False)


@pytest.fixture(scope="session")
def keyword_directory(tmp_path_factory, jarvis, synthetic_keyword):
    keywords = KeywordFolder(tmp_path_factory.mktemp("keywords"))
    keywords.save(jarvis)
    keywords.save(synthetic_keyword)
    return keywords.path


@pytest.fixture(scope="session")
def real_scene(corpus):
    """Mix another speaker's "jarvis" at 1 s, a dog at 4.5 s, and ordinary speech at 9.5 s."""
    word = corpus.read_audio(corpus.list_paths("wake", "jarvis")[7])
    speech = corpus.read_audio(corpus.list_paths("speech")[0])[:40_000]
    return mix_scene(13, (1, word), (4.5, corpus.read_audio(DOG)[:40_000]), (9.5, speech))


@pytest.fixture
def scene_path(tmp_path):
    return write_wav(tmp_path / "scene.wav", demo.generate_scene())


@pytest.fixture
def tls(tmp_path):
    return create_certificates(tmp_path)
