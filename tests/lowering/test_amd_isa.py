"""What AMD kernels do, read from their assembly."""

import random
import re
from dataclasses import replace

import pytest

import ckiree as ck
from ckiree.tools import examples
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import EFFORT
from tests.lowering.running import verify, verify_assembly
from tests.lowering.test_targets import compiled
from tests.lowering.test_tile_instances import INSTANCES, WITH_ONES

AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
MATRIX = r"v_(?:mfma|wmma)_\w+"
PRODUCT = rf"{MATRIX}|v_(?:dual_)?fmac?_f(?:32|64)"
CK_GEMM = examples.TILES[ck.GroupedGemm.kind]
RAGGED = gemm_problem(form="ragged_m", mnk=[(4096, 1024, 1024)], groups=8)


def facts(text, key):
    """One for each kernel."""
    return [int(number) for number in re.findall(rf"\.{key}: +(\d+)", text)]


def fact(text, key):
    return facts(text, key)[0]


def k_step(text):
    """The instructions of the K loop, in the order that they run from its barrier."""
    lines = [line.strip() for line in text.splitlines()]
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if line.startswith(".LBB")}
    matrix = where(MATRIX, lines) or where(PRODUCT, lines)
    jumps = [(labels[line.split()[1]], end) for end, line in enumerate(lines) if re.match("s_c?branch", line)]
    start = max(start for start, end in jumps if start < matrix[0] and end > matrix[-1])
    body = lines[start : max(end for first, end in jumps if first == start) + 1]
    # A block of one wave needs no barrier, so its step starts with the loads.
    barrier = (where("s_barrier", body) or where("global_load", body))[0]
    return body[barrier:] + body[:barrier]


def where(pattern, lines):
    return [number for number, line in enumerate(lines) if re.match(pattern, line)]


def assert_pipelined(step):
    """This step's products run while the next step's loads are in flight."""
    loads, products = where("global_load", step), where(PRODUCT, step)
    waits = [number for number in where("s_wait.*(vmcnt|loadcnt)", step) if number > loads[0]]
    assert loads[0] < products[0] < waits[0] and loads[-1] < min(products[-1], waits[0])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ones", [False, True], ids=["groups", "ones"])
