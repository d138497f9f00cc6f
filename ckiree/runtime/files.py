"""Reading files up to a limit, and writing them so that no reader sees half of one."""

import io
import os
import stat
import zipfile
from pathlib import Path

from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import LARGEST_FILE_BYTES
from ckiree.runtime.devices import host_bytes

TEMPORARY_PREFIX = ".ckiree-"
_CHUNK_BYTES = 1 << 20


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Gives the file new contents, or leaves it as it was. It keeps its permissions, and the links to it."""
    given = _checked(path)
    try:
        if given.is_char_device() or given.is_fifo():
            given.write_bytes(data)  # A rename would replace the device itself.
            return
        target = Path(os.path.realpath(given))
        replace_file(target, data, stat.S_IMODE(target.stat().st_mode) if os.path.lexists(target) else None)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error


def replace_file(target: Path, data: bytes, mode: int | None) -> None:
    """Puts a new file in the place of whatever has this name. Without a `mode`, the umask gives it one."""
    temporary = target.parent / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}.tmp"
    try:
        # It starts out private, since whoever opened it could go on using it after a change of mode.
        first_mode = 0o666 if mode is None else 0o600
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
            file.write(data)
            file.flush()
            if mode is not None:
                os.chmod(file.fileno() if os.chmod in os.supports_fd else temporary, mode)
            os.fsync(file.fileno())  # Or a crash could keep the rename and lose the data.
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_bytes(path: str | os.PathLike[str], most: int = LARGEST_FILE_BYTES) -> bytes:
    """A file of more than `most` bytes is refused unread. A pipe has no size, so it is read that far."""
    data = io.BytesIO()
    try:
        with _checked(path).open("rb") as file:
            while max(os.fstat(file.fileno()).st_size, data.tell()) <= most:
                if not data.write(file.read(_CHUNK_BYTES)):
                    return data.getvalue()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    raise ArgumentError(f"{path} is larger than {most >> 20} MiB, the most for this kind of file")


def read_large(path: str | os.PathLike[str]) -> bytes:
    """A file that may hold a model's weights. Whoever reads it makes a second copy."""
    return read_bytes(path, max(LARGEST_FILE_BYTES, host_bytes() // 2))


def read_artifact(path: str | os.PathLike[str]) -> bytes:
    """Only a file that ends as a vmfb does may be large."""
    return read_large(path) if os.path.isfile(_checked(path)) and zipfile.is_zipfile(path) else read_bytes(path)


def _checked(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"path is a {type(path).__name__}; it must be a string or a Path")
    if "\0" in str(path):
        raise ArgumentError(f"the path {str(path)!r} holds a null character")
    return Path(path)
