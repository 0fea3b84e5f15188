"""A tool that runs model-written scripts in worker processes."""
