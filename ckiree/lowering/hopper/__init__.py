"""Warp-specialised schedules for sm_90a."""
