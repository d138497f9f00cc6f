"""Programs of `torch.export`, beside PyTorch in float64."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree.importing import model_of
from ckiree.tools.emulators.kernels import emulated
from tests.lowering.drawing import EFFORT
from tests.lowering.running import CUDA, build, forcing, schedule_names

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def exact(model, *inputs):
    return copy.deepcopy(model).double()(*(each.double() if each.is_floating_point() else each for each in inputs))


def compiled(model, *inputs, target="cpu", dynamic=None):
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic and (dynamic,))
    if target == "sm_90a":
        return emulated(model_of(program).whole_text(), None, target)
    return ck.compile(program, target=target)


def unit(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


@pytest.fixture
def residual(module):
    def forward(stem, grouped, last, head, x):
        x = F.max_pool2d(stem(x), 3, 2, 1)
        return head(F.relu(x + last(grouped(x))).mean((2, 3)))

    layers = unit(3, 24, 3), unit(24, 24, 3, groups=2), unit(24, 24, 1, activation=nn.Identity), nn.Linear(24, 10)
    return module(forward, *layers)


def test_a_network_has_no_kernel_but_its_layers(residual, agree):
    kernel = compiled(residual, x := torch.randn(2, 3, 12, 12))
    agree(kernel(x), exact(residual, x))
    assert [each.name.partition("_")[0] for each in kernel.manifest.direct.launches] == [
        *("conv", "elementwise", "conv", "gemm", "reduce", "gemm")
    ]


@pytest.mark.parametrize("target", ["sm_90a", CUDA])
def test_mobile_blocks_in_16_bits(module, agree, target):
    def forward(wide, depthwise, squeeze, excite, narrow, norm, up, down, x):
        y = depthwise(wide(x))
        x = x + narrow(y * excite(F.silu(squeeze(y.mean((2, 3), keepdim=True)))).sigmoid())
        return down(F.gelu(up(norm(x.permute(0, 2, 3, 1)))))

    gated = nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 1), unit(16, 8, 1, activation=nn.Identity)
    layers = unit(8, 16, 1, activation=nn.SiLU), unit(16, 16, 3, groups=16, activation=nn.Hardswish), *gated
    model = module(forward, *layers, nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)).half()
    kernel = compiled(model, x := torch.randn(2, 8, 4, 4).half(), target=target)
    agree(kernel(x), exact(model, x), 5e-3)


def test_a_variance_waits_for_its_mean(module, agree):
    model = module(lambda linear, norm, x: norm(linear(x)), nn.Linear(16, 32), nn.LayerNorm(32)).half()
    text = model_of(torch.export.export(model, (x := torch.randn(64, 16).half(),))).whole_text()
    kernel = build(text, "sm_90a", plan_for=forcing("TiledGemm"))  # It takes all the totals that it is offered.
    agree(kernel(x), exact(model, x), 5e-3)


@pytest.mark.gpu
@pytest.mark.nvidia
def test_a_long_network_runs_on_a_stream_and_in_a_graph(module, agree):
    model = module(lambda layers, x: layers(x), nn.Sequential(*(unit(32, 32, 3) for _ in range(16)))).half()
    kernel = compiled(model, x := torch.randn(4, 32, 28, 28).half(), target="cuda")
    first = kernel(fixed := x.cuda())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(fixed)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, first)
    agree(result, exact(model, x), 1e-2)


@pytest.mark.skipif(not EFFORT, reason="slow")
def test_a_u_net_of_any_size(module, agree):
    def forward(down, middle, up, last, x):
        x = down(x)
        return last(torch.cat([x, up(middle(F.max_pool2d(x, 2)))], 1)).sigmoid()

    model = module(forward, unit(3, 8, 3), unit(8, 16, 1), nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1))
    sizes = {0: torch.export.Dim("n"), **{axis: 2 * torch.export.Dim(f"s{axis}", min=2) for axis in (2, 3)}}
    kernel = compiled(model, torch.randn(2, 3, 8, 12), dynamic=(sizes,))
    for x in (torch.randn(1, 3, 6, 10), torch.randn(3, 3, 14, 4)):
        agree(kernel(x), exact(model, x))


def test_attention_with_a_mask_and_tokens_out_of_range(module, agree):
    def forward(table, norm, mix, tokens, mask):
        q, k, v = mix(norm(table(tokens))).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).contiguous().view(10, 8)
        return y.log_softmax(-1), y.argmax(-1)

    model = module(forward, nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 24))
    tokens, mask = torch.randint(9, (2, 5)), torch.arange(5) < torch.tensor([[3], [5]])
    kernel = compiled(model, tokens, mask)
    agree(kernel(tokens, mask), exact(model, tokens, mask))
    assert kernel.manifest.direct
    tokens[1, 0] = 1 << 40
    assert kernel(tokens, mask)[0].isnan().any(1).tolist() == [False] * 5 + [True] * 5


@pytest.mark.parametrize("target, dtype, error", [("cpu", torch.float32, 1e-6), ("sm_90a", torch.float16, 2e-5)])
def test_gelu_over_its_whole_range(module, target, dtype, error):
    x = torch.cat([torch.linspace(-7, 7, 500), torch.tensor([-6e4, 6e4, torch.inf, torch.nan])]).to(dtype)
    found, right = compiled(module(F.gelu), x, target=target)(x).double(), x.double()
    right *= torch.special.ndtr(right)
    torch.testing.assert_close(found, right, rtol=2 * torch.finfo(dtype).eps, atol=error, equal_nan=True)


def test_unsigned_bytes_and_whole_quotients(module, agree):
    model = module(lambda x: ((x / 41).floor(), x > 100, x.amax(0), x * 2, (x * 0.9).to(torch.uint8)))
    x = torch.arange(256).to(torch.uint8).view(4, 64)
    agree(compiled(model, x)(x), model(x), 1e-7)


def test_updates_at_indices(module, agree):
    model = module(lambda x, at: (x.index_put((at,), x[:3] * 2), x.index_add(0, at.abs(), x[:3])))
    x, at = torch.randn(5, 7), torch.tensor([1, -2, 4])
    kernel = compiled(model, x, at, dynamic=({1: torch.export.Dim("width")}, None))
    agree(kernel(x, at), exact(model, x, at))
    agree(kernel(x, torch.tensor([5, -(1 << 33), 1 << 40])), (x, x), 0)


def test_operators_that_iree_lacks(module, agree):
    def forward(x, grid):
        resized = F.interpolate(x, (4, 7), mode="bilinear", align_corners=True)
        masked = x.roll(2, 3).index_put((x[..., 0] > 0,), x[0, 0, 0, 0])
        return resized, F.pad(masked, (1, -1, -2, 0), value=3), F.grid_sample(x, grid, align_corners=False)

    inputs = torch.randn(1, 2, 5, 5), torch.randn(1, 3, 4, 2)
    agree(compiled(model := module(forward), *inputs)(*inputs), exact(model, *inputs))


def test_a_spread_image_is_a_data_gradient(module, agree):
    model = module(lambda layer, x: layer(x), nn.ConvTranspose2d(8, 20, 4, 2, 1, groups=2))
    kernel = compiled(model, torch.randn(2, 8, 5, 4), dynamic=({3: torch.export.Dim.DYNAMIC},))
    agree(kernel(x := torch.randn(2, 8, 5, 7)), exact(model, x))
    assert schedule_names(kernel) == ["CpuConv"]


def test_an_artifact_runs_under_iree_and_without_the_compiler(residual, agree, python, tmp_path):
    x, path = torch.randn(2, 3, 12, 12), tmp_path / "model.vmfb"
    torch.export.save(torch.export.export(residual, (x,)), tmp_path / "model.pt2")
    ck.compile(tmp_path / "model.pt2").save(path)
    np.save(tmp_path / "x.npy", x)
    flags = ["--device=local-task", "--function=main", "--input=@x.npy", "--output=@stock.npy"]
    runner = Path(sys.executable).with_name("iree-run-module")
    subprocess.run([runner, f"--module={path}", *flags], cwd=tmp_path, check=True)
    python(f"""
        import sys
        sys.modules.update(dict.fromkeys(["iree.compiler", "torch", "onnx"]))
        import ckiree, numpy
        numpy.save("{tmp_path}/ours.npy", ckiree.load("{path}")(numpy.load("{tmp_path}/x.npy")))
    """)
    agree([np.load(tmp_path / f"{name}.npy") for name in ("stock", "ours")], [exact(residual, x)] * 2)


@pytest.mark.parametrize(
    "function, message",
    [(torch.lgamma, r"cannot import aten\.lgamma.*no lowering"), (torch.relu_, r"changes inputs_0 in place")],
)
def test_what_cannot_be_compiled_is_named(module, function, message):
    with pytest.raises(ck.CompileError, match=message) as caught:
        compiled(module(function), torch.ones(3))
    assert "\n" not in str(caught.value)


def test_a_module_must_be_exported():
    with pytest.raises(ck.DTypeError, match=r"torch\.export\.export first"):
        ck.compile(nn.ReLU())
