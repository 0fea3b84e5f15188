"""Render evaluation data and traces as terminal text, a notebook view, an HTML page, CSV and JSON."""
