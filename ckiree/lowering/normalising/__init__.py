"""Puts a module, as any importer prints it, in the form that the reader knows."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ckiree.lowering.normalising import (
    conversion,
    elements,
    functions,
    literals,
    loops,
    packing,
    products,
    quantising,
    reductions,
    sizes,
    wrappers,
)
from ckiree.lowering.normalising.parsing import parse, run_passes
from ckiree.lowering.reading.operations import Unsupported, is_structured, walk

RELAXED = "ck.relaxed"  # On a module: its arithmetic is a framework's, which may be reordered and widened.

Rewrite = Callable[[Any], bool]  # It tells whether it has replaced the op.

_AGGREGATES = ",".join(f"iree_linalg_ext.{name}" for name in ("attention", "quantize_affine", "dequantize_affine"))
_PASSES = {  # IREE's own, each with a part of the names of the ops that it is for.
    "iree_linalg_ext.": f"iree-linalg-ext-decompose-aggregated-ops{{filter-ops={_AGGREGATES}}}",
    "linalg.softmax": "iree-codegen-decompose-softmax{use-fusion=false}",
    "linalg.quantized_": "iree-global-opt-quantized-matmul-to-matmul",
}
_EXACT: tuple[Rewrite, ...] = (
    reductions.split_multiply_adds,
    reductions.separate_results,
    reductions.drop_unit_axes,
    products.separate_factors,
    products.narrow_sums,
    products.gather_spread_images,
)
_FOR_MODELS: tuple[Rewrite, ...] = (
    elements.drop_assertions,
    elements.name_unit_axes,
    elements.guard_gathers,
    elements.convert_by_way_of_32_bits,
    reductions.count_booleans,
)
_TIDY = "func.func(canonicalize,cse)"


def normalised(text: str) -> ir.Module:
    module = parse(text)
    if "ck.problem" in module.operation.attributes:  # We wrote it.
        literals.settle_weights(module, text)
        return module
    module = _as_linalg(module, text)
    names = {op.name for op in walk(module.operation)}
    if passes := [each for part, each in _PASSES.items() if any(part in name for name in names)]:
        run_passes(module, f"func.func({','.join(passes)})")
    if "linalg.quantized_matmul" in names or "linalg.quantized_batch_matmul" in names:
        _rewrite(module, products.follow_corrections)
    if is_relaxed(module):
        _simplify_model(module)
    for function in functions_of(module):
        loops.open_regions(function)
        packing.take_bytes(function)
    for rewrite in _EXACT:
        _rewrite(module, rewrite)
    if is_relaxed(module):
        _rewrite(module, quantising.store_quantised, quantising.widen_factors_apart)
    return module


def functions_of(module: ir.Module) -> list[Any]:
    return [op for op in module.body if op.operation.name == "func.func" and not op.is_external]


def is_relaxed(module: ir.Module) -> bool:
    return RELAXED in module.operation.attributes


def _as_linalg(module: ir.Module, text: str) -> ir.Module:
    """With plain functions that call no others, and constants for weights."""
    literals.settle_weights(module, text)
    if is_imported := conversion.is_foreign(text):
        module = conversion.converted(module)
    if is_imported or any(each.operation.name == "util.func" for each in module.body):
        module.operation.attributes[RELAXED] = ir.UnitAttr.get()
    wrappers.unwrap(module)
    if is_imported or re.search(r"util\.|flow\.tensor\.constant|\bcall\b", text):
        literals.inline_globals(module)
        run_passes(module, "inline{default-pipeline= },symbol-dce")
    if is_imported:
        _rewrite(module, functions.mend_functions)
    return module


def _simplify_model(module: ir.Module) -> None:
    _rewrite(module, *_FOR_MODELS)
    for op in [op for op in walk(module.operation) if op.name == "iree_linalg_ext.scatter"]:
        with ir.InsertionPoint(op), op.location, suppress(Unsupported):
            elements.guard_scatter(op)
    for _ in range(2):  # What the first round folds, or finds equal, shows more.
        for function in functions_of(module):
            sizes.simplify_sizes(function)
        run_passes(module, _TIDY)
    for function in functions_of(module):
        sizes.name_sizes_from_data(function)
        earlier: dict[tuple[Any, ...], ir.Value] = {}
        for op in [each.operation for each in function.entry_block]:
            with ir.InsertionPoint(op), op.location, suppress(Unsupported):
                if op.name == "tensor.concat" and all(each.type.has_static_shape for each in op.operands):
                    elements.nest_concatenations(op, earlier)
                else:
                    reductions.find_extremes(op)


def _rewrite(module: ir.Module, *rewrites: Rewrite) -> None:
    """Tries them in turn on each linalg op, until one replaces it."""
    for op in [op for function in functions_of(module) for op in walk(function) if is_structured(op)]:
        with ir.InsertionPoint(op), op.location, suppress(Unsupported):
            any(rewrite(op) for rewrite in rewrites)
