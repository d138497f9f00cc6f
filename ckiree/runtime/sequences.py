"""Several kernels that run one after another, for one allocation and, on CUDA, one launch."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckiree.runtime.gpu import SCRATCH_ALIGNMENT, GpuLauncher, Loaded, replayer
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.launcher import Start
from ckiree.runtime.spaces import Gpu, Space


class Use(NamedTuple):
    kernel: Kernel  # A list of launches.
    buffers: Sequence[int]  # The numbers of its inputs and outputs.
    sizes: dict[str, int]


def sequence(space: Space, uses: Sequence[Use], given: int, temporaries: Sequence[int]) -> Start:
    """The first buffers are `given` by their addresses. The others have so many bytes, and last only for the call."""
    sizes, buffers = dict(enumerate(temporaries, given)), []
    for use in uses:
        assert use.kernel.manifest.direct
        scratch = use.kernel.manifest.direct.scratch_bytes(use.sizes) if isinstance(space, Gpu) else []
        own = dict(enumerate(scratch, given + len(sizes)))
        sizes |= own
        buffers.append([*use.buffers, *own])
    offsets, total = packed(sizes, buffers)
    start = _on_gpu(space, uses, buffers, given + len(sizes)) if isinstance(space, Gpu) else _on_host(space, uses)
    allocate, address = space.allocator([total], "uint8"), space.address

    def start_with_workspace(addresses: list[int]) -> None:
        workspace = allocate()  # A GPU's allocator gives this out again only to later work on this stream.
        base = address(workspace)
        start(addresses + [base + offset for offset in offsets])

    return start_with_workspace if offsets else start


def packed(sizes: Mapping[int, int], steps: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """An offset for each buffer, and their extent. Those that are never needed at one step may overlap."""
    lives: dict[int, tuple[int, int]] = {}
    for number, buffers in enumerate(steps):
        lives |= {each: (lives.get(each, (number,))[0], number) for each in buffers if each in sizes}
    spans: dict[int, tuple[int, int]] = {}
    for buffer in sorted(lives, key=lambda each: -sizes[each]):
        (first, last), offset = lives[buffer], 0
        size = -(-max(sizes[buffer], 1) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        taken = (span for each, span in spans.items() if lives[each][0] <= last and first <= lives[each][1])
        for start, end in sorted(taken):
            if start - offset >= size:
                break
            offset = max(offset, end)
        spans[buffer] = offset, offset + size
    return [spans[each][0] for each in sizes], max((end for _, end in spans.values()), default=0)


def _on_host(space: Space, uses: Sequence[Use]) -> Start:
    starts = [(use.kernel.launcher(space).bind_addresses(space, use.sizes), use.buffers) for use in uses]

    def start(addresses: list[int]) -> None:
        for each, buffers in starts:
            each([addresses[number] for number in buffers])

    return start


def _on_gpu(space: Gpu, uses: Sequence[Use], buffers: Sequence[Sequence[int]], count: int) -> Start:
    kernels: list[Loaded] = []
    fixed: list[int] = []
    for use, own in zip(uses, buffers):
        launcher = use.kernel.launcher(space)
        assert isinstance(launcher, GpuLauncher)
        launches, more = launcher.at_sizes(space, use.sizes)
        places = [*own, *itertools.islice(itertools.count(count + len(fixed)), len(more))]
        kernels += [(function, launch, [places[each] for each in numbers]) for function, launch, numbers in launches]
        fixed += more
    by_stream = threading.local()

    def start(addresses: list[int]) -> None:
        stream = space.stream()
        known: Any = by_stream.__dict__
        if stream not in known:
            known[stream] = replayer(space, stream, kernels, count, fixed)
        known[stream](addresses)

    return start
