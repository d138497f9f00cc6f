"""The processes of a benchmark: many that compile, and then one that measures."""

import multiprocessing
import os
import pkgutil
import signal
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ckiree import tuning
from ckiree.errors import INSTALL_ADVICE, DeviceError, one_line
from ckiree.tools.bench.cases import Case, Settings

MEASURE = "ckiree.tools.bench.measure"
_COMPILED_PEER_FAMILIES = ("reduce", "gemm_fused")
_PEER_COMPILERS = 6  # Each holds PyTorch and a case's tensors.
_HEALTH_SECONDS = 20


def _pool(size: int, settings: Settings) -> ProcessPoolExecutor:
    # CUDA does not survive a fork.
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _enter_worker, (settings,))


def _enter_worker(settings: Settings) -> None:
    if not settings.tuned:
        os.environ[tuning.VARIABLE] = os.devnull
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each worker starts a pool of its own.
    if settings.target == "cpu":
        # Two OpenMP threads that wake on one core spin against each other, and a call takes 1000 times as long.
        os.environ.setdefault("OMP_PROC_BIND", "true")
        os.environ.setdefault("OMP_PLACES", "cores")


def _call(module: str, function: str, *arguments: Any) -> Any:
    """Only a worker imports the module. Failures come back as one line, since not every error survives pickling."""
    try:
        return pkgutil.resolve_name(f"{module}:{function}")(*arguments)
    except ModuleNotFoundError as error:
        raise DeviceError(f"this needs {error.name}: {INSTALL_ADVICE}") from None
    except Exception as error:
        raise DeviceError(one_line(error)) from None


def _compile(case: Case, settings: Settings) -> str | None:
    """Fills our disk cache and the CUDA driver's. Returns what went wrong, if anything."""
    try:
        case.kernel(settings.target).preload()
    except Exception as error:
        return one_line(error)
    return None


def compile_all(cases: list[Case], settings: Settings) -> list[str | None]:
    """Each case's failure to compile, or None."""
    compiles_peers = settings.peers and settings.target != "cpu"
    with _pool(min(len(cases), os.cpu_count() or 1), settings) as ours, _pool(_PEER_COMPILERS, settings) as theirs:
        for case in cases:
            if compiles_peers and case.family in _COMPILED_PEER_FAMILIES:
                # A failure shows again when it is timed.
                theirs.submit(_call, MEASURE, "warm_peers", case, settings)
        futures = [ours.submit(_compile, case, settings) for case in cases]
        return [one_line(error) if (error := future.exception()) else future.result() for future in futures]


class Worker:
    """A process that runs a module's functions, and is replaced when one of them faults or hangs.

    The module's `start(settings)` is called first, and again after a failure, to learn if the process is still usable.
    """

    def __init__(self, module: str, settings: Settings) -> None:
        self._module, self._settings, self._is_closed = module, settings, False
        self._start()

    def _start(self) -> None:
        self._pool = _pool(1, self._settings)
        # The process inherits the mask, so Ctrl-C never makes it print a traceback. Its parent ends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = self._pool.submit(os.getpid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._started = self._pool.submit(_call, self._module, "start", self._settings)

    def started(self) -> Any:
        """Waits for what `start` returns."""
        return self._started.result()

    def call(self, function: str, *arguments: Any, timeout: float) -> Any:
        """Any failure is a DeviceError."""
        try:
            self.started()
            return self._pool.submit(_call, self._module, function, *arguments).result(timeout)
        except Exception as error:
            is_late = isinstance(error, TimeoutError)
            if (is_late or not self._is_healthy()) and not self._is_closed:
                self._stop()
                self._start()
            raise DeviceError(f"no result in {timeout:.3g} s" if is_late else one_line(error)) from None

    def _is_healthy(self) -> bool:
        try:
            self._pool.submit(_call, self._module, "start", self._settings).result(_HEALTH_SECONDS)
        except Exception:
            return False
        return True

    def _stop(self) -> None:
        for child in multiprocessing.active_children():
            if not self._process.exception() and child.pid == self._process.result():
                child.kill()
        self._pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._is_closed = True
        self._stop()
