"""The record of which convolutions ran on our kernels, and which were left to PyTorch's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckiree.torch.conv_problems import Layer

_MOST_CALLS = 4096


@dataclass(frozen=True)
class Call:
    """Calls that differ only in their batch and image sizes count as one, and `layer` describes the first."""

    layer: str
    results: tuple[str, ...]
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.layer}: {', '.join(self.results)}"


@dataclass(frozen=True)
class Report:
    served: tuple[Call, ...]
    left: tuple[Call, ...]

    def __str__(self) -> str:
        lines = [f"Kinds of call on ckiree's kernels: {len(self.served)}. Left to PyTorch's: {len(self.left)}."]
        for reason in dict.fromkeys(call.reason for call in self.left):
            lines += [f"Left, since {reason}:", *(f"  {call}" for call in self.left if call.reason == reason)]
        return "\n".join(lines)


_calls: dict[Any, Call] = {}
_collections: list[list[Call]] = []


def record(layer: Layer | str, results: Iterable[str], reason: str | None = None) -> None:
    kind = layer if isinstance(layer, str) else replace(layer, x=(), output_size=layer.output_size and ())
    if (kind, reason) in _calls or len(_calls) < _MOST_CALLS:
        call = _calls.get((kind, reason)) or Call(layer if isinstance(layer, str) else _describe(layer), (), reason)
        _calls[kind, reason] = replace(call, results=tuple(dict.fromkeys([*call.results, *results])))
        for collection in _collections if reason else ():
            collection.append(call)


def record_routes(layer: Layer, routes: Mapping[str, Any]) -> None:
    for name, each in routes.items():
        record(layer, [name], each if isinstance(each, str) else None)


@contextlib.contextmanager
def collected() -> Iterator[list[Call]]:
    """The calls that are left to PyTorch meanwhile, whether or not they are new."""
    calls: list[Call] = []
    _collections.append(calls)
    try:
        yield calls
    finally:
        _collections[:] = [each for each in _collections if each is not calls]


def recorded() -> Report:
    calls = list(_calls.values())
    return Report(tuple(each for each in calls if not each.reason), tuple(each for each in calls if each.reason))


def forget() -> None:
    _calls.clear()


def _describe(layer: Layer) -> str:
    window, name = layer.window, "conv" if layer.output_size is None else "conv_transpose"
    options = {"stride": (window.stride, 1), "padding": (window.before, 0), "dilation": (window.dilation, 1)}
    words = [f"{option} {list(values)}" for option, (values, usual) in options.items() if set(values) != {usual}]
    words += [f"{window.groups} groups"] * (window.groups > 1) + ["bias"] * layer.has_bias
    words += [str(layer.dtype).removeprefix("torch."), *["channels last"] * window.channels_last, str(layer.device)]
    return f"{name}{len(layer.w) - 2}d of {list(layer.x)} with {list(layer.w)}, {', '.join(words)}"
