"""An operation on matrices with a fixed number of columns. One kernel serves any number of rows."""

from dataclasses import dataclass
from typing import ClassVar

from ckiree.ops.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Rows(Problem):
    """With N `columns`, `op` is one of:

    - "gather": x [T, N] and index [M] give [M, N]. An index out of range gives zeros.
    - "sum": x [T, N], index [T] and ends [M] give [M, N], the sums of x[index[ends[m - 1]:ends[m]]], unchecked.
    - "swiglu": x [M, 2 N] gives [M, N].
    - "swiglu_gradient": x [M, 2 N] and the result's gradient dy [M, N] give that of x, as [M, 2, N].
    """

    kind: ClassVar[str] = "rows"

    op: str
    columns: int
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_out_dtype(self.dtype)
