"""Saving and loading."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import ckiree as ck
from ckiree.lowering.module.backend import compile_vmfb
from ckiree.lowering.targets import find_target
from ckiree.runtime import devices, manifest

ROW_SUMS = ck.Reduce(x=(4, 6), axis=1, dtype="float32")
ONES = np.ones((4, 6), np.float32)
UNSCHEDULED = """
func.func @main(%x: tensor<?x2xbf16>) -> (tensor<?x2xbf16>, tensor<?x2xbf16>) {
  %sum = arith.addf %x, %x : tensor<?x2xbf16>
  %true = arith.constant true
  cf.assert %true, "this keeps a GPU's module from being a list of launches"
  return %sum, %x : tensor<?x2xbf16>, tensor<?x2xbf16>
}
"""


@pytest.fixture
def saved(tmp_path):
    ck.compile(ROW_SUMS).save(tmp_path / "k.vmfb")
    return tmp_path / "k.vmfb"


def test_an_artifact_describes_itself_without_its_gpu(tmp_path):
    tile = ck.ReduceTile(block_warps=(4, 1))
    ck.compile(ROW_SUMS, tile=tile, target="mi300x").save(tmp_path / "k.vmfb")
    kernel = ck.load(tmp_path / "k.vmfb")
    assert (kernel.manifest.target, kernel.manifest.format) == ("gfx942", 2)
    assert ck.ops.problem_from_dict(kernel.manifest.problem) == ROW_SUMS
    assert ck.ReduceTile.from_dict(kernel.manifest.tile) == tile
    assert "block_warps = [4, 1]: " in kernel.describe()
    if not devices.best_target().startswith("gfx"):
        with pytest.raises(ck.DeviceError, match="no usable rocm GPU"):
            kernel(ONES)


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
    with monkeypatch.context() as patch, pytest.raises(ck.ArgumentError, match="has format 2"):
        patch.setattr(manifest, "FORMAT", 1)
        ck.load(saved)
    feature = devices.cpu_features()[0]
    with monkeypatch.context() as patch, pytest.raises(ck.DeviceError, match=f"needs {feature}, which this CPU lacks"):
        patch.setitem(__cpu_features__, feature, False)
        ck.load(saved)
    saved.write_bytes(compile_vmfb(UNSCHEDULED, find_target("cpu")))
    with pytest.raises(ck.ArgumentError, match="not compiled by ckiree"):
        ck.load(saved)


STORED = Path(__file__).parents[1] / "data" / "format_1.vmfb"


def test_a_stored_artifact_of_format_1_opens():
    manifest = ck.load(STORED).manifest
    assert (manifest.target, manifest.problem["op"], list(manifest.inputs[0].shape)) == ("sm_90a", "sum", [4, 6])


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_stored_artifact_of_format_1_runs():
    assert ck.load(STORED)(np.arange(24, dtype=np.float32).reshape(4, 6)).tolist() == [15, 51, 87, 123]


def test_the_launches_of_format_1_take_all_buffers_and_sizes():
    direct = ck.load(STORED.with_stem("format_1_split")).manifest.direct
    assert [(each.buffers, each.sizes) for each in direct.launches] == [([0, 1, 2, 3, 4], ["rows"])] * 2
    assert direct.scratch_bytes({"rows": 9}) == [2 * 2 * 16 * 16 * 4]


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_stored_list_of_launches_runs_on_pytorchs_stream(torch):
    a, ends = torch.ones(16, 24, device="cuda").half(), torch.tensor([8, 24], device="cuda").int()
    result = ck.load(STORED.with_stem("format_1_split"))(a, a.T.contiguous(), ends)
    assert result.flatten(1).unique(dim=1).tolist() == [[8], [16]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86 code")
def test_a_stored_cpu_artifact_of_format_1_runs():
    kernel, out = ck.load(STORED.with_stem("format_1_x86")), np.ones(4, np.float32)
    assert kernel(ONES.astype(np.float32), out=out).tolist() == [8] * 4 and "format 1" in kernel.describe()
