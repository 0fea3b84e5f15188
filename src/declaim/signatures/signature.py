"""Signatures: the inputs, outputs and instructions of a call, declared as a class, a string or a dict."""

import copyreg
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields as dataclass_fields
from typing import TYPE_CHECKING, Any, cast, dataclass_transform

from declaim.core.errors import SignatureError
from declaim.core.example import Prediction
from declaim.signatures.class_parser import DecoratorInfos, apply_decorators, extract_decorators, parse_class_fields
from declaim.signatures.compiled import DEFAULT_SIGNATURE_NAME, CompiledSignature, ModelValidator
from declaim.signatures.fields import Field, FieldRole, InputField, OutputField, SignatureField, apply_field_options
from declaim.signatures.string_parser import parse_signature

if TYPE_CHECKING:
    from declaim.signatures.static_types import DynamicPrediction, ResultMembers
else:
    ResultMembers = object


class SignatureMeta(type):
    """The attributes and methods of a signature. They are on the metaclass so that fields can have the same names."""

    _compiled: CompiledSignature
    _instructions: str
    _own_fields: dict[str, SignatureField]  # the `_own_` attributes exclude inherited entries
    _own_decorators: DecoratorInfos
    _own_validators: Sequence[ModelValidator]

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], **options: object) -> SignatureMeta:
        namespace = {key: value for key, value in body.items() if not isinstance(value, SignatureField)}
        decorators = extract_decorators(namespace)
        cls = super().__new__(mcs, name, bases, namespace, **options)
        cls._own_fields = parse_class_fields(cls, body)
        cls._own_decorators = decorators
        cls._compiled = _compile_class(cls)
        docstrings = (base.__doc__ for base in cls.__mro__ if isinstance(base, mcs) and base.__bases__ != (object,))
        docstring = next(filter(None, docstrings), "")
        cls._instructions = inspect.cleandoc(docstring).strip() or _get_default_instructions(cls._compiled)
        return cls

    if not TYPE_CHECKING:

        def __call__(cls, /, *args, **kwargs):
            if cls is Signature:
                return make_signature(*args, **kwargs)
            if args:
                raise SignatureError(f"{cls.__name__} is a signature. To call a model, use Predict({cls.__name__}).")
            outputs = {name: kwargs.pop(name) for name in cls.output_fields if name in kwargs}
            compiled = cls._compiled
            return Prediction(compiled.inputs.validate(kwargs) | compiled.outputs.validate(outputs, partial=True))

    @property
    def instructions(cls) -> str:
        """The task description in the prompt. It defaults to the docstring."""
        return cls._instructions

    @instructions.setter
    def instructions(cls, text: str) -> None:
        cls.__doc__ = cls._instructions = _validate_instructions(text)

    @property
    def compiled(cls) -> CompiledSignature:
        return cls._compiled

    @property
    def input_fields(cls) -> Mapping[str, SignatureField]:
        return cls._compiled.input_fields

    @property
    def output_fields(cls) -> Mapping[str, SignatureField]:
        return cls._compiled.output_fields

    @property
    def fields(cls) -> Mapping[str, SignatureField]:
        """The inputs, then the outputs."""
        return cls._compiled.fields

    model_fields = fields

    @property
    def signature(cls) -> str:
        """The field names, as in `"context, question -> answer"`."""
        return f"{', '.join(cls.input_fields)} -> {', '.join(cls.output_fields)}"

    def with_instructions[M: SignatureMeta](cls: M, instructions: str) -> M:
        """Return a copy with different instructions.

        Args:
            instructions: The new instructions.
        """
        return cast(M, create_signature_class(cls._compiled, _validate_instructions(instructions)))

    def append_instructions[M: SignatureMeta](cls: M, instructions: str) -> M:
        """Return a copy with another paragraph of instructions.

        Args:
            instructions: The paragraph to append.
        """
        return cls.with_instructions(f"{cls.instructions}\n\n{_validate_instructions(instructions)}")

    def dump_state(cls) -> dict[str, Any]:
        """Return the instructions and the field descriptions as JSON data."""
        return {
            "instructions": cls.instructions,
            "fields": [{"description": field.desc} for field in cls.fields.values()],
        }

    def load_state(cls, state: Mapping[str, Any]) -> type[DynamicPrediction]:
        """Return a copy with the instructions and the field descriptions of `state`.

        Args:
            state: The result of `dump_state`, in declaim or in DSPy.
        """
        if len(state.get("fields", ())) != len(cls.fields) or "instructions" not in state:
            raise SignatureError(f"state must have `instructions`, and `fields` with {len(cls.fields)} entries.")
        fields = []
        for field, entry in zip(cls.fields.values(), state["fields"], strict=True):
            description = entry.get("description", field.desc)
            is_placeholder = description == f"${{{field.name}}}"  # DSPy saves this for a field without a description
            fields.append(apply_field_options(field, {"desc": "" if is_placeholder else description}))
        return _replace_fields(cls, fields).with_instructions(state["instructions"])

    def with_updated_fields(cls, name: str, type_: object = None, **options: object) -> type[DynamicPrediction]:
        """Return a copy with one field modified.

        Args:
            name: The field to modify.
            type_: The new type. None keeps the current type.
            **options: Keyword arguments of `InputField` or `OutputField`. Omitted options keep their values.
        """
        if name not in cls.fields:
            raise SignatureError(f"{cls.__name__} has no field {name!r}. Its fields are: {', '.join(cls.fields)}.")
        updated_field = _bind_field(name, apply_field_options(cls.fields[name], options), type_)
        return _replace_fields(cls, {**cls.fields, name: updated_field}.values())

    def prepend(cls, name: str, field: object, type_: object = None) -> type[DynamicPrediction]:
        """Return a copy with a new first input or output field.

        Args:
            name: The name of the new field.
            field: An `InputField()` or an `OutputField()`.
            type_: The type of the new field. None keeps the type of `field`, which defaults to `str`.
        """
        return SignatureMeta.insert(cls, 0, name, field, type_)

    def append(cls, name: str, field: object, type_: object = None) -> type[DynamicPrediction]:
        """Return a copy with a new last input or output field.

        Args:
            name: The name of the new field.
            field: An `InputField()` or an `OutputField()`.
            type_: The type of the new field. None keeps the type of `field`, which defaults to `str`.
        """
        return SignatureMeta.insert(cls, -1, name, field, type_)

    def insert(cls, index: int, name: str, field: object, type_: object = None) -> type[DynamicPrediction]:
        """Return a copy with a new input or output field.

        Args:
            index: The position among the inputs or among the outputs. -1 appends the field.
            name: The name of the new field.
            field: An `InputField()` or an `OutputField()`.
            type_: The type of the new field. None keeps the type of `field`, which defaults to `str`.
        """
        new_field = _bind_field(name, field, type_)
        same_role_fields = [other for other in cls.fields.values() if other.role == new_field.role]
        if not -len(same_role_fields) - 1 <= index <= len(same_role_fields):
            raise SignatureError(
                f"{cls.__name__} has {len(same_role_fields)} {new_field.role} fields, so there is no index {index}."
            )
        same_role_fields.insert(index % (len(same_role_fields) + 1), new_field)
        other_fields = [other for other in cls.fields.values() if other.role != new_field.role]
        return _replace_fields(cls, same_role_fields + other_fields)

    def delete(cls, name: str) -> type[DynamicPrediction]:
        """Return a copy without one field.

        Args:
            name: The field to remove. An unknown name is ignored.
        """
        signature = _replace_fields(cls, [field for field in cls.fields.values() if field.name != name])
        # The default instructions list every field, so they must be regenerated.
        if cls.instructions == _get_default_instructions(cls._compiled):
            return create_signature_class(signature.compiled, None)
        return signature

    def equals(cls, other: object) -> bool:
        """Return whether two signatures have the same instructions, fields and rules. Class names are ignored.

        Args:
            other: The signature to compare with.
        """
        return isinstance(other, SignatureMeta) and _get_comparison_key(cls) == _get_comparison_key(other)

    def __repr__(cls) -> str:
        def format_fields(fields: Mapping[str, Field]) -> str:
            return ", ".join(f"{name}: {inspect.formatannotation(field.annotation)}" for name, field in fields.items())

        inputs = format_fields(cls.input_fields)
        outputs = format_fields(cls.output_fields)
        return f"{cls.__name__}({inputs} -> {outputs}, {cls.instructions!r})"


