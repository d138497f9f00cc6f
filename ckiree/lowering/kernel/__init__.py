"""The parts that schedules build their kernels from."""
