"""Record and replay calls."""
