"""The tuning file: for each device and problem, the schedules that `ckiree tune` found fastest."""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from ckiree.errors import CkireeError
from ckiree.limits import LARGEST_JSON_BYTES
from ckiree.lowering.targets import Target
from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
from ckiree.ops.conv import classes as conv_classes
from ckiree.ops.experts import classes as experts_classes
from ckiree.ops.gemm import classes as gemm_classes
from ckiree.ops.problem import RUN_TIME, Problem
from ckiree.ops.reduce import classes as reduce_classes
from ckiree.runtime import devices
from ckiree.runtime.bound import BoundKernel
from ckiree.runtime.calls import Shape
from ckiree.runtime.files import read_bytes, write_atomically
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.resizing import Classes

VERSION = 1
VARIABLE = "CKIREE_TUNING_FILE"
_LOCK_SECONDS = 30
_NEUTRAL = {"alpha": 1.0, "beta": 0.0}
_EARLIER_TARGETS = {"sm_100": "sm_89", "sm_103": "sm_89", "sm_121": "sm_120"}  # What files of 0.1 call these GPUs.

Schedules = list[dict[str, Any]]


def path() -> Path:
    return Path(os.environ.get(VARIABLE) or platformdirs.user_data_path("ckiree") / "tuning.json")


def representative(problem: Problem) -> Problem:
    """The problem whose kernel, once it is `bound`, the public functions use for this one.

    It takes the sizes of a whole class, alpha and beta at run time. A problem that has been tuned stays as it is.
    """
    scalars = {name: RUN_TIME for name, neutral in _NEUTRAL.items() if getattr(problem, name) != neutral}
    if not scalars and not isinstance(problem, Conv | Reduce) or _is_tuned(problem):
        return subject(problem)
    problem = problem.with_checked(**scalars) if scalars else problem
    if isinstance(problem, Conv):
        return conv_classes.representative(problem)
    return reduce_classes.representative(problem) if isinstance(problem, Reduce) else subject(problem)


def bound(kernel: Kernel, problem: Problem) -> Kernel | BoundKernel:
    """The kernel of `representative(problem)`, as one that takes just the problem's arrays."""
    scalars = {name: getattr(problem, name) for name in _NEUTRAL if name in kernel.input_names}
    if not scalars and not isinstance(problem, Conv | Reduce):
        return kernel
    shape = problem.outputs()[0].shape if isinstance(problem, Conv) and problem.direction == "bwd_data" else None
    return BoundKernel(kernel, scalars, shape, classes_of(problem))


def classes_of(problem: Problem) -> Classes | None:
    """A quick way to tell which other sizes have this problem's representative."""
    if isinstance(problem, Conv):
        return _Untuned(conv_classes.classes_of(problem))
    return _Untuned(reduce_classes.ReduceClasses(problem)) if isinstance(problem, Reduce) else None


class _Untuned:
    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def fixed(self, shapes: Sequence[Shape], size: Any) -> Hashable:
        return self._classes.fixed(shapes, size)

    def of(self, shapes: Sequence[Shape], size: Any) -> tuple[Hashable, Shape | None] | None:
        return None if shapes[0] in _index(os.environ.get(VARIABLE))[0] else self._classes.of(shapes, size)


def subject(problem: Problem) -> Problem:
    """What the tuner tunes for this problem: the class of a GEMM or an expert layer, and else the problem itself."""
    if isinstance(problem, Experts):
        return experts_classes.representative(problem)
    return gemm_classes.representative(problem) if isinstance(problem, GroupedGemm) else problem


def _is_tuned(problem: Problem) -> bool:
    """On any device."""
    keys = _index(os.environ.get(VARIABLE))[1]
    return bool(keys) and _key(problem) in keys


@functools.lru_cache(maxsize=1)
def _index(setting: str | None) -> tuple[set[tuple[int, ...]], set[str]]:
    """The entries' first shapes, and their keys. `schedules_for` warns of a file that cannot be used."""
    shapes, keys = set(), set()
    with contextlib.suppress(CkireeError):
        for key, entry in (each for known in _read()["devices"].values() for each in known.items()):
            keys.add(key)
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # A GEMM, or an entry that was edited.
                shapes.add(tuple((entry["problem"].get("x") or entry["problem"]["dy"])["shape"]))
    return shapes, keys


def schedules_for(problem: Problem, target: Target) -> Schedules | None:
    """What was found on this machine's device. A file that cannot be used must not stop a call, so it only warns."""
    try:
        known = _read()["devices"]
    except CkireeError as error:
        warnings.warn(f"{error}; the cost model chooses instead", stacklevel=2)
        return None
    if not known or not target.is_cpu and target.name != devices.best_target():
        return None
    entries = known.get(_device(target)) or known.get(_device(target, _EARLIER_TARGETS.get(target.name)), {})
    schedules = entries.get(_key(problem), {}).get("schedules")
    # Files of the first release list CK's specialization among them.
    return schedules and [each for each in schedules if not (isinstance(each, dict) and "specialization" in each)]


def require_writable() -> None:
    """Fails now if a result could not be kept later."""
    if path().exists() and not path().is_file():
        raise CkireeError(f"the tuning file {path()} is not a regular file; set {VARIABLE} to another")
    with _locked():
        _read()


def store(problem: Problem, target: Target, entry: dict[str, Any] | None) -> None:
    """`entry` has "schedules". None leaves the problem to the cost model."""
    with _locked():
        data = _read()
        entries = data["devices"].setdefault(_device(target), {})
        old = entries.pop(_key(problem), None)
        if entry:
            entries[_key(problem)] = entry | {"problem": subject(problem).to_dict()}
        if entry or old:
            write_atomically(path(), json.dumps(data).encode())
            _index.cache_clear()


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    from filelock import FileLock  # It is slow to import, and calls only read.

    try:
        with FileLock(f"{path().resolve()}.lock", timeout=_LOCK_SECONDS):
            yield
    except OSError as error:
        raise CkireeError(f"cannot lock the tuning file {path()}: {error.strerror or error}") from error


def _device(target: Target, name: str | None = None) -> str:
    return f"{devices.model(target.driver)} ({name or target.name})"


def _key(problem: Problem) -> str:
    # Each operand has its own type, so `dtype` only tells apart spellings of one problem.
    fields = subject(problem).to_dict() | {"dtype": None}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:24]


def _read() -> dict[str, Any]:
    text = read_bytes(path(), LARGEST_JSON_BYTES) if os.path.exists(path()) else b""
    if not text:
        return {"version": VERSION, "devices": {}}
    remedy = f"move it, or set {VARIABLE} to another"
    try:
        data = json.loads(text)
        if data["version"] != VERSION:
            raise CkireeError(f"the tuning file {path()} has version {data['version']!r}, not {VERSION}; {remedy}")
        if all(isinstance(each["schedules"], list) for known in data["devices"].values() for each in known.values()):
            return data
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise CkireeError(f"the tuning file {path()} is damaged; {remedy}")
