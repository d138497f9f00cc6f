"""Shows how far a long compilation has come, on a terminal."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

_QUIET_SECONDS, _TICK_SECONDS = 2, 1


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of the stage, how much of it is done, and of how much. The clock runs between calls too."""
    form, is_over = "ckiree: {desc} {n}/{total} |{bar:20}| {elapsed}", threading.Event()
    with tqdm(
        desc="reading", total=1, bar_format=form, delay=_QUIET_SECONDS, miniters=0, leave=False, disable=None
    ) as bar:

        def show(stage: str, done: int, total: int) -> None:
            bar.desc, bar.n, bar.total = stage, done, total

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
