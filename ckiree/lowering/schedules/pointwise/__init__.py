"""Narrow 1 x 1 layers, whose time is that of their images and of the elementwise work on those."""
