"""The order in memory of a tensor that only passes from one kernel to others: that in which its kernel walks it.

So convolutions hand their images on with the channels last, whatever order the module gives their axes.
"""

from collections.abc import Mapping, Sequence

from ckiree.lowering.spec.evaluation import is_computable, value_at
from ckiree.lowering.spec.expressions import Load, Node, Poly
from ckiree.lowering.spec.specs import UNKNOWN_SIZE, typical

_CHANNELS = ("g", "k", "c")


def channels_last(names: Sequence[str]) -> list[str]:
    """A walk over a convolution's result, or over a GEMM's, whose names are others. Weights keep their order."""
    if {"k", "c"} <= {*names} or any(name.startswith("f") for name in names):
        return list(names)
    return sorted(names, key=lambda name: (1 + _CHANNELS.index(name)) if name in _CHANNELS else -(name == "n"))


def following(value: Node, sizes: Mapping[str, Poly]) -> list[str]:
    """The names, outermost first, as the largest buffer under `value` has them in memory."""
    extents = {name: typical(size) for name, size in sizes.items() if typical(size) > 1}
    plain = [load for load in value.find(Load) if not load.offset.find(Load)]
    plain = [load for load in plain if all(map(is_computable, load.offset.find(Node)))]
    load = max(reversed(plain), key=lambda load: len(load.names & extents.keys()), default=None)
    if load is None or not extents.keys() <= load.names:
        return list(sizes)
    fixed = {name: UNKNOWN_SIZE if "." in name else 0 for name in load.names}

    def stride(name: str) -> float:
        """On average, since a padded or repeated index does not move at every step."""
        count = extents[name]
        places = {step * (count - 1) // 8 for step in range(9)} | {1}
        offsets = [value_at(load.offset, fixed | middle | {name: place}) for place in places]
        return (max(offsets) - min(offsets)) / (count - 1)

    middle = {name: count // 2 for name, count in extents.items()}
    return sorted(sizes, key=lambda name: -stride(name) if name in extents else -float("inf"))


def order_of(indices: Sequence[Poly], walk: Sequence[str]) -> list[int]:
    """The axes of a tensor that is stored at these indices, outermost first."""

    def depth(axis: int) -> int:
        return min((walk.index(name) for name in indices[axis].names if name in walk), default=-1)

    return sorted(range(len(indices)), key=depth)
