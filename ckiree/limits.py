"""The largest sizes that are taken. docs/limits.md states them."""

from ckiree.errors import ArgumentError

LARGEST_SIZE = 2**31 - 1024  # Kernels index a matrix's axes, rounded up to whole tiles, in 32 bits.
CPU_SCRATCH_BYTES = 1 << 20  # Of one task.
MOST_ELEMENTS = 2**48  # Of an array. No memory holds more, and offsets in bytes stay far below 64 bits.
# Of a convolution with run-time sizes, unless it says otherwise. Up to these, every schedule can take it.
MOST_RUN_TIME_PIXELS, MOST_RUN_TIME_ELEMENTS = 2**29, 2**34
MOST_AXES = 12
MOST_LISTED = 1 << 20  # The groups of a list of GEMMs, each of which costs time on the host.
MOST_INT32_PRODUCTS = 2**17 - 1  # Of int8 factors, whose sum is then sure to fit.
MOST_BUFFERS = 15  # Of a kernel. IREE binds 16, and a kernel may need one for scratch.
MOST_LAUNCHED_BUFFERS = 24  # Of one that IREE's GPU drivers never launch.
MOST_SPLITS = 1024
MOST_EXPERTS = 4096  # Also the largest key of a sort, whose counts must fit in shared memory.
MOST_CHOICES = 64  # Of one token.
LARGEST_FILE_BYTES = 1 << 30
LARGEST_JSON_BYTES = 64 << 20  # Parsed, it takes many times that.


def require_at_most(most: int, size: int, what: str) -> None:
    if size > most:
        raise ArgumentError(f"{what} is {size}; the most is {most}")
