"""AMD instructions that have no portable form."""

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, rocdl

from ckiree.dialects.memory import Pointer


def keep_order() -> None:
    """LLVM's scheduler moves no instruction across this point."""
    rocdl.sched_barrier(ir.Attribute.parse("#rocdl.sched_group_mask<none>"))


def load_to_lds(first: Pointer, source: Pointer, size: int) -> None:
    """Starts a copy of `size` bytes for each lane, to `first + lane * size`. All lanes give the same `first`."""
    rocdl.load_async_to_lds(source.ir, first.ir, size, 0)


def wait_for_loads() -> None:
    amdgpu.memory_counter_wait(load=0)
