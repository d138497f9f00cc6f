"""Holds Ctrl-C back during work that cannot be resumed: imports of extension modules, and MLIR's nested contexts."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The first Ctrl-C takes effect at the end. A second one does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    waiting = []

    def hold(*arguments: object) -> None:
        waiting.append(arguments)
        signal.signal(signal.SIGINT, handler)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            signal.raise_signal(signal.SIGINT)
