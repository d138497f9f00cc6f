"""AMD instructions that have no portable form."""

from iree.compiler import ir
from iree.compiler.dialects import rocdl


def keep_order() -> None:
    """LLVM's scheduler moves no instruction across this point."""
    rocdl.sched_barrier(ir.Attribute.parse("#rocdl.sched_group_mask<none>"))
