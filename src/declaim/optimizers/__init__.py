"""Optimizers: search strategies over one shared engine."""
