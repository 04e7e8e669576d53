"""Versioned safetensors files, which hold arrays, a JSON header and a checksum."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from streamspot.storage.files import write_atomically
from streamspot.util.errors import StorageError

type Arrays = Mapping[str, NDArray[Any]]

_METADATA_KEY = "streamspot"


class _Envelope(msgspec.Struct):
    """The JSON value under `_METADATA_KEY`. The field names are part of the file format."""

    kind: str
    version: int
    sha256: str
    header: msgspec.Raw


@dataclass(frozen=True)
class TensorFormat[Header]:
    """Defines one kind of file. Increment `version` whenever the meaning of its data changes."""

    kind: str
    version: int
    header_type: type[Header]

    def save(self, path: Path, header: Header, arrays: Arrays) -> None:
        """Write `header` and `arrays` to `path` atomically."""
        # safetensors silently saves the wrong values for a strided array.
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        header_json = msgspec.json.encode(header)
        checksum = compute_checksum(arrays, header_json)
        envelope = _Envelope(self.kind, self.version, checksum, msgspec.Raw(header_json))
        metadata = {_METADATA_KEY: msgspec.json.encode(envelope).decode()}
        write_atomically(path, safetensors.numpy.save(arrays, metadata))

    def load(self, path: Path) -> tuple[Header, Arrays]:
        """Read `path`, and verify its kind, version and checksum."""
        if not path.is_file():
            raise StorageError(f"{path}: no such {self.kind} file")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                envelope = msgspec.json.decode(metadata[_METADATA_KEY], type=_Envelope)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if envelope.kind != self.kind:
                raise StorageError(
                    f"{path} is a streamspot {envelope.kind} file; expected: {self.kind}"
                )
            if envelope.version != self.version:
                raise StorageError(
                    f"{path} has {self.kind} format {envelope.version}, but this streamspot "
                    f"reads format {self.version}: upgrade streamspot"
                )
            if envelope.sha256 != compute_checksum(arrays, bytes(envelope.header)):
                raise StorageError(f"{path} is corrupt: its checksum does not match")
            return msgspec.json.decode(envelope.header, type=self.header_type), arrays
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror or error}") from None
        except safetensors.SafetensorError, msgspec.DecodeError, KeyError:
            raise StorageError(f"{path} is corrupt, or is not a streamspot {self.kind}") from None


def compute_checksum(arrays: Arrays, header: bytes = b"") -> str:
    """Compute the SHA-256 of `header` and of each array's name and data, in hexadecimal."""
    digest = hashlib.sha256(header)
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
