"""Hand-written loops over groups, modules of several functions, and attributes right and wrong."""

import numpy as np
import pytest

import ckiree as ck
from tests.lowering.handwritten import module_test
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import CUDA, build, schedule_names

TOKENS, EXPERTS, ENDS = "?50x24xf16", "3x24x40xf16", np.int32([20, 20, 47])
TILE = "{ck.tile = {m_per_block = 64, n_per_block = 32}}"


def expert(f, a, b, g, start, end, out, *, accumulate=False):
    """`out` with the product of one group's rows."""
    count = f.op(f"arith.subi {end}, {start} : $", "index")
    operands = f.slice(a, [start, 0], [count, 24], "?x24xf16"), f.slice(b, [g, 0, 0], [1, 24, 40], "24x40xf16")
    old = f.slice(out, [start, 0], [count, 40], "?x40xf32") if accumulate else f.zeros("?x40xf32", count)
    return f.insert(f.named("matmul", operands, old), out, [start, 0], [count, 40])


def ragged(a, b, ends):
    rows = np.arange(len(a))
    return np.einsum("mk,gkn,gm->mn", a, b, (np.r_[0, ends[:-1]][:, None] <= rows) & (rows < ends[:, None]))


@module_test(TOKENS, EXPERTS, "3xi32", "40xf32", inputs={2: ENDS})
def test_a_ragged_loop_with_a_consumer(f, a, b, ends, bias):
    def body(g, out, start):
        return expert(f, a, b, g, start, end := f.index_at(ends, g), out), end

    products = f.loop(3, [f.zeros("?x40xf32", f.dim(a, 0)), f.constant(0)], body)
    return f.binary("addf", products, bias), lambda a, b, ends, bias: ragged(a, b, ends) + bias


@module_test("50x24xf16", EXPERTS, "3xi32", "50x40xf32", inputs={2: ENDS})
def test_a_ragged_loop_that_accumulates(f, a, b, ends, old):
    def body(g, out, start):
        return expert(f, a, b, g, start, end := f.index_at(ends, g), out, accumulate=True), end

    return f.relu(f.loop(3, [old, f.constant(0)], body)), lambda a, b, ends, old: np.maximum(
        ragged(a, b, ends) + old, 0
    )


@module_test(TOKENS, EXPERTS, "4xi64", kernels=["gemm"], inputs={2: np.int64([0, *ENDS])})
def test_a_loop_over_starts_and_ends(f, a, b, bounds):
    def body(g, out):
        following = f.op(f"arith.addi {g}, {f.constant(1)} : $", "index")
        return [expert(f, a, b, g, f.index_at(bounds, g), f.index_at(bounds, following), out)]

    return f.loop(3, [f.zeros("?x40xf32", f.dim(a, 0))], body), lambda a, b, bounds: ragged(a, b, bounds[1:])


def run(text, *types, target="cpu", tile=None):
    """The kernel, its result, and its inputs."""
    kernel, inputs = build(text, target, tile), [sample(each, seed) for seed, each in enumerate(types)]
    return kernel, kernel(*inputs), *inputs


def test_a_recurrence_is_not_run_in_parallel():
    f = Function("4x8x8xf32", "8x8xf32")
    states, w = f.arguments

    def body(g, out):
        previous = f.op(f"arith.subi {f.constant(3)}, {g} : $", "index")
        state = f.matmul(f.slice(out, [previous, 0, 0], [1, 8, 8], "8x8xf32"), w)
        return [f.insert(state, out, [g, 0, 0], [1, 8, 8])]

    _, result, states, w = run(f.text(f.loop(4, [states], body)), "4x8x8xf32", "8x8xf32")
    np.testing.assert_array_equal(result, [states[3] @ w, states[2] @ w, states[2] @ w @ w, states[3] @ w @ w])


def test_ragged_rows_in_a_plane_for_each_group():
    f = Function("50x24xf16", EXPERTS, "3xi32")
    a, b, ends = f.arguments

    def body(g, out, start):
        count = f.op(f"arith.subi {(end := f.index_at(ends, g))}, {start} : $", "index")
        product = f.matmul(
            f.slice(a, [start, 0], [count, 24], "?x24xf16"), f.slice(b, [g, 0, 0], [1, 24, 40], "24x40xf16")
        )
        return f.insert(product, out, [g, start, 0], [1, count, 40]), end

    kernel = build(f.text(f.loop(3, [f.zeros("3x50x40xf32"), f.constant(0)], body)), "cpu")
    a, b = sample("50x24xf16", 0), sample(EXPERTS, 1)
    result = kernel(a, b, ENDS, out=np.full((3, 50, 40), np.nan, np.float32))
    np.testing.assert_array_equal(result.sum(0), ragged(a, b, ENDS))


def product(attributes="", *, name="@main", types=("37x24xf16", "24x40xf16"), consumer=""):
    f = Function(*types)
    result = f.matmul(*f.arguments[:2], attributes)
    return f.text(f.generic("m n -> m n", [result], result, "%r = math.absf %x0 : f32", consumer), name)


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942", CUDA])
@pytest.mark.parametrize("tile, rows", [(None, 64), (ck.Tile(m_per_block=32), 32)])
def test_a_tile_is_followed_unless_another_is_given(tile, rows, target):
    kernel, result, a, b = run(product(TILE), "37x24xf16", "24x40xf16", target=target, tile=tile)
    assert kernel.manifest.schedules[0]["rows"] == rows and set(kernel.manifest.tile_notes.values()) == {"honoured"}
    np.testing.assert_array_equal(result, abs(a @ b))


