"""Hypothesis strategies for small GEMMs, convolutions and tiles."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import ckiree as ck
from ckiree.tools.problems import GEMM_FORMS, conv_problem, gemm_problem

DIRECTIONS = ("fwd", "bwd_data", "bwd_weight")
TYPES = ("f16", "bf16", "f16", "bf16", "f32", "f64", "int8", "fp8", "bf8")
LAYOUTS = ("N*C", "N*C", "NC*", "GN*C", "N*GC", "NGC*")
# CKIREE_TEST_EFFORT=10 draws ten times as many examples, and new ones on each run.
EFFORT = int(os.environ.get("CKIREE_TEST_EFFORT", 0))
one_of = st.sampled_from


def seeded(examples):
    return settings(
        max_examples=examples * (EFFORT or 1),
        derandomize=not EFFORT,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Each step of shrinking would compile.
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def _arithmetic(draw, types, activations):
    dtype = draw(one_of(types))
    options = {
        "dtype": dtype,
        "out_dtype": draw(one_of([None, None, "f32", "f16", "int8" if dtype == "int8" else "bf16"])),
        "bias": draw(st.booleans()),
        "activation": draw(one_of([None, None, None, "relu", "gelu", "silu", *activations])),
        "alpha": draw(one_of([1, 1, -0.5])),
        "beta": draw(one_of([0, 0, 2])),
    }
    return options | ({"compute_dtype": draw(one_of([None, "tf32"]))} if dtype == "f32" else {})


@st.composite
def gemms(draw, types=TYPES, units=(1, 2, 8, 16), **fixed):
    """Every size is a multiple of one of the `units`."""
    form, unit = fixed.get("form") or draw(one_of(GEMM_FORMS)), draw(one_of(units))
    options = draw(_arithmetic(types, ["swiglu"])) | {
        "form": form,
        "a_layout": draw(one_of(["row", "column"])),
        "b_layout": draw(one_of(["row", "column"])),
        "scales": draw(one_of([None, None, "tensor", "row"])),
        "split_k": draw(one_of([None, None, 2, 3])),
        "tokens": draw(one_of([None, 5 * unit])) if form == "ragged_m" else None,
    }
    options |= fixed
    sizes = one_of([70, 33, 130, 17, 5, 1, 200, 64, 0]).map(lambda size: -(-size // unit) * unit)
    shape = st.tuples(sizes, sizes.map(lambda n: n * (2 if options["activation"] == "swiglu" else 1)), sizes)
    if form == "list":
        return gemm_problem(mnk=draw(st.lists(shape, min_size=1, max_size=3)), **options)
    return gemm_problem(mnk=[draw(shape)], groups=draw(one_of([3, 2, 1, 5])), **options)


@st.composite
def convs(draw, types=TYPES, channels=(8, 3, 16, 1, 4, 5, 24), layouts=LAYOUTS, **fixed):
    rank = draw(one_of([2, 2, 1, 3]))

    def each_axis(values):
        return [draw(values) for _ in range(rank)]

    taps, dilation = each_axis(one_of([3, 1, 2, (7, 5, 3)[rank - 1]])), each_axis(one_of([1, 1, 1, 2, 3]))
    dilation = [fixed["dilation"]] * rank if "dilation" in fixed else dilation
    padding = each_axis(st.tuples(one_of([1, 0, 2, 3]), one_of([1, 0, 2])))
    least = [max(1, (size - 1) * gap + 1 - sum(pad)) for size, gap, pad in zip(taps, dilation, padding)]
    options = draw(_arithmetic(types, [])) | {
        "direction": draw(one_of(DIRECTIONS)),
        "groups": draw(one_of([2, 1, 3, 4])),
        "batch": draw(one_of([2, 1, 3])),
        "k": draw(one_of(channels)),
        "c": draw(one_of(channels)),
        "filter": taps,
        "input": [size + more for size, more in zip(least, each_axis(st.integers(0, (70, 9, 3)[rank - 1])))],
        "stride": each_axis(one_of([1, 1, 2, 3] if rank < 3 else [1, 1, 2])),
        "dilation": dilation,
        "padding": padding,
        "layout": draw(one_of(layouts)).replace("*", "DHW"[-rank:]),
        "split_k": draw(one_of([None, None, None, 2])),
    }
    return conv_problem(**options | fixed)


@st.composite
def tiles(draw):
    """A coherent tile, some of whose fields are left out."""
    xdl, waves = draw(one_of([32, 16])), [draw(one_of([2, 1])) for _ in "mn"]
    fields = {"block_size": 64 * waves[0] * waves[1], "k_per_block": draw(one_of([32, 16, 64]))}
    for axis, count in zip("mn", waves):
        repeats = draw(one_of([1, 2, 3]))
        fields |= {f"{axis}_per_block": count * repeats * xdl, f"{axis}_per_xdl": xdl, f"{axis}_xdl_per_wave": repeats}
    for name in ("a_src_scalar_per_vector", "b_src_scalar_per_vector", "c_scalar_per_vector", "num_prefetch"):
        fields[name] = draw(one_of([1, 2, 4]))
    return ck.Tile(**{name: value for name, value in fields.items() if draw(one_of([True, True, False]))})
