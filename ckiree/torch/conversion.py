"""`convert`, which moves one model onto our kernels."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ckiree.background import queue
from ckiree.runtime.torch_internals import tree_map_only
from ckiree.torch import conv_plans, reports
from ckiree.torch.converted import why_not_served
from ckiree.torch.inspection import calls_convolution
from ckiree.torch.modules import LAYERS, converted_class
from ckiree.torch.operators import FLOATS, PLAIN_TYPES

_log = logging.getLogger("ckiree")


def convert(model: nn.Module, *example_inputs: Any, **example_keywords: Any) -> nn.Module:
    """Moves the model's convolutions onto our kernels, in place, and returns it. It logs what it leaves to PyTorch.

    Only a module's class changes, so its parameters, its hooks and every reference to it stay as they are.
    With the inputs of one call, all the kernels that it and its backward pass need are compiled now, in parallel.
    """
    with reports.collected() as left:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                _change_class(module)
            if reason := _why_left(module):
                reports.record(f"the module {name or type(module).__name__!r}", ["all results"], reason)
        if example_inputs or example_keywords:
            inputs, keywords = tree_map_only(Tensor, Tensor.clone, (example_inputs, example_keywords))
            with _without_traces(model), conv_plans.rehearsal():
                model(*inputs, **keywords)
            queue.wait()
    _say(left)
    return model


def _change_class(module: nn.Module) -> None:
    redirects = calls_convolution(module)
    stock = parametrize.type_before_parametrizations(module)
    if (converted := converted_class(stock, redirects)) is stock:
        return
    if parametrize.is_parametrized(module):  # Its own class must stay the outermost, to be taken off again.
        converted = type(type(module).__name__, (converted,), dict(vars(type(module))))
    if getattr(stock, "cls_to_become", None):
        module.cls_to_become = converted_class(module.cls_to_become, redirects)
    module.__class__ = converted


def _why_left(module: nn.Module) -> str | None:
    """What is known without a call."""
    if isinstance(module, torch.jit.ScriptModule):
        convolves = re.search("aten::_?conv", str(getattr(module, "inlined_graph", "")))
        return "TorchScript cannot be converted; enable() serves it" if convolves else None
    for weight in module.parameters(recurse=False) if issubclass(type(module), tuple(LAYERS)) else ():
        if weight.dtype not in FLOATS:
            return why_not_served(weight)
        if type(weight) not in PLAIN_TYPES and not nn.parameter.is_lazy(weight):
            return f"a {type(weight).__name__} needs PyTorch's own operator; enable() serves it"
    return None


def _say(left: list[reports.Call]) -> None:
    layers: dict[str | None, dict[str, None]] = defaultdict(dict)
    for call in left:
        layers[call.reason][call.layer] = None
    for reason, (first, *others) in layers.items():
        more = f", and {len(others)} more that ckiree.torch.report() lists" * bool(others)
        _log.warning("ckiree: left to PyTorch, since %s: %s%s", reason, first, more)


@contextlib.contextmanager
def _without_traces(model: nn.Module) -> Iterator[None]:
    """A call inside changes no statistic and no random state."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
