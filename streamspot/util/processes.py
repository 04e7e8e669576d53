"""Child processes, and the MessagePack encoding of the data exchanged with them."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec


def start_module(module_name: str, *args: str, **popen_options: Any) -> subprocess.Popen[bytes]:
    """Run a Python module in a new process group.

    Ctrl-C then reaches only the parent, which stops its children in order.
    """
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    # -P prevents imports from the working directory.
    command = [sys.executable, "-P", "-m", module_name, *args]
    return subprocess.Popen(command, env=environment, process_group=0, **popen_options)


def pack(value: object) -> bytes:
    """Encode `value` as MessagePack. Paths become bytes, since they need not be valid UTF-8."""
    return msgspec.msgpack.encode(value, enc_hook=os.fsencode)


def unpack[T](data: bytes, value_type: type[T]) -> T:
    """Decode and validate the output of `pack`."""
    return msgspec.msgpack.decode(
        data, type=value_type, dec_hook=lambda _, encoded_path: Path(os.fsdecode(encoded_path))
    )
