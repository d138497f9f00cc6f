"""Artifacts, the cache, buffers and launching. Nothing here needs the compiler."""
