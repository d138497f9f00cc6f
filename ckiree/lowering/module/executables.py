"""Wraps a dispatch's body as an executable that IREE compiles without retiling it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, gpu, hal, memref

from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.control import when
from ckiree.dialects.dtypes import I32, I64, DType
from ckiree.dialects.memory import GENERIC, GLOBAL, SHARED, VECTOR_BYTES, Pointer, address_of
from ckiree.dialects.tensors import index
from ckiree.dialects.tma import DESCRIPTOR_BYTES
from ckiree.dialects.values import ARGUMENT, Int, Value, ir_type, pack, round_up
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.schedules.hopper_gemm.kernel import DESCRIPTORS
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.sizes import unplanned
from ckiree.lowering.targets import Target

_ROOMY_WORDS = 36  # IREE passes at most 64. From here on, the kernel takes sums and products itself.
# IREE packs scratch at multiples of 16 bytes, so a kernel rounds these addresses up, into room that is added for that.
SCRATCH_ALIGNMENTS = {DESCRIPTORS: DESCRIPTOR_BYTES}


@dataclass(frozen=True, kw_only=True)
class Executable:
    """A compiled dispatch. It takes the buffers that it only reads, the others, and then words of 32 bits."""

    name: str
    dispatch: Dispatch
    reads: list[str]
    writes: list[str]
    blocks: Poly
    sizes: list[Poly]
    scalars: list[tuple[str, int]]  # These follow the sizes: an input, and which of its words.


@dataclass(frozen=True, eq=False)
class _Scalar:
    """Stands in for the pointer to an input that is passed by value."""

    words: Value

    def cast(self, dtype: DType) -> "_Scalar":
        return replace(self, words=self.words.bitcast(dtype))

    def __add__(self, offset: Int) -> "_Scalar":
        return self

    def load(self) -> Value:
        return self.words


class _Bindings(dict[str, Any]):
    """A buffer or a word is bound when a kernel first asks for it, so that each takes only those that it uses."""

    def __init__(self, entry: ir.Block, inputs: Collection[str], scalars: Mapping[str, DType], target: Target) -> None:
        self._entry, self._inputs, self._scalars = entry, inputs, scalars
        self._words: dict[Any, Value] = {}
        self._space = GENERIC if target.is_cpu else GLOBAL
        self._subspans: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        if name in self._scalars:
            return _Scalar(pack([self._word((name, number)) for number in range(self._scalars[name].bits // 32)]))
        with ir.InsertionPoint.at_block_begin(self._entry):
            binding = hal.interface_binding_subspan(ir.Type.parse("memref<1xi8>"), self.layout(), _ordinal(0), [])
            address = address_of(binding, I64)
            if alignment := SCRATCH_ALIGNMENTS.get(name):
                address = address + (alignment - 1) & -alignment
            self[name] = Pointer.at(address, self._space, constant=name in self._inputs)
        self._subspans[name] = binding.owner
        return self[name]

    def size(self, size: Poly, dtype: DType) -> Int:
        assert size.is_size, size
        if size.static is not None:
            return size.static
        size = unplanned(size)
        if len(self._words) >= _ROOMY_WORDS and size not in self._words and not size.factor:
            terms = (([self._word(Poly.of(each)).resize(dtype) for each in factors], n) for factors, n in size.terms)
            return sum(math.prod(factors, start=scale) for factors, scale in terms)
        if dtype == I32 or size.name:
            return self._word(size).resize(dtype)
        low, high = (self._word(size.applied(half)).resize(I64, signed=False) for half in ("low", "high"))
        return low | high << 32

    def _word(self, key: Any) -> Value:
        if key not in self._words:
            with ir.InsertionPoint.at_block_begin(self._entry):
                self._words[key] = Value(hal.interface_constant_load(ir_type(I32), self.layout(), _ordinal(0)), I32)
        return self._words[key]

    def numbered_words(self) -> tuple[list[Poly], list[tuple[str, int]]]:
        """Gives each word its final place. Returns the sizes and the scalars."""
        sizes, scalars = ([key for key in self._words if isinstance(key, kind)] for kind in (Poly, tuple))
        for number, key in enumerate(sizes + scalars):
            load = self._words[key].ir.owner
            load.attributes["ordinal"], load.attributes["layout"] = _ordinal(number), self.layout()
        return sizes, scalars  # type: ignore[return-value]

    def numbered(self) -> tuple[list[str], list[str]]:
        """Gives each binding its final place. Returns the inputs and the others."""
        reads, writes = sorted(self.keys() & set(self._inputs)), sorted(self.keys() - set(self._inputs))
        for number, name in enumerate(reads + writes):
            self._subspans[name].attributes["binding"] = _ordinal(number)
            self._subspans[name].attributes["layout"] = self.layout()
        return reads, writes

    def layout(self) -> ir.Attribute:
        reads = len(self.keys() & set(self._inputs))
        kinds = ["storage_buffer, ReadOnly"] * reads + ["storage_buffer"] * max(len(self) - reads, not reads)
        bindings = ", ".join(f"#hal.pipeline.binding<{kind}>" for kind in kinds)
        return ir.Attribute.parse(f"#hal.pipeline.layout<constants = {len(self._words)}, bindings = [{bindings}]>")


def _ordinal(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)


def allocated_shared_bytes(dispatch: Dispatch) -> int:
    """IREE aligns shared memory to 16 bytes, so a stricter alignment needs room to round the base up."""
    return dispatch.shared_bytes + dispatch.shared_alignment - VECTOR_BYTES if dispatch.shared_bytes else 0


def build_executable(
    name: str, dispatch: Dispatch, inputs: Collection[str], scalars: Mapping[str, DType], target: Target
) -> Executable:
    """`inputs` names the buffers that no dispatch of the plan writes, and `scalars` those to pass by value."""
    source = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        inner = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    with ir.InsertionPoint(inner.regions[0].blocks.append()):
        function = func.FuncOp(name, ([], []))
    for key, attribute in _launch_attributes(dispatch, target).items():
        function.attributes[key] = attribute
    # IREE would merge equal executables, and a direct launch looks for each by its name.
    function.attributes["ck.symbol"] = to_attribute(name)

    bindings = _Bindings(function.add_entry_block(), inputs, scalars, target)
    blocks, outer = Poly.of(dispatch.blocks), ARGUMENT.set(bindings.size)
    try:
        with ir.InsertionPoint(function.entry_block):
            block = _enter_block(dispatch, bindings, target)
            # IREE cannot launch an empty grid, so it is given one cluster at least.
            with when(blocks.static is not None or block.index < blocks):
                dispatch.body(block)
            func.ReturnOp([])
    finally:
        ARGUMENT.reset(outer)
    (reads, writes), (sizes, words) = bindings.numbered(), bindings.numbered_words()

    with ir.InsertionPoint(inner):
        export = hal.ExecutableExportOp(name, bindings.layout(), ordinal=_ordinal(0))
    grid = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), *[ir.IndexType.get()] * bool(blocks.names))
    with ir.InsertionPoint(grid):
        hal.ReturnOp([grid.arguments[1] if blocks.static is None else index(blocks.static), index(1), index(1)])
    return Executable(
        name=name, dispatch=dispatch, reads=reads, writes=writes, blocks=blocks, sizes=sizes, scalars=words
    )


def _launch_attributes(dispatch: Dispatch, target: Target) -> dict[str, ir.Attribute]:
    sizes = "" if target.is_cpu else f"workgroup_size = [{dispatch.threads}, 1, 1] subgroup_size = {target.lanes}"
    attributes = {
        "translation_info": ir.Attribute.parse(
            f"#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline {sizes}>"
        )
    }
    if dispatch.cluster > 1:
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([dispatch.cluster, 1, 1])
    if dispatch.blocks_per_processor and target.is_cuda:
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(ir_type(I32), dispatch.blocks_per_processor)
    elif dispatch.blocks_per_processor and not target.is_cpu:
        waves_per_simd = max(1, dispatch.blocks_per_processor * dispatch.threads // target.lanes // 4)
        attributes["llvm_func_attrs"] = to_attribute({"amdgpu-waves-per-eu": str(waves_per_simd)})
    return attributes


def _enter_block(dispatch: Dispatch, buffers: _Bindings, target: Target) -> Block:
    def narrow(value: ir.Value) -> Value:
        return Value(arith.index_castui(ir_type(I32), value), I32)

    thread = 0 if target.is_cpu else narrow(gpu.thread_id(gpu.Dimension.x))
    return Block(
        target=target,
        index=narrow(hal.interface_workgroup_id(_ordinal(0))),
        thread=thread,
        lane=thread % target.lanes,
        warp=thread // target.lanes,
        shared=_shared_memory(dispatch, target),
        buffers=buffers,
    )


def _shared_memory(dispatch: Dispatch, target: Target) -> Pointer:
    space = "#iree_codegen.workgroup_local" if target.is_cpu else "#gpu.address_space<workgroup>"
    type_ = ir.Type.parse(f"memref<{allocated_shared_bytes(dispatch) or VECTOR_BYTES}xi8, {space}>")
    address = address_of(memref.alloc(type_, [], [], alignment=VECTOR_BYTES), I64 if target.is_cpu else I32)
    if dispatch.shared_alignment > VECTOR_BYTES:
        address = round_up(address, dispatch.shared_alignment)
    return Pointer.at(address, GENERIC if target.is_cpu else SHARED)
