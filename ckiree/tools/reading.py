"""The files and strings that the command line takes: JSON, MLIR, tiles and arrays."""

import io
import json
from typing import Any

import numpy as np

from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.dialects.tile_text import fields_of
from ckiree.errors import ArgumentError, TileError, first_line
from ckiree.limits import LARGEST_JSON_BYTES
from ckiree.lowering.model import Model
from ckiree.ops.problem import Problem
from ckiree.runtime.devices import host_bytes
from ckiree.runtime.files import read_bytes, write_atomically
from ckiree.tools import examples

# In a catalogue of CK's instances, these keys say where CK uses a tiling, and are no part of it.
_CATALOGUE_KEYS = ("op", "family", "layouts", "variants")


def read_json(path: str) -> Any:
    data = read_bytes(path, LARGEST_JSON_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {first_line(error)}") from error


def read_text(path: str) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text") from error


def read_tile(given: str | None, problem: Problem | Model | str) -> Tile | ReduceTile | None:
    """ "ck" for the tile of CK's example, "auto" for none, CK's text for a tile, or the path of a JSON file."""
    if (fields := read_tile_fields(given, problem)) is None:
        return None
    if isinstance(problem, Problem) and "<" not in str(given):
        return problem.tile_class.from_dict(fields)
    return _tile_of(fields)


def read_tile_fields(given: str | None, problem: Problem | Model | str) -> dict[str, Any] | None:
    """What `read_tile` reads, before any rule is checked."""
    if given is None or given == "auto":
        return None
    if given == "ck":
        if not isinstance(problem, Problem):
            raise TileError("--tile ck needs an OP, to say which example's tile it is")
        return examples.TILES[problem.kind].given()
    if "<" in given:
        return fields_of(given)
    data = read_json(given)
    fields = data[0] if isinstance(data, list) and len(data) == 1 else data
    if not isinstance(fields, dict):
        raise TileError(f"{given} must hold one object, with the fields of one tile")
    return {name: value for name, value in fields.items() if name not in _CATALOGUE_KEYS}


def _tile_of(fields: dict[str, Any]) -> Tile | ReduceTile:
    return (ReduceTile if fields.keys() & ReduceTile.__dataclass_fields__ else Tile).from_dict(fields)


def read_array(path: str, dtype: str) -> np.ndarray:
    """A .npy file. That format has no names for bfloat16 and fp8, so raw elements of its size are taken as `dtype`."""
    data = read_bytes(path, host_bytes() // 2)  # The array is a second copy.
    # ml_dtypes saves E5M2 under a name that NumPy cannot read back.
    data = data.replace(b"{'descr': '<f1'", b"{'descr': '|V1'", 1)
    try:
        array = np.lib.format.read_array(io.BytesIO(data))
    except Exception as error:  # NumPy evaluates the header, which can fail in many ways.
        raise ArgumentError(f"{path} is not a .npy file of numbers: {first_line(error)}") from error
    return array.view(dtype) if array.dtype == np.dtype((np.void, np.dtype(dtype).itemsize)) else array


def write_array(path: str, array: np.ndarray) -> None:
    file = io.BytesIO()
    np.save(file, array if issubclass(array.dtype.type, np.number | np.bool_) else array.view(f"V{array.itemsize}"))
    write_atomically(path, file.getvalue())
