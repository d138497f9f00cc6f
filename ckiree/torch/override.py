"""Puts our kernels under aten's own convolution operators, so that everything above them stays stock PyTorch."""

import threading
import warnings

import torch

from ckiree.runtime.torch_internals import unregister, watch_fake_calls
from ckiree.torch import conv_plans, lookahead, reports

is_enabled = False
_libraries: list[torch.library.Library] = []
_lock = threading.Lock()


def enable() -> None:
    """Runs the process's convolutions and their gradients on our kernels, on the CPU and on GPUs, until `disable`."""
    global is_enabled
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if not is_enabled:
            _libraries.append(library := torch.library.Library("aten", "IMPL"))
            for key in ("CPU", "CUDA"):
                library.impl("convolution", conv_plans.forward, key)
                library.impl("convolution_backward", conv_plans.backward, key)
            watch_fake_calls("aten::convolution", lookahead.note_aten_call, library)
            is_enabled = True


def disable() -> None:
    """Gives the operators back to PyTorch's kernels. A converted model stays on ours."""
    global is_enabled
    with _lock:
        while _libraries:
            unregister(_libraries.pop())
        is_enabled = False


def report(*, clear: bool = False) -> reports.Report:
    """The kinds of call that `enable` and `convert` have served, and those that they left to PyTorch, with reasons."""
    found = reports.recorded()
    if clear:
        reports.forget()
        conv_plans.forget_plans()
    return found
