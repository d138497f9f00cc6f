"""Wraps a dispatch's body as an executable that IREE compiles without retiling it."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, func, gpu, hal, memref

from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.convert import FOR_CUDA
from ckiree.dialects.dtypes import I32, I64
from ckiree.dialects.memory import GENERIC, GLOBAL, SHARED, VECTOR_BYTES, Pointer, address_of
from ckiree.dialects.values import Value, ir_type, round_up
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.schedules.plan import Dispatch
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class Interface:
    """The arguments that every dispatch of a plan takes: buffers, then 32-bit run-time dimensions."""

    reads: Sequence[str]
    writes: Sequence[str]
    dimensions: Sequence[str]

    def layout(self) -> ir.Attribute:
        kinds = ["storage_buffer, ReadOnly"] * len(self.reads) + ["storage_buffer"] * len(self.writes)
        bindings = ", ".join(f"#hal.pipeline.binding<{kind}>" for kind in kinds)
        return ir.Attribute.parse(f"#hal.pipeline.layout<constants = {len(self.dimensions)}, bindings = [{bindings}]>")


def allocated_shared_bytes(dispatch: Dispatch) -> int:
    """IREE aligns shared memory to 16 bytes, so a stricter alignment needs room to round the base up."""
    return dispatch.shared_bytes + dispatch.shared_alignment - VECTOR_BYTES if dispatch.shared_bytes else 0


def build_executable(name: str, dispatch: Dispatch, interface: Interface, target: Target) -> ir.Attribute:
    """Emits the executable and returns a reference to its entry point."""
    FOR_CUDA.set(target.is_cuda)
    index = ir.IndexType.get()
    source = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(source.regions[0].blocks.append()):
        export = hal.ExecutableExportOp(name, interface.layout(), ordinal=ir.IntegerAttr.get(index, 0))
        with ir.InsertionPoint(export.regions[0].blocks.append(ir.Type.parse("!hal.device"))):
            hal.ReturnOp([arith.constant(index, count) for count in (dispatch.blocks, 1, 1)])
        inner = ir.Operation.create("builtin.module", regions=1)
        with ir.InsertionPoint(inner.regions[0].blocks.append()):
            function = func.FuncOp(name, ([], []))
            for key, attribute in _launch_attributes(dispatch, target).items():
                function.attributes[key] = attribute
            # IREE would merge equal executables, and a direct launch looks for each by its name.
            function.attributes["ck.symbol"] = to_attribute(name)
            with ir.InsertionPoint(function.add_entry_block()):
                dispatch.body(_enter_block(dispatch, interface, target))
                func.ReturnOp([])
        hal.ExecutableSourceEndOp()
    return ir.SymbolRefAttr.get([name, name])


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


def _enter_block(dispatch: Dispatch, interface: Interface, target: Target) -> Block:
    layout, index = interface.layout(), ir.IndexType.get()

    def narrow(value: ir.Value) -> Value:
        return Value(arith.index_castui(ir_type(I32), value), I32)

    buffers = {}
    for number, name in enumerate([*interface.reads, *interface.writes]):
        binding = hal.interface_binding_subspan(
            ir.Type.parse("memref<1xi8>"), layout, ir.IntegerAttr.get(index, number), []
        )
        space = GENERIC if target.is_cpu else GLOBAL
        buffers[name] = Pointer.at(address_of(binding, I64), space, constant=name in interface.reads)
    dimensions = {
        name: Value(hal.interface_constant_load(ir_type(I32), layout, ir.IntegerAttr.get(index, number)), I32)
        for number, name in enumerate(interface.dimensions)
    }
    thread = 0 if target.is_cpu else narrow(gpu.thread_id(gpu.Dimension.x))
    return Block(
        target=target,
        index=narrow(hal.interface_workgroup_id(ir.IntegerAttr.get(index, 0))),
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
