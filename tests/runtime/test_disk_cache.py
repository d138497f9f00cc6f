"""The cache of compiled kernels: what it serves, what it refuses, and what it survives."""

import os
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

import ckiree as ck
from ckiree import compilation
from ckiree.runtime import cache
from tests.conftest import ROOT
from tests.runtime.test_artifacts import ONES, ROW_SUMS, flip_a_bit

COLUMN_NORM = "import numpy as np, ckiree as ck; print(ck.reduce(np.ones((4, 6), np.float32), 0, 'norm1')[0])"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(tmp_path / "cache"))
    compilation._compiled.cache_clear()
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def binary():
    return ck.compile(ROW_SUMS).binary


@pytest.fixture
def build(binary, empty_cache):
    """Stands for the compiler, and counts its calls."""
    return mock.Mock(return_value=binary)


def test_a_cached_kernel_needs_no_compiler(empty_cache, python):
    script = """
        import sys, numpy as np, ckiree as ck
        print(ck.reduce(np.ones((4, 6), np.float32), axis=0, op="norm1")[0], "iree.compiler" in sys.modules)
    """
    assert [python(script), python(script)] == ["4.0 True", "4.0 False"]
    assert empty_cache.stat().st_mode & 0o077 == 0


def test_the_key_covers_problem_tile_target_and_toolchain(empty_cache, monkeypatch):
    ck.compile(ROW_SUMS)
    ck.compile(replace(ROW_SUMS, alpha=2))
    ck.compile(ROW_SUMS, target="sm_80")
    ck.compile(ROW_SUMS, tile=ck.ReduceTile(block_warps=(4, 1)), target="sm_80")
    monkeypatch.setattr(cache, "_toolchain", lambda: ["another"])
    compilation._compiled.cache_clear()
    ck.compile(ROW_SUMS)
    assert len(list(empty_cache.iterdir())) == 5


def test_a_corrupt_entry_is_replaced(empty_cache):
    binary = ck.compile(ROW_SUMS).binary
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(flip_a_bit(binary))
    compilation._compiled.cache_clear()
    assert ck.compile(ROW_SUMS)(ONES)[0] == ck.load(entry)(ONES)[0] == 6


def test_an_unusable_cache_does_no_harm(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert ck.compile(ROW_SUMS)(ONES)[0] == 6


def test_it_drops_what_was_used_longest_ago_and_only_its_own(build, binary, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST_BYTES", 2 * len(binary))
    cache.cached("favourite", build)
    (empty_cache / "mine.vmfb").write_bytes(binary)
    for request in range(4):
        for entry in cache.entries():
            os.utime(entry.path, (entry.used - 10,) * 2)
        cache.cached("favourite", build)
        cache.cached(request, build)
    assert (build.call_count, len(cache.entries()), len(list(empty_cache.iterdir()))) == (5, 2, 3)


def test_entries_are_private_under_any_umask(build, empty_cache):
    before = os.umask(0)
    try:
        cache.cached("request", build)
        cache.cached("request", build)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (empty_cache, *empty_cache.iterdir())]
    assert (build.call_count, modes) == (1, [0o700, 0o600])


EXPOSURES = [
    pytest.param(lambda path: path.chmod(0o775), id="group"),
    pytest.param(lambda path: path.chmod(0o1757), id="everyone"),
    pytest.param(lambda path: os.chown(path, 12345, -1), id="another owner", marks=as_root),
]


@pytest.mark.parametrize("expose", EXPOSURES)
def test_a_folder_that_others_can_write_is_neither_read_nor_written(build, empty_cache, expose):
    cache.cached("request", build)
    expose(empty_cache)
    with pytest.warns(UserWarning, match="other users can write to"):
        assert [cache.cached(request, build)(ONES)[0] for request in ("request", "another")] == [6, 6]
    assert (build.call_count, len(cache.entries())) == (3, 1)


@pytest.mark.parametrize("expose", EXPOSURES)
def test_an_entry_that_others_can_write_is_replaced(build, empty_cache, expose):
    cache.cached("request", build)
    expose(*empty_cache.iterdir())
    cache.cached("request", build)
    cache.cached("request", build)
    assert build.call_count == 2


@pytest.mark.parametrize("plant", [os.mkfifo, lambda path: path.symlink_to("../mine")], ids=["pipe", "link"])
def test_only_a_plain_file_is_an_entry(build, binary, empty_cache, plant):
    cache.cached("request", build)
    (entry,) = empty_cache.iterdir()
    mine = entry.rename(empty_cache.parent / "mine")
    mine.write_text("my own")
    plant(entry)
    assert cache.cached("request", build).binary == entry.read_bytes() == binary
    assert mine.read_text() == "my own"


@pytest.mark.parametrize(("step", "cause"), [("open", "Read-only file system"), ("fsync", "No space left on device")])
def test_a_read_only_or_full_disk_does_no_harm(build, empty_cache, monkeypatch, step, cause):
    def fail(*arguments):
        if step == "open" and not arguments[1] & os.O_CREAT:
            return real_open(*arguments)
        raise OSError(0, cause)

    real_open = os.open
    cache.cached("old", build)
    monkeypatch.setattr(os, step, fail)
    monkeypatch.setattr(os, "utime", mock.Mock(side_effect=OSError))
    assert [cache.cached(request, build)(ONES)[0] for request in ("old", "new")] == [6, 6]
    assert (build.call_count, len(list(empty_cache.iterdir()))) == (2, 1)


def start(script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, text=True, **pipes)


def test_four_processes_fill_it_at_once(empty_cache, binary, tmp_path):
    """Each compiles the same problem, and then they all store, read and drop the same entries."""
    script = f"""{COLUMN_NORM}
from ckiree.runtime import cache
binary = ck.compile(ck.Reduce(x=(4, 6), axis=1, dtype="float32")).binary
cache.LARGEST_BYTES = 5 * len(binary)
print(all(cache.cached(request % 9, lambda: binary).binary == binary for request in range(40)))"""
    processes = [start(script) for _ in range(4)]
    assert [process.communicate(timeout=300)[0] for process in processes] == ["4.0\nTrue\n"] * 4
    assert {ck.load(path).binary for path in empty_cache.iterdir()} == {binary}


@pytest.mark.parametrize("step", ["subprocess.run", "os.fsync"], ids=["compiling", "storing"])
def test_a_killed_process_does_no_harm(empty_cache, build, python, step):
    killed = start(f"import os, subprocess; {step} = lambda *_, **__: os.kill(os.getpid(), 9)\n{COLUMN_NORM}")
    assert (killed.communicate(timeout=300)[0], killed.returncode) == ("", -signal.SIGKILL)
    assert cache.entries() == []
    left = list(empty_cache.iterdir())
    assert python(COLUMN_NORM) == "4.0"
    # While such a file is new, it may be that of a live process.
    assert [path.exists() for path in left] == [True] * (step == "os.fsync")
    for path in left:
        os.utime(path, (0, 0))
    cache.cached("request", build)
    assert len(list(empty_cache.iterdir())) == len(cache.entries()) == 2
