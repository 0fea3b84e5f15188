"""The tool loop, and the modules built on it."""
