"""ONNX models, beside ONNX's reference evaluator."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import ckiree as ck
from ckiree.tools.cli import cli

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
RANDOM = np.random.default_rng(0)


def model_from(text, opset=20, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture
def check(agree):
    def run(model, kernel=None, **inputs):
        kernel = kernel or ck.compile(model)
        agree(kernel(**inputs), reference.ReferenceEvaluator(model).run(None, inputs))
        return kernel

    return run


def layer():
    text = "(float[n, 40] x) => (float[n, 36] y) { product = MatMul(x, w) sum = Add(product, b) y = Relu(sum) }"
    return model_from(text, 11, w=normal(40, 36), b=normal(36))


def test_a_file_with_external_weights_and_a_named_size(check, tmp_path):
    onnx.save(model := layer(), tmp_path / "whole.onnx")
    onnx.save(onnx.load(tmp_path / "whole.onnx"), tmp_path / "m.onnx", save_as_external_data=True)
    kernel = ck.compile(tmp_path / "m.onnx")
    for rows in (1, 70):
        check(model, kernel, x=normal(rows, 40))
    assert len(kernel.manifest.direct.launches) == 1


def test_the_command_line(tmp_path, monkeypatch, agree):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := layer(), "m.onnx")
    np.save("x.npy", x := normal(3, 40))
    commands = (
        "compile m.onnx --size n=3 --target cpu -o m.vmfb",
        "run m.vmfb --input x.npy --output y.npy",
        "describe m.onnx --size n=3 --target cpu --json",
    )
    results = [CliRunner().invoke(cli, each, catch_exceptions=False) for each in commands]
    assert [each.exit_code for each in results] == [0] * 3
    assert json.loads(results[-1].stdout)["inputs"][0]["shape"] == [3, 40]
    agree(np.load("y.npy"), reference.ReferenceEvaluator(model).run(None, {"x": x}))


def test_ops_that_iree_would_get_wrong(check):
    text = """(float[1, 4, 6, 6] x, float[1, 3, 4, 2] grid) => (shuffled, zeros, nearest, back, wrapped, cut, up) {
        shuffled = DepthToSpace<blocksize = 2, mode = "CRD">(x)
        zeros = GridSample(x, grid)
        nearest = GridSample<mode = "nearest", padding_mode = "border">(x, grid)
        back = Slice(x, start, end, axis, step)
        wrapped = Pad<mode = "wrap">(x, around)
        cut = Pad(x, inward)
        up = ConvTranspose<group = 4, strides = [2, 2]>(x, w, b)
    }"""
    slicing = {"start": [9], "end": [0], "axis": [3], "step": [-2]}
    padding = {"around": [0, 0, 1, 0, 0, 0, 2, 3], "inward": [0, 0, 0, 1, 0, 0, 0, 0]}
    model = model_from(text, **slicing, **padding, w=normal(4, 1, 2, 2), b=np.zeros(4, np.float32))
    check(model, x=normal(1, 4, 6, 6), grid=normal(1, 3, 4, 2))


def test_a_last_window_counts_padding_and_nothing_beyond(agree):
    pool = "AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>"
    kernel = ck.compile(model_from(f"(float[1, 1, 4] x) => (y) {{ y = {pool}(x) }}"))
    agree(kernel(np.float32([[[1, 2, 4, 8]]])), np.array([[[3 / 3, 14 / 3, 8 / 2]]]))


def test_normalising_zeros_and_large_halves():
    text = """(float[2, 2] x, float16[1, 1, 1, 2] z) => (unit, local) {
        unit = LpNormalization(x)
        local = LRN<size = 1, alpha = 1.0, beta = 0.5, bias = 0.0>(z)
    }"""
    unit, local = ck.compile(model_from(text))(np.float32([[0, 0], [3, -4]]), np.float16([[[[3000, -2]]]]))
    np.testing.assert_allclose(unit, [[0, 0], [0.6, -0.8]], rtol=1e-6)
    np.testing.assert_allclose(local, [[[[1, -1]]]], rtol=1e-3)


def test_a_signed_shift_is_refused():
    with pytest.raises(ck.CompileError, match="BitShift.*signed"):
        ck.compile(model_from('(int32[2] x) => (y) { y = BitShift<direction = "RIGHT">(x, x) }', 28))


def test_a_run_time_size_of_one_is_expanded(check):
    text = """(float[a, 3] x, float[b, 3] like) => (y) {
        shape = Shape(like)
        is_kept = Equal(shape, kept)
        sizes = Where(is_kept, one, shape)
        y = Expand(x, sizes)
    }"""
    kernel = ck.compile(model := model_from(text, kept=[-1, -1], one=[1, 1]))
    for rows in (1, 4):
        check(model, kernel, x=normal(rows, 3), like=normal(4, 3))


def test_a_length_that_is_read_from_data(check):
    text = """(float[1, 8, 1] x, int64[2] lengths) => (y) {
        length = ReduceMax<keepdims = 0>(lengths)
        times = Range(zero, length, one)
        ramp = Cast<to = 1>(times)
        wave = Mul(x, ramp)
        wide = Conv<pads = [1, 1]>(wave, w)
        y = ConvTranspose<strides = [2], pads = [1, 1]>(wide, v)
    }"""
    kernel = ck.compile(model := model_from(text, zero=0, one=1, w=normal(8, 8, 3), v=normal(8, 8, 4)))
    for lengths in ([1, 1], [3, 21]):
        check(model, kernel, x=normal(1, 8, 1), lengths=np.array(lengths))
    assert [each["schedule"] for each in kernel.manifest.schedules] == ["CpuReduce", "CpuConv", "CpuConv"]


def test_two_lists_of_places_do_not_share_memory(check):
    text = """(float[1, n] x) => (above, below) {
        is_above = Greater(x, zero)
        is_below = Not(is_above)
        above = NonZero(is_above)
        below = NonZero(is_below)
    }"""
    check(model_from(text, zero=np.float32(0)), x=np.float32([[-1, 2, -3, -4, 5, 6, -7, 8]]))


def test_quantised_layers(check):
    text = """(uint8[2, 4, 5, 5] x) => (y) {
        image = QLinearConv<pads = [1, 1, 1, 1]>(x, scale, zero, w, scales, zeros, coarse, zero, b)
        y = QLinearMatMul(image, scale, zero, v, scale, zero, coarse, zero)
    }"""
    w, v, x = (RANDOM.integers(0, 256, shape, np.uint8) for shape in ((8, 4, 3, 3), (5, 6), (2, 4, 5, 5)))
    numbers = {"scale": np.float32(1 / 64), "coarse": np.float32(1 / 4), "zero": np.uint8(130)}
    by_channel = {"scales": np.float32([1 / 64, 1 / 32] * 4), "zeros": np.uint8(range(120, 128))}
    check(model_from(text, w=w, v=v, b=np.int32(range(0, 8000, 1000)), **numbers, **by_channel), x=x)


@pytest.mark.parametrize(
    "body, message",
    [
        ("y = Det(x)  z = Unknown(y)", "Unknown"),
        ('[second] z = Resize<mode = "cubic", antialias = 1>(x, , scales)', r"onnx\.Resize 'second'.*no lowering"),
        ("z = RNN<hidden_size = 2, clip = 1.0>(x, x, x)", "RNN.*lacks clip"),
    ],
)
def test_an_unsupported_op_is_named(body, message):
    model = model_from(f"(float[1, 2, 2] x) => (float[1, 2, 2] z) {{ {body} }}", scales=np.float32([1, 1, 1]))
    with pytest.raises(ck.CompileError, match=message) as caught:
        ck.compile(model)
    assert "\n" not in str(caught.value)


def test_bad_files_and_sizes(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    with pytest.raises(ck.CompileError, match="is not an ONNX model"):
        ck.compile(tmp_path / "bad.onnx")
    with pytest.raises(ck.ArgumentError, match=r"missing\.onnx"):
        ck.compile(tmp_path / "missing.onnx")
    with pytest.raises(ck.ArgumentError, match="has no size 'm'; its inputs have n"):
        ck.compile(layer(), sizes={"m": 1})
    with pytest.raises(ck.ArgumentError, match="the size n is 0"):
        ck.compile(layer(), sizes={"n": 0})
