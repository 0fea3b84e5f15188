"""Parses string signatures and type expressions. Names are looked up, and the string is never evaluated."""

import ast
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from types import ModuleType
from typing import Any, Literal, Optional, Union
from uuid import UUID

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import iter_user_frames
from declaim.signatures.fields import FieldRole, SignatureField
from declaim.signatures.text_types import Code, Reasoning

MAX_LENGTH = 100_000
MAX_DEPTH = 32

type TypeLookup = Callable[[str], object]  # returns the type for a dotted name, or None

_BASIC_TYPES: dict[str, object] = {
    **{cls.__name__: cls for cls in (str, int, float, bool, list, tuple, set, frozenset, dict)},
    "List": list,
    "Tuple": tuple,
    "Set": set,
    "FrozenSet": frozenset,
    "Dict": dict,
    "NoneType": type(None),
    "Any": Any,
    "Literal": Literal,
    "Optional": Optional,
    "Union": Union,
    "Sequence": Sequence,
    "Mapping": Mapping,
}
_STDLIB_TYPES = {cls.__name__: cls for cls in (date, datetime, time, timedelta, Decimal, UUID)}
_TEXT_TYPES = {"Code": Code, "Reasoning": Reasoning}
_MEDIA_TYPE_NAMES = ("Image", "Audio", "File", "History")
_KNOWN_MODULES = ("", "typing", "datetime", "decimal", "uuid", "declaim", "dspy")
_ARITY = {list: 1, set: 1, frozenset: 1, Sequence: 1, Optional: 1, dict: 2, Mapping: 2}
_PUNCTUATION = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|->|[][(){},]""", re.DOTALL)
_FIELD_NAME = re.compile(r"[^:=]*")


def parse_type(text: str, names: Mapping[str, object] | None = None) -> Any:
    """Parse a type expression such as `list[Line] | None`. Raises `SignatureError`.

    Args:
        text: The expression, which may be untrusted.
        names: The only types that can be named in addition to the built-in ones.
    """
    known_types = names or {}

    def find_type(name: str) -> object:
        return known_types[name] if name in known_types else _find_builtin_type(name)

    match _parse_statement(text.strip(), text):
        case ast.Expr(node):
            return _build_type(node, find_type, 0)
    raise SignatureError(f"{text[:80]!r} is not a type. Expected a type such as int, list[str] or Literal['a', 'b'].")


def parse_signature(text: str, custom_types: Mapping[str, object] | None = None) -> list[SignatureField]:
    """Parse a string such as `"a, b: int -> c"`. Types are looked up in `custom_types`, then in the calling frames."""
    known_types = custom_types or {}

    def find_type(name: str) -> object:
        return known_types.get(name) or _BASIC_TYPES.get(name) or _find_caller_type(name) or _find_builtin_type(name)

    inputs, outputs = _split_declarations(text)
    input_fields = [_parse_field(declaration, "input", find_type) for declaration in inputs]
    output_fields = [_parse_field(declaration, "output", find_type) for declaration in outputs]
    return input_fields + output_fields


def _split_declarations(text: str) -> list[list[str]]:
    """Return the comma-separated field declarations on each side of the arrow."""
    _check_length(text)
    sides: list[list[str]] = [[]]
    start = 0
    depth = 0
    for token in _PUNCTUATION.finditer(text):
        if token[0] in ("[", "(", "{"):
            depth += 1
        elif token[0] in ("]", ")", "}"):
            depth -= 1
        elif depth == 0 and token[0] in (",", "->"):
            sides[-1].append(text[start : token.start()].strip())
            start = token.end()
            if token[0] == "->":
                sides.append([])
    sides[-1].append(text[start:].strip())
    if depth:
        raise SignatureError(f"The brackets in the signature {text[:200]!r} do not match.")
    if len(sides) != 2:
        raise SignatureError(f"The signature {text[:200]!r} must contain exactly one '->', as in 'question -> answer'.")
    return [side if side[-1] else side[:-1] for side in sides]


def _parse_field(text: str, role: FieldRole, find_type: TypeLookup) -> SignatureField:
    name = _FIELD_NAME.findall(text)[0]
    field = SignatureField(name.strip(), str, role=role, has_declared_type=role == "output")
    # The name is replaced before parsing so that it can be a Python keyword, such as `from`.
    match _parse_statement("_" + text[len(name) :], text):
        case ast.Expr():
            return field
        case ast.Assign([_], default):
            return replace(field, default=_evaluate_literal(default))
        case ast.AnnAssign(_, annotation, optional_default):
            field = field.bind_name(field.name, _build_type(annotation, find_type, 0))
            return replace(field, default=_evaluate_literal(optional_default)) if optional_default else field
    raise SignatureError(f"{text[:80]!r} is not a field. Write `name`, `name: type` or `name: type = default`.")


def _check_length(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise SignatureError(f"A signature or type is limited to {MAX_LENGTH:,} characters, got {len(text):,}.")


def _parse_statement(source: str, original_text: str) -> ast.stmt | None:
    _check_length(source)
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise SignatureError(f"{original_text[:80]!r} cannot be parsed: {error.msg}.") from None
    except ValueError, RecursionError, MemoryError:  # the parser's own limits
        raise SignatureError(
            f"{original_text[:80]!r} cannot be parsed: it has invalid characters or is nested too deeply."
        ) from None
    return body[0] if len(body) == 1 else None


def _format_node(node: ast.expr) -> str:
    try:
        return repr(ast.unparse(node)[:80])
    except RecursionError:
        return "A deeply nested expression"


def _evaluate_literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except ValueError, TypeError, RecursionError:
        raise SignatureError(f"{_format_node(node)} is not a literal. Strings must be quoted.") from None


def _build_type(node: ast.expr, find_type: TypeLookup, depth: int) -> object:
    if depth > MAX_DEPTH:
        raise SignatureError(f"A type can be nested at most {MAX_DEPTH} levels deep.")
    match node:
        case ast.Constant(None):
            return type(None)
        case ast.BinOp(left, ast.BitOr(), right):
            return _subscript_type(
                Union, [_build_type(left, find_type, depth + 1), _build_type(right, find_type, depth + 1)], node
            )
        case ast.Subscript(head, index):
            origin = _resolve_type_name(head, find_type)
            items = index.elts if isinstance(index, ast.Tuple) else [index]
            if origin is Literal:
                return _subscript_type(origin, [_parse_literal_argument(item) for item in items], node)
            match items:
                case [ast.Constant(str(language))] if origin is Code:
                    return Code.__class_getitem__(language)
                case [item, ast.Constant(value)] if value is ... and origin is tuple:
                    return _subscript_type(origin, [_build_type(item, find_type, depth + 1), ...], node)
            return _subscript_type(origin, [_build_type(item, find_type, depth + 1) for item in items], node)
    resolved_type = _resolve_type_name(node, find_type)
    if resolved_type in (Literal, Optional, Union):
        raise SignatureError(f"{_format_node(node)} requires type arguments in square brackets.")
    return resolved_type


def _parse_literal_argument(node: ast.expr) -> object:
    value = _evaluate_literal(node)
    if not isinstance(value, str | int | float | None):
        raise SignatureError(
            f"Literal arguments must be strings, numbers, True, False or None, got {_format_node(node)}."
        )
    return value


def _subscript_type(origin: Any, arguments: list[object], node: ast.expr) -> object:
    if arguments and len(arguments) == _ARITY.get(origin, len(arguments)):
        try:
            return origin[arguments[0] if len(arguments) == 1 else tuple(arguments)]
        except TypeError, KeyError:
            pass
    raise SignatureError(f"{_format_node(node)} is not a type: its type arguments are invalid.")


def _resolve_type_name(node: ast.expr, find_type: TypeLookup) -> object:
    parts = []
    head = node
    while isinstance(head, ast.Attribute):
        parts.append(head.attr)
        head = head.value
    if not isinstance(head, ast.Name):
        raise SignatureError(
            f"{_format_node(node)} is not a type. Expected a type such as int, list[str] or Literal['a', 'b']."
        )
    name = ".".join([head.id, *reversed(parts)])
    resolved_type = find_type(name)
    if resolved_type is None:
        raise SignatureError(
            f"The type {name[:80]!r} is unknown. Define it first (in Python, custom_types= can name it too), or use "
            "one of: str, int, float, bool, list, tuple, set, dict, Literal, "
            f"{', '.join([*_STDLIB_TYPES, *_MEDIA_TYPE_NAMES])}."
        )
    return resolved_type


def _find_builtin_type(dotted_name: str) -> object:
    module, _, name = dotted_name.rpartition(".")
    if module not in _KNOWN_MODULES:
        return None
    if name in _MEDIA_TYPE_NAMES:
        from declaim.core import media

        return getattr(media, name)
    return _BASIC_TYPES.get(name) or _STDLIB_TYPES.get(name) or _TEXT_TYPES.get(name)


def _find_caller_type(dotted_name: str) -> object:
    """Return the type with this name in the innermost calling frame that has one."""
    head, *attributes = dotted_name.split(".")
    for frame in iter_user_frames():
        for scope in (frame.f_locals, frame.f_globals):
            if head not in scope:
                continue
            value: object = reduce(_get_public_attribute, attributes, scope[head])
            if not _is_type(value):
                continue
            if attributes and scope[head] is typing:
                return _BASIC_TYPES.get(attributes[-1], value)
            return value
    return None


def _get_public_attribute(owner: object, name: str) -> object:
    if isinstance(owner, ModuleType | type) and not name.startswith("_"):
        return getattr(owner, name, None)
    return None


def _is_type(value: object) -> bool:
    return isinstance(value, type) or type(value).__module__ in ("typing", "typing_extensions", "types")
