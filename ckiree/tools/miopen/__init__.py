"""MIOpenDriver's convolution commands."""
