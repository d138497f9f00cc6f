"""CUDA tensors on PyTorch's streams, and what can be checked of that without a GPU."""

import ctypes
import re
import subprocess
import threading
from importlib import metadata

import numpy as np
import pytest

import ckiree as ck
from ckiree.runtime import devices
from ckiree.runtime.gpu import starter
from ckiree.runtime.manifest import Launch

cuda = pytest.importorskip("ckiree.runtime.cuda")
tables = pytest.importorskip("ckiree.runtime.tables")
gpu = pytest.mark.gpu


@pytest.fixture
def whole(torch):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-2, 3, shape, device="cuda").half()


def assert_products(results, a, b):
    assert len(results) == len(a)
    for result, left, right in zip(results, a, b):
        assert result.is_cuda and result.float().equal(left.float() @ right.float())


@pytest.mark.parametrize(
    "problem",
    [
        ck.Reduce(x=(2, 1 << 20), axis=1, op="max", return_indices=True, beta=1),
        ck.GroupedGemm(a=(64, 64), b=(2, 64, 64), offsets=(2,), split_k=2),
        ck.GroupedGemm(a=[(64, 64)], b=[(64, 64)], bias=[(64,)], split_k=2),
    ],
    ids=["reduce", "ragged", "list"],
)
def test_the_ptx_takes_the_parameters_that_the_manifest_promises(problem):
    kernel = ck.compile(problem, target="sm_90a")
    direct = kernel.manifest.direct
    for launch in direct.launches:
        ptx = cuda.find_ptx(kernel.binary, launch.name).decode()
        assert ptx.count(".entry ") == 1 and ptx.count("{") == ptx.count("}")
        parameters = ptx.partition(f".entry {launch.name}(")[2].partition(")")[0]
        assert re.findall(r"\.param \.[ub](\d+)", parameters) == ["64"] * len(launch.buffers) + ["32"] * len(
            launch.sizes
        )


def test_a_launch_gets_its_grid_its_stream_and_each_parameter(monkeypatch):
    seen = []

    def launch(configuration, function, parameters, extra):
        words = [ctypes.c_uint64.from_address(at).value for at in (ctypes.c_void_p * 4).from_address(parameters)]
        sizes = configuration.gridDimX, configuration.blockDimX, configuration.sharedMemBytes
        seen.append((function, *sizes, int(configuration.hStream), words))
        return (cuda.driver.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(cuda.driver, "cuLaunchKernelEx", launch)
    grids = [
        Launch(name="", blocks=n, threads=t, shared_bytes=s, buffers=[], sizes=[])
        for n, t, s in [(5, 128, 64), (1, 32, 0)]
    ]
    start = starter(cuda, 0, 77, list(zip(["first", "second"], grids, [(0, 1, 2, 3), (3, 1, 0, 2)])), "QQ", [2**40, 9])
    start([16, 2**63])
    assert seen == [("first", 5, 128, 64, 77, [16, 2**63, 2**40, 9]), ("second", 1, 32, 0, 77, [9, 2**63, 16, 2**40])]


def test_addresses_that_keep_coming_get_a_graph_but_not_in_a_capture(monkeypatch):
    graphs, calls = pytest.importorskip("ckiree.runtime.cuda_graphs"), []

    class Chain:
        def __init__(self, values):
            self.launch = lambda stream: calls.append(("graph", stream, *values))

    monkeypatch.setattr(graphs, "is_capturing", lambda stream: False)
    start = graphs.for_repeats(lambda values: calls.append(("each", *values)), Chain, 7)
    for turn in range(12):
        start([16, 32]), start([48, 16]), start([64, 1000 + turn])
    assert calls[:3] == [("each", 16, 32), ("each", 48, 16), ("each", 64, 1000)]
    assert calls[-3:] == [("graph", 7, 16, 32), ("graph", 7, 48, 16), ("each", 64, 1011)]
    monkeypatch.setattr(graphs, "is_capturing", lambda stream: True)
    start([16, 32])
    assert calls[-1] == ("each", 16, 32)


@pytest.mark.parametrize("target, version, needed", [("sm_90a", 12040, "12.5"), ("sm_120", 12060, "12.8")])
def test_an_old_driver_is_refused(target, version, needed, monkeypatch):
    monkeypatch.setattr(devices, "architecture", lambda kind, index=0: target)
    monkeypatch.setattr(cuda.driver, "cuDriverGetVersion", lambda: (cuda.driver.CUresult.CUDA_SUCCESS, version))
    with pytest.raises(ck.DeviceError, match=f"{target} kernels need an NVIDIA driver for CUDA {needed} or later"):
        ck.reduce(np.ones(3, np.float32), target=target)


def test_the_table_writer_assembles(tmp_path):
    try:
        ptxas = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
    except metadata.PackageNotFoundError:
        pytest.skip("no ptxas")
    (tmp_path / "table.ptx").write_bytes(tables.PTX)
    subprocess.run([ptxas, "-arch=sm_90a", "table.ptx"], cwd=tmp_path, check=True)


@gpu
def test_tensors_of_any_layout(torch, whole):
    x = whole(9, 16)
    for view in (x, x.T, x.flatten()[1:129].view(8, 16), x[:, ::2], x[:0], x[:, :0]):
        assert ck.reduce(view, axis=1).equal(view.sum(1))
    out, expected = x[0, :9], x.sum(1) + x[0, :9]
    assert ck.reduce(x, axis=1, out=out, beta=1) is out and out.equal(expected)
    with pytest.raises(ck.ArgumentError, match="one device"):
        ck.reduce(x, axis=1, out=torch.empty(9).half())
    with pytest.raises(ck.ArgumentError, match="target is cpu"):
        ck.reduce(x, axis=1, target="cpu")


@gpu
def test_other_dlpack_objects_stay_on_the_gpu(torch, whole):
    x = whole(9, 16)
    foreign = type("Foreign", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})()
    assert torch.from_dlpack(ck.reduce(foreign, axis=1)).equal(x.sum(1))


