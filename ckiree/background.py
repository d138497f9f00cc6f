"""Compiles kernels ahead of their first call, on all cores.

Lowering holds the GIL, so each kernel gets a process. `multiprocessing` would run the user's script again in each.
"""

import os
import pickle
import subprocess
import sys
import threading
from concurrent import futures
from typing import Any

from tqdm import tqdm

from ckiree import compilation
from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import Space

_MOST_PROCESSES = 16
_QUIET_SECONDS = 1  # Loading from the cache shows no progress.
_WORKER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from ckiree.compilation import build
sys.stdout.buffer.write(build(*pickle.load(sys.stdin.buffer)))
"""


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pool = futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES), "ckiree")
        self._pending: dict[tuple[Problem, Space], futures.Future[None]] = {}
        self._lock, self._progress = threading.Lock(), tqdm(disable=True)

    def start(self, problem: Problem, space: Space) -> None:
        """Returns at once. A failure is left for the kernel's first call to meet."""
        key = (problem, space)
        with self._lock:
            if key in self._pending:
                return
            if not self._pending:
                self._progress = tqdm(desc="ckiree: compiling", total=0, unit="kernel", delay=_QUIET_SECONDS)
            self._progress.total = self._progress.n + len(self._pending) + 1
            job = self._pending[key] = self._pool.submit(_compile, problem, space)
        job.add_done_callback(lambda _: self._finish(key))

    def _finish(self, key: tuple[Problem, Space]) -> None:
        with self._lock:
            del self._pending[key]
            self._progress.update()
            if not self._pending:
                self._progress.close()

    def kernel(self, problem: Problem, space: Space) -> Kernel:
        """The kernel, now: one that is still waiting for its turn is compiled by the caller."""
        if (job := self._pending.get((problem, space))) and not job.cancel():
            futures.wait([job])
        return compilation.compile(problem, target=space.target())

    def cancel(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def wait(self) -> None:
        with self._lock:
            jobs = list(self._pending.values())
        futures.wait(jobs)


def _compile(problem: Problem, space: Space) -> None:
    compilation.BUILD.set(_build_in_a_process)
    compilation.compile(problem, target=space.target()).preload(space.index)


def _build_in_a_process(*request: Any) -> bytes:
    message = pickle.dumps(sys.path) + pickle.dumps(request)
    return subprocess.run([sys.executable, "-I", "-c", _WORKER], input=message, capture_output=True, check=True).stdout


queue = _Queue()
os.register_at_fork(after_in_child=queue.reset)  # A fork has none of the threads.
threading._register_atexit(queue.cancel)  # type: ignore[attr-defined]  # `atexit` would run after every job had.
