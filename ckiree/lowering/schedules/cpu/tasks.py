"""Hands a kernel's tasks to the cores one at a time."""

from collections.abc import Callable
from dataclasses import replace

from ckiree.dialects.control import when
from ckiree.dialects.simd import LINE_BYTES
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch

BLOCKS_PER_CLAIM = 8


def dispatch_of(name: str, body: Callable[[Block], None], tasks: int, scratch_bytes: int = 0) -> Dispatch:
    """IREE's workers claim blocks in eights, so 24 would fall 16 to 8 on two cores. One block of each claim works."""
    spacing = BLOCKS_PER_CLAIM if tasks > 1 else 1

    def first_of_claim(block: Block) -> None:
        with when(spacing == 1 or (block.index % spacing).eq(0)):
            body(replace(block, index=block.index // spacing))

    return Dispatch(
        name=name, body=first_of_claim, blocks=tasks * spacing, shared_bytes=scratch_bytes, shared_alignment=LINE_BYTES
    )