def _compile_class(cls: SignatureMeta) -> CompiledSignature:
    fields: dict[str, SignatureField] = {}
    decorators: DecoratorInfos = {}
    validators: list[ModelValidator] = []
    for base in reversed(cls.__mro__[:-1]):
        if isinstance(base, SignatureMeta):
            fields |= base._own_fields
            decorators |= base._own_decorators
            validators += vars(base).get("_own_validators", ())
        else:
            fields |= parse_class_fields(base, vars(base))
            decorators |= extract_decorators(dict(vars(base)))
    validators += apply_decorators(cls, fields, decorators)
    compiled = CompiledSignature(cls.__name__, fields.values(), validators)
    return compiled.validate_declaration() if fields else compiled


def _get_default_instructions(compiled: CompiledSignature) -> str:
    input_keys = ", ".join(field.key for field in compiled.input_fields.values())
    output_keys = ", ".join(field.key for field in compiled.output_fields.values())
    if not input_keys:
        return f"Give the {output_keys}."
    return f"From the {input_keys}, work out the {output_keys}."


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(InputField, OutputField))
class Signature(ResultMembers, metaclass=SignatureMeta):
    """Declare the inputs, outputs and instructions of a call.

    Either subclass it, with the instructions as the docstring, or call it to create a signature class.

    Args:
        signature: A string such as `"a, b: int -> c"`, or a dict such as `{"a": (str, InputField()), ...}`.
        instructions: The task description. By default it is generated from the field names.
        signature_name: The name of the new class.
        custom_types: Types that the string can name. Other names are looked up in the calling code.
    """

    if TYPE_CHECKING:

        def __new__(  # type: ignore[misc]
            cls,
            signature: str | Mapping[str, object],
            /,
            instructions: str | None = None,
            signature_name: str = DEFAULT_SIGNATURE_NAME,
            custom_types: Mapping[str, object] | None = None,
        ) -> type[DynamicPrediction]: ...


