"""The tilings that Composable Kernel ships."""

import functools
import random
from dataclasses import replace

import pytest

import ckiree as ck
from ckiree.lowering.planning import choice
from ckiree.lowering.targets import find_target
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import EFFORT
from tests.lowering.running import data, spec_of, spread, verify

_BLOCK_FIELDS = ("m_per_block", "n_per_block", "k_per_block")
_WAVE_FIELDS = ("block_size", "m_per_xdl", "n_per_xdl", "m_xdl_per_wave", "n_xdl_per_wave")


def instance(op, layouts, variants, *, ones=False, **fields):
    """A problem in the instance's layout that overhangs the largest tile, and its tile. `ones` sets G and N to 1."""
    tile = ck.Tile(**fields, **dict(zip(("specialization", "pipeline", "scheduler"), variants[0].split("/"))))
    a, b, _ = layouts[0].split("_")
    if op == "grouped_gemm":
        orders = {"a_layout": "row" if a == "mk" else "column", "b_layout": "row" if b == "kn" else "column"}
        return gemm_problem(mnk=[(264, 1, 72)] if ones else [(264, 264, 136), (8, 40, 32)], **orders), tile
    count = 1 if ones else 2
    sizes = dict(groups=count, batch=count, k=264, c=32, filter=(3, 3), input=(6, 11), padding=1)
    return conv_problem(direction="bwd_weight", layout=a, **sizes), tile


FIELDS, *ROWS = data("tile_instances")
INSTANCES, WITH_ONES = ([instance(**dict(zip(FIELDS, row)), ones=ones) for row in ROWS] for ones in (False, True))


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942", "gfx1100"])
def test_every_instance_is_accepted_and_accounted_for(target):
    assert len(INSTANCES) == 169
    read = functools.cache(spec_of)
    for problem, tile in INSTANCES:
        spec = replace(read(problem), options=replace(read(problem).options, tile=tile))
        notes = choice.tile_notes(tile, choice.plan_for(spec, find_target(target)))
        assert notes.keys() == tile.given().keys()
        assert all(note == "honoured" or note.startswith("adapted: ") and "None" not in note for note in notes.values())
        honoured = _BLOCK_FIELDS + _WAVE_FIELDS * (target == "gfx942")
        assert {notes.get(name, "honoured") for name in honoured} == {"honoured"}, (tile, notes)


SMALLEST = min(INSTANCES, key=lambda pair: pair[1].m_per_block * pair[1].n_per_block)


@pytest.mark.sampled(3)
@spread(dict(enumerate([SMALLEST, *random.Random(0).sample(INSTANCES, 3 * EFFORT or 3)])))
def test_an_instance_runs(case, target):
    problem, tile = case
    assert verify(problem, target, tile).manifest.tile_notes.keys() == tile.given().keys()
