"""From a whole linalg module to executables, host code and a vmfb."""
