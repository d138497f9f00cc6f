"""Per operation: the problem, its linalg form and its NumPy reference. Only the linalg forms need the compiler."""

from typing import Any

from ckiree.ops.conv.problem import Conv
from ckiree.ops.experts.problem import Experts
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import Problem
from ckiree.ops.reduce.problem import Reduce
from ckiree.ops.rows.problem import Rows

KINDS: dict[str, type[Problem]] = {cls.kind: cls for cls in (GroupedGemm, Conv, Reduce, Rows, Experts)}


def problem_from_dict(data: dict[str, Any]) -> Problem:
    """The inverse of `Problem.to_dict`."""
    return KINDS[data["kind"]](**{name: value for name, value in data.items() if name != "kind"})
