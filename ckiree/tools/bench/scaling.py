"""Cuts a workload down to what a CPU does in milliseconds, and keeps its channels, filters and inner axes."""

from collections.abc import Callable
from typing import Any

from ckiree.ops.problem import Problem
from ckiree.tools.problems import moved_elements

MOST_OPERATIONS = 4_000_000_000
MOST_ELEMENTS = 10_000_000  # Not bytes, so that every type has the same shapes.
_LEAST_GROUPS = 4

Entry = dict[str, Any]


def scaled_down(entry: Entry, problems_of: Callable[[Entry], list[Problem]]) -> Entry:
    """The entry, halved until its problems are within the limits."""
    halved = {"conv": _halved_conv, "grouped_gemm": _halved_gemm, "reduce": _halved_reduce, "experts": _halved_layer}
    while any(map(_is_too_large, problems_of(entry))):
        if (smaller := entry | halved[entry["op"]](entry)) == entry:
            break
        entry = smaller
    return entry


def _is_too_large(problem: Problem) -> bool:
    return problem.flops > MOST_OPERATIONS or moved_elements(problem) > MOST_ELEMENTS


def _half(size: int) -> int:
    return -(-size // 2)


def _with_half(sizes: list[int], axis: int) -> list[int]:
    return [_half(size) if number == axis else size for number, size in enumerate(sizes)]


def _largest_halved(sizes: list[int]) -> list[int]:
    return _with_half(sizes, sizes.index(max(sizes)))


def _halved_conv(entry: Entry) -> Entry:
    """The batch, and then the image's longest axis, while the filter fits."""
    if entry["batch"] > 1:
        return {"batch": _half(entry["batch"])}
    dilation = entry.get("dilation", 1)
    reach = max(entry["filter"]) * (dilation if isinstance(dilation, int) else max(dilation))
    return {"input": _largest_halved(entry["input"])} if max(entry["input"]) >= 2 * reach else {}


def _halved_gemm(entry: Entry) -> Entry:
    """The number of groups, and then the largest of each group's M, N and K."""
    if entry["form"] == "list":
        shapes = entry["mnk"]
        return {"mnk": shapes[::2] if len(shapes) >= 2 * _LEAST_GROUPS else [_largest_halved(each) for each in shapes]}
    rows: list[str] = [name for name in ("rows", "tokens") if name in entry]
    if entry["groups"] >= 2 * _LEAST_GROUPS:
        names = ["groups", *rows]
    elif entry["rows"] > entry["groups"] * max(entry["n"], entry["k"]):
        names = rows
    else:
        names = ["n" if entry["n"] > entry["k"] else "k"]
    halves = {name: _half(entry[name]) for name in names}
    if entry["form"] == "gather_swiglu" and "n" in halves:
        halves["n"] += halves["n"] % 2  # SwiGLU pairs the columns.
    return halves


def _halved_layer(entry: Entry) -> Entry:
    """The experts with their tokens, while a token has a choice among them, and then the largest size."""
    if entry["experts"] >= 2 * max(entry["top"], _LEAST_GROUPS):
        return {name: _half(entry[name]) for name in ("experts", "tokens")}
    largest = max(("tokens", "hidden", "inner"), key=entry.__getitem__)
    return {largest: _half(entry[largest])}


def _halved_reduce(entry: Entry) -> Entry:
    """The outermost axis that is longer than 1."""
    shape = entry["shape"]
    return {"shape": _with_half(shape, next((axis for axis, size in enumerate(shape) if size > 1), 0))}
