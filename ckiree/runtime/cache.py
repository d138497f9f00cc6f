"""Compiled kernels on disk. They are executable code, so only what no other user can have written is loaded."""

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from iree.runtime import version

from ckiree.errors import CkireeError
from ckiree.runtime import devices
from ckiree.runtime.files import TEMPORARY_PREFIX, replace_file
from ckiree.runtime.kernel import Kernel

LARGEST_BYTES = 1 << 30
_KERNEL = re.compile(r"[0-9a-f]{64}\.vmfb")
_TEMPORARY = re.compile(rf"{re.escape(TEMPORARY_PREFIX)}[0-9a-f]+\.tmp")
_PLAIN_FILE = 0 if sys.platform == "win32" else os.O_NOFOLLOW | os.O_NONBLOCK
_ABANDONED_SECONDS = 3600  # A temporary file this old was left by a process that died.


class Entry(NamedTuple):
    used: float
    bytes: int
    path: str


def folder() -> Path:
    return Path(os.environ.get("CKIREE_CACHE_DIR") or platformdirs.user_cache_dir("ckiree"))


def cached(request: Any, build: Callable[[], bytes]) -> Kernel:
    """The kernel for `request`, JSON data that settles what `build` returns for a given package, IREE and CPU."""
    key = json.dumps([request, _toolchain()], sort_keys=True)
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.vmfb"
    if not _is_usable(path.parent):
        return Kernel.from_bytes(build())
    with contextlib.suppress(CkireeError, OSError):  # The entry is missing, damaged or not private.
        return Kernel.from_bytes(_read(path))
    kernel = Kernel.from_bytes(build())
    if len(kernel.binary) > LARGEST_BYTES:
        return kernel
    with contextlib.suppress(CkireeError, OSError):  # A cache that cannot be written only costs time.
        _make_room(len(kernel.binary))
        replace_file(path, kernel.binary, 0o600)
    return kernel


def entries() -> list[Entry]:
    """The cache's kernels, whatever else its folder holds, from the one that was used longest ago."""
    return sorted(_files(_KERNEL))


def clear() -> list[Entry]:
    """Deletes every entry, and returns them."""
    deleted = entries()
    _delete(deleted + _abandoned())
    return deleted


@functools.cache
def _toolchain() -> list[Any]:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
        if path.relative_to(package).parts[0] != "tools":
            digest.update(path.read_bytes())
    return [digest.hexdigest(), version.VERSION, version.REVISIONS, devices.cpu_features()]


def _is_private(status: os.stat_result) -> bool:
    """Root can change any file anyway, so a cache that it installed is trusted."""
    if sys.platform == "win32":  # It has access lists in place of these, and a user's own folders are private.
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def _is_usable(place: Path) -> bool:
    """Makes the folder if it is missing."""
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(place.stat()):
            return True
    except OSError:
        return False
    warnings.warn(
        f"other users can write to {place}, so kernels are not cached there; "
        "run chmod go-w on it, or set CKIREE_CACHE_DIR to a folder of your own",
        stacklevel=1,
    )
    return False


def _read(path: Path) -> bytes:
    # The open file is what is checked: whoever can write to a folder further up could swap the path's.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _PLAIN_FILE)) as file:
        if not _is_private(os.fstat(file.fileno())):
            raise PermissionError(path)
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(file.fileno() if os.utime in os.supports_fd else path)
        return file.read()


def _files(names: re.Pattern[str]) -> list[Entry]:
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as listing:
        for each in listing:
            if names.fullmatch(each.name) and each.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # Another process dropped it.
                    found.append(Entry(each.stat().st_mtime, each.stat().st_size, each.path))
    return found


def _abandoned() -> list[Entry]:
    return [each for each in _files(_TEMPORARY) if time.time() - each.used > _ABANDONED_SECONDS]


def _make_room(needed_bytes: int) -> None:
    dropped, oldest_first = _abandoned(), entries()
    excess = sum(entry.bytes for entry in oldest_first) + needed_bytes - LARGEST_BYTES
    for entry in oldest_first:
        if excess <= 0:
            break
        dropped.append(entry)
        excess -= entry.bytes
    _delete(dropped)


def _delete(files: list[Entry]) -> None:
    for each in files:
        try:
            Path(each.path).unlink(missing_ok=True)
        except OSError as error:
            raise CkireeError(f"cannot delete {each.path}: {error.strerror}") from error
