"""The pieces of CK's output lines."""

import math
from collections.abc import Sequence
from typing import Any

from ckiree.ops import Conv
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import dense_strides


def descriptor(lengths: Sequence[int], order: Sequence[int]) -> str:
    """A dense tensor, whose `order` lists its axes from the outermost in memory."""
    strides = dense_strides(lengths, order)
    return f"dim {len(lengths)}, lengths {{{', '.join(map(str, lengths))}}}, strides {{{', '.join(map(str, strides))}}}"


def conv_descriptors(problem: Conv) -> list[str]:
    """CK lists the axes in one order, whatever the layout."""
    lines, sizes = [], problem.sizes()
    for label, tensor, letters in (("in", "x", "gnci"), ("wei", "w", "gkcf"), ("out", "y", "gnko")):
        listed = [*letters[:3], *(f"{letters[3]}{axis}" for axis in range(problem.rank))]
        order = [listed.index(index) for axis in problem.axes(tensor) for index in axis]
        lines.append(f"{label}: {descriptor([sizes[index] for index in listed], order)}")
    return lines


def figures(record: dict[str, Any]) -> tuple[float, float, float]:
    """Milliseconds, TFlops and GB/s. For an untimed run CK divides by a time of 0."""
    return record.get("ms", 0), record.get("tflops", math.inf), record.get("gb_per_s", math.inf)


def perf(record: dict[str, Any], *, tflops: bool = True, width: int = 1) -> str:
    ms, rate, bandwidth = figures(record)
    return f"Perf: {ms:{width}g} ms, {f'{rate:g} TFlops, ' * tflops}{bandwidth:g} GB/s"


def kernel_name(kernel: Kernel) -> str:
    """What stands where CK prints a type string: the target and the schedules that ran."""
    names = [schedule["schedule"] for schedule in kernel.manifest.schedules]
    return f"ckiree<{', '.join([kernel.manifest.target, *names])}>"
