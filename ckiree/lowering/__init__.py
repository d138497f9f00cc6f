"""From linalg with `ck.tile` attributes to dispatches and a vmfb."""
