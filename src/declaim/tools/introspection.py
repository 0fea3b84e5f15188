"""The name, description and parameter source of a callable that is used as a tool."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import get_signature
from declaim.signatures.signature import SignatureMeta


def unwrap_partial(func: Callable[..., object]) -> Callable[..., object]:
    """Return the callable inside any `functools.partial` wrappers, which has the name and docstring."""
    while isinstance(func, partial):
        func = func.func
    return func


def get_function_name(func: Callable[..., object]) -> str:
    """Return the name of a function, or the class name of a callable object."""
    source = unwrap_partial(func)
    return str(getattr(source, "__name__", type(source).__name__))


def get_tool_signature(tool_name: str, func: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `func`, or raise `SignatureError` if it has none, like some builtins."""
    try:
        return get_signature(func)
    except (TypeError, ValueError) as error:
        raise SignatureError(f"Tool {tool_name!r} has no inspectable signature. Wrap it in a function.") from error


def is_named_parameter(parameter: inspect.Parameter) -> bool:
    """Return whether `parameter` is neither `*args` nor `**kwargs`."""
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def find_parameter_source(func: Any) -> Any:
    """Return the callable or `Signature` that declares the parameters of `func`.

    A module's `__call__` accepts any arguments, so its source is its `forward` or else its signature.
    """
    if not hasattr(type(func), "get_entry_function"):
        return func
    forward = func.get_entry_function()
    if any(map(is_named_parameter, get_signature(forward).parameters.values())):
        return forward
    signature = getattr(func, "signature", None)
    if isinstance(signature, SignatureMeta):
        return signature
    if callable(getattr(func, "module", None)):
        return find_parameter_source(func.module)
    return forward


def parse_docstring(func: Callable[..., object]) -> tuple[str, dict[str, str]]:
    """Return the descriptions of `func` and of its arguments, from a Google, NumPy, reST or Epydoc docstring."""
    owner = unwrap_partial(func)
    source = find_parameter_source(owner)
    if isinstance(source, SignatureMeta):
        return source.instructions, {}
    if inspect.ismethod(source.__call__):  # True for a callable object, and False for a function.
        source = source.__call__
    text = ""
    if source is not owner:  # The class docstring takes precedence over the method's.
        text = inspect.cleandoc(getattr(source, "__self__", owner).__doc__ or "")
    text = text or inspect.cleandoc(source.__doc__ or "")
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse

    docstring = parse(text)
    descriptions = {param.arg_name: " ".join((param.description or "").split()) for param in docstring.params}
    if not descriptions:
        return text, {}
    sections = [docstring.short_description, docstring.long_description]
    if docstring.returns and docstring.returns.description:
        sections.append(f"Returns: {docstring.returns.description}")
    return "\n".join(filter(None, sections)), descriptions
