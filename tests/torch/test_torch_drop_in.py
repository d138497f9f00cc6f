"""`enable` and `convert` with the rest of PyTorch. Nearly all layers are one problem, whose kernels compile once."""

import copy
import io
import pickle

import pytest

import ckiree as ck
from ckiree.background import queue
from ckiree.runtime.spaces import Host

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
nn, F, func, forward_ad = torch.nn, torch.nn.functional, torch.func, torch.autograd.forward_ad
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode

WINDOW = {"padding": 1, "groups": 2}


def layer(kind=nn.Conv2d, **options):
    return kind(4, 4, 3, **WINDOW, **options)


def images(device="cpu"):
    return torch.randn(4, 4, 5, 5).to(device)


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding="same", groups=2)


class Doubled(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


def there_and_back(x, w):
    return F.conv_transpose2d(torch.conv2d(input=x, weight=w, **WINDOW), w, **WINDOW)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 2, 3, 3) / 4)

    def forward(self, x):
        return there_and_back(x, self.w).tanh()


def network():
    normed = nn.utils.parametrizations.weight_norm(layer())
    transposed = layer(nn.ConvTranspose2d, bias=False)
    return nn.Sequential(layer(), nn.Tanh(), layer(Standardized), layer(Doubled), normed, transposed, Functional())


def results(model, x, run=None):
    x = x.detach().requires_grad_()
    y = (run or model)(x)
    return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]


def assert_close(found, expected, tolerance=1e-4):
    for ours, exact in zip(found, expected, strict=True):
        limit = tolerance * exact.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), exact.cpu().double(), rtol=0, atol=limit)


def exact_results(model, x):
    return results(copy.deepcopy(model).cpu().double(), x.cpu().double())


def on_pytorchs_kernels(job):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        job()
    return any(event.name == "aten::_convolution" for event in profile.events())


def assert_all_served():
    report = ckt.report()
    assert not report.left and {"output", "input gradient", "weight gradient"} <= {
        name for call in report.served for name in call.results
    }


def test_subclasses_parametrised_transposed_and_functional_layers(on_ours, device):
    model, x = network().to(device), images(device)
    expected, model = exact_results(model, x), on_ours(model)
    assert_close(results(model, x), expected)
    assert not on_pytorchs_kernels(lambda: model(x))
    assert_all_served()


def test_disable_gives_the_operators_back():
    model, x = layer(), images()
    for _ in range(2):
        ckt.enable(), ckt.enable()
        assert not on_pytorchs_kernels(lambda: model(x))
        ckt.disable(), ckt.disable()
        assert on_pytorchs_kernels(lambda: model(x))


def test_a_lazy_layer(on_ours):
    model, x = on_ours(nn.LazyConv2d(4, 3, **WINDOW)), images()
    assert not on_pytorchs_kernels(lambda: (model(x), model(x)))
    found = model(x)
    ckt.disable()
    assert_close([found], [F.conv2d(x.double(), model.weight.double(), model.bias.double(), **WINDOW)])


def test_a_copy_of_a_converted_model_is_converted():
    model, x = ckt.convert(nn.Sequential(layer(Standardized), Functional())), images()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(x).equal(model(x)) and not on_pytorchs_kernels(lambda: twin(x))


def test_operands_at_any_address_and_stride(on_ours, device):
    model = layer().to(device)
    odd = torch.randn(401, device=device)[1:].view(4, 4, 5, 5)
    inputs = [odd, odd.clone(), odd, odd.mT, odd[:1].expand_as(odd)]
    expected, model = [exact_results(model, x) for x in inputs], on_ours(model)
    for x, exact in zip(inputs, expected):
        assert_close(results(model, x), exact)
    assert_all_served()


def per_sample_gradients(model, x):
    def loss(weights, image):
        return func.functional_call(model, weights, image[None]).square().sum()

    return list(func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values())


def forward_mode(model, x):
    with forward_ad.dual_level():
        return [*forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))), *func.vmap(model)(x[None])]


def second_derivatives(model, x):
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()))


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return [torch.tensor(counter.get_total_flops())]


def fx(model, x):
    return results(model, x, torch.fx.symbolic_trace(model))


def exported(model, x):
    programs = [torch.export.export(model, (x,), strict=is_strict) for is_strict in (False, True)]
    assert all("ckiree" not in each.graph_module.code for each in programs)
    return [each.module()(x) for each in programs]


