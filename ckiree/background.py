"""Compiles kernels ahead of their first call, on all cores."""

import functools
import threading
from concurrent import futures

from tqdm import tqdm

from ckiree import compilation
from ckiree.ops.problem import Problem
from ckiree.processes import Pool, Worker
from ckiree.runtime.devices import at_fork
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import Space

_QUIET_SECONDS = 1  # Loading from the cache shows no progress.


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pool = Pool(functools.partial(Worker, compilation.__name__))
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
            job = self._pending[key] = self._pool.submit(self._compile, problem, space)
        job.add_done_callback(lambda _: self._finish(key))

    def _finish(self, key: tuple[Problem, Space]) -> None:
        with self._lock:
            del self._pending[key]
            self._progress.update()
            if not self._pending:
                self._progress.close()
                self._pool.release()

    def kernel(self, problem: Problem, space: Space) -> Kernel:
        """The kernel, now: one that is still waiting for its turn is compiled by the caller."""
        if (job := self._pending.get((problem, space))) and not job.cancel():
            futures.wait([job])
        return compilation.compile(problem, target=space.target())

    def cancel(self) -> None:
        self._pool.close()

    def wait(self) -> None:
        with self._lock:
            jobs = list(self._pending.values())
        futures.wait(jobs)

    def _compile(self, problem: Problem, space: Space) -> None:
        compilation.BUILD.set(functools.partial(self._pool.call, "build"))
        compilation.compile(problem, target=space.target()).preload(space.index)


queue = _Queue()
at_fork(after_in_child=queue.reset)  # A fork has none of the threads.
threading._register_atexit(queue.cancel)  # type: ignore[attr-defined]  # `atexit` would run after every job had.
