"""Gets the table of a list of GEMMs onto a CUDA device, without synchronising."""

import functools
import threading

from ckiree.runtime import cuda
from ckiree.runtime.gpu import starter
from ckiree.runtime.launcher import Start
from ckiree.runtime.manifest import Launch
from ckiree.runtime.spaces import Array, Gpu

_WORDS = 496  # A launch's parameters hold at most 4 KiB.
_NAME = "ckiree_write_table"
# The table travels as kernel parameters, which the driver copies at once and a captured graph owns.
# A memcpy would need host memory that lives exactly as long as the graph.
PTX = f"""
.version 7.0
.target sm_80
.address_size 64

.visible .entry {_NAME}(.param .u64 table, .param .align 8 .b8 words[{8 * _WORDS}])
{{
    .reg .u32 %thread;
    .reg .u64 %offset, %source, %destination, %word;
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %offset, %thread, 8;
    mov.u64 %source, words;
    add.u64 %source, %source, %offset;
    ld.param.u64 %word, [%source];
    ld.param.u64 %destination, [table];
    cvta.to.global.u64 %destination, %destination;
    add.u64 %destination, %destination, %offset;
    st.global.u64 [%destination], %word;
    ret;
}}
""".encode()


def device_table(space: Gpu, data: bytes, groups: int) -> Array:
    """An int64 table with a row for each group, ready for later work on the current stream."""
    stream = space.stream()
    # A graph must write its own table on each replay: a remembered one may be freed before the graph is.
    upload = _upload if cuda.is_capturing(stream) else _remembered_upload
    return upload(space, stream, data, groups)


@functools.lru_cache(maxsize=256)
def _writer(index: int, stream: int, words: int, thread: int) -> Start:
    launch = Launch(name=_NAME, blocks=1, threads=words, shared_bytes=0, buffers=[], sizes=[])
    return starter(
        cuda, index, stream, [(cuda.load_function(index, PTX, _NAME), launch, (0, 1))], ["Q", f"{8 * _WORDS}s"]
    )


def _upload(space: Gpu, stream: int, data: bytes, groups: int) -> Array:
    table = space.allocator((groups, len(data) // 8 // groups), "int64", (0, 1))()
    address, thread = table.data_ptr(), threading.get_ident()
    for start in range(0, len(data), 8 * _WORDS):
        part = data[start : start + 8 * _WORDS]
        _writer(space.index, stream, len(part) // 8, thread)([address + start, part])
    return table


# Each stream has tables of its own, so that none is read before it is written, or freed while it is read.
_remembered_upload = functools.lru_cache(maxsize=32)(_upload)
