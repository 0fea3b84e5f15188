"""Import paths and names that exist only so that DSPy programs run."""
