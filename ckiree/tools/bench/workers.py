"""The processes of a benchmark: many that compile, and then one that measures."""

import contextlib
import os
from concurrent import futures
from functools import partial

from ckiree import tuning
from ckiree.errors import one_line
from ckiree.lowering.targets import PROCESSORS_VARIABLE, find_target
from ckiree.processes import Pool, Worker
from ckiree.runtime.devices import best_target
from ckiree.tools.bench.cases import Case, Settings

MEASURE = "ckiree.tools.bench.measure"
_COMPILED_PEER_FAMILIES = ("reduce", "gemm_fused", "experts", "experts_training", "experts_quantised")
_PEER_COMPILERS = 6  # Each holds PyTorch and a case's tensors.


def worker_for(module: str, settings: Settings) -> Worker:
    """The module's `start` takes the settings."""
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # Or each worker starts a pool of its own.
    if not settings.tuned:
        environment[tuning.VARIABLE] = os.devnull
    if settings.target == "cpu":
        # Two OpenMP threads that wake on one core spin against each other, and a call takes 1000 times as long.
        environment |= {
            name: os.environ.get(name, value) for name, value in (("OMP_PROC_BIND", "true"), ("OMP_PLACES", "cores"))
        }
    elif settings.target != best_target():  # An earlier GPU's code should still fill this one.
        environment[PROCESSORS_VARIABLE] = str(find_target(best_target()).processors)
    return Worker(module, (settings,), **environment)


def compile_all(cases: list[Case], settings: Settings) -> list[str | None]:
    """Each case's failure to compile, or None."""
    ours, theirs = (
        Pool(partial(worker_for, __name__, settings)),
        Pool(partial(worker_for, MEASURE, settings), _PEER_COMPILERS),
    )
    with contextlib.closing(ours), contextlib.closing(theirs):
        peers = [case for case in cases if case.family in _COMPILED_PEER_FAMILIES and settings.peers]
        warming = [
            theirs.submit(theirs.call, "warm_peers", case, settings) for case in peers if settings.target != "cpu"
        ]
        jobs = [ours.submit(ours.call, "compile_case", case, settings) for case in cases]
        futures.wait(warming)  # A failure shows again when it is timed.
        return [one_line(error) if (error := job.exception()) else None for job in jobs]


# The rest runs in the workers.


def start(settings: Settings) -> None:
    import ckiree.lowering.module.driver  # noqa: F401


def compile_case(case: Case, settings: Settings) -> None:
    """Fills our disk cache and the CUDA driver's."""
    for stage in case.stages:
        stage.kernel(settings.target).preload()
