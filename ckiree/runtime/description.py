"""A manifest as text for people."""

from typing import Any

from ckiree.runtime.formulas import Formula
from ckiree.runtime.manifest import Argument, Manifest
from ckiree.runtime.resources import Resources, read_resources

_LISTED_GROUPS = 4


def describe(manifest: Manifest, binary: bytes = b"") -> str:
    problem = manifest.problem or {}
    given = manifest.tile or {}
    sections = {
        "Problem": [f"{name}: {_value(value)}" for name, value in problem.items() if name != "kind"],
        "Inputs": [_argument(argument) for argument in manifest.inputs],
        "Outputs": [_argument(argument) for argument in manifest.outputs],
        "Tile": [f"{name} = {value}: {manifest.tile_notes.get(name, 'given')}" for name, value in given.items()]
        or ["chosen by the compiler"],
        "CK's specialization": [manifest.specialization] if manifest.specialization else [],
        "Schedules": [_schedule(schedule) for schedule in manifest.schedules] or ["IREE's own pipelines"],
        "Left to IREE": [
            f"{each.op}{f' at line {each.line}' if each.line else ''}: {each.reason}" for each in manifest.left_to_iree
        ],
    }
    if direct := manifest.direct:
        sections["Dispatches"] = [
            f"{each.name}: {_formula(each.blocks)} blocks of {each.threads} threads, {each.shared_bytes} shared bytes"
            for each in direct.launches
        ]
        sections["Scratch"] = [f"{_formula(each)} bytes" for each in direct.scratch]
        sections["Derived sizes"] = [f"{name} = {_formula(each)}" for name, each in direct.derived.items()]
        sections["Bounds"] = [
            f"{each.what}: from {_formula(each.least)} to {_formula(each.most)}" for each in direct.bounds
        ]
    if manifest.driver == "hip":
        sections["Resources"] = [_resources(each, manifest.target) for each in read_resources(binary)]
    lines = [f"{problem.get('kind', manifest.function)} for {manifest.target} (artifact format {manifest.format})"]
    for title, entries in sections.items():
        lines += [title, *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join(lines)


def _formula(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    function, *arguments = formula[0], *map(_formula, formula[1:])
    operator = {"sum": " + ", "product": " x "}.get(function)
    return operator.join(arguments) if operator else f"{function}({', '.join(arguments)})"


def _array(dtype: str, shape: Any, order: Any) -> str:
    stored = "" if list(order) == sorted(order) else f", stored in axis order {list(order)}"
    return f"{dtype} [{', '.join('?' if size is None else str(size) for size in shape)}]{stored}"


def _argument(argument: Argument) -> str:
    return f"{argument.name}: {_array(argument.dtype, argument.shape, argument.order)}"


def _value(value: Any) -> str:
    if isinstance(value, dict) and "shape" in value:
        return _array(**value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        more = [f"and {len(value) - _LISTED_GROUPS} more"] * (len(value) > _LISTED_GROUPS)
        return "; ".join([*map(_value, value[:_LISTED_GROUPS]), *more])
    return str(value)


def _resources(kernel: Resources, target: str) -> str:
    waves, most = kernel.occupancy(target)
    return (
        f"{kernel.name}: {kernel.vector_registers} VGPRs, {kernel.scalar_registers} SGPRs, "
        f"{kernel.lds_bytes} LDS bytes, {kernel.scratch_bytes} scratch bytes a thread, "
        f"occupancy {waves} of {most} waves a SIMD"
    )


def _schedule(schedule: dict[str, Any]) -> str:
    parameters = ", ".join(f"{name}={value}" for name, value in schedule.items() if name != "schedule")
    return f"{schedule['schedule']}({parameters})"
