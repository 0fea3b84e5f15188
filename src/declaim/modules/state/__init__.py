"""Learned state: parameters, overlays and their file formats."""
