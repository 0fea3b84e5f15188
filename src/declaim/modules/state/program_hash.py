"""A hash that identifies a program: equal in every process, and different once the program is edited or optimized."""

import ast
import inspect
import json
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from textwrap import dedent
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError, DataError
from declaim.core.serialization import to_json_value
from declaim.modules.function_module import FunctionModule
from declaim.modules.module import Module
from declaim.modules.state.json_state import dump_state
from declaim.modules.traversal import named_modules

if TYPE_CHECKING:
    from declaim.modules.predict import Predict


def compute_program_hash(program: Callable[..., object]) -> str:
    """Return the SHA-256 of a program, which is the `content_hash` of a program file.

    For any other program, it covers the modules' paths and classes, the source of the user's `forward` methods, and
    each predictor's fields, learned state, options, tool definitions and tool source. It excludes the model, the
    functions that `forward` or a tool calls, and the attributes of a user's module, which may be counters or clients.

    Args:
        program: A module or a function.
    """
    content_hash = getattr(program, "content_hash", None)
    if isinstance(content_hash, str):
        return content_hash
    module = program if isinstance(program, Module) else FunctionModule(program)
    try:
        description: object = {path: _describe_module(child) for path, child in named_modules(module)}
    except ConfigurationError:  # A plain function may call predictors whose names conflict, which then have no paths.
        description = _describe_module(module)
    # A `repr` may contain a memory address, which differs between processes.
    data = to_json_value(description, on_unknown=_get_type_name, on_error=_get_type_name, bytes_mode="base64")
    return sha256(json.dumps(data).encode()).hexdigest()


def _get_type_name(value: object) -> str:
    return type(value).__qualname__


def _describe_module(module: Any) -> list[object]:
    description: list[object] = [type(module).__qualname__, _get_normalized_source(module.get_entry_function())]
    if module.is_predictor:
        options = sorted(module.config.items())
        tools = [nested for tool in module.tools.values() for nested in tool.walk()]
        tool_sources = [_get_normalized_source(tool.func) for tool in tools if tool.func is not None]
        description += [_dump_learned_state(module), options, module.tools.specs(), tool_sources]
    elif hasattr(module, "content_hash"):
        description.append(module.content_hash)
    return description


def _dump_learned_state(predictor: Predict[Any]) -> object:
    try:
        state: dict[str, Any] = dump_state(predictor)
    except DataError:  # A demo has no JSON form, which does not prevent the program from running.
        return [predictor.signature.signature, predictor.instruction, predictor.demos]
    return {key: value for key, value in state["predictors"]["self"].items() if key != "lm"}


def _get_normalized_source(function: Callable[..., object]) -> str:
    """Return the source of a user's function without comments and layout, or its name if it has no source."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, Module):
        function = function.get_entry_function()
    elif not (inspect.isroutine(function) or inspect.isclass(function)):
        function = type(function).__call__
    if str(getattr(function, "__module__", "")).startswith("declaim."):
        return ""  # Upgrading declaim does not change a program.
    try:
        return ast.unparse(ast.parse(dedent(inspect.getsource(function))))
    except OSError, TypeError, SyntaxError:
        return getattr(function, "__qualname__", _get_type_name(function))
