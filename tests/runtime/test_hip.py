"""The runtime on an AMD GPU, against a stand-in for IREE's HIP driver whose devices run a CPU module."""

import ctypes
import functools
import importlib.util
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import iree.runtime
import numpy as np
import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.lowering.module.backend import assembly
from ckiree.lowering.targets import find_target
from ckiree.runtime import devices, hip, vm
from ckiree.runtime.gpu import GpuLauncher
from ckiree.runtime.spaces import HOST, Gpu
from ckiree.tools.emulators import cdna

DETAILS = "\n- amdhip64_dylib_path: /rocm-gfx94X/libamdhip64.so\n- gpu-arch-name: gfx942:sramecc+:xnack-"
DETAILS += "\n- gpu-compute-unit-count: 228"
X = np.arange(24, dtype=np.float32).reshape(4, 6)


def cpu_device(*_):
    return iree.runtime.system_setup.get_driver("local-sync").create_default_device()


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    stand_in = SimpleNamespace(
        query_available_devices=lambda: [{"device_id": 1}, {"device_id": 2}],
        dump_device_info=lambda _: DETAILS,
        create_device=mock.Mock(side_effect=cpu_device),
    )
    monkeypatch.setattr(iree.runtime, "get_driver", {"hip": stand_in}.get)
    monkeypatch.setattr(iree.runtime, "get_device", mock.Mock(side_effect=cpu_device))
    monkeypatch.setattr(devices, "_cuda_architecture", mock.Mock(side_effect=OSError("no driver")))
    monkeypatch.setattr(devices, "architecture", devices.architecture.__wrapped__)
    monkeypatch.setattr(devices, "processors", devices.processors.__wrapped__)
    monkeypatch.setattr(vm, "_open_device", functools.cache(vm._open_device.__wrapped__))
    with mock.patch.dict(os.environ):
        os.environ.pop("IREE_HIP_DYLIB_PATH", None)
        yield stand_in


@pytest.fixture
def row_sums():
    kernel = ck.compile(ck.Reduce(x=X.shape, axis=1, dtype="float32"), target="cpu")
    return vm.VmExecutor(kernel.binary, replace(kernel.manifest, driver="hip", target="gfx942"))


@pytest.fixture
def second_gpu():
    """Its tensors are the CPU's."""
    space = mock.Mock(Gpu, driver="hip", index=1, torch=mock.MagicMock(), stream=mock.Mock())
    space.torch.cuda.is_current_stream_capturing.return_value = False
    return space


@pytest.mark.parametrize("name", ["rocm", "cuda"])
def test_the_gpu_is_found(name):
    assert find_target(name).name == devices.best_target() == "gfx942"


def test_a_target_has_the_compute_units_of_the_first_such_gpu(driver):
    second = "- gpu-compute-unit-count: 42\n- gpu-arch-name: gfx1100"
    driver.dump_device_info = {1: DETAILS, 2: second}.get
    assert [find_target(name).processors for name in ("rocm", "mi300x", "gfx1100", "gfx950")] == [228, 228, 84, 256]


@pytest.mark.parametrize("source", ["wheel", "sdk", "user", "system"])
def test_iree_is_given_pytorchs_hip_runtime(source, monkeypatch, tmp_path):
    library = tmp_path / "lib" / "libamdhip64.so"
    specs = {"torch": SimpleNamespace(origin=str(tmp_path / "__init__.py")), "rocm_sdk": source == "sdk"}
    monkeypatch.setattr(importlib.util, "find_spec", specs.get)
    monkeypatch.setitem(sys.modules, "rocm_sdk", SimpleNamespace(find_libraries={"amdhip64": ["/sdk/hip.so"]}.get))
    if source in ("wheel", "user"):
        library.parent.mkdir()
        library.touch()
    if source == "user":
        os.environ["IREE_HIP_DYLIB_PATH"] = "/chosen"
    hip.driver()
    expected = {"wheel": f"file:{library}", "sdk": "file:/sdk/hip.so", "user": "/chosen", "system": None}
    assert os.environ.get("IREE_HIP_DYLIB_PATH") == expected[source]


