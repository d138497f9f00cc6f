"""The CK tile vocabulary, and typed builders over MLIR's dialects."""
