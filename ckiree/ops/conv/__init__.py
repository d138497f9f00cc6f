"""Grouped convolution, in all three directions."""