def test_each_of_pytorchs_streams_is_handed_to_iree_once(driver, row_sums, second_gpu, torch):
    run = row_sums.bind(second_gpu, {})
    for stream in (0, 1 << 40, 0, 1 << 40):
        second_gpu.stream.return_value = stream
        out = torch.full([4], torch.nan)
        run([torch.tensor(X)], [out])
        assert out.tolist() == X.sum(1).tolist()
    assert driver.create_device.call_args_list == [mock.call(2, {"hip_external_stream": str(n)}) for n in (0, 1 << 40)]
    second_gpu.torch.cuda.current_stream.assert_not_called()  # Nothing waits for the stream.
    second_gpu.torch.cuda.device.assert_called_with(1)


def test_a_call_during_a_capture_is_refused(driver, row_sums, second_gpu):
    second_gpu.torch.cuda.is_current_stream_capturing.return_value = True
    with pytest.raises(ck.DeviceError, match="a graph cannot capture"):
        row_sums.bind(second_gpu, {})([], [])
    driver.create_device.assert_not_called()


def test_numpy_arrays_are_copied_on_irees_own_stream(row_sums):
    out = np.full(4, np.nan, np.float32)
    row_sums.bind(HOST, {})([X], [out])
    assert out.tolist() == X.sum(1).tolist()
    iree.runtime.get_device.assert_called_once_with("hip://0")


def test_a_list_of_launches_goes_straight_to_hip(monkeypatch, second_gpu, torch):
    """The stand-in for HIP's library runs the kernels' assembly on the CPU's tensors."""
    problem = ck.GroupedGemm(a=(16, 64), b=(64, 16), offsets=(2,), split_k=2, dtype="float32")
    kernel, target = ck.compile(problem, target="gfx942"), find_target("gfx942")
    program = cdna.Program("\n".join(assembly(lowered(problem, None, target).text, target)), "gfx942")
    launches, tensors, seen = kernel.manifest.direct.launches, [], []

    def load(module, code):
        assert code[:4] == b"\x7fELF" and code in kernel.binary and len(code) < len(kernel.binary)

    def find(function, module, name):
        function[0] = 1 + [each.name for each in launches].index(name.decode())

    def launch(function, blocks, _, __, threads, ___, ____, shared, stream, parameters, extra):
        each = launches[function.value - 1]
        pointers = (ctypes.c_void_p * (len(each.buffers) + len(each.sizes))).from_address(parameters.value)
        values = [ctypes.c_uint64.from_address(at).value for at in pointers]
        addresses, words = values[: len(each.buffers)], values[len(each.buffers) :]
        program.run(each, [next(t.numpy() for t in tensors if t.data_ptr() == at) for at in addresses], words)
        seen.append((blocks, threads, shared, stream.value))

    def allocate(*shape, dtype=torch.float32):
        tensors.append(torch.ones(*shape, dtype=dtype))
        return tensors[-1]

    calls = dict(hipModuleLoadData=load, hipModuleGetFunction=find, hipModuleLaunchKernel=launch)
    monkeypatch.setattr(
        hip, "_runtime", lambda: SimpleNamespace(hipGetDevice=lambda _: 0, hipSetDevice=lambda _: 0, **calls)
    )
    second_gpu.stream.return_value = 77
    second_gpu.allocator = lambda shape, dtype: functools.partial(allocate, *shape, dtype=torch.uint8)
    arrays = [allocate(16, 24), allocate(24, 16), allocate(2, dtype=torch.int32).mul_(8), allocate(2, 16, 16)]
    kernel.manifest.direct.derive(sizes := {"rows": 24})
    GpuLauncher(kernel.binary, kernel.manifest).bind_addresses(second_gpu, sizes)([each.data_ptr() for each in arrays])
    assert arrays[-1].flatten(1).unique(dim=1).tolist() == [[8], [0]] and len(tensors) == 5  # Scratch is PyTorch's.
    assert seen == [(each.blocks, each.threads, 0, 77) for each in launches]
