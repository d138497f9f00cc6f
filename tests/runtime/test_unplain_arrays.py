"""Arrays that are not plain memory give the right result or a clear error, as inputs and as `out`."""

import contextlib
import warnings

import numpy as np
import pytest

import ckiree as ck

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def freed(torch, x):
    view = torch.cat([x, x])[len(x) :]
    view.untyped_storage().resize_(0)
    return view


def asynchronous(torch, x):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(x)


def fake(torch, x):
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode().from_tensor(x)


FORMS = [freed, asynchronous, fake, lambda torch, x: torch._to_functional_tensor(x), lambda torch, x: x.to("meta")]


@devices
@pytest.mark.parametrize("form", FORMS)
def test_tensors_without_memory_of_their_own(form, device, torch):
    x, out = torch.ones(64, 8, device=device), torch.zeros(8, device=device)
    for _ in range(2):  # A warm call takes another path.
        assert ck.reduce(x, 0, out=out).tolist() == [64] * 8
        with contextlib.suppress(ck.CkireeError):
            assert ck.reduce(form(torch, x), 0).tolist() == [64] * 8
        with contextlib.suppress(ck.CkireeError):
            assert ck.reduce(x, 0, out=form(torch, torch.zeros_like(out))).tolist() == [64] * 8


def test_a_distributed_tensor(python, tmp_path, torch):
    script = f"""
        import torch, torch.distributed as dist, ckiree as ck
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", store=dist.FileStore({str(tmp_path / "store")!r}, 1), rank=0, world_size=1)
        try:
            ck.reduce(distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (1,)), [Shard(0)]))
        except ck.CkireeError as error:
            print(error)
        dist.destroy_process_group()
    """
    assert "DTensor" in python(script)


def test_masked_arrays_are_refused():
    masked = np.ma.masked_array(np.array([1, 1e9, 2], "f"), [0, 1, 0])
    for call in (lambda: ck.reduce(masked), lambda: ck.reduce(np.ones((2, 3), "f"), 0, out=masked)):
        with pytest.raises(ck.CkireeError, match="mask"):
            call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_tracer_records_a_result_as_a_constant(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    warnings.simplefilter("ignore", torch.jit.TracerWarning)  # A mark that names it crashes pytest without PyTorch.

    def sums(x):
        return ck.reduce(x, 0) + 0

    x = torch.ones(2, 3)
    sums(x)
    for trace in (make_fx(sums), lambda x: torch.jit.trace(sums, x), lambda x: torch.func.vmap(sums)(x[None])):
        with pytest.raises(ck.CkireeError):
            trace(x)
    compiled = torch.compile(sums, backend="eager")
    assert [compiled(x * n).tolist() for n in (1, 5)] == [[2] * 3, [10] * 3]


@devices
def test_autograd_notices_a_write_to_out(device, torch):
    weight, buffer = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    for _ in range(2):
        loss = (weight * buffer).sum()
        ck.reduce(torch.ones(2, 3, device=device), 0, out=buffer)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
