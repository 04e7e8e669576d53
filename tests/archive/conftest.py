import pytest
from archives import CHUNK_DURATION_S, mix_long_scene
from support import write_wav

from streamspot import ArchiveIndex, KeywordFolder, Settings
from streamspot.archive import scheduler
from streamspot.archive.chunks import Batch, process_batch
from streamspot.util.processes import unpack


@pytest.fixture(autouse=True)
def _use_short_chunks_and_empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(scheduler, "CHUNK_DURATION_S", CHUNK_DURATION_S)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def long_scene_path(tmp_path_factory):
    return write_wav(tmp_path_factory.mktemp("long") / "long.wav", mix_long_scene())


@pytest.fixture(scope="session")
def settings(tmp_path_factory, synthetic_keyword):
    keywords = KeywordFolder(tmp_path_factory.mktemp("keywords"))
    keywords.save(synthetic_keyword)
    return Settings(keywords=keywords.path)


@pytest.fixture
def index(tmp_path):
    with ArchiveIndex(tmp_path / "index", create=True) as index:
        yield index


@pytest.fixture
def processed_chunks(monkeypatch):
    """Record the chunks that a run with one job processes."""
    chunks = []

    def record_chunks(task, spotter, packed_batch):
        chunks.extend(unpack(packed_batch, Batch).chunks)
        return process_batch(task, spotter, packed_batch)

    monkeypatch.setattr(scheduler, "process_batch", record_chunks)
    return chunks


@pytest.fixture
def interrupt_after_three_chunks(processed_chunks):
    """Return a progress callback that simulates Ctrl-C."""

    def interrupt(processed_bytes, total_bytes):
        if len(processed_chunks) == 3:
            raise KeyboardInterrupt

    return interrupt