@pytest.mark.parametrize("number", range(len(INSTANCES)) if EFFORT else random.Random(1).sample(range(169), 5))
def test_an_instance_reaches_the_isa_and_runs(number, ones):
    problem, tile = (WITH_ONES if ones else INSTANCES)[number]
    manifest, text = verify_assembly(problem, "gfx942", tile)
    instructions, side = re.findall(MATRIX, text), tile.m_per_xdl
    depth = 256 // side
    assert fact(text, "max_flat_workgroup_size") == tile.block_size
    assert set(instructions) == {f"v_mfma_f32_{side}x{side}x{depth}_f16"}
    assert len(instructions) == tile.m_xdl_per_wave * tile.n_xdl_per_wave * tile.k_step // depth
    assert not any(facts(text, "private_segment_fixed_size"))
    assert_pipelined(k_step(text))
    # Two stages of each padded panel, unless the shuffle needs more.
    rows = (tile.m_per_block + tile.a_lds_extra, tile.n_per_block + tile.b_lds_extra)
    panels = 2 * sum(-(-count * tile.k_step * 2 // 1024) * 1024 for count in rows)
    shuffle_rows, shuffle_columns = (getattr(tile, f"c_shuffle_{axis}_xdl") * tile.waves(axis) * side for axis in "mn")
    assert fact(text, "group_segment_fixed_size") == max(panels, shuffle_rows * (4 * shuffle_columns + 16))
    fields = ("cluster_lengths", "cluster_order", "src_access_order", "dst_scalar_per_vector", "lds_extra")
    assert {manifest.tile_notes[f"{name}_{field}"] for name in "ab" for field in fields} == {"honoured"}


def test_a_tiles_vector_widths_reach_the_isa():
    tile = replace(CK_GEMM, a_src_scalar_per_vector=4, b_src_scalar_per_vector=4, a_dst_scalar_per_vector=8)
    step = k_step(compiled(RAGGED, "gfx942", tile)[1][0])
    elements = (256 + 128) * 32 // 256
    assert len(where("global_load", step)) == len(where("global_load_dwordx2", step)) == elements // 4
    assert len(where("ds_write", step)) == len(where("ds_write_b128", step)) == elements // 8


def test_a_second_prefetch_stays_in_flight_across_the_barrier():
    manifest, (text,) = compiled(RAGGED, "gfx942", replace(CK_GEMM, num_prefetch=2))
    step = k_step(text)
    assert manifest.tile_notes["num_prefetch"] == "honoured"
    assert where("ds_write", step)[-1] < where("global_load", step)[0] < where(MATRIX, step)[-1]
    assert not where("s_waitcnt.*vmcnt", step[where("global_load", step)[-1] :])


@pytest.mark.parametrize("target, width", [("gfx90a", 4), ("gfx942", 4), ("gfx950", 16)])
def test_direct_loads_pass_no_register(target, width):
    manifest, (text,) = compiled(RAGGED, target, replace(CK_GEMM, direct_load=1))
    step = k_step(text)
    loads = where("global_load", step)
    assert manifest.tile_notes["direct_load"] == "honoured"
    assert loads == where("global_load.*lds", step) and len(loads) == (256 + 128) * 32 * 2 // width // 256
    assert all(number > where(MATRIX, step)[-1] for number in where("s_waitcnt.*vmcnt", step))


@pytest.mark.parametrize("target, is_direct", [("gfx942", False), ("gfx950", True)])
def test_f64_loads_directly_only_in_whole_vectors(target, is_direct):
    kernel = verify(gemm_problem(mnk=[(20, 18, 24)], dtype="f64"), target, ck.Tile(direct_load=1))
    assert (kernel.manifest.tile_notes["direct_load"] == "honoured") == is_direct


def test_split_k_is_honoured():
    manifest, (text,) = compiled(replace(RAGGED, split_k=3), "gfx942", CK_GEMM)
    assert manifest.schedules[0]["splits"] == 3 and len(facts(text, "vgpr_count")) == 2


FUSED = {
    "swiglu": gemm_problem(form="ragged_m", mnk=[(70, 96, 104)], groups=3, tokens=20, activation="swiglu"),
    "ragged_k": gemm_problem(form="ragged_k", mnk=[(72, 40, 150)], groups=3, dtype="bf16"),
    "odd": gemm_problem(mnk=[(67, 35, 101), (3, 5, 0)], dtype="int8", b_layout="row"),
    "bwd_data": conv_problem(direction="bwd_data", groups=2, batch=2, k=12, c=8, filter=(3, 3), input=(7, 7), stride=2),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name, target", list(zip([*FUSED, "swiglu"], AMD)))
@pytest.mark.parametrize("clusters", [False, True], ids=["layout", "clusters"])
def test_cks_data_movement_gives_right_results(name, target, clusters):
    fields = dict(block_size=128, m_per_block=64, n_per_block=64, k_per_block=32, ak1=8, bk1=2, a_lds_extra=1)
    if clusters:
        fields |= dict(a_cluster_lengths=(2, 16, 2), a_cluster_order=(2, 0, 1), b_cluster_lengths=(8, 16, 1))
        fields |= dict(c_shuffle_m_xdl=1, c_cluster_lengths=(1, 16, 1, 4))
    kernel = verify(FUSED[name], target, ck.Tile(num_prefetch=2, **fields))
    assert kernel.manifest.tile_notes["a_lds_extra"] == kernel.manifest.tile_notes["num_prefetch"] == "honoured"


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name, target, is_direct",
    [("swiglu", "gfx950", True), ("ragged_k", "gfx942", True), ("bwd_data", "gfx90a", True), ("odd", "gfx942", False)],
)
def test_direct_loads_give_right_results(name, target, is_direct):
    kernel = verify(FUSED[name], target, ck.Tile(direct_load=1, block_size=192, m_per_block=96, n_per_block=64))
    assert (kernel.manifest.tile_notes["direct_load"] == "honoured") == is_direct


def test_transposed_operands_do_not_spill_on_rdna():
    problem = gemm_problem(mnk=[(520, 264, 136)], dtype="fp8", a_layout="column", b_layout="row")
    assert not any(facts(compiled(problem, "gfx1201")[1][0], "private_segment_fixed_size"))


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_wide_depthwise_filter_does_not_spill(target):
    sizes = dict(groups=384, batch=64, k=1, c=1, filter=(7, 7), input=(14, 14), padding=3, dtype="bf16")
    manifest, (text,) = compiled(conv_problem(direction="fwd", **sizes), target)
    assert manifest.schedules[-1]["schedule"] == "Direct" and not any(facts(text, "private_segment_fixed_size"))


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_a_loaded_artifact_describes_its_resources(target, tmp_path):
    problem = replace(RAGGED, split_k=2)
    ck.compile(problem, CK_GEMM, target).save(tmp_path / "kernel.vmfb")
    description = ck.load(tmp_path / "kernel.vmfb").describe()
    _, (text,) = compiled(problem, target, CK_GEMM)
    expected = zip(*(facts(text, key) for key in ("vgpr_count", "sgpr_count", "group_segment_fixed_size")))
    found = re.findall(r"(\d+) VGPRs, (\d+) SGPRs, (\d+) LDS bytes", description)
    assert len(found) == 2 and [tuple(map(int, each)) for each in found] == list(expected)
    assert target != "gfx942" or "occupancy 1 of 8 waves" in description  # Its LDS admits one block of four waves.


@pytest.mark.parametrize(
    "problem, wanted",
    [
        (gemm_problem(form="ragged_k", mnk=[(72, 40, 150)], groups=2), "ds_read_b64_tr_b16"),
        (gemm_problem(form="ragged_m", mnk=[(70, 64, 208)], groups=2, dtype="fp8", b_dtype="bf8"), "_f8f6f4"),
    ],
    ids=["transposing reads", "wide fp8"],
)
def test_the_instructions_that_only_gfx950_has(problem, wanted):
    for tile in (
        ck.Tile(m_per_block=side, n_per_block=side, m_per_xdl=side, n_per_xdl=side, k_per_block=128)
        for side in (16, 32)
    ):
        text = verify_assembly(problem, "gfx950", tile)[1]
        assert wanted in text and "ds_read_u16" not in text
    verify(problem, "gfx950", tile, lockstep=True)
