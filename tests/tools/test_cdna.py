"""The emulator of CDNA's assembly must notice faults. The lowering tests run the schedules in it."""

from unittest import mock

import pytest

import ckiree as ck
from ckiree.lowering.backend import assembly
from ckiree.tools import emulation
from ckiree.tools.emulator import EmulationError
from tests.lowering.running import verify

GEMM = ck.GroupedGemm(a=[(70, 96)], b=[(96, 40)])
TILE = ck.Tile(m_per_block=64, n_per_block=64, k_per_block=32, m_per_xdl=32, n_per_xdl=32, block_size=256)


def verify_with(old, new):
    def planted(text, target):
        (listing,) = assembly(text, target)
        assert old in listing
        return [listing.replace(old, new)]

    with mock.patch.object(emulation, "assembly", planted):
        return verify(GEMM, "gfx942", TILE)


def test_the_code_as_compiled_is_right():
    assert verify_with("s_barrier", "s_barrier").manifest.target == "gfx942"


def test_missing_barriers_give_a_wrong_result():
    with pytest.raises(AssertionError, match="wrong"):
        verify_with("s_barrier", "s_nop 0")


def test_an_unknown_instruction_is_an_error():
    with pytest.raises(EmulationError, match="v_unheard_of"):
        verify_with("s_barrier", "v_unheard_of v0, v1")


def test_an_access_out_of_bounds_is_an_error():
    with pytest.raises(EmulationError, match="out of bounds"):
        verify_with("s_barrier", "v_mov_b32_e32 v0, 0x100000\nds_write_b32 v0, v0")


def test_a_large_problem_is_refused():
    with pytest.raises(ck.ArgumentError, match="too large to emulate"):
        emulation.emulated_assembly(ck.GroupedGemm(a=[(8192, 8192)], b=[(8192, 8192)]))
