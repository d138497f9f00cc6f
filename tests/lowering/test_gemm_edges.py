"""Empty groups, spare rows, hostile indices, odd memory and huge sizes."""

from dataclasses import replace

import numpy as np
import pytest

import ckiree as ck
from ckiree.lowering.schedules.hopper_gemm import plans as hopper_plans
from ckiree.ops.gemm.classes import representative
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import gemm_problem
from tests.lowering.running import CUDA, HOPPER, bare, build, everywhere, filled, run, twice, verify


def ragged(form, m, n, k, sizes, **options):
    """A problem, and operands of ones with its offsets."""
    problem = gemm_problem(form=form, mnk=[(m, n, k)], groups=len(sizes), **{"dtype": "bf16"} | options)
    return problem, [*filled(problem)[:2], np.cumsum(sizes, dtype=np.int32)]


@everywhere
@pytest.mark.parametrize("sizes", [[3, 0, 5, 0], [0, 0, 0, 0]])
def test_an_empty_group_has_a_zero_gradient(sizes, target):
    problem, inputs = ragged("ragged_k", 16, 24, sum(sizes), sizes)
    assert (twice(problem, target, inputs) == np.reshape(sizes, (4, 1, 1))).all()


@everywhere
def test_spare_rows_are_zero_whatever_they_hold(target):
    problem, (a, b, ends) = ragged("ragged_m", 12, 8, 16, [3, 4])
    a[7:], b[1] = np.nan, 2
    assert (twice(problem, target, [a, b, ends]).T == [16] * 3 + [32] * 4 + [0] * 5).all()
    problem, (_, dy, _) = ragged("ragged_k", 16, 8, 12, [3, 4])
    dy[7:] = np.nan
    assert (twice(problem, target, [a.T, dy, ends]).T == [3, 4]).all()


@everywhere
def test_spare_rows_get_beta_but_no_bias(target):
    problem = gemm_problem(form="ragged_m", mnk=[(90, 16, 8)], groups=2, bias=True, activation="gelu", beta=2)
    a, b, _, bias = sample_inputs(problem)
    verify(problem, target, inputs=[a, b, np.int32([5, 9]), bias])


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("form", ["list", "ragged_m", "ragged_k"])
def test_nan_stays_in_its_group(form, target):
    problem = gemm_problem(form=form, mnk=[(72, 40, 72)], groups=3, dtype="bf16")
    a, b, *ends = inputs = sample_inputs(problem)
    if ends:
        ends[0][:] = 21, 30, 67
    for part in {
        "list": lambda: (a[1], b[1]),
        "ragged_m": lambda: (a[21:30], a[67:], b[1]),
        "ragged_k": lambda: (a[:, 21:30], a[:, 67:], b[21:30], b[67:]),
    }[form]():
        part[...] = np.nan
    verify(problem, target, inputs=inputs)


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("k", [1, 31, 33, 1001])
def test_a_partial_last_step(k, target):
    problem, inputs = ragged("ragged_m", 17, 31, k, [5, 12], dtype="f16")
    assert (twice(problem, target, inputs, ck.Tile(k_per_block=32)) == k).all()


@pytest.mark.sampled(3)
@pytest.mark.forced
@everywhere
@pytest.mark.parametrize(
    "form, index, tokens", [("ragged_m", "int32", None), ("ragged_m", "int64", 50), ("ragged_k", "int64", None)]
)
def test_hostile_offsets_and_gather_indices(form, index, tokens, target):
    problem = gemm_problem(form=form, mnk=[(136, 64, 136)], groups=4, tokens=tokens)
    indices = {name: ck.ArrayType(getattr(problem, name).shape, index) for name in list(problem.inputs())[2:]}
    problem, limits = replace(problem, **indices), np.iinfo(index)
    kernel, (a, b, _, *gather) = build(bare(problem), target), sample_inputs(problem)
    for rows in gather:
        rows[:5] = -1, tokens, limits.max, limits.min, 2**32 + 1
    wraps = limits.max // 2**32 * 2**32 + 7
    for ends in ([90, 20, -5, 100], [limits.min, 3, limits.max, 9], [-1] * 4, [2, wraps, 137, 999]):
        inputs = [a, b, np.array(ends, index), *gather]
        check(problem, run(kernel, problem, inputs), *inputs)


@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("out_dtype, bits", [("f16", 11), ("bf16", 8), ("fp8", 4)])
def test_f64_is_rounded_once(out_dtype, bits, target):
    problem, (a, b, ends) = ragged("ragged_m", 2, 2, 1, [2], dtype="f64", out_dtype=out_dtype)
    a[:, 0] = 1 + 2.0**-bits + np.array([2.0**-40, -(2.0**-40)])
    assert ([1 + 2.0 ** (1 - bits), 1] == run(build(problem, target), problem, [a, b, ends]).T).all()


@everywhere
def test_gathering_from_no_rows(target):
    verify(gemm_problem(form="ragged_m", mnk=[(9, 8, 8)], groups=2, tokens=0, bias=True), target)


