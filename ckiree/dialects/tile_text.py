"""A tile's fields from CK's text: a kernel's type string, or the template arguments of an instance."""

import itertools
import re
from typing import Any

from ckiree.errors import DTypeError, TileError

LONGEST_TEXT = 20_000
_LONGEST_NAME = 200  # Searching a name takes up to cubic time in its length.
_BLOCK, _XDL, _REPEATS = "block_size m_per_block n_per_block", "m_per_xdl n_per_xdl", "m_xdl_per_wave n_xdl_per_wave"
_LOADS, _SHUFFLE = "a_src_scalar_per_vector b_src_scalar_per_vector", "c_shuffle_m_xdl c_shuffle_n_xdl"
_GEMM = f"{_BLOCK} k_per_block ak1 bk1 {_XDL} {_REPEATS} {_LOADS} {_SHUFFLE} specialization"
_FORWARD = f"{_BLOCK} k_per_block specialization {_XDL} {_REPEATS} {_LOADS} c_scalar_per_vector {_SHUFFLE}"
# The fields that each of CK's kernels prints from GetTypeString(). A dash is one that belongs to the problem.
_TYPE_STRINGS = {
    "DeviceGroupedGemmXdl": f"{_BLOCK} k0_per_block k1 {_XDL} {_REPEATS}",
    "DeviceGroupedGemm_Xdl": _GEMM,
    "DeviceGroupedGemm_XdlSplitK": f"- - - {_GEMM}",
    "DeviceGroupedConvBwdWeight_Xdl_CShuffle": (
        f"{_BLOCK} k0_per_block specialization k1 {_REPEATS} a_src_scalar_per_vector a_dst_scalar_per_vector "
        f"b_src_scalar_per_vector b_dst_scalar_per_vector {_SHUFFLE} c_scalar_per_vector"
    ),
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle": f"{_FORWARD} num_groups_to_merge",
    "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3": f"{_FORWARD} scheduler pipeline",
    "DeviceGroupedConvBwdDataMultipleD_Xdl_CShuffle_v1": (
        f"{_BLOCK} k_per_block ak1 bk1 specialization {_XDL} {_REPEATS} {_LOADS} {_SHUFFLE}"
    ),
}
_SEQUENCE = re.compile(r"(?<![\w:])(?:\w*::)*(?:S|[Ss]equence)\s*<([\d\s,]+)>")
_COPY = "cluster_lengths cluster_order src_access_order src_vector_dim src_scalar_per_vector dst_scalar_per_vector"
_COPIES = " ".join(f"{side}_{name}" for side in "ab" for name in [*_COPY.split(), "lds_extra"])
# The numbers that end a list after its last sequence and the store's width, by how many there are.
_TRANSPOSE = "transpose_src_scalar_per_vector transpose_dst_scalar_per_vector"
_ENDINGS = ("", "num_groups_to_merge", _TRANSPOSE, f"num_groups_to_merge {_TRANSPOSE}")
# Instances spell these through aliases, such as GemmMNKPadding, so only a name's end counts.
_NAMED = {
    "specialization": r"(?:Gemm|Conv|Spec)\w*?(?:::)?(Default|[MNK]{1,3}Padding|Filter[13]x\w+|OddC)$",
    "pipeline": r"Pipeline\w*::(v\d)$",
    "scheduler": r"(Int(?:ra|er)wave|(?<=Scheduler::)Default)$",
}


def fields_of(text: str) -> dict[str, Any]:
    if not isinstance(text, str):
        raise DTypeError(f"a tile's text is a {type(text).__name__}; it must be a string")
    if len(text) > LONGEST_TEXT:
        raise TileError(f"a tile's text has {len(text)} characters; the most is {LONGEST_TEXT}")
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL)
    return _from_arguments(_arguments(text)) if _SEQUENCE.search(text) else _from_type_string(text)


def _value(word: str) -> int | str:
    return int(word) if re.fullmatch(r"\d{1,9}", word) else word


def _from_type_string(text: str) -> dict[str, Any]:
    match = re.search(r"\b(\w+)\s*<([^<>]*)>", text)
    if not match or match[1] not in _TYPE_STRINGS:
        raise TileError(
            "a tile must be template arguments with their S<...> sequences, or a type string NAME<fields>, "
            f"with NAME one of {', '.join(_TYPE_STRINGS)}"
        )
    names, values = _TYPE_STRINGS[match[1]].split(), [part.rpartition(":")[2].strip() for part in match[2].split(",")]
    if len(values) != len(names):
        raise TileError(f"{match[1]} has {len(names)} fields, and this type string has {len(values)}")
    return {name: _value(value) for name, value in zip(names, values) if name != "-"}


def _arguments(text: str) -> list[Any]:
    """Integers, tuples for the sequences, and the text of all else."""
    arguments: list[Any] = []
    for number, part in enumerate(_SEQUENCE.split(text)):
        words = [_value(word.strip()) for word in re.split("[,<>;]", part) if word.strip()]
        arguments += [tuple(words)] if number % 2 else words
    return arguments


def _from_arguments(arguments: list[Any]) -> dict[str, Any]:
    """Kernels differ in the types that come first, so the list is read outwards from its sequences."""
    places = [at for at, argument in enumerate(arguments) if isinstance(argument, tuple)]
    if len(places) == 4 and all(len(arguments[at]) == 2 for at in places):
        return {
            name: arguments[at] for name, at in zip(("block_warps", "block_tile", "warp_tile", "thread_tile"), places)
        }
    if len(places) not in (6, 7):
        raise TileError(
            f"the arguments have {len(places)} sequences; an XDL kernel has 6 or 7, and a Reduce2dShape has 4 pairs"
        )
    first, shuffles = places[0], len(places) == 7
    leading = len(list(itertools.takewhile(lambda each: isinstance(each, int), reversed(arguments[:first]))))
    # Of the kernels with one K1, only the two-stage one counts K whole: it shuffles, and has no k_batch axis.
    k = "k_per_block" if shuffles and len(arguments[first]) == 3 else "k0_per_block"
    two_k1 = f"{_BLOCK} k_per_block ak1 bk1"
    heads = {9: f"{_BLOCK} {k} k1", 10: two_k1, 11: f"num_prefetch {two_k1}"}
    if leading not in heads:
        raise TileError(
            f"{leading} numbers come before the first sequence; from BlockSize on, CK's kernels have 9 to 11"
        )
    store = f"{_SHUFFLE} c_cluster_lengths" if shuffles else "-"
    names = f"{heads[leading]} {_XDL} {_REPEATS} {_COPIES} {store} c_scalar_per_vector".split()
    values = [{"true": 1, "false": 0}.get(each, each) for each in arguments[first - leading :]]
    if len(values) < len(names):
        raise TileError(f"these template arguments stop before {names[-1]}")
    numbers = [each for each in arguments[first - leading + len(names) :] if isinstance(each, int)]
    endings = _ENDINGS if shuffles else ("", "num_prefetch")
    if len(numbers) >= len(endings):
        raise TileError(
            f"{len(numbers)} numbers follow c_scalar_per_vector; this kernel has at most {len(endings) - 1}"
        )
    fields = dict(zip(names, values)) | dict(zip(endings[len(numbers)].split(), numbers))
    fields.pop("-", None)
    for name, pattern in _NAMED.items():
        matches = (re.search(pattern, each[-_LONGEST_NAME:]) for each in arguments if isinstance(each, str))
        fields[name] = next((match[1] for match in matches if match), None)
    return fields
