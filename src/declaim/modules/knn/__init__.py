"""Nearest-neighbor demo selection."""
