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


def test_pools_count_padding_and_channels(agree):
    window = "kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1"
    text = f"""(float[1, 1, 4] x, float[1, 2, 2, 2] z) => (padded, bare, whole, most, places) {{
        padded = AveragePool<{window}, count_include_pad = 1>(x)
        bare = AveragePool<{window}>(x)
        whole = AveragePool<kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1,
            count_include_pad = 1>(z)
        most, places = MaxPool<kernel_shape = [2, 2]>(z)
    }}"""
    found = ck.compile(model_from(text, 22))(np.float32([[[1, 2, 4, 8]]]), np.float32(range(8)).reshape(1, 2, 2, 2))
    expected = [3 / 3, 14 / 3, 8 / 2], [3 / 2, 14 / 3, 8], [6 / 9, 22 / 9], [3, 7], [3, 7]
    agree([each.ravel() for each in found], list(map(np.array, expected)))


def test_integers_and_empty_ranges():
    text = """(uint8[3] x, int32[3] i, float[2] zeros, float step) => (ratio, clipped, power, q, scale, zero, none) {
        ratio = Div(x, high)
        clipped = Clip(x, low, high)
        power = Pow(i, exponents)
        q, scale, zero = DynamicQuantizeLinear(zeros)
        none = Range(one, step, one)
    }"""
    model = model_from(text, low=np.uint8(20), high=np.uint8(130), exponents=np.int32([3, 2, 0]), one=np.float32(1))
    found = ck.compile(model)(np.uint8([3, 100, 250]), np.int32([-18, 37, 0]), np.zeros(2, "f"), np.float32(-9))
    assert [each.tolist() for each in found] == [[0, 0, 1], [20, 100, 130], [-5832, 1369, 1], [0, 0], 1, 0, []]


def test_functions_of_special_values():
    text = """(float[49] x, float[49] y) => (power, larger, clipped, inverse) {
        power = Pow(x, y)
        larger = Max(x, y)
        clipped = Clip(x, low, high)
        inverse = Asinh(x)
    }"""
    x, y = (each.ravel() for each in np.meshgrid(*[np.float32([0, -2, 3, 0.5, -1e4, np.inf, np.nan])] * 2))
    found = ck.compile(model_from(text, low=np.float32(0), high=np.float32(1)))(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, [x**y, np.maximum(x, y), x.clip(0, 1), np.arcsinh(x)], rtol=1e-5, atol=1e-30)


def test_bodies_are_mended_too():
    text = """(uint8[2] x, bool flag, uint8[3, 2] rows) => (chosen, looped, scanned) {
        chosen = If(flag) <
            then_branch = yes () => (uint8[2] a) { a = Div(x, by) },
            else_branch = no () => (uint8[2] a) { a = Identity(x) }>
        looped = Loop(twice, , x) <body = again (int64 turn, bool go, uint8[2] old) => (bool on, uint8[2] new) {
            on = Identity(go)
            new = Div(old, by)
        }>
        last, scanned = Scan(x, rows) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
          body = each (uint8[2] s, uint8[2] row) => (t, part) {
            t = Identity(s)
            part = Div(row, by)
        }>
    }"""
    x, rows = np.uint8([250, 100]), np.uint8([[200, 9], [255, 130], [0, 128]])
    found = ck.compile(model_from(text, by=np.uint8(3), twice=2))(x, np.array(True), rows)
    assert [each.tolist() for each in found] == [each.tolist() for each in (x // 3, x // 9, rows[::-1].T // 3)]


def test_normalising_zeros_and_large_halves():
    text = """(float[2, 2] x, float16[1, 1, 1, 2] z) => (unit, local) {
        unit = LpNormalization(x)
        local = LRN<size = 1, alpha = 1.0, beta = 0.5, bias = 0.0>(z)
    }"""
    unit, local = ck.compile(model_from(text))(np.float32([[0, 0], [3, -4]]), np.float16([[[[3000, -2]]]]))
    np.testing.assert_allclose(unit, [[0, 0], [0.6, -0.8]], rtol=1e-6)
    np.testing.assert_allclose(local, [[[[1, -1]]]], rtol=1e-3)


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


@pytest.mark.parametrize("length", [50, "n"])
def test_a_gather_from_one_channel_of_a_convolution(length, check):
    text = f"""(float[1, 8, {length}] x, int64[k] places) => (y) {{
        image = Conv(x, w)
        channel = Slice(image, one, two, one)
        line = Reshape(channel, flat)
        picked = Gather(line, places)
        y = CumSum(picked, zero)
    }}"""
    model = model_from(text, w=normal(2, 8, 1), one=[1], two=[2], flat=[-1], zero=0)
    check(model, x=normal(1, 8, 50), places=RANDOM.integers(50, size=37))


def test_quantised_layers(check):
    text = """(uint8[2, 4, 5, 5] x) => (y) {
        image = QLinearConv<pads = [1, 1, 1, 1]>(x, scale, zero, w, scales, zeros, coarse, zero, b)
        y = QLinearMatMul(image, scale, zero, v, scale, zero, coarse, zero)
    }"""
    w, v, x = (RANDOM.integers(0, 256, shape, np.uint8) for shape in ((8, 4, 3, 3), (5, 6), (2, 4, 5, 5)))
    numbers = {"scale": np.float32(1 / 64), "coarse": np.float32(1 / 4), "zero": np.uint8(130)}
    by_channel = {"scales": np.float32([1 / 64, 1 / 32] * 4), "zeros": np.uint8(range(120, 128))}
    check(model_from(text, w=w, v=v, b=np.int32(range(0, 8000, 1000)), **numbers, **by_channel), x=x)


def test_dynamically_quantised_layers_multiply_bytes(check):
    text = """(float[n, 41] x) => (first, second) {
        q, scale, zero = DynamicQuantizeLinear(x)
        first = MatMulInteger(q, w, zero, zeros)
        second = MatMulInteger(q, v, zero)
    }"""
    w, v, zeros = (RANDOM.integers(-128, 128, shape, np.int8) for shape in ((41, 19), (41, 19), 19))
    kernel = check(model_from(text, w=w, v=v, zeros=zeros), x=normal(37, 41))
    assert [each["schedule"] for each in kernel.manifest.schedules][-3:] == ["Vectors", "CpuGemm", "CpuGemm"]


@pytest.mark.parametrize(
    "body, message",
    [
        ("y = Neg(x)  z = Unknown(y)", "Unknown"),
        (
            "z = Loop(two, , x) <body = b (int64 i, bool go, float[1, 2, 2] s) => (on, t) { on = Not(go) t = Neg(s) }>",
            "Loop.*lacks a condition",
        ),
        ("y = Det(x)  z = Add(x, y)", "Det.*lacks pivoting"),
        ("y = Cast<to = 12>(x)  z = Cast<to = 1>(y)", "Cast.*lacks uint32"),
        ('i = Cast<to = 6>(x)  y = BitShift<direction = "RIGHT">(i, i)  z = Cast<to = 1>(y)', "BitShift.*signed"),
        ('[second] z = Resize<mode = "cubic", antialias = 1>(x, , scales)', r"onnx\.Resize 'second'.*no lowering"),
        ("z = RNN<hidden_size = 2, clip = 1.0>(x, x, x)", "RNN.*lacks clip"),
    ],
)
def test_an_unsupported_op_is_named(body, message):
    model = model_from(f"(float[1, 2, 2] x) => (float[1, 2, 2] z) {{ {body} }}", scales=np.ones(3, "f"), two=2)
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
