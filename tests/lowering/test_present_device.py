"""A kernel is planned for the GPU that is present, and is right on any other of its architecture."""

from unittest import mock

import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.errors import ArgumentError
from ckiree.lowering.targets import TARGETS, find_target
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.runtime import devices
from ckiree.tools.emulators.kernels import emulated
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import DIRECTIONS
from tests.lowering.running import run

EXPERTS = gemm_problem(form="ragged_m", mnk=[(4096, 1024, 512)], groups=8)
LAYER = dict(groups=4, batch=16, k=32, c=32, filter=(3, 3), input=(28, 28), padding=1)


def having(count):
    return mock.patch.object(devices, "processors", lambda kind, target: count if target == "sm_90a" else None)


@pytest.mark.parametrize(
    "capability, name",
    [(87, "sm_86"), (90, "sm_90a"), (100, "sm_100"), (103, "sm_103"), (110, "sm_103"), (121, "sm_121")],
)
def test_a_gpu_gets_the_latest_target_that_it_runs(capability, name):
    cuda = pytest.importorskip("ckiree.runtime.cuda")
    with mock.patch.object(cuda, "compute_capability", lambda index: capability):
        assert devices.architecture.__wrapped__("cuda") == name
    assert name in devices.LEAST_CUDA_DRIVERS


def test_persistent_blocks_make_one_wave():
    with having(114):
        assert find_target("a100") == TARGETS["sm_80"]
        (launch,) = lowered(EXPERTS, None, find_target("h100")).manifest.direct.launches
    assert launch.blocks == 114


def test_the_cache_keeps_a_kernel_for_each_count():
    problem, blocks = ck.Reduce(x=(1 << 22,)), []
    for count in (2, 132, 2):
        with having(count):
            blocks.append(ck.compile(problem, target="h100").manifest.direct.launches[0].blocks)
    assert blocks[0] == blocks[2] < blocks[1]


@pytest.mark.parametrize("count", [1, 7])
def test_a_few_sms_give_right_results(count):
    problem = gemm_problem(form="ragged_m", mnk=[(600, 256, 64)], groups=2)
    with having(count):
        kernel, inputs = emulated(problem, None, "sm_90a"), sample_inputs(problem)
    check(problem, run(kernel, problem, inputs), *inputs)


@pytest.mark.gpu
def test_the_count_is_pytorchs(torch):
    target = find_target("cuda")
    in_pairs = 2 if target.matrix_unit == "wmma" else 1
    assert target.processors == torch.cuda.get_device_properties(0).multi_processor_count * in_pairs


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 114, 300])
@pytest.mark.parametrize(
    "problem",
    [EXPERTS, ck.Reduce(x=(8, 1 << 18), axis=1), *(conv_problem(direction=each, **LAYER) for each in DIRECTIONS)],
    ids=["gemm", "reduce", *DIRECTIONS],
)
def test_a_kernel_for_another_count_is_right_here(problem, count):
    with mock.patch.object(devices, "processors", lambda kind, target: count):
        kernel, inputs = ck.compile(problem, target="cuda"), sample_inputs(problem)
    check(problem, run(kernel, problem, inputs), *inputs)


def test_the_count_can_be_given(monkeypatch):
    monkeypatch.setenv("CKIREE_PROCESSORS", "114")
    assert find_target("h100").processors == find_target("a100").processors == 114
    monkeypatch.setenv("CKIREE_PROCESSORS", "many")
    with pytest.raises(ArgumentError, match="CKIREE_PROCESSORS is 'many'"):
        find_target("h100")