@gpu
def test_host_offsets_beside_gpu_operands(whole):
    a, b = whole(40, 64), whole(2, 64, 64)
    result = ck.grouped_gemm(a, b, offsets=[8, 40], scale_a=1.0)
    assert_products(result.split([8, 32]), a.split([8, 32]), b)


@gpu
def test_scattered_lists(torch, whole):
    a = [whole(9, 70)[1:, 1:65], whole(64, 7).T, whole(0, 64), whole(33, 0)]
    b = [whole(64, 5), whole(64, 40)[:, 3:], whole(64, 8), whole(0, 3)]
    assert_products(ck.grouped_gemm(a, b), a, b)
    around = [torch.full((50, 50), torch.nan, device="cuda").half() for _ in a]
    out = [each[1 : 1 + len(left), 1 : 1 + right.shape[1]] for each, left, right in zip(around, a, b)]
    assert_products(ck.grouped_gemm(a, b, out=out), a, b)
    assert [int((~each.isnan()).sum()) for each in around] == [each.numel() for each in out]


@gpu
def test_a_list_may_overwrite_its_input(whole):
    a, b = [whole(256, 256)], [whole(256, 256)]
    before = [a[0].clone()]
    assert_products(ck.grouped_gemm(a, b, out=a), before, b)


@gpu
def test_4096_groups(torch, whole):
    a, b = whole(4096, 8, 16), whole(4096, 16, 8)
    assert torch.stack(ck.grouped_gemm(a.unbind(), b.unbind())).equal(a @ b)


@gpu
def test_threads_on_their_own_streams(torch, whole):
    a, b, right = [whole(64, 64), whole(32, 64)], [whole(64, 64), whole(64, 64)], []
    expected = torch.cat(ck.grouped_gemm(a, b))
    torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # A launch on another stream would run before the next line does.
            doubled = [each * 2 for each in a]
            right.append(torch.cat(ck.grouped_gemm(doubled, b)).equal(expected * 2))

    threads = [threading.Thread(target=work, args=(each,)) for each in (torch.cuda.Stream(), torch.cuda.Stream(), None)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 3


@gpu
@pytest.mark.nvidia
def test_a_graph_replays_with_new_offsets_and_may_hold_the_first_call(torch, whole):
    a, b, offsets = whole(48, 72), whole(2, 72, 40), torch.tensor([8, 48], dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ck.grouped_gemm(a, b, offsets=offsets)
    for first in (8, 0, 31):
        offsets[0] = first
        graph.replay()
        assert_products(result.split([first, 48 - first]), a.split([first, 48 - first]), b)


@gpu
@pytest.mark.nvidia
def test_a_graph_keeps_its_table(torch, whole):
    a, b = [whole(8 + size, 64) for size in range(70)], [whole(64, 64) for _ in range(70)]
    ck.grouped_gemm(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = ck.grouped_gemm(a, b)
    for groups in range(1, 70):  # More tables than are remembered.
        ck.grouped_gemm(a[:groups], b[:groups])
    torch.cuda.empty_cache()
    for _ in range(2):
        a[-1].neg_()
        graph.replay()
        assert_products(results, a, b)


@gpu
def test_tensors_through_the_iree_runtime(torch, whole):
    a, b = [whole(64, 64), whole(8, 128)], [whole(64, 64), whole(128, 32)]
    problem = ck.GroupedGemm(a=[(64, 64)], b=[(64, 64)])
    assert_products(ck.compile(problem, target="cuda").through_iree()(a, b), a, b)
    text = "func.func @main(%x: tensor<8x128xf16>) -> tensor<8x128xf16> {"
    text += "%y = arith.addf %x, %x : tensor<8x128xf16> return %y : tensor<8x128xf16> }"
    assert ck.compile(text, target="cuda")(a[1]).equal(a[1] * 2)


@gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("is_default", [True, False], ids=["default", "own"])
def test_repeated_calls_read_new_contents(is_default, torch, whole, monkeypatch):
    from ckiree.runtime import cuda_graphs

    monkeypatch.setattr("ckiree.runtime.gpu._LEAST_REPEATED", 1)
    monkeypatch.setattr(cuda_graphs, "_kept", graphs := set())
    layers = [(whole(8, 64, 28, 28), whole(64, 64, 3, 3), whole(8, 64, 28, 28)) for _ in range(2)]
    problem = ck.Conv(direction="fwd", x=(8, 64, 28, 28), w=(64, 64, 3, 3), layout="NCHW", padding=1)
    kernel = ck.compile(problem, target="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(None if is_default else torch.cuda.Stream()):
        for x, w, out in layers * 40:
            kernel(x.copy_(whole(*x.shape)), w, out=out.fill_(torch.nan))
            assert out.double().equal(torch.conv2d(x.double(), w.double(), padding=1).round())
    assert len(graphs) >= 2
