"""DLPack to and from NumPy, which by itself refuses bfloat16 and fp8."""

import ctypes
from typing import Any

import numpy as np

_UNSIGNED = 1
_TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
# Where DLTensor.dtype.code lies in each kind of capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """Exports `source` with its type code replaced according to `codes`."""

    def __init__(self, source: Any, codes: dict[int, int]) -> None:
        self._source, self._codes = source, codes
        self.source_code = _UNSIGNED

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        self.source_code = code.value
        code.value = self._codes.get(code.value, code.value)
        return capsule


def to_numpy(source: Any) -> np.ndarray:
    """A view of a DLPack object in host memory."""
    as_bits = _Retyped(source, dict.fromkeys(_TYPE_NAMES, _UNSIGNED))
    array = np.from_dlpack(as_bits)
    return array.view(_TYPE_NAMES[as_bits.source_code]) if as_bits.source_code in _TYPE_NAMES else array


def exportable(array: np.ndarray) -> Any:
    """An object that any library's `from_dlpack` turns into a view of `array`."""
    code = _TYPE_CODES.get(array.dtype.name)
    return _Retyped(array.view(f"u{array.itemsize}"), {_UNSIGNED: code}) if code else array
