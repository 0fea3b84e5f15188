"""Validation of numeric arguments. Both functions reject `bool`, although it is a subclass of `int`."""

from declaim.core.errors import ConfigurationError


def require_int(name: str, value: object, *, minimum: int = 1) -> int:
    """Return `value` if it is an integer >= `minimum`, and raise `ConfigurationError` otherwise.

    Args:
        name: The parameter name to use in the error message.
        value: The argument to validate.
        minimum: The smallest valid value.
    """
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigurationError(f"{name} must be an integer >= {minimum}, got {value!r}.")
    return value


def require_positive(name: str, value: object) -> float:
    """Return `value` if it is a number > 0, and raise `ConfigurationError` otherwise. Infinity is valid; NaN is not.

    Args:
        name: The parameter name to use in the error message.
        value: The argument to validate.
    """
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigurationError(f"{name} must be a number > 0, got {value!r}.")
    return value
