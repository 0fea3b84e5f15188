"""Metrics, row scoring, `Evaluate` and the comparison of evaluations."""
