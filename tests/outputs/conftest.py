import pytest
from sites import open_writer

from streamspot.outputs import delivery


@pytest.fixture
def writer(tmp_path, monkeypatch):
    """Yield a journal writer, and shorten the backoff of the outputs that read its outbox."""
    monkeypatch.setattr(delivery, "INITIAL_BACKOFF_S", 0.02)
    with open_writer(tmp_path) as writer:
        yield writer
