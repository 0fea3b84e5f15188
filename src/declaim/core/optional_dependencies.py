"""Errors for missing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from declaim.core.errors import MissingExtraError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `MissingExtraError` that includes the install command.

    Args:
        extra: The name of the package extra that provides the module.
        feature: The feature name to use in the error message.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs the {extra!r} extra (no module named {error.name!r}). "
            f'Install it with: pip install "declaim[{extra}]", or in a checkout: pip install ".[{extra}]"'
        ) from error


class MissingExtraProxy:
    """Proxy for an export whose extra is missing. `import *` and `help` work; a call or attribute access raises."""

    def __init__(self, error: MissingExtraError) -> None:
        self._error = error

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._error
