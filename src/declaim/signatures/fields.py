"""Field declarations: `InputField`, `OutputField` and the dataclasses that they produce."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import get_close_matches
from re import Pattern
from types import MappingProxyType
from typing import Any, Literal, TypedDict, Unpack

from pydantic_core import PydanticUndefined

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import format_type_name, get_unresolved_annotations
from declaim.signatures.checks import Check, Rules, normalize_checks
from declaim.signatures.type_aliases import expand_aliases


@dataclass(frozen=True, slots=True)
class Field:
    """A field's compiled declaration. `alias` is the name that the model sees and writes."""

    name: str
    annotation: Any  # as declared, with forward references resolved and aliases expanded
    desc: str = ""
    alias: str | None = None
    default: Any = PydanticUndefined
    default_factory: Callable[[], object] | None = None
    constraints: Mapping[str, Any] = field(default_factory=dict)  # keywords of `pydantic.Field`, such as ge
    validators: tuple[object, ...] = ()  # `Annotated` metadata, such as `AfterValidator`

    def __post_init__(self) -> None:
        object.__setattr__(self, "annotation", expand_aliases(self.annotation))

    @property
    def key(self) -> str:
        return self.alias or self.name

    @property
    def required(self) -> bool:
        return self.default is PydanticUndefined and self.default_factory is None


type FieldRole = Literal["input", "output"]


class ConstraintOptions(TypedDict, total=False):
    """Keywords of `pydantic.Field`, with the same meanings. `description` is an alias of `desc`."""

    description: str
    gt: object
    ge: object
    lt: object
    le: object
    multiple_of: float | Decimal
    allow_inf_nan: bool
    max_digits: int
    decimal_places: int
    min_length: int
    max_length: int
    pattern: str | Pattern[str]
    strict: bool
    discriminator: str
    examples: list[Any]


class FieldOptions(ConstraintOptions, total=False):
    """Adds DSPy's deprecated options. As in DSPy, they have no effect and emit a warning."""

    prefix: str
    format: object
    parser: object


_CONSTRAINT_NAMES = tuple(get_unresolved_annotations(ConstraintOptions))
_UNSUPPORTED_OPTION_HINTS = {
    "prefix": "Use alias= for the name that the model sees, and desc= to describe the field.",
    "format": "Values are serialized according to their type. Format the value before passing it.",
    "parser": "Declare the type, and convert with @field_validator.",
    "checks": "Only outputs have checks. Use constraints or @field_validator on an input.",
    "asserts": "Only outputs have asserts. Use constraints or @field_validator on an input.",
}


@dataclass(frozen=True, slots=True)
class SignatureField(Field):
    """A field with its role, checks and asserts. Its name is empty until it is added to a signature."""

    role: FieldRole = "input"
    checks: tuple[Check, ...] = ()
    asserts: tuple[Check, ...] = ()
    has_declared_type: bool = field(
        default=True, compare=False
    )  # False for an input declared without a type, which is a `str`
    declared_type_name: str = field(default="", compare=False)  # before alias expansion; version 0.1.0 saved this name

    def __setstate__(self, state: list[object]) -> None:
        # A pickle from version 0.1.0 has no `declared_type_name`.
        for name, value in zip(self.__dataclass_fields__, [*state, ""], strict=False):
            object.__setattr__(self, name, value)

    @property
    def description(self) -> str | None:
        return self.desc or None

    def is_required(self) -> bool:
        return self.required

    @property
    def json_schema_extra(self) -> Mapping[str, str]:
        """The keys that DSPy programs read. The mapping is read-only; use `with_updated_fields` to change a field."""
        prefix = f"{self.key.replace('_', ' ').title()}:"
        return MappingProxyType({"desc": self.desc, "prefix": prefix, "__dspy_field_type": self.role})

    def bind_name(self, name: str, annotation: Any = None) -> SignatureField:
        """Return a copy named `name`, with the type `annotation` unless that is None."""
        if annotation is None:
            return replace(self, name=name)
        type_name = format_type_name(annotation)
        return replace(self, name=name, annotation=annotation, has_declared_type=True, declared_type_name=type_name)


