"""New batches, image sizes, lengths and factors, without new kernels."""

import gc
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ckiree as ck
from ckiree import functions, tuning
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.tools.problems import conv_problem, function_call

LAYER = dict(groups=1, k=4, c=2, filter=(3, 2), stride=2, padding=1, dtype="f32")
RUN_MODULE = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
SIZES = [(2, 19, 22), (3, 20, 17), (2, 23, 18)]  # Of one class.


def layer(direction, batch, *sides, **options):
    return conv_problem(direction=direction, batch=batch, input=sides, **LAYER | options)


@pytest.fixture
def compiled(no_earlier_calls, monkeypatch):
    """The problems whose kernels the public functions have asked for."""
    problems = []
    monkeypatch.setattr(functions, "compile", lambda each, *rest: problems.append(each) or ck.compile(each, *rest))
    return problems


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
@pytest.mark.parametrize(
    "options, rank, longest",
    [
        (dict(k=64, c=3, filter=(7, 7), stride=2, padding=3, layout="NCHW"), 2, 1344),
        (dict(k=64, c=64, filter=(3, 3), padding=1), 2, 1344),
        (dict(k=96, c=3, filter=(4, 4), stride=4), 2, 1344),
        (dict(groups=256, k=1, c=1, filter=(31,), padding=15, layout="NCW"), 1, 500_000),
    ],
)
def test_a_layer_has_at_most_twelve_kernels(options, rank, longest, direction):
    draw = random.Random(0)
    problem = conv_problem(direction=direction, batch=1, input=[32] * rank, **{"groups": 1} | options)
    classes, standing = tuning.classes_of(problem), {}
    for _ in range(200):
        batch, *sides = (
            round(low * (high / low) ** draw.random()) for low, high in [(1, 256)] + [(17, longest)] * rank
        )
        each = problem.resized(batch, tuple(sides))
        found, _ = classes.of([array.shape for array in each.inputs().values()], sides)
        assert standing.setdefault(found, tuning.representative(each)) == tuning.representative(each)
    assert len(standing) <= 12


def test_a_reduction_has_at_most_twelve_kernels():
    draw = random.Random(0)
    shapes = [(draw.randint(1, 256), draw.randint(17, 1344), draw.randint(17, 1344), 64) for _ in range(200)]
    for axis in ((0, 1, 2), (1, 2), 3):
        assert len({tuning.representative(ck.Reduce(x=shape, axis=axis)) for shape in shapes}) <= 12


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
def test_a_new_size_is_neither_compiled_nor_checked_as_a_problem(direction, compiled):
    for size in SIZES:
        inputs = sample_inputs(problem := layer(direction, *size))
        check(problem, result := function_call(problem, inputs)(), *inputs)
    assert len(compiled) == 1
    getattr(functions, f"_conv_{direction}").forget()
    assert function_call(problem, inputs)().tobytes() == result.tobytes()


def test_a_new_size_with_other_strides_or_with_out(compiled):
    problems = [layer("bwd_data", *size) for size in SIZES]
    for problem in problems:
        (dy, w), out = sample_inputs(problem), np.full(problem.outputs()[0].shape, np.nan, np.float32)
        assert function_call(problem, [dy, w], out=out)() is out
        check(problem, out, dy, w)
        check(problem, function_call(problem, [np.repeat(dy, 2, 2)[:, :, ::2], w])(), dy, w)
    assert len(set(compiled)) == 1


def test_a_wrong_call_at_a_new_size_is_refused(compiled):
    (dy, w), (x, other) = (sample_inputs(layer(way, *SIZES[0])) for way in ("bwd_data", "bwd_weight"))
    window = dict(stride=2, padding=1)
    ck.conv_bwd_data(dy, w, (19, 22), **window), ck.conv_bwd_weight(x, other, (3, 2), **window)
    ck.conv_fwd(x, w, out=np.empty_like(dy), **window)
    with pytest.raises(ck.ArgumentError, match="dy"):
        ck.conv_bwd_data(dy, w, (25, 22), **window)
    with pytest.raises(ck.ArgumentError, match="dy"):
        ck.conv_bwd_weight(x, other[:, 1:].copy(), (3, 2), **window)
    with pytest.raises(ck.ArgumentError, match="out has shape"):
        ck.conv_fwd(x[:, 2:].copy(), w, out=np.empty_like(dy), **window)


