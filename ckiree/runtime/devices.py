"""What hardware this machine has."""

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]


def cpu_features() -> list[str]:
    return sorted(name for name, present in __cpu_features__.items() if present)


def architecture(kind: str) -> str:
    """The target name of the first "cuda" or "rocm" GPU."""
    raise NotImplementedError
