"""Execution of rows on a Ray cluster."""
