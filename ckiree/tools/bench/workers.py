"""The processes of a benchmark: many that compile, and then one that measures."""

import multiprocessing
import os
import pkgutil
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ckiree import tuning
from ckiree.errors import DeviceError, one_line
from ckiree.tools.bench.cases import Case, Settings

_MEASURE = "ckiree.tools.bench.measure"
_COMPILED_PEER_FAMILIES = ("reduce", "gemm_fused")
_PEER_COMPILERS = 6  # Each holds PyTorch and a case's tensors.


def _pool(size: int, settings: Settings) -> ProcessPoolExecutor:
    # CUDA does not survive a fork.
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _enter_worker, (settings,))


def _enter_worker(settings: Settings) -> None:
    if not settings.tuned:
        os.environ[tuning.VARIABLE] = os.devnull
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each worker starts a pool of its own.


def ignore_interrupts() -> None:
    """For a worker that its parent ends, so that Ctrl-C prints no traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _with_torch(function: str, *arguments: Any) -> Any:
    """Calls "MODULE:NAME", which only a worker imports. Its failures come back as one line."""
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except ModuleNotFoundError as error:
        raise DeviceError(f"timing needs {error.name}: pip install 'ckiree[bench]'") from None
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
                theirs.submit(_with_torch, f"{_MEASURE}:warm_peers", case, settings)
        futures = [ours.submit(_compile, case, settings) for case in cases]
        return [one_line(error) if (error := future.exception()) else future.result() for future in futures]


class Measurer:
    """A process that measures cases, and is replaced when one of them faults or hangs."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._start()

    def _start(self) -> None:
        self._pool = _pool(1, self._settings)
        self._pool.submit(ignore_interrupts)
        self._process = self._pool.submit(os.getpid)
        self._device = self._pool.submit(_with_torch, f"{_MEASURE}:start", self._settings)

    def device(self) -> str:
        return self._device.result()

    def records(self, cases: list[Case], failures: list[str | None]) -> Iterator[dict[str, Any]]:
        for case, failure in zip(cases, failures):
            record = {"valid": False, "failure": failure} if failure else self._measure(case)
            yield {"family": case.family, "name": case.name} | record

    def _measure(self, case: Case) -> dict[str, Any]:
        self.device()
        try:
            return self.call(f"{_MEASURE}:measure", case, self._settings, timeout=self._timeout)
        except DeviceError as error:
            return {"valid": False, "failure": str(error)}

    def call(self, function: str, *arguments: Any, timeout: float) -> Any:
        """The result of "MODULE:NAME" in the process. Any failure is a DeviceError."""
        self.device()
        try:
            return self._pool.submit(_with_torch, function, *arguments).result(timeout)
        except Exception as error:
            is_late = isinstance(error, TimeoutError)
            if is_late or not self._is_healthy():
                self.close()
                self._start()
            raise DeviceError(f"no result in {timeout:.3g} s" if is_late else one_line(error)) from None

    def _is_healthy(self) -> bool:
        try:
            return bool(self._pool.submit(_with_torch, f"{_MEASURE}:start", self._settings).result(self._timeout))
        except Exception:
            return False

    def close(self) -> None:
        for child in multiprocessing.active_children():
            if child.pid == self._process.result():
                child.kill()
        self._pool.shutdown(cancel_futures=True)
