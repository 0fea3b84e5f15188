"""An interpreter for check expressions, which are a subset of Python's expression syntax. `eval` is never used.

An expression may come from an untrusted program file, so it cannot call arbitrary code, mutate the value or allocate
unbounded memory. Errors raised during evaluation are sent to the model in the repair turn.
"""

import ast
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel

from declaim.core.errors import SignatureError

MAX_LENGTH = 500
MAX_DEPTH = 30
MAX_FOR_CLAUSES = 2

type Variables = dict[str, object]
type Evaluator = Callable[[Variables], Any]


def _restrict_to_numbers(function: Callable[..., object]) -> Callable[..., object]:
    # On strings and lists, `*` and `%` can allocate unbounded memory.
    def call_with_numbers(*values: object) -> object:
        if not all(isinstance(value, int | float | Decimal) for value in values):
            raise TypeError("*, % and round() take numbers")
        return function(*values)

    return call_with_numbers


def _round_bounded(number: float, digits: int | None = None) -> float:
    if digits is None:
        return round(number)
    return round(number, max(-100, min(digits, 100)))


_OPERATORS: dict[type[ast.AST], Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _restrict_to_numbers(operator.mul),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _restrict_to_numbers(operator.mod),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{function.__name__: function for function in (abs, all, any, bool, float, int, len, max, min, set, sorted)},
    "round": _restrict_to_numbers(_round_bounded),
    "sum": lambda values: sum(values),
}
_METHODS = frozenset(
    {"count", "endswith", "find", "isalnum", "isalpha", "isascii", "isdigit", "islower", "isspace", "istitle"}
    | {"isupper", "lower", "lstrip", "rstrip", "split", "splitlines", "startswith", "strip", "upper"}
    | {"get", "items", "keys", "values"}
)
_COLLECTIONS: dict[type[ast.AST], Callable[[Iterable[object]], object]] = {
    ast.List: list,
    ast.Tuple: tuple,
    ast.Set: set,
    ast.ListComp: list,
    ast.SetComp: set,
    ast.GeneratorExp: iter,
}


def compile_expression(text: str) -> Callable[[object], object]:
    """Compile `text` to a function whose argument is bound to `this`. Raises `SignatureError`."""
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        tree = ast.parse(text.strip(), mode="eval")
        if sum(isinstance(node, ast.comprehension) for node in ast.walk(tree)) > MAX_FOR_CLAUSES:
            raise ValueError(f"it has more than {MAX_FOR_CLAUSES} `for` clauses")
        evaluate = _compile_node(tree.body, frozenset({"this"}), 0)
        if not any(isinstance(node, ast.Name) and node.id == "this" for node in ast.walk(tree)):
            raise ValueError("it does not reference the value, which is named `this`")
    except (SyntaxError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise SignatureError(f"The rule {text[:80]!r} is invalid: {cause}. Fix it, or pass a function.") from None
    return lambda value: evaluate({"this": value})


def _compile_node(node: ast.expr, names: frozenset[str], depth: int) -> Evaluator:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than {MAX_DEPTH} levels")

    def compile_call(function: Callable[..., object], *operands: ast.expr | None) -> Evaluator:
        evaluators = [_compile_node(operand or ast.Constant(None), names, depth + 1) for operand in operands]
        return lambda scope: function(*[evaluate(scope) for evaluate in evaluators])

    match node:
        case ast.Constant(value):
            return lambda scope: value
        case ast.Name(name) if name in names:
            return operator.itemgetter(name)
        case ast.Name(name):
            raise ValueError(f"`{name}` is undefined; the value is named `this`")
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return compile_call(lambda *values: _COLLECTIONS[type(node)](values), *items)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return compile_call(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return compile_call(_OPERATORS[type(op)], left, right)
        case ast.Subscript(owner, index):
            return compile_call(operator.getitem, owner, index)
        case ast.Slice(lower, upper, stride):
            return compile_call(slice, lower, upper, stride)
        case ast.Attribute(owner, name) if not name.startswith("_"):
            return compile_call(lambda value: _get_data_attribute(value, name), owner)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return compile_call(_FUNCTIONS[name], *arguments)
        case ast.Call(ast.Attribute(owner, name), arguments, []) if name in _METHODS:
            return compile_call(lambda value, *rest: _get_builtin_method(value, name)(*rest), owner, *arguments)
        case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]) | ast.SetComp(item, [loop]):
            return _compile_comprehension(_COLLECTIONS[type(node)], item, loop, names, depth + 1)
    return _compile_short_circuit(node, lambda child: _compile_node(child, names, depth + 1))


