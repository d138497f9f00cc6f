"""A tile's fields from CK's text: a kernel's type string, or the template arguments of an instance."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ckiree.errors import DTypeError, TileError

LONGEST_TEXT = 20_000
_LONGEST_NAME = 200  # Searching a name takes up to cubic time in its length.
_BLOCK, _XDL, _REPEATS = "block_size m_per_block n_per_block", "m_per_xdl n_per_xdl", "m_xdl_per_wave n_xdl_per_wave"
_LOADS, _SHUFFLE = "a_src_scalar_per_vector b_src_scalar_per_vector", "c_shuffle_m_xdl c_shuffle_n_xdl"
_WIDTHS = "a_src_scalar_per_vector a_dst_scalar_per_vector b_src_scalar_per_vector b_dst_scalar_per_vector"
_WEIGHTS = f"{_WIDTHS} {_SHUFFLE} c_scalar_per_vector"
_GEMM = f"{_BLOCK} k_per_block ak1 bk1 {_XDL} {_REPEATS} {_LOADS} {_SHUFFLE}"
# The bare numbers that GetTypeString() prints, for the first pattern that fits what follows "DeviceGrouped".
_TYPE_STRINGS = {
    r"GemmXdl": f"{_BLOCK} k0_per_block k1 {_XDL} {_REPEATS}",
    r"Gemm\w*(Xdl|Wmma)\w*": _GEMM,
    r"ConvBwdWeight_Explicit\w*": "",
    r"ConvBwdWeight_Wmma_CShuffle": f"{_BLOCK} k0_per_block k1 {_WEIGHTS}",
    r"ConvBwdWeight\w*(TwoStage|V3)\w*": f"{_BLOCK} k_per_block k1 {_REPEATS} {_WEIGHTS}",
    r"ConvBwdWeight\w*Xdl\w*": f"{_BLOCK} k0_per_block k1 {_REPEATS} {_WEIGHTS}",
    r"ConvBwdDataMultipleD_Wmma_CShuffle": f"{_BLOCK} k_per_block k1 {_LOADS}",
    r"ConvBwdData\w*(Xdl|Wmma)\w*": _GEMM,
    r"ConvFwdMultipleD_Wmma_CShuffle": f"{_BLOCK} k_per_block k1 {_XDL} {_REPEATS}",
    r"ConvFwd\w*(Xdl|Wmma)\w*": f"{_BLOCK} k_per_block {_XDL} {_REPEATS} {_LOADS} c_scalar_per_vector {_SHUFFLE}",
}
# Its numbers that have a label, by the label's start. Several are joined by x.
_LABELS = {
    "BlkSize": "block_size",
    "BlkTile": "m_per_block n_per_block k_per_block",
    "WaveTile": _XDL,
    "WaveMap": _REPEATS,
    "VmemReadVec": _LOADS,
    "BlkGemmPipelinePrefetchStages": "num_prefetch",
    "ABlockTransferSrc": "a_src_scalar_per_vector",
    "BBlockTransferSrc": "b_src_scalar_per_vector",
    "TransposeTransfer(Src|In)": "transpose_src_scalar_per_vector",
    "TransposeTransfer(Dst|Out)": "transpose_dst_scalar_per_vector",
}
_SEQUENCE = re.compile(r"(?<![\w:])(?:\w*::)*(?:S|Seq|[Ss]equence)\s*[<(]([\d\s,]+)[>)]")
_COPY = "cluster_lengths cluster_order src_access_order src_vector_dim src_scalar_per_vector dst_scalar_per_vector"
_COPIES = " ".join(f"{side}_{name}" for side in "ab" for name in [*_COPY.split(), "lds_extra"])
# The numbers that end a list after the store's width, by how many there are.
_TRANSPOSE = "transpose_src_scalar_per_vector transpose_dst_scalar_per_vector"
_ENDINGS = ("", "num_groups_to_merge", _TRANSPOSE, f"num_groups_to_merge {_TRANSPOSE}")
_V3_ENDINGS = ("", "direct_load", "direct_load num_groups_to_merge")
# Source spells these through aliases, such as GemmMNKPadding, so only a name's end counts.
_NAMED = {
    "specialization": r"(?:^|(?:Gemm|Conv|Spec)\w*?(?:::)?)(Default|[MNK]{1,3}Padding|Filter[13]x\w+|OddC)$",
    "pipeline": r"(?:^|Pipeline\w*:[: ]?)(v\d)$",
    "scheduler": r"(Int(?:ra|er)wave|(?:^|(?<=Scheduler::))Default)$",
}
# MIOpen appends the parts of K to a kernel's name, and so does ckProfiler. Less than 1 leaves them open.
_SPLIT = re.compile(r">\s*(?:\+|,\s*(?:SplitK|KBatch))\s*(-?\d{1,9})")
_TILE_PIPELINES = {"MEMORY": "v2", "COMPUTE_ASYNC": "v4"}  # CK Tile's others end in their version.


def fields_of(text: str) -> dict[str, Any]:
    if not isinstance(text, str):
        raise DTypeError(f"a tile's text is a {type(text).__name__}; it must be a string")
    if len(text) > LONGEST_TEXT:
        raise TileError(f"a tile's text has {len(text)} characters; the most is {LONGEST_TEXT}")
    text, split = re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL), {}
    if suffix := _SPLIT.search(text):
        text, split = text[: suffix.start() + 1], {"split_k": int(suffix[1])} if int(suffix[1]) > 0 else {}
    found = re.search(r"\b((?:Device|GroupedConvolution)\w*)\s*<", text)
    kernel, rest = (found[1][:_LONGEST_NAME], text[found.end() :]) if found else ("", text)
    if kernel.startswith("GroupedConvolution"):
        return _from_ck_tile(_arguments(rest)) | split
    fields = _from_arguments(kernel, _arguments(rest)) if _SEQUENCE.search(text) else _from_type_string(kernel, rest)
    if "Conv" in kernel and fields.get("specialization", "").endswith("Padding"):
        del fields["specialization"]  # It is that of the convolution's GEMM, all of whose edges are masked.
    return fields | ({"direct_load": 1} if "DirectLoad" in kernel else {}) | split


def _value(word: str) -> int | str:
    return int(word) if re.fullmatch(r"\d{1,9}", word) else word


def _arguments(text: str) -> list[Any]:
    """Integers, tuples for the sequences, and the text of all else."""
    arguments: list[Any] = []
    for number, part in enumerate(_SEQUENCE.split(text)):
        words = [_value(word.strip()) for word in re.split("[,<>;]", part) if word.strip()]
        arguments += [tuple(words)] if number % 2 else words
    return arguments


def _numbers(arguments: Iterable[Any]) -> list[int]:
    """Those that come first."""
    return list(itertools.takewhile(lambda each: isinstance(each, int), arguments))


def _named(arguments: Sequence[Any]) -> dict[str, str]:
    """The first specialization, which for a convolution is its own, and the last pipeline and scheduler after it."""
    words, fields = [each[-_LONGEST_NAME:] for each in arguments if isinstance(each, str)], {}
    for name, pattern in _NAMED.items():
        if matches := [match for word in words if (match := re.search(pattern, word))]:
            match = matches[0 if name == "specialization" else -1]
            fields[name] = match[1]
            words.remove(match.string)
    return fields


def _from_type_string(kernel: str, text: str) -> dict[str, Any]:
    layouts = (names for pattern, names in _TYPE_STRINGS.items() if re.fullmatch(f"DeviceGrouped{pattern}", kernel))
    if (names := next(layouts, None)) is None:
        raise TileError(
            "a tile must be template arguments with their sequences, or the type string NAME<fields> of one of CK's "
            "XDL, WMMA or CK Tile kernels for grouped GEMM or convolution" + f", and {kernel} is none" * bool(kernel)
        )
    fields: dict[str, Any] = {}
    for label, labelled in _LABELS.items():
        if match := re.search(rf"\b{label}\w{{0,40}}: ?(?P<numbers>\d[\dx]*)", text):
            fields |= zip(labelled.split(), map(_value, match["numbers"].split("x")))
    arguments = _arguments(text.rpartition(">")[0])
    numbers, least = [each for each in arguments if isinstance(each, int)], len(names.split())
    if not names and "block_size" in fields:  # An explicit kernel's holds a GEMM's type string.
        return fields | _named(arguments)
    if not names or not least <= len(numbers) < least + (len(_ENDINGS) if "Conv" in kernel else 1):
        raise TileError(f"{kernel} has {least or 'labelled'} fields that are numbers, and this one has {len(numbers)}")
    for word in arguments:
        if isinstance(word, str) and not (":" in word or word in ("R", "C") or _named([word])):
            raise TileError(f"{word[:_LONGEST_NAME]!r} in {kernel} is no number, specialization, pipeline or scheduler")
    fields |= zip(f"{names} {_ENDINGS[len(numbers) - least]}".split(), numbers)
    return _instruction(fields, 32 if "_Wmma_" in kernel else 64) | fields | _named(arguments)


def _instruction(fields: dict[str, Any], lanes: int) -> dict[str, int]:
    """Backward weight's type strings leave its sides out, but the block's threads must cover the tile with it."""
    threads, rows, columns, *repeats = (fields.get(name, 0) for name in f"{_BLOCK} {_REPEATS}".split())
    fitting = (side for side in (16, 32) if threads * math.prod(repeats) * side**2 == rows * columns * lanes)
    return {name: side for side in fitting for name in _XDL.split()}


def _from_arguments(kernel: str, arguments: list[Any]) -> dict[str, Any]:
    """Kernels differ in the types that come first, so the list is read outwards from its sequences."""
    sequences = [each for each in arguments if isinstance(each, tuple)]
    if list(map(len, sequences)) == [2] * 4:
        return dict(zip(("block_warps", "block_tile", "warp_tile", "thread_tile"), sequences))
    if list(map(len, sequences)) == [3] * 3:
        return _from_gemm_shape(list(itertools.chain(*sequences)))
    if len(sequences) not in (6, 7, 8) or "Dl" in kernel:
        raise TileError(
            f"the arguments have {len(sequences)} sequences; an XDL or WMMA kernel has 6 to 8, a TileGemmShape has "
            "3 triples, and a Reduce2dShape has 4 pairs"
        )
    first, shuffles = arguments.index(sequences[0]), len(sequences) > 6
    fields = _head(_numbers(reversed(arguments[:first]))[::-1], sequences[0], shuffles)
    names = f"{_COPIES} {f'{_SHUFFLE} c_cluster_lengths' if shuffles else '-'} c_scalar_per_vector".split()
    values = [{"true": 1, "false": 0}.get(each, each) for each in arguments[first:]]
    if len(values) < len(names):
        raise TileError(f"these template arguments stop before {names[-1]}")
    fields |= {name: value for name, value in zip(names, values) if name != "-"}
    if len(sequences) == 8:  # It has a width for the output, and then one for each extra input.
        fields["c_scalar_per_vector"] = sequences[-1][0] if sequences[-1] else None
    has_switch = re.search(r"Conv\w*Xdl_CShuffle_?V3", kernel)
    endings = _V3_ENDINGS if has_switch else _ENDINGS if shuffles else ("", "num_prefetch")
    numbers = [each for each in (values if has_switch else arguments[first:])[len(names) :] if isinstance(each, int)]
    if any(numbers[len(endings) - 1 :]):
        raise TileError(
            f"{len(numbers)} numbers follow c_scalar_per_vector; this kernel has at most {len(endings) - 1}"
        )
    return fields | dict(zip(endings[min(len(numbers), len(endings) - 1)].split(), numbers)) | _named(arguments)


def _head(numbers: list[int], cluster: tuple[Any, ...], shuffles: bool) -> dict[str, Any]:
    """What comes before the first sequence. Two switches for padding and a prefetch may precede BlockSize."""
    small = list(itertools.takewhile(lambda each: each < 32, numbers))
    rest = numbers[len(small) :]
    if len(small) > 3 or len(rest) not in (9, 10):
        raise TileError(
            f"{len(rest)} numbers come before the first sequence; from BlockSize on, CK's kernels have 9 or 10"
        )
    k = "k_per_block ak1 bk1"
    if len(rest) == 9:
        # Kernels with one K1 count K whole if they shuffle, have no k_batch axis, and their threads leave no choice.
        is_whole = shuffles and len(cluster) == 3 and isinstance(cluster[0], int) and rest[3] >= cluster[0] * rest[4]
        k = "k_per_block k1" if is_whole else "k0_per_block k1"
    prefetch = {"num_prefetch": small[-1]} if len(small) % 2 else {}
    return prefetch | dict(zip(f"{_BLOCK} {k} {_XDL} {_REPEATS}".split(), rest))


def _from_gemm_shape(numbers: Sequence[Any]) -> dict[str, Any]:
    """CK Tile's block tile, its warps and their instruction, each as M, N and K."""
    if not all(isinstance(each, int) and each for each in numbers):
        raise TileError(f"a GEMM's shape is {tuple(numbers)}; it must be nine positive integers")
    fields = {"block_size": 64 * math.prod(numbers[3:6]), "k_per_block": numbers[2]}
    for axis, block, warps, side in zip("mn", numbers, numbers[3:], numbers[6:]):
        if block % (warps * side):
            raise TileError(f"{warps} warps with instructions of {side} do not divide a block tile of {block}")
        fields |= {f"{axis}_per_block": block, f"{axis}_per_xdl": side, f"{axis}_xdl_per_wave": block // warps // side}
    return fields


def _from_ck_tile(arguments: list[Any]) -> dict[str, Any]:
    """The numbers after the layouts are three widths, the merged groups, some switches, and the GEMM's shape."""
    start = next((at for at in range(1, len(arguments)) if isinstance(arguments[at], int)), 0)
    numbers = _numbers(arguments[start:])
    names = [each for each in arguments[start + len(numbers) :] if isinstance(each, str)]
    if len(numbers) < 13 or len(names) < 3:
        raise TileError("a CK Tile kernel has at least 13 numbers after its layouts, then two types and a pipeline")
    pipeline = _TILE_PIPELINES.get(names[2]) or (names[2][-2:].lower() if names[2][-3:-1] == "_V" else names[2])
    fields = dict(zip(f"{_LOADS} c_scalar_per_vector num_groups_to_merge".split(), numbers)) | _named(arguments)
    direct = {"direct_load": 1} if "ASYNC" in names[2] else {}
    return fields | _from_gemm_shape(numbers[-9:]) | {"pipeline": pipeline} | direct
