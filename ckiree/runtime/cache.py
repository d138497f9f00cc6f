"""Compiled kernels on disk."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
from iree.runtime import version

from ckiree.errors import CkireeError
from ckiree.runtime import devices
from ckiree.runtime.kernel import Kernel, load

LARGEST_BYTES = 1 << 30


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
        _drop_oldest(path.parent)
    return kernel


@functools.cache
def _toolchain() -> list[Any]:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] != "tools":
            digest.update(path.read_bytes())
    return [digest.hexdigest(), version.VERSION, version.REVISIONS, devices.cpu_features()]


def _drop_oldest(cache: Path) -> None:
    # The pattern matches only our own entries, whatever else the folder holds.
    entries = [(path.stat(), path) for path in cache.glob("[0-9a-f]" * 64 + ".vmfb")]
    excess = sum(status.st_size for status, _ in entries) - LARGEST_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            return
        path.unlink(missing_ok=True)
        excess -= status.st_size
