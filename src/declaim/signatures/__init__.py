"""Signature declarations, their JSON Schemas, and coercion to their types."""

from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name):
        """Return a public name that DSPy programs import from this package."""
        from declaim.compat.import_paths import resolve_attribute

        return resolve_attribute(__name__, name)
