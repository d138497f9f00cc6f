"""What the emulator's tests share."""

import numpy as np
from iree.compiler import ir

from ckiree.dialects.attributes import new_context
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.module.executables import build_executable
from ckiree.lowering.targets import TARGETS
from ckiree.tools.emulators.mlir import Program

BARRIERS = 60 * 1024  # Their offset in shared memory.


def emulate(body, reads, writes, *, target="sm_90a", lockstep=True, **launch):
    """Runs `body` on arrays that it finds under their names."""
    launch = {"blocks": 1, "threads": 32, "shared_bytes": 63 * 1024, "shared_alignment": 1024} | launch
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            built = build_executable("kernel", Dispatch(name="kernel", body=body, **launch), reads, [], TARGETS[target])
        lowered = str(module)
    buffers = [(reads | writes)[name] for name in built.reads + built.writes]
    Program(lowered).run("kernel", buffers or [np.zeros(1)], [], lockstep=lockstep)


def integers(dtype, *shape):
    """Small enough for every type to hold, and for every sum to be exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype.name)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T
