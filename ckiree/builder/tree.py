"""CK's tree format."""

from collections.abc import Iterator
from typing import Any

Tree = dict[str, Any]  # From a label to a value or to another tree.


def drawn(tree: Tree, indent: str = "") -> Iterator[str]:
    for number, (label, value) in enumerate(tree.items(), 1):
        branch, below = ("└─ ", "   ") if number == len(tree) else ("├─ ", "│  ")
        if isinstance(value, dict):
            yield indent + branch + label
            yield from drawn(value, indent + below)
        else:
            yield f"{indent}{branch}{label}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "×".join(map(_text, value)) if any(each is not None for each in value) else "auto"
    return "auto" if value is None else str(value)
