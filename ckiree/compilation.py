"""From a problem or MLIR text to a kernel. The compiler is imported only when the cache lacks that kernel."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ckiree import interrupts, tuning
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import CompileError, DTypeError, TileError
from ckiree.lowering.targets import Target, find_target
from ckiree.ops.problem import Problem
from ckiree.runtime.cache import cached
from ckiree.runtime.kernel import Kernel

if TYPE_CHECKING:
    from ckiree.lowering.module.driver import Lowered

AnyTile = Tile | ReduceTile


def compile(problem: Problem | str, tile: AnyTile | None = None, target: str = "cpu") -> Kernel:
    """Compiles a `GroupedGemm`, a `Conv`, a `Reduce`, or a linalg module's text. `tile` overrides a `ck.tile`."""
    _check(problem, tile)
    with interrupts.deferred():
        return _compiled(problem, tile, find_target(target))


def linalg(problem: Problem | str, tile: AnyTile | None = None) -> str:
    """The module that lowering starts from."""
    _check(problem, tile)
    if isinstance(problem, str):
        return problem
    from ckiree.ops.linalg import build_module

    return build_module(problem, tile)


def lowered(problem: Problem | str, tile: AnyTile | None, target: Target) -> "Lowered":
    return _lowered(problem, tile, target, _tuned_schedules(problem, tile, target))


def _lowered(
    problem: Problem | str, tile: AnyTile | None, target: Target, schedules: tuning.Schedules | None
) -> "Lowered":
    from ckiree.lowering.module.driver import lower
    from ckiree.lowering.planning.alternatives import plan_with

    choose = functools.partial(plan_with, schedules) if schedules else None
    return lower(linalg(problem, tile), target, tile if isinstance(problem, str) else None, choose)


def _check(problem: object, tile: object) -> None:
    if not isinstance(problem, Problem | str):
        raise DTypeError(f"problem is a {type(problem).__name__}; it must be a GroupedGemm, Conv, Reduce or MLIR text")
    classes = (problem.tile_class,) if isinstance(problem, Problem) else (Tile, ReduceTile)
    if tile is not None and not isinstance(tile, classes):
        names = " or a ".join(each.__name__ for each in classes)
        raise TileError(f"tile is a {type(tile).__name__}; this problem takes a {names}")


def build(problem: Problem | str, tile: AnyTile | None, target: Target, schedules: tuning.Schedules | None) -> bytes:
    """A vmfb with these schedules, if they are legal, and else with the cost model's."""
    try:
        from ckiree.lowering.module.backend import compile_vmfb
    except ImportError as error:
        raise CompileError(f"compiling needs the iree-base-compiler package: {error}") from error
    return compile_vmfb(_lowered(problem, tile, target, schedules).text, target)


BUILD: ContextVar[Callable[..., bytes]] = ContextVar("build", default=build)  # A thread may have it done elsewhere.


def _tuned_schedules(problem: Problem | str, tile: AnyTile | None, target: Target) -> tuning.Schedules | None:
    return None if tile or isinstance(problem, str) else tuning.schedules_for(problem, target)


@functools.lru_cache(maxsize=512)
def _compiled(problem: Problem | str, tile: AnyTile | None, target: Target) -> Kernel:
    source = problem if isinstance(problem, str) else problem.to_dict()
    schedules = _tuned_schedules(problem, tile, target)
    return cached([source, repr(tile), repr(target), schedules], lambda: BUILD.get()(problem, tile, target, schedules))
