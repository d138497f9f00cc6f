"""Shows how far a long compilation has come."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tqdm import tqdm

_QUIET_SECONDS, _TICK_SECONDS = 1, 1


def new_bar(description: str, total: int, **options: Any) -> "tqdm[NoReturn]":
    """Short work shows none, and it leaves no line behind."""
    pace: dict[str, Any] = {"delay": _QUIET_SECONDS, "mininterval": 0, "miniters": 0, "smoothing": 0}
    return tqdm(desc=f"ckiree: {description}", total=total, leave=False, **pace, **options)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of the stage, how much of it is done, and of how much. It shows only on a terminal."""
    form, is_over = "{desc} {n}/{total} |{bar:20}| {elapsed}", threading.Event()
    with new_bar("reading", 1, bar_format=form, disable=None) as bar:

        def show(stage: str, done: int, total: int) -> None:
            bar.desc, bar.n, bar.total = f"ckiree: {stage}", done, total

        def tick() -> None:
            while not is_over.wait(_TICK_SECONDS):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield show
        finally:
            is_over.set()
            clock.join()