def test_no_tile_takes_the_same_path_as_the_function():
    text = product(types=("4096x1024xbf16", "1024x4096xbf16"))
    assert schedule_names(build(text, "sm_90a")) == ["HopperGemm"]


CALLER = """
func.func @main(%a: tensor<37x24xf16>, %b: tensor<24x40xf16>) -> tensor<37x40xf32> {
  %one = arith.constant 1.0 : f32
  %first = func.call @layer(%a, %b, %one) : (tensor<37x24xf16>, tensor<24x40xf16>, f32) -> tensor<37x40xf32>
  %second = func.call @layer(%a, %b, %one) : (tensor<37x24xf16>, tensor<24x40xf16>, f32) -> tensor<37x40xf32>
  %sum = arith.addf %first, %second : tensor<37x40xf32>
  return %sum : tensor<37x40xf32>
}
"""
BRANCHES = """
func.func @forward(%a: tensor<8x8xf32>, %twice: i1) -> tensor<8x8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<8x8xf32>
  %once = linalg.matmul ins(%a, %a : tensor<8x8xf32>, tensor<8x8xf32>) outs(%zeros : tensor<8x8xf32>) -> tensor<8x8xf32>
  cf.cond_br %twice, ^again, ^done(%once : tensor<8x8xf32>)
^again:
  %more = linalg.matmul ATTRIBUTES ins(%once, %a : tensor<8x8xf32>, tensor<8x8xf32>) outs(%zeros : tensor<8x8xf32>)
      -> tensor<8x8xf32>
  cf.br ^done(%more : tensor<8x8xf32>)
^done(%result: tensor<8x8xf32>):
  return %result : tensor<8x8xf32>
}
"""


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_a_called_function_with_a_scalar(target):
    layer = product(name="private @layer", types=("37x24xf16", "24x40xf16", "f32"))
    kernel, result, a, b = run(layer + CALLER, "37x24xf16", "24x40xf16", target=target)
    assert kernel.manifest.schedules
    np.testing.assert_array_equal(result, 2 * abs(a @ b))


def test_branches():
    a = sample("8x8xf32", 0)
    result = ck.compile(BRANCHES.replace("ATTRIBUTES", ""))(a, np.array(True))
    np.testing.assert_array_equal(result, a @ a @ a)


def test_run_time_sizes_must_agree():
    kernel = ck.compile(product(types=("?x?xf16", "?x?xf16")))
    with pytest.raises(ck.ArgumentError, match=r"arg1 has shape \[5, 3\]; it must be \[4, 3\]"):
        kernel(sample("2x4xf16", 0), sample("5x3xf16", 0))


@pytest.mark.parametrize(
    "text, words",
    [
        (product("{ck.tile = 3}"), "must be a dictionary"),
        (product("{ck.tile}"), "must be made of integers"),
        (product("{ck.tile = {m_per_block = 1.5}}"), "must be made of integers"),
        (product("{ck.tile = {m_per_block = true}}"), "m_per_block holds True"),
        (product("{ck.tile = {rows = 64}}"), "no field 'rows'"),
        (product("{ck.tile = {pipeline = [1]}}"), "must be one of v1"),
        (product("{ck.tile = {m_per_block = 48, m_per_xdl = 32}}"), "must divide"),
        (product("{ck.split_k = 0}"), "ck.split_k is 0"),
        (product("{ck.typical = [1, -1, 1, 1]}"), "ck.typical"),
        (product('{ck.precision = "fast"}'), "ck.precision"),
        (product('{ck.precision = "\\FF"}'), "ck.precision"),
        (product(consumer=TILE), "linalg.generic has a ck.tile"),
        (product(TILE, types=("37x24xi64", "24x40xi64")).replace("arith.constant 0.0", "arith.constant 1.0")
         .replace("matmul", "matmul indexing_maps = [affine_map<(m, n, k) -> (k)>, affine_map<(m, n, k) -> (k, n)>,"
                  " affine_map<(m, n, k) -> (m, n)>]").replace("37x24xi64", "24xi64"), "no matrix product"),
        (BRANCHES.replace("ATTRIBUTES", TILE), "linalg.matmul has a ck.tile"),
        (product().replace("%arg0: tensor<37x24xf16>", "%arg0: tensor<37x24xf16> {ck.order = 1}"), "ck.order of arg0"),
        (f'module attributes {{ck.problem = "["}} {{ {product()} }}', "ck.problem"),
        (f'module attributes {{ck.problem = "{{\\22kind\\22: \\22conv\\22}}"}} {{ {product()} }}', "ck.problem"),
        (product(name="private @one"), "needs a public function"),
        ("func.func @main(%a: memref<4xf32>) { return }", "has a memref<4xf32>"),
        (product().replace("24x40", "25x40"), "not valid MLIR at line"),
        (product().replace("math.absf", "math.erfc"), "failed to legalize operation 'math.erfc'"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)  # fmt: skip
def test_a_mistake_is_one_line(text, words):
    with pytest.raises(ck.CkireeError, match=words) as raised:
        ck.compile(text)
    assert "\n" not in str(raised.value) and "%" not in str(raised.value)
