"""Runs functions in other processes, which a crash or a hang may take down.

Lowering holds the GIL, and CUDA does not survive a fork. `multiprocessing` would run the user's script again in each.
"""

import contextlib
import os
import pickle
import pkgutil
import queue
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ckiree.errors import INSTALL_ADVICE, DeviceError, one_line
from ckiree.runtime.cores import cpu_cores

Result = TypeVar("Result")

MOST_PROCESSES = min(cpu_cores(), 16)  # On a GPU, each may hold a context.
_HEALTH_SECONDS = 20
_MAIN = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from ckiree.processes import serve
serve()
"""


class Worker:
    """A process that runs a module's functions, one at a time, and is replaced when one of them faults or hangs.

    With `start`, the module's function of that name is called first with these arguments. It is called again after a
    failure, to learn if the process is still usable.
    """

    def __init__(self, module: str, start: tuple[Any, ...] | None = None, **environment: str) -> None:
        self._module, self._start, self._environment, self._is_closed = module, start, environment, False
        self._launch()

    def _launch(self) -> None:
        # In a session of its own it gets no Ctrl-C, and so prints no traceback. Its parent ends it.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-I", "-c", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **self._environment},
            start_new_session=True,
        )
        self._send(sys.path)
        self._started: tuple[Any, ...] = () if self._start else (None,)
        if self._start:
            self._send((f"{self._module}:start", pickle.dumps(self._start)))

    def started(self) -> Any:
        """Waits for what `start` returns."""
        self._started = self._started or (self._answer(None),)
        return self._started[0]

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Any failure is a DeviceError."""
        try:
            self.started()
            return self._ask(function, arguments, timeout)
        except DeviceError:
            if not self._is_closed and not self._is_healthy():
                self._stop()
                self._launch()
            raise

    def _ask(self, function: str, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        self._send((f"{self._module}:{function}", pickle.dumps(arguments)))
        return self._answer(timeout)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # If the process has ended, its answer says so.
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()

    def _answer(self, timeout: float | None) -> Any:
        try:
            if not select.select([self._process.stdout], [], [], timeout)[0]:
                self._stop()
                raise DeviceError(f"no result in {timeout:.3g} s")
            failure, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._stop()
            raise DeviceError(f"its process terminated abruptly, with status {self._process.returncode}") from None
        if failure:
            raise DeviceError(failure)
        return result

    def _is_healthy(self) -> bool:
        with contextlib.suppress(DeviceError):
            if self._start:
                self._ask("start", self._start, _HEALTH_SECONDS)
            return bool(self._started) and self._process.poll() is None
        return False

    def _signal(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With any compiler that it has started.

    def _stop(self) -> None:
        self._signal()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()

    def kill(self) -> None:
        self._is_closed = True
        self._signal()

    def close(self) -> None:
        self.kill()
        self._stop()


class Pool:
    """Jobs start in the order given, each in a thread. A job borrows a worker, and one is made if none is idle."""

    def __init__(self, make: Callable[[], Worker], size: int = MOST_PROCESSES) -> None:
        self.size, self._make = size, make
        self._threads = ThreadPoolExecutor(size, "ckiree")
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def submit(self, job: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._threads.submit(job, *arguments)

    @contextlib.contextmanager
    def worker(self) -> Iterator[Worker]:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            self._workers.append(worker := self._make())
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def call(self, function: str, *arguments: Any) -> Any:
        with self.worker() as worker:
            return worker.call(function, *arguments)

    def release(self) -> None:
        """Ends the idle processes."""
        with contextlib.suppress(queue.Empty):
            while worker := self._idle.get_nowait():
                self._workers.remove(worker)
                worker.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:  # A process that holds a GPU is slow to end, so all start on that first.
            worker.kill()
        for worker in self._workers:
            worker.close()


def serve() -> None:
    """A worker's whole life. Failures go back as one line, since not every error survives pickling."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = pickle.dumps((None, pkgutil.resolve_name(name)(*pickle.loads(arguments))))
            except ModuleNotFoundError as error:
                answer = pickle.dumps((f"this needs {error.name}: {INSTALL_ADVICE}", None))
            except Exception as error:
                answer = pickle.dumps((one_line(error), None))
            answers.write(answer)
            answers.flush()
