"""What an artifact says about itself. It travels as JSON in the entry function's reflection attributes."""

import builtins
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ckiree.errors import ArgumentError
from ckiree.runtime.formulas import Formula, evaluator

FORMAT = 2
TAG_BYTES = 16
REFLECTION_KEY = "ckiree.manifest"


@dataclass(frozen=True, kw_only=True)
class Argument:
    """An array as the caller sees it. The entry function takes `array.transpose(order)`, C-contiguous.

    A string in `shape` names a run-time size; equal names are equal sizes, and "?" is any size.
    """

    name: str
    dtype: str
    shape: list[int | str]
    order: list[int]
    by_value: bool = False  # A number, which a GPU's kernels take as an argument. Such inputs come last.


@dataclass(frozen=True, kw_only=True)
class Constant:
    """So many bytes of the file, which the bytes of the hexadecimal `tag` follow."""

    bytes: int
    tag: str

    def data(self, binary: builtins.bytes) -> builtins.bytes:
        end = binary.index(bytes.fromhex(self.tag))
        return binary[end - self.bytes : end]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A kernel that takes a pointer to each of its `buffers`, and then its `sizes` as 32-bit integers."""

    name: str
    blocks: Formula
    threads: int
    shared_bytes: int
    buffers: list[int]
    sizes: list[Formula]  # A scalar's bits are the sizes "alpha.0" and, if it has 64, "alpha.1".

    def with_blocks(self, blocks: int) -> "Launch":
        if blocks == self.blocks:
            return self
        launch = object.__new__(Launch)  # `replace` takes five times as long.
        vars(launch).update(vars(self), blocks=blocks)
        return launch


@dataclass(frozen=True, kw_only=True)
class Bound:
    """The kernels rely on `size` being from `least` to `most`."""

    what: str
    size: Formula
    least: Formula
    most: Formula


@dataclass(frozen=True, kw_only=True)
class LaunchList:
    """The dispatches of a module that holds nothing else, so that they can run without IREE's VM.

    Buffers are numbered through the inputs, the outputs, the constants and the scratch.
    Such a module also exports `into`, which takes the inputs and then the outputs, and fills those in place.
    """

    into: str
    derived: dict[str, Formula]  # The run-time sizes that no input has. Each may use those before it.
    bounds: list[Bound] = field(default_factory=list)
    constants: list[Constant]
    scratch: list[Formula]  # The bytes of each buffer. None needs initial contents.
    launches: list[Launch]

    def derive(self, sizes: dict[str, int]) -> None:
        """Adds the derived sizes to those of a call's arrays, and checks the bounds."""
        values = iter(self._derive(sizes))
        for bound, size, least, most in zip(self.bounds, values, values, values):
            if not least <= size <= most:
                allowed = least if least == most else f"from {least} to {most}"
                raise ArgumentError(f"{bound.what} is {size}; for this kernel it must be {allowed}")

    @cached_property
    def _derive(self) -> Callable[[dict[str, int]], list[int]]:
        return evaluator(self.derived, [part for each in self.bounds for part in (each.size, each.least, each.most)])

    @cached_property
    def scratch_bytes(self) -> Callable[[dict[str, int]], list[int]]:
        """This and the next two take the derived sizes too."""
        return evaluator({}, self.scratch)

    @cached_property
    def blocks(self) -> Callable[[dict[str, int]], list[int]]:
        return evaluator({}, [each.blocks for each in self.launches])

    @cached_property
    def words(self) -> Callable[[dict[str, int]], list[int]]:
        """The sizes of one launch after another."""
        return evaluator({}, [size for each in self.launches for size in each.sizes])


@dataclass(frozen=True, kw_only=True)
class LeftOp:
    op: str
    line: int | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    target: str
    driver: str
    cpu_features: list[str]
    function: str  # Takes the inputs and returns new outputs.
    inputs: list[Argument]  # One named "out" holds the old values of the first output.
    outputs: list[Argument]
    # For a list of GEMMs, what each column of the "table" input is promised to be a multiple of.
    table_multiples: list[int] | None
    problem: dict[str, Any] | None  # None for a hand-written module.
    tile: dict[str, Any] | None = None
    tile_notes: dict[str, str] = field(default_factory=dict)  # For each given field, "honoured" or how it was adapted.
    specialization: str | None = None  # CK's name for the kind of the one convolution.
    schedules: list[dict[str, Any]] = field(default_factory=list)  # Each has a "schedule" name and its parameters.
    left_to_iree: list[LeftOp] = field(default_factory=list)
    direct: LaunchList | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Manifest":
        data = json.loads(text)
        if data["format"] not in range(1, FORMAT + 1):
            raise ArgumentError(
                f"the artifact has format {data['format']}, and this ckiree reads formats 1 to {FORMAT}; upgrade it"
            )
        if data["format"] == 1:
            data = _from_format_1(data)
        for name, record in (("inputs", Argument), ("outputs", Argument), ("left_to_iree", LeftOp)):
            data[name] = [record(**each) for each in data[name]]
        if direct := data["direct"]:
            constants = [Constant(**each) for each in direct["constants"]]
            launches = [Launch(**each) for each in direct["launches"]]
            bounds = [Bound(**each) for each in direct.get("bounds", ())]
            data["direct"] = LaunchList(**direct | {"constants": constants, "launches": launches, "bounds": bounds})
        return Manifest(**data)


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """There every launch took all the buffers and sizes, and the specialization was listed as a schedule."""
    if direct := data["direct"]:
        buffers = list(range(len(data["inputs"]) + len(data["outputs"]) + len(direct["scratch"])))
        data["direct"] = {
            "into": direct["into"],
            "derived": {},
            "constants": [],
            "scratch": [
                ["product", each["bytes"], *each["times"]] if each["times"] else each["bytes"]
                for each in direct["scratch"]
            ],
            "launches": [each | {"buffers": buffers, "sizes": direct["sizes"]} for each in direct["launches"]],
        }
    if data["problem"]:  # It could hold a default type that no operand has.
        data["problem"]["dtype"] = data["inputs"][0]["dtype"]
    named = [each["specialization"] for each in data["schedules"] if "specialization" in each]
    schedules = [each for each in data["schedules"] if "specialization" not in each]
    return data | {"specialization": named[0] if len(named) == 1 else None, "schedules": schedules, "left_to_iree": []}
