"""Compiled kernels on disk."""

import contextlib
import functools
import hashlib
import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from iree.runtime import version

from ckiree.errors import CkireeError
from ckiree.runtime import devices
from ckiree.runtime.kernel import Kernel, load

LARGEST_BYTES = 1 << 30


class Entry(NamedTuple):
    written: float
    bytes: int
    path: Path


def folder() -> Path:
    return Path(os.environ.get("CKIREE_CACHE_DIR") or platformdirs.user_cache_dir("ckiree"))


def cached(request: Any, build: Callable[[], bytes]) -> Kernel:
    """The kernel for `request`, JSON data that settles what `build` returns for a given package, IREE and CPU."""
    key = json.dumps([request, _toolchain()], sort_keys=True)
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.vmfb"
    with contextlib.suppress(CkireeError):  # The entry is missing or damaged.
        return load(path)
    kernel = Kernel.from_bytes(build())
    with contextlib.suppress(CkireeError, OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        kernel.save(path)
        _drop_oldest()
    return kernel


def entries() -> list[Entry]:
    """The cache's own files, whatever else its folder holds, from the oldest."""
    found = []
    for path in folder().glob("[0-9a-f]" * 64 + ".vmfb"):
        with contextlib.suppress(FileNotFoundError):  # Another process dropped it.
            status = path.lstat()
            found += [Entry(status.st_mtime, status.st_size, path)] * stat.S_ISREG(status.st_mode)
    return sorted(found)


def clear() -> list[Entry]:
    """Deletes every entry, and returns them."""
    deleted = entries()
    for entry in deleted:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise CkireeError(f"cannot delete {entry.path}: {error.strerror}") from error
    return deleted


@functools.cache
def _toolchain() -> list[Any]:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] != "tools":
            digest.update(path.read_bytes())
    return [digest.hexdigest(), version.VERSION, version.REVISIONS, devices.cpu_features()]


def _drop_oldest() -> None:
    oldest_first = entries()
    excess = sum(entry.bytes for entry in oldest_first) - LARGEST_BYTES
    for entry in oldest_first:
        if excess <= 0:
            return
        entry.path.unlink(missing_ok=True)
        excess -= entry.bytes
