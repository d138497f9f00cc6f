"""The command lines of Composable Kernel's three examples and of ckProfiler."""
