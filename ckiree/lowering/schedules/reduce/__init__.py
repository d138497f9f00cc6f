"""`GpuReduce`, and the forms of a reduction that it shares with the CPU's."""
