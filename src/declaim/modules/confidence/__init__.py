"""Measure the confidence of output fields, from token probabilities or from agreement among samples."""
