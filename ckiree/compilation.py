"""From a problem, MLIR text or a model to a kernel. The compiler is imported only when the cache lacks that kernel."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ckiree import interrupts, tuning
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import ArgumentError, CompileError, DTypeError, TileError
from ckiree.importing import Archives, model_of
from ckiree.lowering.model import Model
from ckiree.lowering.targets import Target, find_target
from ckiree.ops.problem import Problem
from ckiree.runtime.cache import cached
from ckiree.runtime.kernel import Kernel

if TYPE_CHECKING:
    from ckiree.lowering.module.driver import Lowered

AnyTile = Tile | ReduceTile
Source = Problem | str | Model


def compile(
    problem: Problem | str | os.PathLike[str] | Any,
    tile: AnyTile | None = None,
    target: str = "cpu",
    *,
    weights: Archives | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Kernel:
    """Compiles a `GroupedGemm`, a `Conv`, a `Reduce`, MLIR text or a model. `tile` overrides a `ck.tile`.

    A model is the path of an .onnx, .pt2, .mlir or .mlirbc file, an ONNX ModelProto, or a `torch.export` program.
    `weights` names the archives of an MLIR module's parameters, and `sizes` fixes an ONNX model's named sizes.
    """
    found = find_target(target)
    if isinstance(problem, Problem) and (weights is not None or sizes):
        raise ArgumentError("weights and sizes are for models")
    source = problem if isinstance(problem, Problem) else model_of(problem, weights, sizes)
    _check(source, tile)
    if isinstance(source, Model) and source.weights:  # It can take minutes, and is too large to keep.
        return _cached(source, tile, found)
    with interrupts.deferred():
        return _compiled(source.text if isinstance(source, Model) else source, tile, found)


def linalg(problem: Source, tile: AnyTile | None = None) -> str:
    """The module that lowering starts from."""
    _check(problem, tile)
    if isinstance(problem, str):
        return problem
    if isinstance(problem, Model):
        from ckiree.lowering.module.driver import linalg_of

        return linalg_of(problem)
    from ckiree.ops.linalg import build_module

    return build_module(problem, tile)


def lowered(problem: Source, tile: AnyTile | None, target: Target) -> "Lowered":
    return _lowered(problem, tile, target, _tuned_schedules(problem, tile, target))


def _lowered(
    problem: Source, tile: AnyTile | None, target: Target, schedules: tuning.Schedules | None, **options: Any
) -> "Lowered":
    from ckiree.lowering.module.driver import lower
    from ckiree.lowering.planning.alternatives import plan_with

    if not isinstance(problem, Problem):
        _check(problem, tile)
        return lower(problem, target, tile, **options)
    return lower(linalg(problem, tile), target, None, functools.partial(plan_with, schedules) if schedules else None)


def _check(problem: object, tile: object) -> None:
    if not isinstance(problem, Source):
        raise DTypeError(f"problem is a {type(problem).__name__}; it must be a GroupedGemm, Conv, Reduce or MLIR text")
    classes = (problem.tile_class,) if isinstance(problem, Problem) else (Tile, ReduceTile)
    if tile is not None and not isinstance(tile, classes):
        names = " or a ".join(each.__name__ for each in classes)
        raise TileError(f"tile is a {type(tile).__name__}; this problem takes a {names}")


def build(
    problem: Source,
    tile: AnyTile | None,
    target: Target,
    schedules: tuning.Schedules | None,
    shows_progress: bool = True,
) -> bytes:
    """A vmfb with these schedules, if they are legal, and else with the cost model's."""
    try:
        importlib.import_module("iree.compiler")
    except ImportError as error:
        raise CompileError(f"compiling needs the iree-base-compiler package: {error}") from error
    if isinstance(problem, Problem) or not shows_progress:
        return _lowered(problem, tile, target, schedules).compiled(target)
    from ckiree.progress import progress_bar

    with progress_bar() as progress:
        module = _lowered(problem, tile, target, schedules, progress=progress)
        progress("IREE's compiler", 0, 1)
        return module.compiled(target)


BUILD: ContextVar[Callable[..., bytes]] = ContextVar("build", default=build)  # A thread may have it done elsewhere.


def _tuned_schedules(problem: Source, tile: AnyTile | None, target: Target) -> tuning.Schedules | None:
    return tuning.schedules_for(problem, target) if isinstance(problem, Problem) and not tile else None


def _cached(problem: Source, tile: AnyTile | None, target: Target) -> Kernel:
    source = (
        problem if isinstance(problem, str) else [problem.digest()] if isinstance(problem, Model) else problem.to_dict()
    )
    schedules = _tuned_schedules(problem, tile, target)
    return cached([source, repr(tile), repr(target), schedules], lambda: BUILD.get()(problem, tile, target, schedules))


_compiled = functools.lru_cache(maxsize=512)(_cached)
