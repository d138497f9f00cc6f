import numpy as np
import pytest

from ckiree.dialects.dtypes import BF16, E4M3, F16, F32, I8
from ckiree.lowering.rewrites.detour import copy_of
from ckiree.lowering.schedules import copy
from ckiree.lowering.spec.expressions import Apply, Load, Operand, Poly, both, converted, digits, in_range
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import TARGETS
from tests.tools.emulation import emulate

pytestmark = pytest.mark.parametrize("target", ["sm_90a", "gfx942"])


def numbers(dtype, *shape):
    return np.random.default_rng(shape).integers(1, 16, shape).astype(dtype.name)


def check(sizes, source, inputs, expected, dtype, target):
    (plan,) = copy.candidates(copy_of(source, sizes, Load("to", dtype, row_major(sizes))), TARGETS[target])
    (dispatch,) = plan.dispatches
    result = np.full(tuple(sizes.values()), -100, dtype.name)
    emulate(dispatch.body, inputs, {"to": result}, target=target, blocks=dispatch.blocks, threads=dispatch.threads)
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32).reshape(result.shape))
    return plan.schedules


@pytest.mark.parametrize("channels, padded", [(3, 8), (3, 4), (20, 24), (104, 104), (128, 128)])
@pytest.mark.parametrize("side", [7, 14, 8])
def test_channels_first_to_padded_channels_last(side, channels, padded, target):
    x = numbers(F16, 2, channels, side, side)
    load = Load("x", F16, row_major({"n": 2, "c": channels, "h": side, "w": side}))
    guard = in_range(Poly.of("c"), channels) if padded > channels else None
    expected = np.pad(x.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, padded - channels)])
    check({"n": 2, "h": side, "w": side, "c": padded}, Operand(load, guard), {"x": x}, expected, F16, target)


def test_two_copies_share_a_launch(target):
    inputs, plans = {"x": numbers(F16, 40, 200), "w": numbers(F16, 24, 9)}, []
    for name, (rows, columns) in ((name, each.shape) for name, each in inputs.items()):
        source, sizes = Load(name, F16, row_major({"r": rows, "c": columns})), {"c": columns, "r": rows}
        spec = copy_of(Operand(source), sizes, Load(f"{name}_to", F16, row_major(sizes)))
        plans += copy.candidates(spec, TARGETS[target])
    (dispatch,) = (both := copy.side_by_side(*plans)).dispatches
    results = {f"{name}_to": np.full(each.T.shape, np.nan, each.dtype) for name, each in inputs.items()}
    emulate(dispatch.body, inputs, results, target=target, blocks=dispatch.blocks, threads=dispatch.threads)
    for name, each in inputs.items():
        np.testing.assert_array_equal(results[f"{name}_to"], each.T)
    assert both.microseconds < sum(each.microseconds for each in plans)


@pytest.mark.parametrize("source, dtype", [(F32, BF16), (F16, F32), (I8, I8), (BF16, E4M3)], ids=str)
@pytest.mark.parametrize("order", ["pc", "cp"])
def test_conversion_with_whole_vectors(order, source, dtype, target):
    sizes = {"p": 80, "c": 48}
    stored = {name: sizes[name] for name in order}
    x = numbers(source, *stored.values())
    value = converted(Load("x", source, row_major(stored)), dtype)
    (schedule,) = check(sizes, Operand(value), {"x": x}, np.einsum(f"{order}->pc", x.astype(np.float32)), dtype, target)
    assert schedule.store_vector * dtype.bytes == 16
    assert schedule.load_vector * source.bytes >= 8


@pytest.mark.parametrize("channels", [3, 12, 13])
def test_padding_of_each_group(channels, target):
    x, padded = numbers(F16, 37, 3, channels), -(-channels // 8) * 8
    source = Operand(Load("x", F16, row_major({"p": 37, "g": 3, "c": channels})), in_range(Poly.of("c"), channels))
    expected = np.pad(x, [(0, 0), (0, 0), (0, padded - channels)])
    check({"p": 37, "g": 3, "c": padded}, source, {"x": x}, expected, F16, target)


@pytest.mark.parametrize("order", ["hwc", "chw"])
@pytest.mark.parametrize("padding", [2, 3])
def test_space_to_depth(order, padding, target):
    image = numbers(F16, 10, 14, 3)
    stored = {name: image.shape["hwc".index(name)] for name in order}
    h, w = (Poly.of(name) * 2 + Poly.of(phase) - padding for name, phase in (("y", "py"), ("x", "px")))
    guard = both(both(in_range(h, 10), in_range(w, 14)), in_range(Poly.of("c"), 3))
    source = Operand(Load("x", F16, row_major(stored)).rewrite({"h": h, "w": w}), guard)
    padded = np.pad(image, [(padding, 6 - padding)] * 2 + [(0, 1)])
    expected = padded.reshape(8, 2, 10, 2, 4).transpose(0, 2, 1, 3, 4)
    inputs = {"x": np.einsum(f"hwc->{order}", image).copy()}
    check({"y": 8, "x": 10, "py": 2, "px": 2, "c": 4}, source, inputs, expected, F16, target)


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("pixels", [1, 49, 196, 64])
def test_channels_last_to_first_with_an_epilogue(pixels, channels, target):
    sums, bias = numbers(F32, 3, pixels, channels), numbers(F32, channels)
    terms = Load("sums", F32, row_major({"n": 3, "p": pixels, "k": channels})), Load("bias", F32, Poly.of("k"))
    source = Operand(converted(Apply("arith.addf", F32, terms), F16))
    expected = (sums + bias).transpose(0, 2, 1)
    check({"n": 3, "k": channels, "p": pixels}, source, {"sums": sums, "bias": bias}, expected, F16, target)


def test_source_with_flattened_indices(target):
    x = numbers(F16, 6, 4, 16)
    load = Load("x", F16, row_major({"b": 6, "a": 4, "c": 16})).rewrite(digits("i", {"a": 4, "b": 6}))
    check({"i": 24, "c": 16}, Operand(load), {"x": x}, x.transpose(1, 0, 2), F16, target)


@pytest.mark.parametrize("size", [1, 1_200_008])
def test_sizes(size, target):
    x = numbers(F32, size)
    check({"i": size}, Operand(Load("x", F32, Poly.of("i"))), {"x": x}, x, F32, target)