def traced(model, x):
    return [torch.jit.trace(model, x)(x)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("job", [per_sample_gradients, forward_mode, second_derivatives, flops, fx, exported, traced])
def test_transforms_and_tracers(job, on_ours, device):
    model, x = nn.Sequential(layer(), Functional()).to(device), images(device)
    expected = job(copy.deepcopy(model).cpu().double(), x.cpu().double())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(job(on_ours(model), x), expected)
    assert on_ours is ckt.convert or job is traced or not ckt.report().left


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_give_the_same_bits(is_reentrant, on_ours, device):
    model, x = on_ours(network().to(device)), images(device).requires_grad_()
    checkpoint(model, x, use_reentrant=is_reentrant).square().sum().backward()
    assert all(each.grad.equal(plain) for each, plain in zip([x, *model.parameters()], results(model, x)[1:]))
    assert_all_served()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, on_ours):
    onnx = pytest.importorskip("onnx")
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    model, x = nn.Sequential(layer(), layer(Standardized)).eval(), images()
    expected = model(x)
    program = torch.onnx.export(on_ours(model), (x,), None if dynamo else (file := io.BytesIO()), dynamo=dynamo)
    proto = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    assert_close([torch.from_numpy(evaluator(proto).run(None, {proto.graph.input[0].name: x.numpy()})[0])], [expected])


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_makes_one_graph_on_our_kernels(dynamic, on_ours, device):
    torch.compiler.reset()
    model, x = network().to(device), images(device)
    expected = exact_results(model, x)
    compiled = torch.compile(on_ours(model), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_close(results(compiled, x), expected)
    assert_all_served()


@pytest.mark.parametrize("way", ["enable", "convert", "functions"])
def test_a_compiled_graph_starts_all_its_kernels_before_it_waits_for_one(way, monkeypatch):
    class Waited(Exception):
        pass

    def wait(*_):
        raise Waited

    started = set()
    monkeypatch.setattr(queue, "start", lambda problem, space: started.add(problem))
    monkeypatch.setattr(queue, "kernel", wait)
    torch.compiler.reset()
    first, second = nn.Conv1d(7, 3, 2, bias=False), nn.Conv1d(3, 9, 4)
    model = nn.Sequential(first, second)
    if way == "functions":
        model.forward = lambda x: ckt.conv1d(ckt.conv1d(x, first.weight), second.weight, second.bias)
    else:
        ckt.enable() if way == "enable" else ckt.convert(model)
    with pytest.raises(Waited):
        torch.compile(model, backend="aot_eager")(torch.ones(1, 7, 11))
    wide = [each.direction for each in started if isinstance(each, ck.Conv) and each.sizes()["k"] == 9]
    assert sorted(wide) == ["bwd_data", "bwd_weight", "fwd"]


def test_what_we_cannot_serve_goes_to_pytorch_and_is_reported(on_ours, monkeypatch):
    def unknown(self):
        raise ck.DeviceError("it is sm_75, and the oldest target is sm_80")

    class Calls(nn.Module):
        def forward(self, x, w):
            return F.conv1d(x, w)

    monkeypatch.setattr(Host, "target", unknown)
    pairs = [(torch.ones(2, 0, 5), torch.ones(3, 0, 2)), (torch.ones(2, 1, 5), torch.ones(3, 1, 2))]
    pairs += [tuple(each.to(dtype) for each in pairs[1]) for dtype in (torch.int64, torch.complex64)]
    expected, model = [F.conv1d(*pair) for pair in pairs], on_ours(Calls())
    torch.testing.assert_close([model(*pair) for pair in pairs], expected)
    report = ckt.report()
    assert not report.served and all(word in str(report) for word in ("empty", "sm_75", "int64", "[3, 1, 2]"))


def test_output_padding_that_no_input_reaches(on_ours):
    model, x = nn.ConvTranspose1d(2, 2, 2, dilation=3, output_padding=2), torch.randn(1, 2, 1)
    expected = exact_results(model, x)
    assert_close(results(on_ours(model), x), expected)
    assert "output padding" in str(ckt.report())


def test_one_gradient_may_be_left_and_the_other_served(on_ours, monkeypatch):
    monkeypatch.setattr(
        "ckiree.torch.routing.why_slower", lambda problem, *_: problem.direction == "bwd_data" and "why"
    )
    model, x = layer(), images()
    expected = exact_results(model, x)
    assert_close(results(on_ours(model), x), expected)
    assert [(call.results, call.reason) for call in ckt.report().left] == [(("input gradient",), "why")]


@pytest.mark.parametrize("x", [torch.ones(4, 3, 5, 5), torch.ones(4, 4, 5, 5).double(), torch.ones(4, 4, 0, 5)])
def test_mistakes_get_pytorchs_own_errors(x, on_ours):
    with pytest.raises(RuntimeError) as stock:
        layer(bias=False)(x)
    with pytest.raises(RuntimeError) as ours:
        on_ours(layer(bias=False))(x)
    assert str(ours.value) == str(stock.value)


@pytest.mark.gpu
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_inductor_with_autocast(memory_format, on_ours):
    torch.compiler.reset()
    layers = [nn.Conv2d(64, 128, 1), nn.Conv2d(128, 128, 3, padding=1, groups=128), nn.ConvTranspose2d(128, 128, 3)]
    model, x = nn.Sequential(layers[0], nn.Tanh(), *layers[1:]), torch.randn(8, 64, 28, 28)
    expected, compiled = exact_results(model, x), torch.compile(on_ours(model.to("cuda", memory_format=memory_format)))
    with torch.autocast("cuda", torch.bfloat16):
        found = results(compiled, x.to("cuda", memory_format=memory_format), lambda x: compiled(x).float())
    assert_close(found, expected, 3e-2)
    assert ckt.report().served
