"""File system access: standard directories, bounded reads and atomic writes."""

import os
import uuid
from pathlib import Path

lazy import platformdirs

from streamspot.util.errors import StorageError, StreamspotError

BUNDLED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"


def get_user_data_directory() -> Path:
    return platformdirs.user_data_path("streamspot", appauthor=False)


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("streamspot", appauthor=False)


def resolve_data_directory(configured_path: str | os.PathLike[str] | None) -> Path:
    """Return `configured_path`, or the user's data directory if it is unset."""
    return Path(configured_path or get_user_data_directory())


def list_stored_files(directory: Path, suffix: str) -> list[Path]:
    """List the non-hidden files that end in `suffix`, sorted. A missing directory has none."""
    # glob would ignore an unreadable directory, and its keywords would silently go undetected.
    try:
        paths = sorted(directory.iterdir()) if directory.exists() else []
    except OSError as error:
        raise StorageError(f"cannot read {directory}: {error.strerror}") from None
    return [path for path in paths if path.name.endswith(suffix) and not path.name.startswith(".")]


def read_text(path: Path, *, max_megabytes: int, error_type: type[StreamspotError]) -> str:
    """Read a UTF-8 file; raise `error_type` if it is unreadable, too large or not UTF-8."""
    max_bytes = max_megabytes * 10**6
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise error_type(f"{path} is over the limit of {max_megabytes} MB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise error_type(f"{path} is not UTF-8 text: save it as UTF-8") from None


def create_parent_directory(path: Path) -> None:
    user_directory = get_user_data_directory()
    if path.is_relative_to(user_directory):  # private: it holds voices, clips and the journal
        user_directory.mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` completely, or leave the existing file unchanged."""
    temporary_path = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        if path.exists() and not path.is_file():  # the rename would replace /dev/null, for example
            raise StorageError(f"cannot write {path}: it is not a regular file")
        create_parent_directory(path)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
