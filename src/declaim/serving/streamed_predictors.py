"""Find the predictors whose text a server streams by default: those whose result the module returns unchanged.

Text is sent before `forward` has seen it, so this is decided from the source code. Where in doubt, nothing is streamed.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping

from declaim.agents.react import ReAct
from declaim.agents.respact import RespAct
from declaim.modules.chain_of_thought import ChainOfThought
from declaim.modules.decorators import PredictorFunction
from declaim.modules.forward_wrapper import get_unwrapped_forward
from declaim.modules.function_module import FunctionModule
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.modules.traversal import named_predictors
from declaim.signatures.compiled import CompiledSignature

_PASS_THROUGH_TYPES = (Predict, ChainOfThought, ReAct, RespAct)
# These can replace or suppress a result after the `return`, or hide which code runs.
_OPAQUE_NODES = (ast.Try, ast.TryStar, ast.With, ast.AsyncWith, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def find_streamed_paths(module: Module) -> set[str]:
    """Return the paths of the predictors whose reply `module` returns unchanged."""
    returned_ids = set(map(id, _iter_returned_predictors(module, set())))
    return {
        path
        for path, predictor in named_predictors(module)
        if id(predictor) in returned_ids and not _can_filter_outputs(predictor.signature.compiled)
    }


def _can_filter_outputs(signature: CompiledSignature) -> bool:
    """Return whether an assert or a validator could reject or redact text that was already streamed."""
    has_asserts = any(field.asserts for field in signature.output_fields.values())
    return has_asserts or bool(signature.validators) or signature.outputs.has_validator_functions


def _iter_returned_predictors(module: Module, visited_ids: set[int]) -> Iterator[Module]:
    if id(module) in visited_ids or module.has_custom_call:
        return
    visited_ids.add(id(module))
    if any(_inherits_forward(module, module_type) for module_type in _PASS_THROUGH_TYPES):
        yield from _iter_own_predictors(module)
        return
    children: list[Module] = []
    if isinstance(module, PredictorFunction):
        if len(module.module.signature.output_fields) == 1:  # `@cot` does not return its reasoning
            children = [module.module]
    elif hasattr(module, "get_returned_steps"):
        from declaim.program_files.program import Program  # requires the `cli` extra, which serving does not

        if isinstance(module, Program) and _inherits_forward(module, Program):
            children = module.get_returned_steps()
    elif isinstance(module, FunctionModule) or not (hasattr(module, "aforward") and _overrides_forward(module)):
        children = _find_returned_modules(module.get_entry_function())
    for child in children:
        yield from _iter_returned_predictors(child, visited_ids)


def _overrides_forward(module: Module) -> bool:
    return getattr(type(module), "forward", None) is not vars(Module)["forward"]


def _inherits_forward(module: Module, module_type: type[Module]) -> bool:
    """Return whether `module` is a `module_type` that overrides neither `forward` nor `aforward`."""
    return isinstance(module, module_type) and all(
        getattr(type(module), name, None) is getattr(module_type, name, None) for name in ("forward", "aforward")
    )


def _iter_own_predictors(module: Module) -> Iterator[Module]:
    """Yield the predictors of a built-in module, but not those of its tools."""
    if isinstance(module, Predict):
        yield module
        return
    for value in vars(module).values():
        if isinstance(value, Predict | ChainOfThought):
            yield from _iter_own_predictors(value)


def _find_returned_modules(function: Callable[..., object]) -> list[Module]:
    """Return the modules that `function` uses only in statements of the form `return module(...)`."""
    instance = getattr(function, "__self__", None)
    function = getattr(function, "__func__", function)
    function = get_unwrapped_forward(function) or function
    body = _parse_body(function)
    nodes = [node for statement in body for node in ast.walk(statement)]
    if not nodes or any(map(_is_opaque, nodes)):
        return []
    closure = inspect.getclosurevars(function)
    variables = {**closure.globals, **closure.nonlocals}
    if instance is not None:
        variables[function.__code__.co_varnames[0]] = instance
    returned_callees = {_get_returned_callee(node) for node in nodes}
    attribute_owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    returned_modules = []
    other_values: list[object] = []
    for node in nodes:
        if node in attribute_owners:
            continue
        value = _resolve_reference(node, variables)
        if node in returned_callees and isinstance(value, Module):
            returned_modules.append(value)
        elif inspect.isfunction(value):
            other_values.append(FunctionModule(value))  # exposes the predictors that the function refers to
        else:
            other_values.append(value)
    other_ids = {id(predictor) for _, predictor in named_predictors(other_values)}
    return [
        module
        for module in returned_modules
        if other_ids.isdisjoint(id(predictor) for _, predictor in named_predictors(module))
    ]


def _is_opaque(node: ast.AST) -> bool:
    return isinstance(node, _OPAQUE_NODES) or (isinstance(node, ast.Name) and node.id == "super")


def _get_returned_callee(node: ast.AST) -> ast.expr | None:
    """Return `callee` if `node` is `return callee(...)` or `return await callee(...)`."""
    if not isinstance(node, ast.Return):
        return None
    expression = node.value.value if isinstance(node.value, ast.Await) else node.value
    return expression.func if isinstance(expression, ast.Call) else None


def _resolve_reference(node: ast.AST, variables: Mapping[str, object]) -> object:
    """Return the object that a dotted name refers to, without running code. `module.acall` refers to `module`."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    owner = _resolve_reference(node.value, variables)
    if owner is None or node.attr == "acall":
        return owner
    attributes = getattr(owner, "__dict__", {})
    if node.attr in attributes:
        return attributes[node.attr]
    # A method or a property can use anything that its owner holds. The list keeps it from counting as the owner.
    return [owner]


def _parse_body(function: Callable[..., object]) -> list[ast.stmt]:
    """Return the statements of an undecorated function, or an empty list if they are unavailable."""
    if hasattr(function, "__wrapped__"):
        return []
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError, TypeError, SyntaxError:
        return []
    return definition.body if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef) else []
