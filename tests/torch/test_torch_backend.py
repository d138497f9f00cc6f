"""`torch.compile` with our backend, against eager PyTorch in float64."""

import copy
import os
from importlib.metadata import entry_points

import pytest

from ckiree.errors import CompileError

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
backend = pytest.importorskip("ckiree.torch.backend")
nn, F = torch.nn, torch.nn.functional

IS_THOROUGH = "CKIREE_TEST_EFFORT" in os.environ
# Each kernel takes a second to compile, and Inductor's C++ ten, so the CPU runs most cases only when asked to.
thorough = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not IS_THOROUGH, reason="needs CKIREE_TEST_EFFORT")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Residual(nn.Module):
    def __init__(self, width=11):
        super().__init__()
        self.first, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.second = nn.Conv2d(width, width, 1, bias=False)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).relu()) + x


class Mobile(nn.Module):
    """A depthwise layer with squeeze-and-excitation, beside a strided shortcut."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False), nn.BatchNorm2d(16), nn.SiLU())
        self.gate = nn.Sequential(nn.Conv2d(16, 4, 1), nn.ReLU6(), nn.Conv2d(4, 16, 1), nn.Hardsigmoid())
        self.shortcut = nn.Conv2d(16, 16, 1, 2)

    def forward(self, x):
        y = self.wide(x)
        return y * self.gate(y.mean((2, 3), keepdim=True)) + self.shortcut(x)


class Inverted(nn.Module):
    """Only the results of its convolutions need be stored."""

    def __init__(self, width):
        super().__init__()
        wide = 3 * width
        self.layers = nn.Sequential(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False), nn.BatchNorm2d(wide), nn.ReLU()),
            *(nn.Conv2d(wide, width, 1, bias=False), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        return self.layers(x) + x


class Next(nn.Module):
    """ConvNeXt's block, whose linear layers are 1 x 1 convolutions."""

    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mixer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width))

    def forward(self, x):
        return self.mixer(self.spatial(x).movedim(1, -1)).movedim(-1, 1) + x


class Skip(nn.Module):
    """Pooling, group norm, a transposed convolution, and what only Inductor does."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2, bias=False), nn.GroupNorm(2, 8), nn.GELU())
        self.merge, self.head = nn.Conv2d(24, 8, 1), nn.Linear(8, 3)

    def forward(self, x):
        merged = self.merge(torch.cat([x, self.up(self.down(x))], 1))
        return self.head(F.adaptive_avg_pool2d(merged.tanh(), 1).flatten(1))


def images(device, channels, batch=4, channels_last=True):
    x = torch.randn(batch, channels, 6, 8, device=device)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def prepared(model, device, channels_last=True, **options):
    """The compiled model, and a copy of it in float64."""
    for each in model.parameters():
        nn.init.normal_(each, std=0.3 if each.dim() > 1 else 1)
    reference = copy.deepcopy(model).double()
    model.to(device, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    return torch.compile(model, backend=backend.compile_graph, **options), reference


def step(model, x):
    """The result, the gradients and the buffers."""
    x = x.detach().requires_grad_()
    y = model(x)
    seed = torch.sin(torch.arange(y.numel())).reshape(y.shape).to(y)
    wanted = [x, *(each for each in model.parameters() if each.requires_grad)]
    return [each.detach().cpu().clone() for each in (y, *torch.autograd.grad(y, wanted, seed), *model.buffers())]


def agree(found, expected, tolerance=1e-4):
    for ours, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=tolerance * exact.abs().max().item())


def operators_in(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return [event.name for event in profile.events()]


def test_it_is_found_by_name():
    (point,) = entry_points(group="torch_dynamo_backends", name="ckiree")
    assert point.load() is backend.compile_graph and "ckiree" in torch.compiler.list_backends()


def test_training(device):
    model, reference = prepared(Residual(), device)
    for x in (images(device, 11), images(device, 11)):  # The second step starts from the first's running statistics.
        agree(found := step(model, x), step(reference, x.cpu().double()))
    assert all(map(torch.equal, found[:6], step(model, x)))
    names = operators_in(step, model, x)
    assert sum(name.startswith("ckiree::region") for name in names) == 2
    assert not any("convolution" in name for name in names) and not ckt.report().left


def test_inductor_knows_a_region_before_it_meets_one():
    """Else it prints all that the region's operands depend on, once for each path."""
    from torch._inductor.lowering import lowerings

    assert backend.regions.region_operator(77) in lowerings


