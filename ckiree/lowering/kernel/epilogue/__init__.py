"""The one epilogue of the GPU matrix schedules. A schedule hands it a thread's sums, and says where they belong."""

from collections.abc import Callable, Sequence

from ckiree.dialects.values import Value
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Team
from ckiree.lowering.kernel.epilogue.mending import mended_fragment, mended_vector
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.epilogue.totals import accumulate
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import Epilogue

# Regroups a team's sums into whole vectors, and passes them through the stores.
Regrouping = Callable[[Block, Epilogue, Fragment, Destination, Team], None]


def finish(
    block: Block, epilogue: Epilogue, sums: Fragment, destination: Destination, team: Team, store: Regrouping
) -> None:
    """All threads of the team call this. Totals come before the stores, which may overwrite what they read."""
    if epilogue.terms:
        sums = mended_fragment(block, epilogue.terms, sums, destination)
    if epilogue.totals:
        accumulate(block, epilogue.totals, sums, destination, team)
    store(block, epilogue, sums, destination, team)


def finish_vector(scope: Scope, epilogue: Epilogue, along: str, sums: Sequence[Value]) -> None:
    """For a kernel whose threads each finish whole vectors, which start at the scope's `along`."""
    store_sums(scope, epilogue.stores, along, [mended_vector(scope, epilogue.terms, along, sums[0]), *sums[1:]])
