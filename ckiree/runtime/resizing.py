"""Calls at new sizes. Checking a problem takes a millisecond, so only the first call in each class of sizes is checked
that way. A later one is that call with other numbers."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from ckiree.runtime.calls import DenseCall, Shape, Shortcut
from ckiree.runtime.spaces import Space

_MOST_KNOWN = 4096


class Classes(Protocol):
    """One layer's classes of sizes. `shapes` are those of a call's arrays, and `size` is its option that may vary."""

    def fixed(self, shapes: Sequence[Shape], size: Any) -> Hashable:
        """What tells this layer's calls from those of others that have its options."""

    def of(self, shapes: Sequence[Shape], size: Any) -> tuple[Hashable, Shape | None] | None:
        """The class, and the result's shape if the inputs do not give it. None unless both are sure."""


def pattern(shape: Shape) -> tuple[bool, ...]:
    """The strides of single elements say nothing, so those axes have a part in which order an array is taken for."""
    return tuple([size > 1 for size in shape])


class Resizer:
    """Calls with an equal `form` differ at most in their arrays' shapes and strides, and in their `size`."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def learn(
        self, form: Hashable, shapes: Sequence[Shape], size: Any, classes: Classes, call: DenseCall, results: Space
    ) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known = {}
        known = self._known
        known[form] = classes
        classes = known.setdefault((form, classes.fixed(shapes, size)), classes)
        if found := classes.of(shapes, size):
            known[classes, form, found[0]] = call, results

    def shortcut(self, form: Hashable, shapes: Sequence[Shape], strides: Sequence[Shape], size: Any) -> Shortcut | None:
        known = self._known
        classes = (alike := known.get(form)) and known.get((form, alike.fixed(shapes, size)))
        if not classes or not (found := classes.of(shapes, size)):
            return None
        call, results = known.get((classes, form, found[0]), (None, None))
        return call and call.resized(shapes, strides, found[1], results)