def test_an_input_may_be_named_as_strided():
    graph = torch.fx.Graph()
    graph.output(graph.placeholder("as_strided"))
    backend.take_over(graph)
    assert [node.op for node in graph.nodes] == ["placeholder", "output"]


def test_variance_beside_a_large_mean(device):
    model, reference = prepared(Residual(), device)
    for each in (model, reference):
        with torch.no_grad():
            each.first.weight.zero_()[:, :, 1, 1].copy_(torch.eye(11))
        each.norm.running_var.zero_()
    x = images(device, 11) + 1000
    step(model, x), step(reference, x.cpu().double())
    agree([model.norm.running_var.cpu()], [reference.norm.running_var], 1e-5)


def test_inference_on_an_unaligned_input(device):
    model, reference = prepared(Residual().eval(), device)
    x = torch.randn(4 * 6 * 8 * 11 + 1, device=device)[1:].view(4, 6, 8, 11).permute(0, 3, 1, 2)
    with torch.no_grad():
        agree([model(x).cpu()], [reference(x.cpu().double())])


def test_slices_and_broadcasts(device):
    def gated(x, w):
        y = F.conv2d(x, w)
        return y[:, :2, 1::2] * y[:, 2:, :3].sigmoid() + y[:, 3:, :1]

    x, w = images(device, 3), torch.randn(4, 3, 1, 1, device=device)
    found = torch.compile(gated, backend=backend.compile_graph)(x, w)
    agree([found.cpu()], [gated(x.cpu().double(), w.cpu().double())])
    assert not ckt.report().left


def test_a_unit_that_fails_is_left_and_reported(monkeypatch):
    def refuse(text, space):
        raise CompileError("no room")

    monkeypatch.setattr(backend.rewriting.queue, "start", lambda *arguments: None)
    monkeypatch.setattr(backend.rewriting, "_kernel", refuse)
    model, reference = prepared(nn.Conv2d(3, 4, 1, bias=False), "cpu")
    with torch.no_grad():
        agree([model(x := images("cpu", 3))], [reference(x.double())])
    assert [call.reason for call in ckt.report().left] == ["no room"]


def test_a_short_batch_leaves_the_static_graph_in_use(device):
    model, reference = prepared(nn.Conv2d(3, 4, 1, bias=False).requires_grad_(False), device)
    for batch in (4, 3, 2):
        agree([model(x := images(device, 3, batch)).cpu()], [reference(x.cpu().double())])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert "ckiree::laid_out_convolution" in operators_in(model, images(device, 3, 5))
        assert "ckiree::region_1" in operators_in(model, images(device, 3, 4))


@thorough
@pytest.mark.parametrize("kind, channels_last", [(Mobile, True), (Skip, False)])
def test_other_layers(kind, channels_last, device):
    model, reference = prepared(kind(), device, channels_last)
    x = images(device, 16, channels_last=channels_last)
    agree(step(model, x), step(reference, x.cpu().double()))
    assert not ckt.report().left


@thorough
@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU, nn.Identity])
def test_one_pass_serves_excitation_and_batch_norm(activation, device, monkeypatch):
    monkeypatch.setattr(backend.factoring, "SMALL", 100)
    terms, pixel_sum = [], backend.factoring._pixel_sum
    monkeypatch.setattr(backend.factoring, "_pixel_sum", lambda *each: terms.append(each) or pixel_sum(*each))
    layers = Mobile()
    layers.wide[2] = activation()
    model, reference = prepared(layers, device)
    agree(step(model, x := images(device, 16)), step(reference, x.cpu().double()))
    assert len(terms) == 4 and not ckt.report().left


