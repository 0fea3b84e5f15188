"""GEPA and the components that only it uses."""
