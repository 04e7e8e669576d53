import numpy as np
import pytest

from streamspot.storage.tensors import TensorFormat
from streamspot.util.errors import StorageError

FORMAT = TensorFormat("sample", 1, dict[str, int])
ARRAYS = {"strided": np.arange(600.0).reshape(20, 30).T}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "sample.safetensors"
    FORMAT.save(path, {"a": 1}, ARRAYS)
    return path


def test_a_strided_array_survives_a_round_trip(path):
    header, arrays = FORMAT.load(path)
    assert header == {"a": 1}
    np.testing.assert_array_equal(arrays["strided"], ARRAYS["strided"])


def test_load_detects_a_flipped_bit_or_truncation(path):
    content = path.read_bytes()
    for offset in range(0, len(content), 37):
        flipped = bytearray(content)
        flipped[offset] ^= 1
        for corrupt_content in (flipped, content[:offset]):
            path.write_bytes(corrupt_content)
            with pytest.raises(StorageError):
                FORMAT.load(path)


def test_load_rejects_another_kind(path):
    with pytest.raises(StorageError, match="is a streamspot sample file; expected: keyword"):
        TensorFormat("keyword", 1, dict).load(path)


def test_load_rejects_a_later_version(path):
    TensorFormat("sample", 2, dict).save(path, {}, ARRAYS)
    with pytest.raises(StorageError, match=r"format 2.*upgrade"):
        FORMAT.load(path)


def test_a_failed_save_preserves_the_old_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(StorageError, match="No space left"):
        FORMAT.save(path, {"a": 2}, ARRAYS)
    assert FORMAT.load(path)[0] == {"a": 1}
    assert list(path.parent.iterdir()) == [path]
