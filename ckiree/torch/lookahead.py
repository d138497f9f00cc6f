"""Starts on kernels before their calls are reached, so that they compile in parallel.

An eager model's layers are guessed from its modules, whenever one of them has to wait for its kernel.

A compiled graph runs with no gradients in sight, and one call at a time. So its layers are noted while `torch.compile`
traces them, and all are started when the first one runs. Only then is it known what the backend has made of them:
Inductor may turn a whole graph channels last, and takes biases out. A wrong guess costs only time.
"""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ckiree.background import queue
from ckiree.errors import CkireeError
from ckiree.ops.problem import Problem
from ckiree.processes import MOST_PROCESSES
from ckiree.runtime.torch_internals import example_size, is_fake
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, RESULTS, Layer, Window, wanted_results
from ckiree.torch.guessing import later_layers
from ckiree.torch.routing import route
from ckiree.tuning import representative

_MOST_NOTES = 4096


@dataclass
class _Note:
    layer: Layer
    results: set[str] = field(default_factory=set)
    guesses: set[Layer] = field(default_factory=set)


_aten_calls: dict[Layer, _Note] = {}
_own_calls: dict[Layer, _Note] = {}


def start(layer: Layer, results: Collection[str], *, routed: bool = True) -> None:
    """With `routed`, what would be left to PyTorch is not compiled. Errors wait for the call itself."""
    ordered = [name for name in RESULTS if name in results]
    with contextlib.suppress(CkireeError):
        for problem in route(layer, ordered).values() if routed else map(layer.problem, ordered):
            if not isinstance(problem, str):
                queue.start(problem, layer.space)


def start_forward(running: Layer, results: Collection[str]) -> None:
    """Starts on a call's own kernels. If it must wait for the first, the idle cores get those of the next layers."""
    start(running, [OUTPUT])
    if not start_aten_calls(running):
        with contextlib.suppress(CkireeError):
            if _missing(running):
                _start_guesses(running)
    start(running, results)


def _missing(layer: Layer) -> Problem | None:
    """The problem of its output, if that is ours and has not been compiled."""
    problem = route(layer, [OUTPUT])[OUTPUT]
    return None if isinstance(problem, str) or queue.is_compiled(problem, layer.space) else problem


def _start_guesses(running: Layer) -> None:
    problems = set[Problem]()
    for layer in dict.fromkeys(later_layers(running)):
        if len(problems) + 1 >= MOST_PROCESSES:
            return
        if problem := _missing(layer):
            problems.add(representative(problem))
            queue.start(problem, layer.space)


def note_aten_call(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> None:
    """It takes the arguments of `aten::convolution`."""
    if layer := traced_layer(x, w, bias, *window):
        _note(_aten_calls, _in_any_form(layer), layer, wanted_results(x, w, bias))


def traced_layer(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Layer | None:
    """A call of `aten::convolution` at the sizes that it is traced with. Finding it adds no guard."""
    if x.dim() == w.dim() and (known := _examples([x.shape, w.shape, x.stride(), w.stride(), *window])):
        channels_last = x.dim() > 3 and any(strides[1] < strides[-1] for strides in known[2:4])
        with contextlib.suppress(CkireeError):
            return Layer.of_aten(known[0], known[1], x.dtype, x.device, bias is not None, channels_last, *known[4:])
    return None


def note_own_call(x: Tensor, w: Tensor, bias: Tensor | None, output_size: Any, *window: Any) -> None:
    """It takes the arguments of `ckiree::conv_transpose`, or with no `output_size`, of `ckiree::conv_fwd`."""
    if is_fake(x) and (known := _examples([x.shape, w.shape, output_size or (), *window])):
        layer = Layer(known[0], known[1], x.dtype, x.device, bias is not None, Window(*known[3:]), known[2] or None)
        _note(_own_calls, layer, layer, wanted_results(x, w, bias))


def start_aten_calls(running: Layer) -> bool:
    """Whether `running` was traced. The others are then taken to have been changed in the same way."""
    if not _aten_calls or not (note := _aten_calls.get(_in_any_form(running))):
        return False
    turned = running.window.channels_last and not note.layer.window.channels_last
    keeps_bias = running.has_bias or running.device.type == "cpu" and not note.layer.has_bias
    for each in list(_aten_calls.values()):
        window = each.layer.window._replace(channels_last=True) if turned and len(each.layer.x) == 4 else None
        guess = replace(each.layer, has_bias=each.layer.has_bias and keeps_bias, window=window or each.layer.window)
        if guess not in each.guesses and guess.device == running.device:
            each.guesses.add(guess)
            start(guess, each.results if guess.has_bias else each.results - {GRADIENTS[-1]})
    _aten_calls.pop(_in_any_form(running), None)
    return True


def start_own_calls() -> None:
    """No backend changes these."""
    for layer in list(_own_calls):
        if note := _own_calls.pop(layer, None):
            start(layer, note.results, routed=False)


def _note(notes: dict[Layer, _Note], key: Layer, layer: Layer, results: list[str]) -> None:
    if len(notes) >= _MOST_NOTES:
        notes.clear()
    if layer.device.type in ("cpu", "cuda"):
        note = notes.setdefault(key, _Note(layer))
        note.results.update(results)
        note.guesses.clear()


def _in_any_form(layer: Layer) -> Layer:
    return replace(layer, has_bias=False, window=layer.window._replace(channels_last=False))


def _examples(values: Iterable[Any]) -> list[Any] | None:
    """Sizes, and sequences of them, with the values that they have in the traced call."""
    known = [
        tuple(map(example_size, each)) if isinstance(each, list | tuple) else example_size(each) for each in values
    ]
    return None if any(each is None or isinstance(each, tuple) and None in each for each in known) else known
