"""Per operation: the problem, its linalg form and its NumPy reference."""
