"""Times the public functions beside the fastest vendor and PyTorch routes. Only the measuring process needs PyTorch."""
