"""Typed programs over language models: a value of the declared type, or a clear error."""

import os
import sys
from importlib import import_module

__version__ = "0.2.0"


def _read_exports() -> dict[str, str]:
    """Map each public name to its module. `__init__.pyi` is the only list, with one `from` import on each line."""
    with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as stub:
        statements = [line.split() for line in stub if line.startswith("from ")]
    return {tokens[3]: tokens[1] for tokens in statements}


# Each name is imported on first use, so a program loads only the packages that it needs.
_MODULE_BY_EXPORT = _read_exports()
__all__ = sorted(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        from declaim.compat.import_paths import resolve_attribute

        return resolve_attribute(__name__, name)
    from declaim.core.errors import MissingExtraError
    from declaim.core.optional_dependencies import MissingExtraProxy

    try:
        value = getattr(import_module(_MODULE_BY_EXPORT[name]), name)
    except MissingExtraError as error:
        return MissingExtraProxy(error)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__


class _ImportPathFinder:
    """Finds DSPy's paths, such as `declaim.teleprompt`. It is the last finder, so it sees only imports that failed."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if not name.startswith("declaim."):
            return None
        from declaim.compat.import_paths import find_module_spec

        return find_module_spec(name)


sys.meta_path.append(_ImportPathFinder)
