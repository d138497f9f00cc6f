"""Convolutions that load an image once for all of the filter's taps."""
