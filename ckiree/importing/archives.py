"""The parameters in IREE's archives, which are mapped and not read."""

import os
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from ckiree.errors import ArgumentError, DTypeError, first_line


def parameters_in(archives: Any) -> dict[str, np.ndarray]:
    """The bytes by key, or by "scope::key" for an archive that is given as "scope=path"."""
    parameters: dict[str, np.ndarray] = {}
    for archive in archives if isinstance(archives, Sequence) and not isinstance(archives, str) else [archives]:
        if not isinstance(archive, str | os.PathLike):
            raise DTypeError(f"weights holds a {type(archive).__name__}; it must be the path of an archive, or a list")
        scope, path = "", os.fspath(archive)
        if "=" in path and not os.path.exists(path):
            scope, _, path = path.partition("=")
        index = rt.ParameterIndex()
        try:
            index.load(path)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ArgumentError(f"cannot read the weights in {path}: {first_line(error)}") from error
        parameters |= {f"{scope}::{key}" if scope else key: _bytes(entry) for key, entry in index.items()}
    return parameters


def _bytes(entry: Any) -> np.ndarray:
    if entry.is_splat:
        return np.resize(np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
    return np.frombuffer(entry.file_view, np.uint8)