@pytest.mark.parametrize("is_linear", [True, False])
def test_a_late_factor_leaves_a_sum_only_if_that_is_linear_in_it(is_linear, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    def sums(x, y):
        late = (x * y).sum((2, 3), keepdim=True).sigmoid().expand(x.shape)
        return (torch.where(y < 0, torch.full((), 0.0), x + late) * (y if is_linear else late)).sum((0, 2, 3))

    x, y = torch.randn(2, 3, 4, 5, 6)
    module = make_fx(sums, tracing_mode="fake")(x, y)
    monkeypatch.setattr(backend.factoring, "SMALL", 100)
    monkeypatch.setattr(backend.inductor, "fake_mode", lambda: next(iter(module.graph.nodes)).meta["val"].fake_mode)
    backend.factoring.factor_sums(module.graph)
    module.recompile()
    agree([module(x, y)], [sums(x.double(), y.double())], 1e-6)
    last = module.graph.output_node().args[0]
    assert last.args[0].meta["val"].shape == ((3, 4, 1, 1) if is_linear else x.shape)


@thorough
@pytest.mark.parametrize("kind", [Residual, Inverted, Next])
def test_autocast_is_as_accurate_as_eager(kind, device):
    model, reference = prepared(kind(32), device)
    eager, x = copy.deepcopy(reference).to(device, torch.float32), images(device, 32, 16)
    with torch.autocast(device, torch.bfloat16):
        ours, stock = step(model, x), step(eager, x)
    for mine, theirs, exact in zip(ours, stock, step(reference, x.cpu().double()), strict=True):
        assert (
            mine.dtype == theirs.dtype
            and mine.double().dist(exact.double()) <= 1.5 * theirs.double().dist(exact.double()) + 1e-6
        )
    assert not ckt.report().left


def test_a_linear_layer_on_an_image_is_one_kernel_with_its_gelu(device):
    model, reference = prepared(nn.Sequential(nn.Linear(16, 24), nn.GELU()).bfloat16().requires_grad_(False), device)
    x = torch.randn(2, 5, 6, 16, device=device).bfloat16()
    agree([(found := model(x)).cpu()], [reference(x.cpu().double())], 2**-7)
    names = operators_in(model, x)
    assert found.is_contiguous() and "ckiree::region_1" in names and not any("mm" in name for name in names)


def test_the_rough_error_function_is_close(device):
    def activated(x, w):
        return F.gelu(F.conv2d(x, w))

    x = torch.linspace(-9, 9, 8 * 512, device=device).half().view(1, 512, 1, 8).movedim(-1, 1)
    x[0, :, -1, 0] = torch.tensor([6e4, -6e4, 1e-4, -1e-4, 0, 30, -30, 300])
    w = torch.eye(8, device=device).half().view(8, 8, 1, 1)
    found = torch.compile(activated, backend=backend.compile_graph)(x, w)
    torch.testing.assert_close(found.cpu().double(), F.gelu(x.cpu().double()), rtol=2**-10, atol=2e-5)
    assert not ckt.report().left


@pytest.mark.gpu
def test_a_depthwise_layer_saves_no_normalised_input():
    model, _ = prepared(Inverted(8).layers[:4], "cuda")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        y = model(images("cuda", 8))
    assert saved.count(y.shape) == 1


@thorough
def test_frozen_layers_and_a_cumulative_average(device):
    stack = nn.Sequential(Residual(), Residual())
    stack[0].eval().first.requires_grad_(False)
    stack[1].norm.momentum = None
    model, reference = prepared(stack, device)
    for x in (images(device, 11), images(device, 11)):
        agree(step(model, x), step(reference, x.cpu().double()))


@thorough
def test_one_norm_used_twice(device):
    model, reference = prepared(nn.Sequential(*[Residual()] * 2), device)
    agree(step(model, x := images(device, 11)), step(reference, x.cpu().double()))


@thorough
def test_run_time_sizes(device):
    model, reference = prepared(Residual(), device, channels_last=False, dynamic=True)
    for batch in (3, 5):
        agree(step(model, x := images(device, 11, batch, False)), step(reference, x.cpu().double()))


@thorough
def test_distributed_data_parallel(device):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        inner = nn.Sequential(Residual(176), Residual(176))  # Each fills a bucket, and so gets a graph.
        _, reference = prepared(inner, device)
        parallel = nn.parallel.DistributedDataParallel(inner, bucket_cap_mb=1)
        x = images(device, 176, 2)
        for model, given in (
            (torch.compile(parallel, backend=backend.compile_graph), x),
            (reference, x.cpu().double()),
        ):
            model(given).square().sum().backward()
        agree([each.grad.cpu() for each in inner.parameters()], [each.grad for each in reference.parameters()])
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_cuda_graphs():
    model, reference = prepared(Residual(), "cuda", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        agree(step(model, x := images("cuda", 11)), step(reference, x.cpu().double()))
    assert not any(name.startswith("ckiree::") for name in operators_in(step, model, x))


MARGINS = {
    "causal": (lambda x, w: F.conv1d(x, w, padding=3, groups=4)[..., :9], (4, 1, 4), 2),
    "padded": (lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, padding=1), (5, 4, 4), 2),
    "both, with a stride": (lambda x, w: F.conv1d(F.pad(x, (4, 3)), w, stride=2)[..., 1:-1], (5, 4, 3), 2),
    "same": (lambda x, w: F.conv1d(x, w, padding="same"), (5, 4, 2), 2),
    "cut into the input": (lambda x, w: F.conv1d(x, w, padding=1)[..., :4], (5, 4, 3), 0),
    "cut channels": (lambda x, w: F.conv1d(x, w, padding=1)[:, :4], (5, 4, 3), 0),
    "padded with ones": (lambda x, w: F.conv1d(F.pad(x, (1, 0), value=1), w), (5, 4, 3), 0),
    "padding read elsewhere": (lambda x, w: F.conv1d(x := F.pad(x, (2, 0)), w) * x[:, :1, 2:], (5, 4, 3), 1),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", MARGINS)
def test_margins_become_padding(kind, monkeypatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, shape, absorbed = MARGINS[kind]

    def both_passes(x, w):
        return (y := layer(x, w).sin()), *torch.autograd.grad(y, (x, w), y)

    x, w = torch.randn(2, 4, 9, requires_grad=True), torch.randn(shape, requires_grad=True)
    module = make_fx(both_passes, backend.inductor.inductor().decompositions())(x, w)
    backend.margins.absorb_margins(module.graph)
    module.recompile()
    assert module.code.count("ckiree.uneven_") == absorbed
    monkeypatch.setattr(backend.convolutions.conv_plans, "_launchers", lambda *_: {})  # PyTorch's need no compiling.
    agree(module(x.detach(), w.detach()), both_passes(x.double(), w.double()))


def test_a_padded_input_that_is_overwritten_stays_a_copy():
    from torch.fx.experimental.proxy_tensor import make_fx

    def streaming(state, w):
        return F.conv1d(F.pad(state[:1], (2, 0)), w), state.copy_(state + 1)

    module = make_fx(streaming)(torch.randn(2, 4, 9), torch.randn(5, 4, 3))
    backend.margins.absorb_margins(module.graph)
    assert "uneven" not in str(module.graph)


class Causal(nn.Module):
    """Mamba's layer, beside one that TensorFlow would pad."""

    def __init__(self):
        super().__init__()
        self.short, self.strided = nn.Conv1d(16, 16, 4, padding=3, groups=16), nn.Conv1d(16, 8, 3, 2)

    def forward(self, x):
        return F.silu(self.short(x)[..., : x.shape[-1]]).sum(1, True)[..., ::2] + self.strided(F.pad(x, (0, 1)))


@thorough
@pytest.mark.parametrize("channels_last", [False, True])
def test_causal_and_same_layers(channels_last, device):
    model, reference = prepared(Causal(), device, channels_last=False)
    x = torch.randn(3, 24, 16, device=device).mT
    agree(step(model, x := x if channels_last else x.contiguous()), step(reference, x.cpu().double()))
    assert not ckt.report().left and not any("uneven" in name for name in operators_in(step, model, x))


class Mixer(nn.Module):
    """The causal layer's gradient comes from one of Inductor's kernels."""

    def __init__(self):
        super().__init__()
        self.short = nn.Conv1d(16, 16, 4, padding=3, groups=16)

    def forward(self, x):
        return F.silu(self.short(x)[..., : x.shape[-1]]).cumsum(2)


@thorough
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_causal_layer_saves_no_result(channels_last, device, monkeypatch):
    on_a_gpu, modules, compiled = backend.saving.find_target("sm_90a"), [], backend.rewriting._compiled
    monkeypatch.setattr(backend.saving, "find_target", lambda _: on_a_gpu)
    monkeypatch.setattr("torch._inductor.decomposition.is_gpu", lambda _: True)
    monkeypatch.setattr(backend.rewriting, "_compiled", lambda *given: modules.append(given[0]) or compiled(*given))
    model, reference = prepared(Mixer(), device, channels_last=False)
    x = torch.randn(3, 24, 16, device=device).mT
    agree(step(model, x := x if channels_last else x.contiguous()), step(reference, x.cpu().double()))
    assert [[len(unit.outputs) for unit in each] for each in modules] == [[1], [3]]
