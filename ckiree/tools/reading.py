"""The files and strings that the command line takes: JSON, MLIR, tiles and arrays."""

import io
import json
import re
from typing import Any

import numpy as np

from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import ArgumentError, TileError, first_line
from ckiree.ops.problem import Problem
from ckiree.runtime.files import read_bytes, write_atomically
from ckiree.tools import examples

# In a catalogue of CK's instances, these keys say where CK uses a tiling, and are no part of it.
_CATALOGUE_KEYS = ("op", "family", "layouts", "variants")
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


def read_json(path: str) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {first_line(error)}") from error


def read_text(path: str) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text") from error


def read_tile(given: str | None, problem: Problem | str) -> Tile | ReduceTile | None:
    """ "ck" for the tile of CK's example, "auto" for none, a CK type string, or the path of a JSON file."""
    if given is None or given == "auto":
        return None
    if given == "ck":
        if isinstance(problem, str):
            raise TileError("--tile ck needs an OP, to say which example's tile it is")
        return examples.TILES[problem.kind]
    if "<" in given:
        return _from_type_string(given)
    data = read_json(given)
    fields = data[0] if isinstance(data, list) and len(data) == 1 else data
    if not isinstance(fields, dict):
        raise TileError(f"{given} must hold one object, with the fields of one tile")
    fields = {name: value for name, value in fields.items() if name not in _CATALOGUE_KEYS}
    if isinstance(problem, Problem):
        return problem.tile_class.from_dict(fields)
    return (ReduceTile if fields.keys() & ReduceTile.__dataclass_fields__ else Tile).from_dict(fields)


def _from_type_string(text: str) -> Tile:
    match = re.search(r"\b(\w+)\s*<([^<>]*)>", text)
    if not match or match[1] not in _TYPE_STRINGS:
        raise TileError(f"a CK type string must be NAME<fields>, with NAME one of {', '.join(_TYPE_STRINGS)}")
    names, values = _TYPE_STRINGS[match[1]].split(), [part.rpartition(":")[2].strip() for part in match[2].split(",")]
    if len(values) != len(names):
        raise TileError(f"{match[1]} has {len(names)} fields, and this type string has {len(values)}")
    fields = {name: int(value) if re.fullmatch(r"\d{1,9}", value) else value for name, value in zip(names, values)}
    return Tile.from_dict({name: value for name, value in fields.items() if name != "-"})


def read_array(path: str, dtype: str) -> np.ndarray:
    """A .npy file. That format has no names for bfloat16 and fp8, so raw elements of its size are taken as `dtype`."""
    # ml_dtypes saves E5M2 under a name that NumPy cannot read back.
    data = read_bytes(path).replace(b"{'descr': '<f1'", b"{'descr': '|V1'", 1)
    try:
        array = np.lib.format.read_array(io.BytesIO(data))
    except Exception as error:  # NumPy evaluates the header, which can fail in many ways.
        raise ArgumentError(f"{path} is not a .npy file of numbers: {first_line(error)}") from error
    return array.view(dtype) if array.dtype == np.dtype((np.void, np.dtype(dtype).itemsize)) else array


def write_array(path: str, array: np.ndarray) -> None:
    file = io.BytesIO()
    np.save(file, array if issubclass(array.dtype.type, np.number | np.bool_) else array.view(f"V{array.itemsize}"))
    write_atomically(path, file.getvalue())
