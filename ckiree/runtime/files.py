"""Writing files so that no reader sees half of one."""

import os
from pathlib import Path

from ckiree.errors import ArgumentError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file with `data`, or leaves it as it was."""
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():
            Path(path).write_bytes(data)  # A rename would replace the device itself.
            return
        target = Path(path).resolve()
        temporary = target.parent / f".{os.urandom(8).hex()}.tmp"
        try:
            temporary.write_bytes(data)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
