"""Sorts an expert layer's token counts into a few classes, each of which has one kernel."""

import math
from dataclasses import replace

from ckiree.ops.experts.problem import FEW_ROWS, Experts

# For each class, the most rows of an average expert, and those to plan for.
_CLASSES = ((6, 2), (FEW_ROWS, 16), (384, 256), (3072, 1024), (math.inf, 4096))


def representative(problem: Experts) -> Experts:
    """The one problem that stands for all those with the same kernel."""
    typical = next(typical for most, typical in _CLASSES if problem.rows <= most * problem.experts)
    tokens = 1 if problem.is_one_token else max(2, typical * problem.experts // problem.top)
    arrays = {name: getattr(problem, name) for name in ("x", "index", "weights")}
    return problem.with_checked(**{name: replace(each, shape=(tokens, each.shape[1])) for name, each in arrays.items()})


def typical_groups(problem: Experts) -> tuple[int, int]:
    """The experts that some token chooses, and the rows of each."""
    groups = max(1, min(problem.experts, problem.rows))
    return groups, max(1, problem.rows // groups)
