"""What a kernel hands over: its body, and the shape of its launch."""

from collections.abc import Callable
from dataclasses import dataclass

from ckiree.lowering.kernel.block import Block
from ckiree.lowering.spec.expressions import Extent


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    """One launch. `body` emits the code of one block."""

    name: str
    body: Callable[[Block], None]
    blocks: Extent
    threads: int = 1
    shared_bytes: int = 0
    shared_alignment: int = 16
    cluster: int = 1
    blocks_per_processor: int = 0  # If given, registers are limited so that this many blocks fit.
