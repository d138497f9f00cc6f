"""Wraps a dispatch's body as an executable that IREE compiles without retiling it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, gpu, hal, memref

from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import GENERIC, GLOBAL, SHARED, VECTOR_BYTES, Pointer, address_of
from ckiree.dialects.values import Value, ir_type, round_up
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class Executable:
    """A compiled dispatch. It takes the buffers that it only reads, the others, and then 32-bit run-time sizes."""

    name: str
    dispatch: Dispatch
    reads: list[str]
    writes: list[str]
    sizes: Sequence[str]


class _Bindings(dict[str, Pointer]):
    """A buffer is bound when a kernel first asks for it, so that each takes only those that it uses."""

    def __init__(self, entry: ir.Block, inputs: Collection[str], sizes: int, target: Target) -> None:
        self._entry, self._inputs, self._sizes = entry, inputs, sizes
        self._space = GENERIC if target.is_cpu else GLOBAL
        self._subspans: dict[str, Any] = {}

    def __missing__(self, name: str) -> Pointer:
        with ir.InsertionPoint.at_block_begin(self._entry):
            binding = hal.interface_binding_subspan(ir.Type.parse("memref<1xi8>"), self.layout(), _ordinal(0), [])
            self[name] = Pointer.at(address_of(binding, I64), self._space, constant=name in self._inputs)
        self._subspans[name] = binding.owner
        return self[name]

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
        return ir.Attribute.parse(f"#hal.pipeline.layout<constants = {self._sizes}, bindings = [{bindings}]>")


def _ordinal(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)


def allocated_shared_bytes(dispatch: Dispatch) -> int:
    """IREE aligns shared memory to 16 bytes, so a stricter alignment needs room to round the base up."""
    return dispatch.shared_bytes + dispatch.shared_alignment - VECTOR_BYTES if dispatch.shared_bytes else 0


def build_executable(
    name: str, dispatch: Dispatch, inputs: Collection[str], sizes: Sequence[str], target: Target
) -> Executable:
    """`inputs` names the buffers that no dispatch of the plan writes."""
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

    bindings = _Bindings(function.add_entry_block(), inputs, len(sizes), target)
    with ir.InsertionPoint(function.entry_block):
        loads = [hal.interface_constant_load(ir_type(I32), bindings.layout(), _ordinal(n)) for n in range(len(sizes))]
        dispatch.body(
            _enter_block(dispatch, bindings, {name: Value(each, I32) for name, each in zip(sizes, loads)}, target)
        )
        func.ReturnOp([])
    reads, writes = bindings.numbered()
    for each in loads:
        each.owner.attributes["layout"] = bindings.layout()

    with ir.InsertionPoint(inner):
        export = hal.ExecutableExportOp(name, bindings.layout(), ordinal=_ordinal(0))
    with ir.InsertionPoint(export.regions[0].blocks.append(ir.Type.parse("!hal.device"))):
        hal.ReturnOp([arith.constant(ir.IndexType.get(), count) for count in (dispatch.blocks, 1, 1)])
    return Executable(name=name, dispatch=dispatch, reads=reads, writes=writes, sizes=sizes)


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


def _enter_block(dispatch: Dispatch, buffers: _Bindings, dimensions: dict[str, Value], target: Target) -> Block:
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
        dimensions=dimensions,
    )


def _shared_memory(dispatch: Dispatch, target: Target) -> Pointer:
    space = "#iree_codegen.workgroup_local" if target.is_cpu else "#gpu.address_space<workgroup>"
    type_ = ir.Type.parse(f"memref<{allocated_shared_bytes(dispatch) or VECTOR_BYTES}xi8, {space}>")
    address = address_of(memref.alloc(type_, [], [], alignment=VECTOR_BYTES), I64 if target.is_cpu else I32)
    if dispatch.shared_alignment > VECTOR_BYTES:
        address = round_up(address, dispatch.shared_alignment)
    return Pointer.at(address, GENERIC if target.is_cpu else SHARED)
