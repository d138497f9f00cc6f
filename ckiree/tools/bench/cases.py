"""What to time: the entries of a workloads file, or CK's examples, as problems."""

import functools
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from typing import Any

from ckiree.compilation import compile
from ckiree.errors import ArgumentError, CkireeError
from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
from ckiree.ops.conv.problem import ARGUMENTS
from ckiree.ops.problem import FP8, PRECISIONS, Problem, choice, dtype_name
from ckiree.runtime.bound import BoundKernel
from ckiree.runtime.kernel import Kernel
from ckiree.tools import examples
from ckiree.tools.bench.scaling import scaled_down
from ckiree.tools.problems import GEMM_FORMS, conv_problem, experts_problem, gemm_problem
from ckiree.tuning import bound, representative

LAYOUTS = {"channels-last": "N*C", "channels-first": "NC*", "ck": "GN*C"}
TRAINED = ("x", "up", "down", "weights")
ROUTINGS = ("top-k", "uneven", "skewed", "sparse")
CK_EXAMPLES: list[dict[str, Any]] = [
    {"name": "ck_default_4", "op": "grouped_gemm", "form": "list", "mnk": examples.GEMM_SHAPES},
    {"name": "ck_default_3d", "op": "conv", "directions": ["bwd_weight"], "layout": "ck", **examples.CONV_SIZES},
    {"name": "ck_default", "op": "reduce", "shape": examples.REDUCE_SHAPE, "axes": examples.REDUCE_AXES},
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    target: str
    only: tuple[str, ...] = ()
    runtime: str = "direct"
    layout: str | None = None
    dtype: str | None = None
    routing: str = "top-k"
    peers: bool = True
    tuned: bool = False
    scaled: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    scaled_to: dict[str, Any] = field(default_factory=dict)  # The sizes that differ from the workload's.

    @property
    def family(self) -> str:
        if isinstance(self.problem, Experts):
            return "experts" + "_training" * self.problem.keeps + "_quantised" * bool(self.problem.up_scale)
        if isinstance(self.problem, GroupedGemm):
            return f"gemm_{'fused' if self.problem.gather else 'list' if self.problem.form == 'list' else 'ragged'}"
        return f"conv_{self.problem.direction}" if isinstance(self.problem, Conv) else "reduce"

    @property
    def label(self) -> str:
        return f"{self.family}/{self.name}"

    def kernel(self, target: str) -> Kernel | BoundKernel:
        """The kernel that the public function uses."""
        return bound(compile(representative(self.problem), target=target), self.problem)

    @property
    def stages(self) -> list["Case"]:
        """One for each kernel. Training has a second for the gradients."""
        if isinstance(self.problem, Experts) and self.problem.keeps:
            return [self, replace(self, problem=replace(self.problem, keeps=False, gradients=TRAINED))]
        return [self]


def cases(entries: Any, settings: Settings) -> list[Case]:
    """The chosen cases of a workloads file's data."""
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ArgumentError("a workloads file must hold a list of objects")
    found, problems_of = [], functools.partial(_problems, settings=settings)
    for number, entry in enumerate(entries, 1):
        name = str(entry.get("name", f"entry_{number}"))
        try:
            sized = scaled_down(entry, problems_of) if settings.scaled else entry
            changes = {key: value for key, value in sized.items() if value != entry[key]}
            found += [Case(name, problem, changes) for problem in problems_of(sized)]
        except (CkireeError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ArgumentError(f"workload {number} ({name}): {cause}") from error
    return matching(found, settings)


def matching(found: list[Case], settings: Settings) -> list[Case]:
    chosen = [case for case in found if any(fnmatch(case.label, f"*{each}*") for each in settings.only or [""])]
    if not chosen:
        raise ArgumentError(f"no case is left to time, out of {len(found)}; --only matches FAMILY/NAME")
    return sorted(chosen, key=lambda case: case.family)


def _problems(entry: dict[str, Any], settings: Settings) -> list[Problem]:
    entry = {key: value for key, value in entry.items() if key != "name"}
    op, dtype = entry.pop("op"), entry.pop("dtype", "float16")
    choice(op, "op", ("conv", "experts", "grouped_gemm", "reduce"))
    if settings.dtype in PRECISIONS:
        contractions: list[Any] = (
            _problems(entry | {"op": op}, replace(settings, dtype="f32")) if op not in ("experts", "reduce") else []
        )
        return [replace(each, compute_dtype=settings.dtype) for each in contractions]
    dtype = dtype_name(settings.dtype or dtype, "dtype", ("float16", "bfloat16", "float32", *FP8))
    if dtype in FP8 and entry.get("form") != "ragged_m":
        return []  # PyTorch has no other fp8 peer.
    if op == "conv":
        problems = _convs(entry, dtype, settings)
    elif op == "experts":
        problems = _layers(entry, dtype)
    else:
        problems = [(_reduce if op == "reduce" else _gemm)(entry, dtype)]
    if entry:  # Each reader takes out the keys that it knows.
        raise ArgumentError(f"it has the unknown key {next(iter(entry))!r}")
    return problems


def _gemm(entry: dict[str, Any], dtype: str) -> Problem:
    form = entry.pop("form")
    choice(form, "form", (*GEMM_FORMS, "gather_swiglu"))
    if form == "list":
        return gemm_problem(dtype=dtype, mnk=entry.pop("mnk"))
    rows, n, k, groups = (entry.pop(name) for name in ("rows", "n", "k", "groups"))
    scales = entry.pop("scales", "row" if dtype in FP8 else None)
    choice(scales, "scales", (None, "row", "block") if form == "ragged_m" else (None,))
    options: dict[str, Any] = {"form": form, "scales": scales}
    if form == "gather_swiglu":
        options = {"form": "ragged_m", "tokens": entry.pop("tokens"), "activation": "swiglu"}
    mnk = (k, n, rows) if form == "ragged_k" else (rows, n, k)
    return gemm_problem(dtype=dtype, mnk=[mnk], groups=groups, **options)


def _layers(entry: dict[str, Any], dtype: str) -> list[Problem]:
    sizes = {name: entry.pop(name) for name in ("tokens", "hidden", "inner", "experts", "top")}
    problem = experts_problem(**sizes, dtype=dtype, quantised=entry.pop("quantised", None))
    if problem.up_scale or not entry.pop("training", False):
        return [problem]
    return [problem, replace(problem, keeps=True)]


def _reduce(entry: dict[str, Any], dtype: str) -> Problem:
    options = {"op": entry.pop("kind", "sum"), "return_indices": entry.pop("indices", False)}
    return Reduce(x=entry.pop("shape"), axis=entry.pop("axes"), dtype=dtype, **options)


def _convs(entry: dict[str, Any], dtype: str, settings: Settings) -> list[Problem]:
    sizes = {name: entry.pop(name) for name in ("groups", "batch", "k", "c", "filter", "input")}
    sizes |= {name: entry.pop(name) for name in ("stride", "dilation", "padding") if name in entry}
    layout = entry.pop("layout", "channels-last")
    choice(layout, "layout", list(LAYOUTS))
    layout = LAYOUTS[settings.layout or layout].replace("*", "DHW"[-len(sizes["input"]) :])
    directions = entry.pop("directions", ARGUMENTS)
    return [conv_problem(direction=direction, layout=layout, dtype=dtype, **sizes) for direction in directions]
