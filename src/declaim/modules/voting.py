"""The comparison of sampled values."""

from collections.abc import Hashable

from pydantic_core import to_json

from declaim.core.serialization import to_json_value


def normalize_vote(value: object) -> Hashable:
    """Return a key that is equal for equal values, and for strings that differ in case, spacing or a final period."""
    if isinstance(value, str):
        return " ".join(value.casefold().split()).rstrip(".")
    return to_json(to_json_value(value)).decode()
