"""The cores that a process may use, on made-up machines and on this one."""

import ctypes.util
import os
import sys

import pytest

from ckiree.runtime import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")
V1 = {"proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n0::/", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
V2 = {"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/job/cpu.max": "max 100000"}


@pytest.mark.parametrize(
    "mask, files, count",
    [
        (range(192), {}, 96),
        ([0, 96, 50], V2, 2),
        (range(192), V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (range(4), V2 | {"sys/fs/cgroup/cpu.max": "800000 100000"}, 4),
        (range(192), V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 96),
        (range(192), V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000"}, 1),
    ],
)
def test_siblings_count_once_and_a_quota_limits_them(mask, files, count, monkeypatch, tmp_path):
    siblings = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 96},{n % 96 + 96}" for n in mask}
    for name, text in (files | siblings).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_processors", lambda: set(mask))
    assert cores.cpu_cores.__wrapped__() == count


WORKERS = """
import ctypes, os, pathlib, time
{}
import iree.runtime
from ckiree.lowering.targets import find_target
from ckiree.runtime import cores
{}
folder = pathlib.Path("/proc/self/task")
before, older = os.sched_getaffinity(0), set(folder.iterdir())
with cores.starting_workers():
    device = iree.runtime.get_device("local-task")
tasks = set(folder.iterdir()) - older
while not all("iree" in (each / "comm").read_text() for each in tasks):  # Each thread names itself.
    time.sleep(0.01)
workers = [int(each.name) for each in tasks if "iree-worker" in (each / "comm").read_text()]
assert os.sched_getaffinity(0) == before
print(find_target("cpu").cores, len(workers), len(set().union(*map(os.sched_getaffinity, workers))))
"""


def test_a_narrow_mask_gives_one_worker(python):
    assert python(WORKERS.format("os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])", "")) == "1 1 1"


def test_workers_under_a_quota_are_not_pinned(python):
    if cores._physical_cores() < 2:
        pytest.skip("needs two cores")
    assert python(WORKERS.format("", "cores._quota = lambda: 1")) == f"1 1 {len(os.sched_getaffinity(0))}"


def test_a_thread_that_openmp_bound_still_gets_all_cores(python, monkeypatch):
    if not (library := ctypes.util.find_library("gomp")):
        pytest.skip("needs OpenMP")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    binding = f"ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL); assert len(os.sched_getaffinity(0)) == 1"
    assert python(WORKERS.format(binding, "")).split()[:2] == [str(cores.cpu_cores())] * 2
