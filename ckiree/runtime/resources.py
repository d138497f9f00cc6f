"""The registers and memory that AMD kernels take, read from a vmfb's code objects, and the occupancy they allow."""

import math
import re
from dataclasses import dataclass, replace

_SIMDS = 4  # In a CDNA compute unit, and in an RDNA workgroup processor.
_CDNA_SCALAR_REGISTERS, _CDNA_SCALAR_UNIT = 800, 16
_KEYS = {
    "threads": "max_flat_workgroup_size",
    "lanes": "wavefront_size",
    "vector_registers": "vgpr_count",  # With the accumulation registers.
    "scalar_registers": "sgpr_count",
    "lds_bytes": "group_segment_fixed_size",
    "scratch_bytes": "private_segment_fixed_size",
}
_INTEGER_BYTES = {0xCC: 1, 0xCD: 2, 0xCE: 4}  # MessagePack's tags. A number below 128 is its own tag.


@dataclass(frozen=True, kw_only=True)
class _Processor:
    registers: int  # For each lane of a SIMD.
    register_unit: int
    waves: int  # On a SIMD.
    lds_bytes: int
    lds_unit: int


_CDNA = _Processor(registers=512, register_unit=8, waves=8, lds_bytes=64 << 10, lds_unit=512)
_RDNA = _Processor(registers=1536, register_unit=24, waves=16, lds_bytes=128 << 10, lds_unit=1024)
_PROCESSORS = {
    # Its accumulation registers are a second file, and a kernel's count is that of the fuller one.
    "gfx908": replace(_CDNA, registers=256, register_unit=4, waves=10),
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": replace(_CDNA, lds_bytes=160 << 10, lds_unit=1280),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _RDNA),
}


@dataclass(frozen=True, kw_only=True)
class Resources:
    name: str
    threads: int
    lanes: int
    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    scratch_bytes: int  # For each thread. Spilled registers go there.

    def occupancy(self, target: str) -> tuple[int, int]:
        """The waves on a processor's fullest SIMD when it holds all the blocks it can, and the chip's limit."""
        processor, block_waves = _PROCESSORS[target], math.ceil(self.threads / self.lanes)
        waves = min(processor.waves, _holders(processor.registers, processor.register_unit, self.vector_registers))
        if processor is not _RDNA:
            waves = min(waves, _holders(_CDNA_SCALAR_REGISTERS, _CDNA_SCALAR_UNIT, self.scalar_registers))
        blocks = min(waves * _SIMDS // block_waves, _holders(processor.lds_bytes, processor.lds_unit, self.lds_bytes))
        return math.ceil(blocks * block_waves / _SIMDS), processor.waves


def _holders(total: int, unit: int, each: int) -> int:
    """How many can take `each` of a resource that is given out in whole units."""
    return total // unit // max(1, math.ceil(each / unit))


def read_resources(binary: bytes) -> list[Resources]:
    """Each code object has a note in MessagePack, with a map for each kernel. Every key used here is in each, once."""
    kernels = []
    for note in re.findall(rb"amdhsa\.kernels(.*?)amdhsa\.target", binary, re.DOTALL):
        names = re.findall(rb"\.symbol(?:[\xa0-\xbf]|\xd9.)([\w$.]+?)\.kd", note, re.DOTALL)
        columns = [_integers(note, key) for key in _KEYS.values()]
        kernels += [Resources(name=name.decode(), **dict(zip(_KEYS, row))) for name, *row in zip(names, *columns)]
    return kernels


def _integers(note: bytes, key: str) -> list[int]:
    numbers = []
    for found in re.finditer(rb"\." + key.encode(), note):
        tag, start = note[found.end()], found.end() + 1
        numbers.append(int.from_bytes(note[start : start + _INTEGER_BYTES[tag]]) if tag in _INTEGER_BYTES else tag)
    return numbers
