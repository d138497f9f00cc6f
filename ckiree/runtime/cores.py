"""The CPU cores that this process may use, and IREE's worker threads on them."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_MOST_WORKERS = 256  # IREE's limit.
_ROOT = Path("/")


@functools.cache
def cpu_cores() -> int:
    """The physical cores in the process's affinity mask, on all NUMA nodes, and no more than its cgroup's quota."""
    return min(_physical_cores(), _quota(), _MOST_WORKERS)


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """A CPU device that IREE makes in here has a worker for each of those cores."""
    from iree.runtime import flags

    if cpu_cores() < _physical_cores():
        # IREE would pin its workers to the first cores, as it would in every other container on the machine.
        flags.parse_flags(f"--task_topology_group_count={cpu_cores()}")
    else:
        flags.parse_flags("--task_topology_nodes=all", f"--task_topology_max_group_count={cpu_cores()}")
    if sys.platform != "linux":
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _processors())  # IREE goes by the calling thread's mask.
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _processors() -> set[int]:
    """The logical processors. Under OMP_PROC_BIND, importing PyTorch binds a thread to one of OpenMP's places."""
    processors, openmp = os.sched_getaffinity(0), ctypes.CDLL(None)
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, numbers)
        processors.update(numbers)
    return processors


def _physical_cores() -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    folder = _ROOT / "sys/devices/system/cpu"
    return len({_text(folder / f"cpu{each}/topology/thread_siblings_list") or each for each in _processors()})


def _quota() -> int:
    """The cores' worth of time that the process's cgroup and all those above it allow, in either version."""
    cores = _MOST_WORKERS
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group, files = Path(name.lstrip("/")), ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ["cpu.max"]
        for each in (group, *group.parents):  # A container may see only its own group, as the root.
            folder = _ROOT / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
            match " ".join(_text(folder / file) for file in files).split():
                case [time, period] if time.isdigit():
                    cores = min(cores, math.ceil(int(time) / int(period)))
    return cores


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
