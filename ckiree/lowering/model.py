"""A module's text, with its weights kept beside it. No pass, parser or pipe then has to carry them."""

import binascii
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ckiree.errors import CompileError

Weights = Mapping[str, np.ndarray]  # The bytes of each, by a name that `weight_name` gives.
LEAST_WEIGHT_BYTES = 4096  # Smaller constants stand in the text, where passes can fold them.

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_KEY = rf"[\w$.]+|{_STRING}"
_METADATA = re.compile(r"^\s*\{-#", re.MULTILINE)
_BLOB = re.compile(rf'({_KEY})\s*:\s*"0x[0-9A-Fa-f]{{8}}([0-9A-Fa-f]*)"')  # It starts with its alignment.
_RESOURCE = re.compile(rf"dense_resource<\s*({_KEY})\s*>")
_WHOLE_BYTES = r"(?= : tensor<[\dx]+(?:f8|b?f16|f32|f64|[su]?i(?:8|16|32|64)>))"
_HEXADECIMAL = re.compile(rf'dense<"0x([0-9A-Fa-f]{{{2 * LEAST_WEIGHT_BYTES},}})">{_WHOLE_BYTES}')
_PARAMETER = re.compile(rf"#(?:flow|stream)\.parameter\.named<(?:({_STRING})::)?({_STRING})[^>]*>")
_WEIGHT = re.compile(r"dense_resource<((w\d+)\w*)>")  # MLIR adds a suffix when it reads bytecode.
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True, eq=False)
class Model:
    """In the `text`, each weight is a `dense_resource` without data."""

    text: str
    weights: Weights = field(default_factory=dict)

    @staticmethod
    def of(text: str, parameters: Weights | None = None, known: Weights | None = None) -> "Model":
        """Takes out the resources and long constants. `parameters` are by "scope::key", or by key for any scope.

        The `known` weights are those that the text already lacks.
        """
        weights = dict(known or {})
        blobs = {name: f"dense_resource<{name}>" for name in weights}

        def kept(data: np.ndarray) -> str:
            weights[name := weight_name(len(weights))] = data
            return f"dense_resource<{name}>"

        def parameter(found: re.Match[str]) -> str:
            scope, key = (_unquoted(each or '""') for each in found.groups())
            data = (parameters or {}).get(f"{scope}::{key}", (parameters or {}).get(key))
            return found[0] if data is None else kept(data)

        metadata = _METADATA.search(text) if "{-#" in text else None
        end = metadata.start() if metadata else len(text)
        blobs |= {found[1]: kept(_decoded(found[2])) for found in _BLOB.finditer(text, end)}
        text = _RESOURCE.sub(lambda found: blobs.get(found[1], "dense_resource<__elided__>"), text[:end])
        text = _HEXADECIMAL.sub(lambda found: kept(_decoded(found[1])), text)
        return Model(_PARAMETER.sub(parameter, text), weights)

    @staticmethod
    def using(text: str, weights: Weights) -> "Model":
        """With those of the weights that the text uses."""
        return Model(text, {name: weights[name] for _, name in _WEIGHT.findall(text) if name in weights})

    def digest(self) -> str:
        digest = hashlib.sha256(self.text.encode(errors="replace"))
        for name, data in self.weights.items():
            digest.update(f"{name} {len(data)}".encode())
            digest.update(data.data)
        return digest.hexdigest()

    def whole_text(self) -> str:
        """With the weights, as any MLIR tool reads it."""
        return self.text + b"".join(resources(self.text, self.weights)).decode()

    def inlined(self) -> str:
        """With the weights as plain constants. IREE loses a resource's data in any stage that it writes out."""
        return re.sub(
            _WEIGHT.pattern + _WHOLE_BYTES, lambda found: f'dense<"0x{self.weights[found[2]].data.hex()}">', self.text
        )


def weight_name(number: int) -> str:
    return f"w{number}"


def weight_in(attribute: str) -> str | None:
    """The name of the weight that an attribute's text stands for."""
    return found[2] if (found := _WEIGHT.match(attribute)) else None


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def missing_parameter(text: str) -> str | None:
    found = _PARAMETER.search(text)
    return "::".join(_unquoted(each) for each in found.groups() if each) if found else None


def resources(text: str, weights: Weights) -> Iterator[bytes]:
    """What must follow a module's text to give it those of the weights that it uses, in pieces."""
    for key, name in dict(_WEIGHT.findall(text)).items():
        if (data := weights.get(name)) is not None:
            yield f'\n{{-# dialect_resources: {{builtin: {{{key}: "0x10000000'.encode()
            yield from (binascii.hexlify(data[at : at + _CHUNK_BYTES].data) for at in range(0, len(data), _CHUNK_BYTES))
            yield b'"}} #-}\n'


def _decoded(digits: str) -> np.ndarray:
    if len(digits) % 2:
        raise CompileError("the module is not valid MLIR: a constant has an odd number of hexadecimal digits")
    return np.frombuffer(binascii.unhexlify(digits), np.uint8)


def _unquoted(string: str) -> str:
    """MLIR writes a backslash twice, and any other unusual byte as a backslash and two hexadecimal digits."""
    escape = rb"\\(?:([0-9A-Fa-f]{2})|(.))"
    return re.sub(escape, lambda found: found[2] or binascii.unhexlify(found[1]), string[1:-1].encode()).decode(
        errors="replace"
    )