@pytest.mark.sampled(3)
@pytest.mark.forced
@everywhere
@pytest.mark.parametrize(
    "dtype, unit, shapes", [("f32", 1, [(1, 5, 3), (7, 5, 1), (33, 5, 17)]), ("f16", 8, [(70, 72, 40), (3, 8, 136)])]
)
def test_a_list_touches_only_its_own_memory(dtype, unit, shapes, target):
    """Each matrix starts a `unit` into a stretch of NaN, and has a gap after each row."""
    problem = gemm_problem(mnk=shapes, dtype=dtype, b_layout="row")
    buffers, table, views = [np.full(1 << 14, np.nan, problem.dtype) for _ in "abc"], [], [[], [], []]
    for group, (m, n, k) in enumerate(shapes):
        table.append([m, n, k])
        for buffer, parts, (rows, width) in zip(buffers, views, [(m, k), (k, n), (m, n)]):
            start, pitch = unit + 6400 * group // (len(shapes) - 1), width + unit
            parts.append(buffer[start : start + rows * pitch].reshape(rows, pitch)[:, :width])
            table[-1] += [start, pitch]
    inputs = sample_inputs(problem, integers=True)
    for view, values in zip(views[0] + views[1], inputs[0] + inputs[1]):
        view[...] = values
    build(bare(problem), target)(*buffers[:2], np.int64(table), out=buffers[2])
    check(problem, views[2], *inputs)
    assert np.count_nonzero(~np.isnan(buffers[2])) == sum(m * n for m, n, _ in shapes)


@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("form", ["list", "ragged_m", "ragged_k"])
def test_4096_groups(form, target):
    mnk = {"list": [(3, 8, 16), (0, 8, 8), (9, 16, 8)], "ragged_m": [(9000, 8, 8)], "ragged_k": [(8, 8, 9000)]}[form]
    verify(gemm_problem(form=form, mnk=mnk, groups=4096), target, integers=True)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_more_groups_than_lanes(target):
    problem, inputs = ragged("ragged_m", 40, 8, 8, np.bincount([0, 31, 32, 64, 64, 149]) * 6)
    verify(problem, target, inputs=[*sample_inputs(problem)[:2], inputs[2]], lockstep=True)


@everywhere
def test_an_oversized_tile_is_refused_in_one_line(target):
    side = 512 if target == "cpu" else 256
    tile = ck.Tile(m_per_block=side, n_per_block=side, k_per_block=128)
    with pytest.raises(ck.TileError, match=rf"^a {side}x{side}x128 tile .* needs \d+ bytes.* \d+$"):
        build(gemm_problem(mnk=[(256, 256, 256)], dtype="f32"), target, tile)


@pytest.mark.parametrize("target", ["h100", "sm_90", CUDA])
def test_hopper_by_its_other_names(target):
    problem, inputs = ragged("ragged_m", 256, 256, 256, [256], out_dtype="f32")
    assert (run(build(problem, target, lockstep=True), problem, inputs) == 256).all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["list", "ragged_m", "ragged_k"])
def test_more_than_2_to_the_31_elements(form, big_torch):
    torch, rows, width = big_torch, (1 << 24) + 1000, 128
    numbers = (torch.arange(rows, device="cuda") % 251).half()
    a, identity = numbers[:, None].expand(rows, width).contiguous(), torch.eye(width, device="cuda").half()
    ends = torch.tensor([rows - 500, rows], device="cuda", dtype=torch.int32)
    if form == "ragged_k":
        last = torch.zeros(rows, 8, device="cuda").half()
        last[[rows - 501, rows - 1]] = 1
        assert (ck.grouped_gemm(a.T, last, offsets=ends) == numbers[ends.long() - 1, None, None]).all()
    elif form == "list":
        assert torch.equal(ck.grouped_gemm([a], [identity])[0], a)
    else:
        assert torch.equal(ck.grouped_gemm(a, torch.stack([identity] * 2), offsets=ends), a)


@pytest.mark.sampled(3)
@everywhere
def test_a_list_of_small_results_with_long_sums_is_split(target):
    problem = ck.GroupedGemm(a=[(5, 4104), (130, 64)], b=[(4104, 8), (64, 16)])
    kernel, inputs = build(representative(problem), target), sample_inputs(problem)
    assert kernel.manifest.problem["split_k"] == 16
    assert representative(representative(problem)) == representative(problem)
    check(problem, run(kernel, problem, inputs), *inputs)


@pytest.mark.parametrize("target", HOPPER)
def test_a_tile_that_is_wider_than_the_rest_of_a_ragged_operand(target):
    def plan_for(gemm, found):
        wide = (
            each for each in hopper_plans.kernels(gemm, found) if each.schedule.columns == 256 and len(each.boxes) == 2
        )
        return hopper_plans.plan_of(next(wide), found)

    verify(gemm_problem(form="ragged_k", mnk=[(64, 264, 200)], groups=2), target, plan_for=plan_for)
