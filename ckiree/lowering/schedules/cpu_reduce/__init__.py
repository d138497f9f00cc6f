"""Reductions on the CPU, which also finish the partial sums of its other schedules."""
