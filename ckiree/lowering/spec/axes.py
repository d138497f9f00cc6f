"""A convolution's spatial axis, and how backward-data splits it into phases.

The inputs with one remainder of the stride are a phase. Only some taps reach each, so no zeros need be multiplied.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from ckiree.lowering.spec.expressions import Extent, Poly
from ckiree.lowering.spec.sizes import is_below, typical

Index = Any  # An integer, a polynomial or a kernel's value.


@dataclass(frozen=True, kw_only=True)
class Axis:
    """A spatial axis: output o and filter tap f meet at input i = o * stride + f * dilation - padding."""

    input: Extent
    output: Extent
    filter: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def reads_padding(self) -> bool:
        last = (self.output - 1) * self.stride + (self.filter - 1) * self.dilation
        return self.padding > 0 or not is_below(last, self.input)

    @property
    def reach(self) -> int | None:
        """A bound on a window's length, and on how far from the input's ends the outermost windows begin."""
        span, beyond = (self.filter - 1) * self.dilation + self.stride, self.input_at(self.output - 1, 0) - self.input
        most = abs(typical(beyond)) + self.stride
        is_bounded = is_below(beyond, most + 1) and is_below(-most - 1, beyond)
        return max(abs(self.padding), most) + span if is_bounded else None

    @property
    def typical(self) -> Self:
        return replace(self, input=typical(self.input), output=typical(self.output))

    @property
    def windows_tile(self) -> bool:
        """Whether each input lies in exactly one window."""
        side_by_side = self.filter == self.stride and (self.dilation == 1 or self.filter == 1)
        return side_by_side and self.padding == 0 and self.input == self.output * self.stride

    def input_at(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.padding

    def distance(self, input: Index, tap: Index, lift: int = 0) -> Index:
        """The stride times the output that joins an input to a tap. The two meet only if that is a whole number.

        Kernels divide without signs, so `lift` more outputs can keep it from being negative.
        """
        return input + (self.padding + lift * self.stride) - tap * self.dilation

    @property
    def phases_met(self) -> int:
        """Those that may have an input."""
        return min(self.stride, self.input) if isinstance(self.input, int) else self.stride

    def phase_of(self, tap: int) -> int:
        return self.input_at(0, tap) % self.stride

    @property
    def tap_period(self) -> int:
        """From one of a phase's taps to the next."""
        return self.stride // math.gcd(self.stride, self.dilation)

    def taps_of(self, phase: Poly) -> tuple[Poly, Poly]:
        """The first tap that meets a phase, and the number that do."""
        common, period, reach = self.stride // self.tap_period, self.tap_period, phase + self.padding
        first = reach // common * pow(self.dilation // common, -1, period) % period
        any_meets = (Poly.of(common) - reach % common) // common
        return first, any_meets * ((Poly.of(self.filter + period - 1) - first) // period)
