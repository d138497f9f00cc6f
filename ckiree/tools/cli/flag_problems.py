"""The problem that an OP and its flags state. A flag that is left out has its value in CK's example."""

from typing import Any

from ckiree.errors import ArgumentError
from ckiree.ops import Reduce
from ckiree.ops.problem import ArrayType, Problem
from ckiree.tools import examples
from ckiree.tools.cli.flags import given_flags
from ckiree.tools.problems import conv_problem, gemm_problem


def problem_of(op: str, flags: dict[str, Any]) -> Problem:
    given = given_flags(flags, op)
    if "," in given.get("compute_dtype", ""):
        given["compute_dtype"] = given["compute_dtype"].split(",")
    if op == "grouped-gemm":
        return _gemm(**given)
    return _reduce(**given) if op == "reduce" else _conv(op.removeprefix("conv-").replace("-", "_"), **given)


def _gemm(form: str = "list", unaligned: bool = False, **given: Any) -> Problem:
    shapes = examples.GEMM_SHAPES
    example = {"mnk": shapes} if form == "list" else {"mnk": shapes[-1:], "groups": len(shapes)}
    return gemm_problem(form=form, aligned=False if unaligned else None, **example | given)


def _conv(direction: str, input_size: tuple[int, ...] = examples.CONV_SIZES["input"], **given: Any) -> Problem:
    def per_axis(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        values = given.pop(name, default)
        if len(values) not in (1, len(input_size)):
            raise ArgumentError(
                f"--{name.replace('_', '-')} has {len(values)} numbers, for {len(input_size)} spatial axes"
            )
        return values * (len(input_size) // len(values))

    before = per_axis("padding", (examples.CONV_SIZES["padding"],))
    window: dict[str, Any] = {
        "input": input_size,
        "filter": per_axis("filter_size", examples.CONV_SIZES["filter"][:1]),
        "stride": per_axis("stride", (1,)),
        "dilation": per_axis("dilation", (1,)),
        "padding": list(zip(before, per_axis("padding_after", before))),
        "layout": "GN*C",
    }
    return conv_problem(direction=direction, **examples.CONV_SIZES | window | given)


def _reduce(shape: Any = None, order: Any = None, indices: bool = False, **given: Any) -> Problem:
    example: dict[str, Any] = {"axis": None if shape else examples.REDUCE_AXES}
    return Reduce(x=ArrayType(shape or examples.REDUCE_SHAPE, order=order), return_indices=indices, **example | given)
