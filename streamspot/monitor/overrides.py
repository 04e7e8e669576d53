"""Stores the label overrides that operators set in the console, in `choices.json`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from streamspot.storage.files import read_text, write_atomically
from streamspot.stream_config import LabelKey, LabelOverride
from streamspot.util.errors import StorageError

type LabelOverrides = dict[str, dict[str, LabelOverride]]  # by stream, then by label


class _OverridesFile(msgspec.Struct):
    # Version 1 has only plain label names, which apply to both kinds. Version 2 adds KIND:NAME.
    version: Literal[1, 2]
    streams: LabelOverrides


def get_overrides_path(data_directory: Path) -> Path:
    return data_directory / "choices.json"


def load_overrides(data_directory: Path) -> LabelOverrides:
    path = get_overrides_path(data_directory)
    if not path.exists():
        return {}
    try:
        text = read_text(path, max_megabytes=50, error_type=StorageError)
        return msgspec.json.decode(text, type=_OverridesFile).streams
    except msgspec.DecodeError as error:
        raise StorageError(f"{path} is corrupt, or from a newer streamspot: {error}") from None


def update_overrides(
    data_directory: Path,
    label: LabelKey,
    changes: Mapping[str, Mapping[str, bool | float | None]],
    available_labels: Sequence[LabelKey],
) -> None:
    """Replace fields of the overrides of `label`. `changes` has the new fields for each stream."""
    overrides = load_overrides(data_directory)
    key = label.qualified_name
    for stream, fields in changes.items():
        entries = overrides.setdefault(stream, {})
        # Split an entry of version 1, so that a label of the other kind keeps its values.
        if shared_override := entries.pop(label.name, None):
            for available_label in available_labels:
                if available_label.name == label.name:
                    entries.setdefault(available_label.qualified_name, shared_override)
        entries[key] = replace(entries.get(key, LabelOverride()), **fields)
        if entries[key] == LabelOverride():
            del entries[key]
        if not entries:
            del overrides[stream]
    content = msgspec.json.format(msgspec.json.encode(_OverridesFile(2, overrides)))
    write_atomically(get_overrides_path(data_directory), content + b"\n")


def delete_overrides(
    data_directory: Path, label: LabelKey, available_labels: Sequence[LabelKey]
) -> None:
    """Delete the overrides of `label`, so that a later keyword of that name inherits none."""
    changes = {stream: {"on": None, "threshold": None} for stream in load_overrides(data_directory)}
    update_overrides(data_directory, label, changes, available_labels)
