"""The `declaim` command."""