def _compile_short_circuit(node: ast.expr, compile_child: Callable[[ast.expr], Evaluator]) -> Evaluator:
    """Compile a conditional, boolean or comparison expression, which may skip some operands."""
    match node:
        case ast.IfExp(test, body, otherwise):
            condition, evaluate_body, evaluate_else = map(compile_child, (test, body, otherwise))
            return lambda scope: evaluate_body(scope) if condition(scope) else evaluate_else(scope)
        case ast.BoolOp(op, operands):
            evaluators = list(map(compile_child, operands))
            short_circuit_value = isinstance(op, ast.Or)

            def evaluate_boolean(scope: Variables) -> object:
                for evaluate in evaluators:
                    value = evaluate(scope)
                    if bool(value) is short_circuit_value:
                        break
                return value

            return evaluate_boolean
        case ast.Compare(left, ops, rights):
            evaluate_left = compile_child(left)
            comparisons = [(_OPERATORS[type(op)], compile_child(right)) for op, right in zip(ops, rights, strict=True)]

            def evaluate_comparison(scope: Variables) -> bool:
                left_value = evaluate_left(scope)
                for compare, evaluate_right in comparisons:
                    right_value = evaluate_right(scope)
                    if not compare(left_value, right_value):
                        return False
                    left_value = right_value
                return True

            return evaluate_comparison
    raise ValueError(f"`{ast.unparse(node)}` is not allowed. The functions are {', '.join(sorted(_FUNCTIONS))}")


def _compile_comprehension(
    collect: Callable[[Iterable[object]], object],
    item: ast.expr,
    loop: ast.comprehension,
    names: frozenset[str],
    depth: int,
) -> Evaluator:
    if not isinstance(loop.target, ast.Name) or loop.is_async:
        raise ValueError("a `for` clause must bind a single name")
    name = loop.target.id
    evaluate_iterable = _compile_node(loop.iter, names, depth)
    evaluate_item, *conditions = (_compile_node(node, names | {name}, depth) for node in (item, *loop.ifs))

    def generate_items(scope: Variables) -> Iterator[object]:
        for value in evaluate_iterable(scope):
            inner = {**scope, name: value}
            if all(condition(inner) for condition in conditions):
                yield evaluate_item(inner)

    return lambda scope: collect(generate_items(scope))


def _get_data_attribute(value: object, name: str) -> object:
    """Return a field of a model or dataclass, a dict entry, a date component, or an enum member's name or value."""
    if isinstance(value, dict):
        return value[name]
    if isinstance(value, BaseModel):
        allowed = name in type(value).model_fields
    elif isinstance(value, Enum):
        allowed = name in ("name", "value")
    elif dataclasses.is_dataclass(value):
        allowed = name in value.__dataclass_fields__
    elif isinstance(value, date | time | timedelta):
        allowed = isinstance(getattr(value, name), int)
    else:
        allowed = name in getattr(value, "_fields", ())
    if not allowed:
        raise AttributeError(f"a {type(value).__name__} has no field {name!r}")
    return getattr(value, name)


def _get_builtin_method(value: object, name: str) -> Any:
    if not isinstance(value, str | list | tuple | dict):
        raise AttributeError(f"a {type(value).__name__} has no method {name!r}")
    return getattr(value, name)
