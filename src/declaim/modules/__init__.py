"""`Module`, the built-in modules, batches, streams and saved state."""
