"""Depthwise convolutions with long filters, whose rows are banded matrices for the tensor cores."""
