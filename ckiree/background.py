"""Compiles kernels ahead of their first call, on all cores."""

import functools
import threading
from concurrent import futures
from typing import Any, NoReturn

from tqdm import tqdm

from ckiree import compilation
from ckiree.ops.problem import Problem
from ckiree.processes import Pool, Worker
from ckiree.progress import new_bar
from ckiree.runtime.devices import at_fork
from ckiree.runtime.spaces import Space
from ckiree.tuning import bound, representative

_MOST_READY = 4096
_IDLE_SECONDS = 10  # A model's first pass asks for kernels layer by layer, so the bar and the processes wait for more.


class _Missing(Exception):
    pass


def _standing_for(problem: Problem | str) -> Problem | str:
    return problem if isinstance(problem, str) else representative(problem)


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pool = Pool(functools.partial(Worker, compilation.__name__))
        self._pending: dict[tuple[Problem | str, Space], futures.Future[None]] = {}
        self._ready: set[tuple[Problem | str, Space]] = set()
        self._lock, self._idle = threading.Lock(), threading.Timer(0, self._rest)
        self._progress: tqdm[NoReturn] | None = None
        self._is_shown = self._is_closed = False

    def start(self, problem: Problem | str, space: Space) -> None:
        """Returns at once. A failure is left for the kernel's first call to meet."""
        key = (_standing_for(problem), space)
        with self._lock:
            if key in self._pending or key in self._ready:
                return
            job = self._pending[key] = self._pool.submit(self._compile, *key)
            self._count(0)
        job.add_done_callback(lambda _: self._finish(key))

    def _finish(self, key: tuple[Problem | str, Space]) -> None:
        with self._lock:
            del self._pending[key]
            if len(self._ready) >= _MOST_READY:
                self._ready.clear()
            self._ready.add(key)
            self._count(1)
            if not self._pending and not self._is_closed:  # Python may refuse new threads as it exits.
                self._idle.cancel()
                self._idle = threading.Timer(_IDLE_SECONDS, self._rest)
                self._idle.daemon = True
                self._idle.start()

    def _count(self, finished: int) -> None:
        """While nothing compiles, the bar gives its line back for the program's own output."""
        if self._progress is not None:
            self._progress.total = self._progress.n + finished + len(self._pending)
            self._is_shown |= bool(self._progress.update(finished))
            if self._is_shown and not self._pending:
                self._progress.clear()

    def _rest(self) -> None:
        with self._lock:
            if not self._pending:
                self._close_bar()
                self._pool.release()

    def _close_bar(self) -> None:
        if self._progress is not None:
            self._progress.close()
        self._progress, self._is_shown = None, False

    def kernel(self, problem: Problem | str, space: Space) -> Any:
        """The kernel, now: one that is still waiting for its turn is compiled by the caller. A problem's is bound."""
        standing = _standing_for(problem)
        if (job := self._pending.get((standing, space))) and not job.cancel():
            futures.wait([job])
        kernel = compilation.compile(standing, target=space.target())
        return kernel if isinstance(problem, str) else bound(kernel, problem)

    def is_compiled(self, problem: Problem, space: Space) -> bool:
        """Whether the cache has its kernel."""

        def refuse(*_: Any) -> bytes:
            raise _Missing

        outer = compilation.BUILD.set(refuse)
        try:
            compilation.compile(representative(problem), target=space.target())
        except _Missing:
            return False
        finally:
            compilation.BUILD.reset(outer)
        return True

    def cancel(self) -> None:
        self._is_closed = True
        self._pool.close()
        with self._lock:
            self._close_bar()

    def wait(self) -> None:
        with self._lock:
            jobs = list(self._pending.values())
        futures.wait(jobs)

    def _compile(self, problem: Problem | str, space: Space) -> None:
        compilation.BUILD.set(self._build)
        compilation.compile(problem, target=space.target()).preload(space.index)

    def _build(self, *arguments: Any) -> bytes:
        with self._lock:
            if self._progress is None:
                self._progress = new_bar("compiling", len(self._pending), unit="kernel")
        return self._pool.call("build", *arguments, False)


queue = _Queue()
at_fork(after_in_child=queue.reset)  # A fork has none of the threads.
threading._register_atexit(queue.cancel)  # type: ignore[attr-defined]  # `atexit` would run after every job had.
