"""One axis of a convolution, in a form that serves all three directions."""

from dataclasses import dataclass

from ckiree.dialects.values import Bool, Int, ceil_div, within
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.sizes import is_below


@dataclass(frozen=True, kw_only=True)
class ViewAxis(Axis):
    """Result `step * phases + phase` and tap f meet at input `step * pace + lowest + place(phase, f)`.

    Backward-data is `transposed`: its input is the output's gradient, and each phase of its stride has its own taps.
    """

    transposed: bool = False

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    def phases_at_once(self, taps: int) -> int:
        """Those that a register tile holds, if a step takes so many taps."""
        return self.phases if taps > 1 else 1

    @property
    def pace(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def steps(self) -> Int:
        return ceil_div(self.output, self.phases)

    @property
    def lowest(self) -> int:
        reach = (self.filter - 1) * self.dilation
        return ceil_div(self.padding - reach, self.stride) if self.transposed else -self.padding

    def place(self, phase: Int, tap: Int) -> Int:
        return self.distance(phase, tap, -self.lowest) // self.stride if self.transposed else tap * self.dilation

    def meets(self, phase: Int, tap: Int) -> Bool:
        return self.phases == 1 or within((self.distance(phase, tap, -self.lowest) + self.stride) % self.stride, 1)

    def span(self, steps: Int) -> Int:
        """The inputs that so many steps reach."""
        last = max(self.place(self.phases - 1, 0), self.place(0, self.filter - 1), 0)
        return (steps - 1) * self.pace + (last + 1)

    def inputs(self, pixels: int, taps: int) -> int:
        """About those that a step of a register tile loads."""
        return min(pixels * taps, ((pixels - 1) * self.stride + (taps - 1) * self.dilation) // self.phases + 1)

    @property
    def overhangs(self) -> bool:
        return self.lowest < 0 or not is_below(self.lowest + self.span(self.steps) - 1, self.input)

    @property
    def is_pointwise(self) -> bool:
        return (self.filter, self.stride, self.padding, self.input) == (1, 1, 0, self.output)
