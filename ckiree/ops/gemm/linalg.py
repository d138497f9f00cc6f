"""A grouped GEMM in linalg: a loop over the groups, around one contraction on slices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith, func, scf, tensor, util

from ckiree.dialects import tensors
from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.dtypes import BY_NAME
from ckiree.dialects.tensors import Size, Tensor, as_index, index, part, with_part
from ckiree.dialects.tile import Tile
from ckiree.ops import arithmetic
from ckiree.ops.gemm.classes import typical
from ckiree.ops.gemm.decoding import decoded
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import ArrayType
from ckiree.ops.signature import Slot, begin_function, old_output, scalar_slots

_LIST_AXES = {"a": "mk", "b": "kn", "bias": "n", "scale_a": "m", "scale_b": "n", "out": "mn"}


def build(problem: GroupedGemm, tile: Tile | None) -> None:
    (_build_list if problem.form == "list" else _build_ragged)(problem, tile)


def _one_group(problem: GroupedGemm, tile: Tile | None, inputs: dict[str, Tensor], half_columns: Size) -> Tensor:
    a, b = inputs["a"], inputs["b"]
    axes = {"m": a.axes["m"], "n": b.axes["n"]}
    sums = arithmetic.contract(problem, tile, "mnk", [a, b], axes, typical=typical(problem))
    scales = [inputs[name] for name in ("scale_a", "scale_b") if name in inputs]
    values = arithmetic.scale(problem, sums, scales, inputs.get("bias"))
    return arithmetic.activate(problem, values, half_columns)


def _build_ragged(problem: GroupedGemm, tile: Tile | None) -> None:
    ragged = problem.form[-1]
    all_axes = {
        "a": "tk" if problem.gather else "mk",
        "b": "gkn",
        "offsets": "g",
        "gather": "m",
        "bias": "gn",
        "out": "gmn",
    }
    all_axes |= {"scale_a": "t" if problem.gather else "gm", "scale_b": "gn", "zero_b": "gkn"}
    all_axes |= {f"scale_{name}": all_axes[name] for name in "ab" if problem.blocks(name)}

    def axes_of(name: str, array: ArrayType) -> str:
        rank = len(array.shape)
        return all_axes[name][:rank] if name == "scale_b" or not rank else all_axes[name][-rank:]

    def slot(name: str, array: ArrayType) -> Slot:
        run_time = {ragged: "rows", "t": "tokens"}
        shape = tuple(run_time.get(axis, size) for axis, size in zip(axes_of(name, array), array.shape))
        return Slot(name, replace(array, shape=shape))

    result = slot("out", problem.outputs()[0])
    slots = [slot(name, array) for name, array in problem.inputs().items()] + old_output(problem, result)
    block, arguments = begin_function([*slots, *scalar_slots(problem)], [result])
    with ir.InsertionPoint(block):
        inputs = {s.name: tensors.named(arguments[s.name], s.stored(axes_of(s.name, s.array))) for s in slots}
        offsets, old = inputs.pop("offsets"), inputs.pop("out", None)
        if rows := inputs.pop("gather", None):
            inputs = {
                name: arithmetic.gather(each, rows) if "t" in each.axes else each for name, each in inputs.items()
            }
        if problem.is_quantised:
            for name, packing in (("a", None), ("b", problem.packing)):
                scale = inputs.pop(f"scale_{name}") if (blocks := problem.blocks(name)) else None
                zero = inputs.pop(f"zero_{name}", None)
                inputs[name] = decoded(inputs[name], BY_NAME[problem.decoded_dtype], scale, blocks, packing, zero)
        sizes = {"g": problem.groups, "m": inputs["a"].axes["m"], "n": result.array.shape[-1]}

        axes = {name: sizes[name] for name in axes_of("out", result.array)}
        zeros = tensors.filled(axes, arithmetic.activated_type(problem, inputs), 0)

        def one_group(*slices: Tensor) -> Tensor:
            return _one_group(problem, tile, dict(zip(inputs, slices)), sizes["n"])

        values = over_groups(offsets, ragged, list(inputs.values()), zeros, one_group)
        func.ReturnOp([arithmetic.finish(problem, values, old).ir])


def over_groups(
    ends: Tensor, ragged: str, inputs: Sequence[Tensor], zeros: Tensor, body: Callable[..., Tensor]
) -> Tensor:
    """`zeros`, with each group's part replaced by `body` of the inputs' parts. The groups divide the axis `ragged`."""
    loop = scf.ForOp(index(0), index(ends.axes["g"]), index(1), [zeros.ir, index(0)])
    with ir.InsertionPoint(loop.body):
        g, (so_far, start) = loop.induction_variable, loop.inner_iter_args
        end = arith.minsi(arith.maxsi(as_index(tensor.extract(ends.ir, [g])), start), inputs[0].axes[ragged])
        ranges = {"g": g, ragged: (start, arith.subi(end, start))}
        values = body(*(part(each, **ranges) for each in inputs))
        scf.YieldOp([with_part(replace(zeros, ir=so_far), values, **ranges).ir, end])
    return replace(zeros, ir=loop.results[0])


def _build_list(problem: GroupedGemm, tile: Tile | None) -> None:
    """Each input is one packed buffer. A group's row of the table holds M, N, K and each buffer's offset and stride."""
    arrays = {name: problem.first(name) for name in problem.inputs()} | {"out": problem.outputs()[0]}
    multiples = list(problem.aligned_sizes() if problem.aligned else (1, 2 if problem.activation == "swiglu" else 1, 1))
    for array in arrays.values():
        multiples += [16 // array.element.bytes if problem.aligned and len(array.shape) == 2 else 1] * 2

    slots = [Slot(name, ArrayType((f"{name}_elements",), array.dtype, (0,))) for name, array in arrays.items()]
    table_slot = Slot("table", ArrayType(("groups", len(multiples)), "int64", (0, 1)))
    block, arguments = begin_function([*slots, table_slot, *scalar_slots(problem)], slots[-1:])
    block.owner.attributes["ck.table_multiples"] = to_attribute(multiples)
    with ir.InsertionPoint(block):
        buffers = {name: tensors.named(arguments[name], ["all"]) for name in arrays}
        table = tensors.named(arguments["table"], ["g", "column"])
        loop = scf.ForOp(index(0), table.axes["g"], index(1), [buffers["out"].ir])
        with ir.InsertionPoint(loop.body):
            buffers["out"] = replace(buffers["out"], ir=loop.inner_iter_args[0])
            m, n, k, *places = (
                _assume_multiple(as_index(tensor.extract(table.ir, [loop.induction_variable, index(column)])), multiple)
                for column, multiple in enumerate(multiples)
            )
            columns = n
            if problem.activation == "swiglu":
                columns = _assume_multiple(arith.divui(n, index(2)), multiples[1] // 2)
            views = {}
            for (name, array), offset, stride in zip(arrays.items(), places[::2], places[1::2]):
                sizes = {"m": m, "n": columns if name == "out" else n, "k": k}
                axes = {axis: sizes[axis] for axis in Slot(name, array).stored(_LIST_AXES[name])}
                views[name] = _Packed(buffers[name], offset, stride, axes)
            out = views.pop("out")
            values = _one_group(problem, tile, {name: view.read() for name, view in views.items()}, columns)
            values = arithmetic.finish(problem, values, out.read() if problem.beta else None)
            scf.YieldOp([out.written(values).ir])
        func.ReturnOp(loop.results)


def _assume_multiple(value: ir.Value, multiple: int) -> ir.Value:
    if multiple == 1:
        return value
    return util.assume_int([value.type], [value], ir.Attribute.parse(f"[[#util.int.assumption<udiv = {multiple}>]]"))


class _Packed:
    """A scalar, vector or strided matrix inside a packed buffer."""

    def __init__(self, buffer: Tensor, offset: ir.Value, stride: ir.Value, axes: dict[str, Size]):
        self.buffer, self.offset, self.axes = buffer, offset, axes
        if len(axes) == 2:
            (outer, rows), (inner, width) = axes.items()
            self.span, self.used = (offset, arith.muli(rows, stride)), {inner: (0, width)}
            self.rows = tensors.expand(part(buffer, all=self.span).ir, [list(axes)], {outer: rows, inner: stride})

    def read(self) -> Tensor:
        if len(self.axes) == 2:
            return part(self.rows, **self.used)
        return Tensor(
            part(self.buffer, all=(self.offset, *self.axes.values()) if self.axes else self.offset).ir, self.axes
        )

    def written(self, matrix: Tensor) -> Tensor:
        flat = tensors.collapse(with_part(self.rows, matrix, **self.used), [list(self.axes)], self.buffer.ir.type)
        return with_part(self.buffer, Tensor(flat, {}), all=self.span)