@pytest.mark.parametrize(
    "problem",
    [layer("fwd", *SIZES[0]), ck.Reduce(x=(40, 24), axis=1), ck.GroupedGemm(a=(9, 8), b=(2, 8, 8), offsets=(2,))],
    ids=lambda problem: problem.kind,
)
def test_alpha_and_beta_are_run_time_values(problem, compiled):
    for alpha, beta in ((0.5, 2.0), (-3.0, 0.25), (0.0, 1.0)):
        each = replace(problem, alpha=alpha, beta=beta)
        inputs, old = sample_inputs(each), sample_out(each)
        check(each, function_call(each, inputs, out=old.copy())(), *inputs, out=old)
    assert len(set(compiled)) == 1


def test_memory_stays_bounded(monkeypatch, compiled):
    monkeypatch.setattr("ckiree.runtime.caller._REMEMBERED_CALLS", 50)
    x, blocks = np.ones((2000, 4), np.float32), []
    for start in (600, 1000):
        for rows in range(start, start + 400):
            assert ck.reduce(x[:rows], 0)[0] == rows
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert len(compiled) == 1 and blocks[1] - blocks[0] < 400


def test_a_tuned_problem_is_a_class_of_its_own(compiled, monkeypatch, tmp_path):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tuning.json"))
    tuned = ck.Reduce(x=(900, 4), axis=0, dtype="f32")
    tuning.store(tuned, find_target("cpu"), {"schedules": []})
    for rows in (800, 900, 1000):
        assert ck.reduce(np.ones((rows, 4), np.float32), 0)[0] == rows
    assert [each.x.shape for each in compiled] == [(None, 4), (900, 4)]


def test_one_artifact_takes_any_size_under_stock_iree_run_module(tmp_path):
    problem = ck.Conv(direction="fwd", x=(None, None, None, 2), w=(4, 3, 2, 2), stride=2, dtype="f32", alpha=None)
    ck.compile(problem).save(tmp_path / "any.vmfb")
    kernel = ck.load(tmp_path / "any.vmfb")
    assert "float32 [?, ?, ?, 2]" in kernel.describe()

    def run_module(*inputs):
        for number, each in enumerate(inputs):
            np.save(tmp_path / f"{number}.npy", each)
        command = [
            *RUN_MODULE,
            "--module=any.vmfb",
            f"--function={kernel.manifest.function}",
        ]
        command += [*(f"--input=@{number}.npy" for number in range(len(inputs))), "--output=@out.npy"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        return np.load(tmp_path / "out.npy")

    for size in ((1, 3, 2), (3, 40, 9), (0, 5, 5)):
        x, w = sample_inputs(each := layer("fwd", *size, padding=0, alpha=0.5))
        check(each, kernel(x, w, 0.5), x, w)
        check(each, run_module(x, w, np.float32(0.5)), x, w)
    with pytest.raises(ck.ArgumentError, match="output's size on spatial axis 0 is -1"):
        kernel(x[:, :0], w, 0.5)


def test_a_strided_data_gradient_of_any_size():
    problem = layer("bwd_data", 2, 7, 8)
    (dy, w), open_sizes = sample_inputs(problem), replace(problem.resized(None, (None, None)))
    check(problem, ck.compile(replace(open_sizes, output_padding=0))(dy, w), dy, w)
    with pytest.raises(ck.ArgumentError, match="needs out"):
        ck.compile(open_sizes)(dy, w)


@pytest.mark.parametrize("x, w", [((2, 8, 8, None), (4, 3, 3, 2)), ((2, 8, 8, 2), (None, 3, 3, 2))])
def test_channels_are_never_run_time_sizes(x, w):
    with pytest.raises(ck.CkireeError, match="None"):
        ck.Conv(direction="fwd", x=x, w=w)
