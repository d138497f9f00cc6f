"""A problem and its tile as a linalg module, which is all that lowering reads."""

import json
from typing import Any

from iree.compiler import ir

from ckiree.dialects.attributes import new_context, to_attribute
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.ops.conv import linalg as conv
from ckiree.ops.experts import linalg as experts
from ckiree.ops.gemm import linalg as gemm
from ckiree.ops.problem import Problem
from ckiree.ops.reduce import linalg as reduce
from ckiree.ops.rows import linalg as rows

_BUILDERS: dict[str, Any] = {
    "grouped_gemm": gemm.build,
    "conv": conv.build,
    "reduce": reduce.build,
    "rows": rows.build,
    "experts": experts.build,
}


def build_module(problem: Problem, tile: Tile | ReduceTile | None = None) -> str:
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        # Only for the artifact's description of itself.
        module.operation.attributes["ck.problem"] = to_attribute(json.dumps(problem.to_dict()))
        with ir.InsertionPoint(module.body):
            _BUILDERS[problem.kind](problem, tile)
        module.operation.verify()
        return str(module)
