"""Saving, loading and the disk cache."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import ckiree as ck
from ckiree import compilation
from ckiree.lowering.backend import compile_vmfb
from ckiree.lowering.targets import find_target
from ckiree.runtime import cache, devices, manifest
from ckiree.runtime.files import write_atomically

ROW_SUMS = ck.Reduce(x=(4, 6), axis=1, dtype="float32")
ONES = np.ones((4, 6), np.float32)
UNSCHEDULED = """
func.func @main(%x: tensor<?x2xbf16>) -> (tensor<?x2xbf16>, tensor<?x2xbf16>) {
  %sum = arith.addf %x, %x : tensor<?x2xbf16>
  return %sum, %x : tensor<?x2xbf16>, tensor<?x2xbf16>
}
"""


@pytest.fixture
def saved(tmp_path):
    ck.compile(ROW_SUMS).save(tmp_path / "k.vmfb")
    return tmp_path / "k.vmfb"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(tmp_path / "cache"))
    compilation._compiled.cache_clear()
    return tmp_path / "cache"


def test_an_artifact_describes_itself_without_its_gpu(tmp_path):
    tile = ck.ReduceTile(block_warps=(4, 1))
    ck.compile(ROW_SUMS, tile=tile, target="mi300x").save(tmp_path / "k.vmfb")
    kernel = ck.load(tmp_path / "k.vmfb")
    assert (kernel.manifest.target, kernel.manifest.format) == ("gfx942", 1)
    assert ck.ops.problem_from_dict(kernel.manifest.problem) == ROW_SUMS
    assert ck.ReduceTile.from_dict(kernel.manifest.tile) == tile
    assert "block_warps = [4, 1]: " in kernel.describe()
    if not devices.best_target().startswith("gfx"):
        with pytest.raises(ck.DeviceError, match="no usable rocm GPU"):
            kernel(ONES)


def test_loading_needs_no_compiler(saved, python):
    script = f"""
        import sys
        sys.modules["iree.compiler"] = None
        import numpy as np, ckiree as ck
        print(ck.load({str(saved)!r})(np.ones((4, 6), np.float32)))
    """
    assert python(script) == "[6. 6. 6. 6.]"


def test_stock_iree_runs_an_artifact(saved):
    tool = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
    options = [f"--module={saved}", "--device=local-task", "--function=main", "--input=4x6xf32=1"]
    assert "4xf32=6 6 6 6" in subprocess.run(tool + options, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_module_without_a_schedule_runs_through_iree(target):
    kernel, x = ck.compile(UNSCHEDULED, target=target), np.array([[1, 2], [3, 4], [5, 6]], "bfloat16")
    assert kernel.manifest.direct is None
    assert [each.tolist() for each in kernel(x)] == [(x + x).tolist(), x.tolist()]
    out = np.zeros_like(x)
    assert kernel(x, out=out)[0] is out and out.tolist() == (x + x).tolist()


def flip_a_bit(data):
    at = data.index(b"\x7fELF") + 600
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: b"text", flip_a_bit])
def test_a_damaged_file_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ck.ArgumentError, match="k.vmfb is not a whole"):
        ck.load(saved)


def test_other_files_are_refused(saved, monkeypatch):
    with pytest.raises(ck.ArgumentError, match="cannot read .*absent.vmfb"):
        ck.load(saved.with_name("absent.vmfb"))
    with monkeypatch.context() as patch, pytest.raises(ck.ArgumentError, match="has format 1"):
        patch.setattr(manifest, "FORMAT", 0)
        ck.load(saved)
    feature = devices.cpu_features()[0]
    with monkeypatch.context() as patch, pytest.raises(ck.DeviceError, match=f"needs {feature}, which this CPU lacks"):
        patch.setitem(__cpu_features__, feature, False)
        ck.load(saved)
    saved.write_bytes(compile_vmfb(UNSCHEDULED, find_target("cpu")))
    with pytest.raises(ck.ArgumentError, match="not compiled by ckiree"):
        ck.load(saved)


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    def run_out_of_space(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(type(saved), "write_bytes", run_out_of_space)
    with pytest.raises(ck.ArgumentError, match="No space left"):
        write_atomically(saved, b"new")
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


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


def test_the_cache_drops_only_its_own_entries(saved, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGEST_BYTES", 2 * saved.stat().st_size)
    empty_cache.mkdir()
    mine = saved.rename(empty_cache / saved.name)
    for request in range(4):
        cache.cached(request, mine.read_bytes)
    assert mine.exists() and len(list(empty_cache.iterdir())) == 3


STORED = Path(__file__).parents[1] / "data" / "format_1.vmfb"


def test_a_stored_artifact_of_format_1_opens():
    manifest = ck.load(STORED).manifest
    assert (manifest.target, manifest.problem["op"], list(manifest.inputs[0].shape)) == ("sm_90a", "sum", [4, 6])


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_stored_artifact_of_format_1_runs():
    assert ck.load(STORED)(np.arange(24, dtype=np.float32).reshape(4, 6)).tolist() == [15, 51, 87, 123]