def make_signature(
    signature: str | Mapping[str, object],
    instructions: str | None = None,
    signature_name: str = DEFAULT_SIGNATURE_NAME,
    custom_types: Mapping[str, object] | None = None,
) -> type[DynamicPrediction]:
    """Create a signature class, as `Signature(...)` does.

    Args:
        signature: A string such as `"a, b: int -> c"`, or a dict such as `{"a": (str, InputField()), ...}`.
        instructions: The task description. By default it is generated from the field names.
        signature_name: The name of the new class.
        custom_types: Types that the string can name.
    """
    if isinstance(signature, str):
        fields = parse_signature(signature, custom_types)
    elif isinstance(signature, Mapping):
        fields = [_parse_field_entry(name, entry) for name, entry in signature.items()]
    else:
        raise SignatureError(f"Signature() expects a str or a dict of fields, got {signature!r}.")
    return ensure_signature(
        create_signature_class(CompiledSignature(signature_name, fields).validate_declaration(), instructions)
    )


def _parse_field_entry(name: str, entry: object) -> SignatureField:
    if isinstance(entry, tuple) and len(entry) == 2:
        annotation, field = entry
        return _bind_field(name, field, annotation)
    return _bind_field(name, entry)


def _bind_field(name: str, field: object, annotation: object = None) -> SignatureField:
    if not isinstance(field, SignatureField):
        raise SignatureError(f"The field {name!r} must be InputField() or OutputField(), got {field!r}.")
    return field.bind_name(name, annotation)


def _validate_instructions(instructions: object) -> str:
    if not isinstance(instructions, str):
        raise SignatureError(f"instructions must be a str, got {type(instructions).__name__}.")
    if not instructions.isascii() and (match := re.search("[\ud800-\udfff]", instructions)):
        raise SignatureError(
            f"The instructions contain an unpaired surrogate, {match[0]!r}, at position {match.start()}."
        )
    return instructions


def _get_comparison_key(signature: SignatureMeta) -> tuple[object, ...]:
    return signature.instructions, list(signature.fields.values()), signature.compiled.validators


def _replace_fields(signature: SignatureMeta, fields: Iterable[SignatureField]) -> type[DynamicPrediction]:
    compiled = CompiledSignature(signature.__name__, fields, signature.compiled.validators)
    return create_signature_class(compiled.validate_declaration(), signature.instructions)


def create_signature_class(compiled: CompiledSignature, instructions: str | None) -> type[DynamicPrediction]:
    body = {
        "__module__": "declaim",
        "__doc__": instructions,
        "_compiled": compiled,
        "_instructions": _get_default_instructions(compiled)
        if instructions is None
        else _validate_instructions(instructions),
        "_own_fields": dict(compiled.fields),
        "_own_decorators": {},
        "_own_validators": compiled.validators,
    }
    return cast("type[DynamicPrediction]", type.__new__(SignatureMeta, compiled.name, (Signature,), body))


def make_signature_from_fields(
    name: str, inputs: Iterable[Field], outputs: Iterable[Field], instructions: str | None = None
) -> type[DynamicPrediction]:
    """Create a signature from fields. Outputs of another signature keep their checks and asserts."""

    def assign_role(field: Field, role: FieldRole) -> SignatureField:
        if isinstance(field, SignatureField) and field.role == role:
            return field
        attributes = {attribute.name: getattr(field, attribute.name) for attribute in dataclass_fields(Field)}
        return SignatureField(**attributes, role=role)

    fields = [assign_role(field, "input") for field in inputs] + [assign_role(field, "output") for field in outputs]
    return create_signature_class(CompiledSignature(name, fields).validate_declaration(), instructions)


def ensure_signature(signature: object, instructions: str | None = None) -> type[DynamicPrediction]:
    """Return `signature` as a class. Raises `SignatureError` if it is not a signature or has no outputs.

    Args:
        signature: A signature class, a string or a dict of fields.
        instructions: Replaces the signature's instructions.
    """
    if instructions is not None:
        return ensure_signature(signature).with_instructions(instructions)
    if isinstance(signature, str | Mapping):
        return make_signature(signature)
    if not isinstance(signature, SignatureMeta):
        raise SignatureError(f"Expected a Signature class or a string such as 'question -> answer', got {signature!r}.")
    if not signature.output_fields:
        raise SignatureError(f"{signature.__name__} has no outputs. Add one after '->', or with OutputField().")
    return signature  # type: ignore[return-value]


def _reduce_signature(signature: SignatureMeta) -> str | tuple[Callable[..., SignatureMeta], tuple[object, ...]]:
    """Pickle an importable class by reference, and any other class by value."""
    imported: object = sys.modules.get(signature.__module__)
    for name in signature.__qualname__.split("."):
        imported = getattr(imported, name, None)
    if imported is signature:
        return signature.__qualname__
    return create_signature_class, (signature.compiled, signature.instructions)


copyreg.pickle(SignatureMeta, _reduce_signature)
