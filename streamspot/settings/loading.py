"""Builds validated settings from TOML files and options, and explains validation errors."""

import difflib
import functools
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect

from streamspot.settings.schema import (
    BaseSettings,
    Settings,
    StreamSettings,
    WebhookSettings,
    is_file,
)
from streamspot.storage.files import read_text
from streamspot.util.errors import SettingsError

_ESCAPE_ERROR_PATTERN = re.compile(r"Unescaped '\\'|Invalid hex value")


def load_settings(path: str | os.PathLike[str]) -> Settings:
    """Load a TOML file. Relative paths in it are resolved against the file's directory."""
    path = Path(path)
    document = _read_toml(path)

    def decode_path(_: type, value: object) -> Path:
        if not isinstance(value, str) or not value:
            raise TypeError("Expected a path in quotes")
        return _resolve_path(path.parent, value)

    try:
        # msgspec's errors omit the keys of a dict, so validate each named table separately first.
        for key, table_type in (("streams", StreamSettings), ("webhooks", WebhookSettings)):
            if isinstance(document.get(key), dict):
                for name, table in document[key].items():
                    _convert_table(table, table_type, decode_path, table_name=f"{key}.{name}")
        settings = _convert_table(document, Settings, decode_path)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    for name, stream in settings.streams.items():
        if is_file(stream.source):
            source = str(_resolve_path(path.parent, stream.source))
            settings.streams[name] = override_settings(stream, source=source)
    return settings


def override_settings[T: BaseSettings](settings: T, **overrides: object) -> T:
    """Return a validated copy of `settings` with each override that is not None."""
    changes = {name: value for name, value in overrides.items() if value is not None}
    return _convert_table(msgspec.structs.asdict(settings) | changes, type(settings))


@functools.cache
def get_setting_choices() -> dict[str, list[str]]:
    """Map the name of every setting to its allowed values; empty unless they are enumerated."""
    choices: dict[str, list[str]] = {}

    def visit_type(name: str, type_info: msgspec.inspect.Type) -> None:
        match type_info:
            case msgspec.inspect.StructType():
                for field in type_info.fields:
                    choices.setdefault(field.name, [])
                    visit_type(field.name, field.type)
            case msgspec.inspect.UnionType():
                for member in type_info.types:
                    visit_type(name, member)
            case msgspec.inspect.DictType(value_type=item) | msgspec.inspect.VarTupleType(item):
                visit_type(name, item)
            case msgspec.inspect.LiteralType():
                choices[name] = list(map(str, type_info.values))

    visit_type("", msgspec.inspect.type_info(Settings))
    return choices


def _read_toml(path: Path) -> Any:
    try:
        text = read_text(path, max_megabytes=1, error_type=SettingsError)
        return _normalize_values(tomllib.loads(text))
    except RecursionError:
        raise SettingsError(f"{path} is not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        message = f"{path} is not valid TOML: {error}"
        if _ESCAPE_ERROR_PATTERN.match(str(error)):
            message += "; put a path with backslashes in 'single quotes'"
        raise SettingsError(message) from None


def _normalize_values(value: Any, name: str = "") -> Any:
    """Lowercase enumerated values such as `"DMY"`, and reject null characters, recursively."""
    match value:
        case dict():
            return {key: _normalize_values(item, key) for key, item in value.items()}
        case list():
            return [_normalize_values(item, name) for item in value]
        case str() if "\0" in value:
            raise ValueError(f"{name!r} contains a null character")
        case str() if value.lower() in get_setting_choices().get(name, ()):
            return value.lower()
    return value


def _resolve_path(base_directory: Path, text: str) -> Path:
    # Path.expanduser would raise an error for a name such as ~draft.wav.
    return base_directory / os.path.expanduser(text)  # noqa: PTH111


def _convert_table[T](
    table: object,
    table_type: type[T],
    decode_hook: Callable[[type, Any], Any] | None = None,
    *,
    table_name: str = "",
) -> T:
    try:
        return msgspec.convert(table, table_type, dec_hook=decode_hook)
    except msgspec.ValidationError as error:
        raise SettingsError(_describe_validation_error(error, table_name)) from None


def _describe_validation_error(error: msgspec.ValidationError, table_name: str) -> str:
    """Rewrite a msgspec error in TOML's terms, with a suggested fix where one is known."""
    message, _, json_path = str(error).partition(" - at `$.")
    key_path = ".".join(filter(None, (table_name, json_path.rstrip("`"))))
    if unknown_field := re.fullmatch(r"(?s)Object contains unknown field `(.*)`", message):
        return _describe_unknown_setting(unknown_field[1][:100], key_path)
    if message.startswith("Invalid enum"):
        name = re.findall(r"[a-z]\w*", key_path)[-1]
        message = "it must be one of " + ", ".join(get_setting_choices()[name])
    elif re.fullmatch(r"Expected `array.*`, got `str`", message):
        message = 'write it as a list, such as ["one", "two"]'
    elif re.fullmatch(r"Expected `str.*`, got `(int|float)`", message):
        message = "write it in quotes"
    elif re.fullmatch(r"Expected `(int|float|bool).*`, got `str`", message):
        expected = "true or false" if "bool" in message else "a number"
        message = f"write {expected}, without quotes"
    elif scheme := re.search(r"matching regex '\^(\w+)s\?://", message):
        message = f"it must start with {scheme[1]}:// or {scheme[1]}s://"
    return f"{key_path}: {message}" if key_path else message


def _describe_unknown_setting(name: str, table_name: str) -> str:
    message = f"unknown setting {name!r}"
    if table_name:
        message += f" in [{table_name}]"
    if name in get_setting_choices():
        return f"{message}; it belongs in another table"
    if similar_names := difflib.get_close_matches(name.lower(), get_setting_choices(), n=1):
        return f"{message}; did you mean '{similar_names[0]}'?"
    return message
