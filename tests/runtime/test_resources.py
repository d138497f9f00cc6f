"""The occupancy that an AMD kernel's resources allow."""

import pytest

from ckiree.runtime.resources import Resources


@pytest.mark.parametrize(
    "target, threads, vector_registers, scalar_registers, lds_bytes, waves",
    [
        ("gfx908", 256, 24, 32, 0, 10),
        ("gfx908", 256, 65, 32, 0, 3),
        ("gfx90a", 256, 64, 96, 8192, 8),
        ("gfx90a", 256, 65, 96, 0, 7),
        ("gfx942", 256, 64, 97, 0, 7),
        ("gfx942", 256, 32, 32, 13000, 4),  # It takes 13,312 bytes, so a fifth block does not fit.
        ("gfx942", 1024, 72, 32, 0, 4),  # The registers would hold seven waves, but not two whole blocks.
        ("gfx950", 256, 32, 32, 32768, 4),
        ("gfx1100", 128, 96, 106, 0, 16),
        ("gfx1201", 128, 97, 106, 0, 12),
        ("gfx1201", 128, 32, 32, 26000, 4),
    ],
)
def test_occupancy_counts_whole_units(target, threads, vector_registers, scalar_registers, lds_bytes, waves):
    counts = dict(vector_registers=vector_registers, scalar_registers=scalar_registers, lds_bytes=lds_bytes)
    lanes = 32 if target.startswith("gfx1") else 64
    assert Resources(name="", threads=threads, lanes=lanes, scratch_bytes=0, **counts).occupancy(target)[0] == waves
