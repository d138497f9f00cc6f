"""The operators inside PyTorch's machinery for training: several processes, CUDA graphs and Inductor."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
F = torch.nn.functional

WORKER = """
    import copy, datetime, torch, ckiree.torch as ckt
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor, init_device_mesh

    distributed.init_process_group(
        "gloo", init_method={store!r}, rank={rank}, world_size=2, timeout=datetime.timedelta(seconds=100)
    )
    torch.manual_seed(0)
    stock, x = nn.Conv2d(4, 4, 3, padding=1, groups=2), torch.randn(2, 4, 4, 5, 5)
    model = nn.parallel.DistributedDataParallel(ckt.convert(copy.deepcopy(stock)))
    model(x[{rank}]).square().mean().backward()
    stock.double()(x.flatten(0, 1).double()).square().mean().backward()
    for ours, exact in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, exact.grad.float())

    def check(model, loss):
        loss(model).backward()
        for ours, exact in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), exact.grad.float())

    mesh, fresh = init_device_mesh("cpu", (2,)), lambda: copy.deepcopy(stock).float()
    for is_enabled in (False, True):
        (ckt.enable if is_enabled else ckt.disable)()
        prepared = (lambda model: model) if is_enabled else ckt.convert
        ckt.report(clear=True)
        check(fully_shard(prepared(fresh()), mesh=mesh), lambda model: model(x[{rank}]).square().mean())
        assert len(ckt.report().served) == 2 and not ckt.report().left
        inputs = [distribute_tensor(each, mesh, [Replicate()]) for each in x]
        replicated = distribute_module(prepared(fresh()), mesh)
        check(replicated, lambda model: sum(model(each).square().mean() / 2 for each in inputs))
        assert bool(ckt.report().left) != is_enabled
    distributed.barrier()
    del model
    distributed.destroy_process_group()
    print("agreed")
"""


def test_two_processes_with_ddp_fsdp2_and_dtensor(python, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    monkeypatch.setenv("TQDM_DISABLE", "1")
    scripts = [WORKER.format(store=(tmp_path / "store").as_uri(), rank=rank) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert [printed.splitlines()[-1] for printed in pool.map(python, scripts)] == ["agreed"] * 2


def layers(x, w, experts, offs, gather):
    rows = ckt.conv2d(x, w, padding=1, groups=2).permute(0, 2, 3, 1).flatten(0, 2)
    return ckt.reduce(ckt.grouped_mm(rows, experts.mT, offs, gather=gather, activation="silu"), 1, "mean")


def exact_layers(x, w, experts, offs, gather):
    rows = F.conv2d(x, w, padding=1, groups=2).permute(0, 2, 3, 1).flatten(0, 2)[gather.cpu().long()]
    split = offs[0].item()
    return F.silu(torch.cat([rows[:split] @ experts[0].T, rows[split:] @ experts[1].T])).mean(1)


def inputs():
    x, w = (torch.randn(shape).to(memory_format=torch.channels_last) for shape in [(2, 64, 8, 8), (64, 32, 3, 3)])
    floats = [each.cuda().bfloat16().requires_grad_() for each in (x, w / 16, torch.randn(2, 64, 64) / 8)]
    return floats, torch.tensor([100, 256]).int().cuda(), torch.randint(128, (256,)).int().cuda()


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_cuda_graph_of_both_passes_replays_with_new_offsets():
    floats, offs, gather = inputs()

    def step(function, tensors):
        result = function(*tensors, offs, gather)
        return [result.detach(), *torch.autograd.grad(result.sum(), tensors)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layers, floats)
    with torch.cuda.graph(graph, stream=stream):
        found = step(layers, floats)
    offs[0] = 17
    gather.copy_(gather.flip(0))
    graph.replay()
    for ours, exact in zip(
        found, step(exact_layers, [each.detach().cpu().double().requires_grad_() for each in floats])
    ):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=0, atol=3e-2 * exact.abs().max().item())


def test_threads_train_at_once_each_on_its_own_stream(device):
    x, w = (torch.randint(-2, 3, shape, device=device).float() for shape in [(2, 8, 6, 6), (8, 4, 3, 3)])
    experts, offs = torch.randint(-2, 3, (2, 8, 8), device=device).float(), torch.tensor([30, 72], device=device)

    def gradients(scale):
        tensors = [each.requires_grad_() for each in (x * scale, w.clone(), experts.clone())]
        rows = ckt.conv2d(*tensors[:2], padding=1, groups=2).permute(0, 2, 3, 1).flatten(0, 2)
        return torch.autograd.grad(ckt.reduce(ckt.grouped_mm(rows, tensors[2], offs)), tensors)

    def work(scale):
        if device == "cpu":
            return [gradients(scale) for _ in range(20)]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # A launch on another stream would run before its inputs exist.
            found = [gradients(scale) for _ in range(20)]
        stream.synchronize()
        return found

    dx, dw, dexperts = (each.cpu() for each in gradients(1))
    with ThreadPoolExecutor(4) as pool:
        for scale, found in enumerate(pool.map(work, range(4))):
            for each in found:
                torch.testing.assert_close(each, (dx, dw * scale, dexperts * scale), rtol=0, atol=0, check_device=False)


@pytest.mark.gpu
def test_inductor(agree):
    floats, offs, gather = inputs()
    compiled = torch.compile(layers, fullgraph=True)
    agree(
        lambda *tensors: compiled(*tensors, offs, gather),
        lambda *tensors: exact_layers(*tensors, offs, gather),
        *floats,
        tolerance=3e-2,
    )
