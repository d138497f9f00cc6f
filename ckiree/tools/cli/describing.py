"""What `ckiree describe` prints."""

from collections.abc import Iterator
from typing import Any

from ckiree.builder import Description
from ckiree.ops import Experts, problem_from_dict
from ckiree.tools.cli.flag_problems import problem_of
from ckiree.tools.cli.flags import OPS
from ckiree.tools.cli.model_options import ModelOptions
from ckiree.tools.cli.sources import kernel_of
from ckiree.tools.reading import read_tile_fields


def descriptions(
    what: str, tile: str | None, target: str | None, flags: dict[str, Any], model: ModelOptions
) -> Iterator[str]:
    """CK's tree, then the kernel. An OP's tree comes before compiling, so it shows even if the tile is refused."""
    if what in OPS:
        problem = problem_of(what, flags)
        yield Description.of(problem, read_tile_fields(tile, problem)).detailed() + "\n"
    kernel = kernel_of(what, tile, target, flags, model)
    if what not in OPS and kernel.manifest.problem and kernel.manifest.problem["kind"] != Experts.kind:
        yield Description.of(problem_from_dict(kernel.manifest.problem), kernel.manifest.tile).detailed() + "\n"
    for each in kernel.functions.values() if not model.function else [kernel]:
        yield each.describe()
