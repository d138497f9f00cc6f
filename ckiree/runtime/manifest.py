"""What an artifact says about itself. It travels as JSON in the entry function's reflection attributes."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from ckiree.errors import ArgumentError

FORMAT = 1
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


@dataclass(frozen=True, kw_only=True)
class Scratch:
    """A buffer that needs no initial contents, of `bytes` times the named run-time sizes."""

    bytes: int
    times: list[str]


@dataclass(frozen=True, kw_only=True)
class Launch:
    name: str
    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class LaunchList:
    """The dispatches of a module that holds nothing else, so that they can run without IREE's VM.

    Each takes a pointer to every input, output and scratch buffer, then `sizes` as 32-bit integers.
    Such a module also exports `into`, which takes the inputs and then the outputs, and fills those in place.
    """

    into: str
    scratch: list[Scratch]
    sizes: list[str]
    launches: list[Launch]

    def scratch_bytes(self, sizes: dict[str, int]) -> list[int]:
        return [each.bytes * math.prod(sizes[name] for name in each.times) for each in self.scratch]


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
    tile: dict[str, Any] | None
    tile_notes: dict[str, str]  # For each given field, "honoured" or how it was adapted.
    schedules: list[dict[str, Any]]  # Each has a "schedule" name and its parameters.
    direct: LaunchList | None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Manifest":
        data = json.loads(text)
        if data["format"] != FORMAT:
            raise ArgumentError(
                f"the artifact has format {data['format']}, and this ckiree reads format {FORMAT}; upgrade it"
            )
        for side in ("inputs", "outputs"):
            data[side] = [Argument(**argument) for argument in data[side]]
        if direct := data["direct"]:
            scratch = [Scratch(**each) for each in direct["scratch"]]
            launches = [Launch(**each) for each in direct["launches"]]
            data["direct"] = LaunchList(**direct | {"scratch": scratch, "launches": launches})
        return Manifest(**data)
