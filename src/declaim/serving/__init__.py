"""A module as an HTTP service."""