def apply_field_options(field: SignatureField, options: Mapping[str, Any]) -> SignatureField:
    """Return a copy of `field` with keyword arguments of `InputField` or `OutputField` applied."""
    changes: dict[str, Any] = {"constraints": dict(field.constraints)}
    for name, value in options.items():
        if name in ("desc", "description", "alias"):
            if not isinstance(value, str | None):
                raise SignatureError(f"{name}= must be a str, got {type(value).__name__}.")
            if name == "alias":
                changes["alias"] = value
            else:
                changes["desc"] = value or changes.get("desc", "")
        elif name in ("default", "default_factory"):
            changes[name] = PydanticUndefined if value is ... else value
        elif name in ("checks", "asserts") and field.role == "output":
            changes[name] = normalize_checks(value)
        elif name in _CONSTRAINT_NAMES:
            changes["constraints"][name] = value
        elif name in ("prefix", "format", "parser"):
            warnings.warn(f"{name}= has no effect on a field. {_UNSUPPORTED_OPTION_HINTS[name]}", stacklevel=3)
        else:
            raise SignatureError(f"{field.role.title()}Field has no option {name}=. {_suggest_option(name)}")
    updated_field = replace(field, **changes)
    if updated_field.default is not PydanticUndefined and updated_field.default_factory is not None:
        raise SignatureError("A field accepts default= or default_factory=, not both.")
    return updated_field


def _suggest_option(name: str) -> str:
    if name in _UNSUPPORTED_OPTION_HINTS:
        return _UNSUPPORTED_OPTION_HINTS[name]
    valid_names = ["desc", "alias", "default", "default_factory", *_CONSTRAINT_NAMES, "checks", "asserts"]
    if close_matches := get_close_matches(name, valid_names, n=1):
        return f"Did you mean {close_matches[0]}=?"
    return f"Valid options: {', '.join(valid_names)}."


def InputField(  # noqa: N802 - DSPy's name
    *,
    desc: str = "",
    default: object = ...,
    default_factory: Callable[[], object] | None = None,
    alias: str | None = None,
    **options: Unpack[FieldOptions],
) -> Any:
    """Declare an input field.

    Args:
        desc: A description that is included in the prompt.
        default: The value to use if the caller omits the input.
        default_factory: A function that returns the default, as an alternative to `default`.
        alias: The field's name in the prompt.
        **options: Constraints, as in `pydantic.Field`, such as `ge`, `max_length` and `pattern`.
    """
    named_options = {"desc": desc, "default": default, "default_factory": default_factory, "alias": alias}
    return apply_field_options(SignatureField("", str, role="input", has_declared_type=False), named_options | options)


def OutputField(  # noqa: N802 - DSPy's name
    *,
    desc: str = "",
    default: object = ...,
    default_factory: Callable[[], object] | None = None,
    alias: str | None = None,
    checks: Rules = (),
    asserts: Rules = (),
    init: Literal[False] = False,
    **options: Unpack[FieldOptions],
) -> Any:
    """Declare an output field.

    Args:
        desc: A description that is included in the prompt.
        default: The value to use if the model omits the output.
        default_factory: A function that returns the default, as an alternative to `default`.
        alias: The field's name in the prompt and in the reply.
        checks: Rules whose failures are recorded in the result's metadata: a function of the value, an expression, a
            `Check`, a list of those, or a `{label: rule}` mapping.
        asserts: Rules in the same forms. A failure triggers a repair turn, and then fails the call.
        init: Marks the field, for type checkers, as not being an argument of the call. Do not pass it.
        **options: Constraints, as in `pydantic.Field`, such as `ge`, `max_length` and `pattern`.
    """
    named_options = {"desc": desc, "default": default, "default_factory": default_factory, "alias": alias}
    rules = {"checks": checks, "asserts": asserts}
    return apply_field_options(SignatureField("", str, role="output"), named_options | rules | options)
