"""Compiles pydantic's core schema to coercers."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from declaim.signatures.coercion.containers import AnyCoercer, DictCoercer, SequenceCoercer
from declaim.signatures.coercion.objects import ObjectCoercer, ObjectMember
from declaim.signatures.coercion.scalars import (
    BooleanCoercer,
    ChoiceCoercer,
    Coercer,
    CoercionState,
    DateTimeCoercer,
    NumberCoercer,
    StringCoercer,
    TimeCoercer,
)
from declaim.signatures.coercion.unions import (
    BeforeValidatorCoercer,
    NullableCoercer,
    RecursiveCoercer,
    StrictCoercer,
    UnionCoercer,
)
from declaim.signatures.fields import Field

type CoreSchema = Mapping[str, Any]

_ANY_SCHEMA: CoreSchema = {"type": "any"}
_BEFORE_VALIDATOR_TYPES = ("function-before", "function-wrap")
_OBJECT_TYPES = ("model", "dataclass", "typed-dict", "model-fields", "dataclass-args")


class CoercionPlan(NamedTuple):
    """The coercer of a set of fields, and the properties that decide whether the strict fast path applies."""

    coercer: ObjectCoercer
    allows_fast_path: bool  # no user code runs and no unknown key is kept, so a failed attempt has no side effects
    has_unbounded_depth: bool
    schema_types: set[str]  # the "type" of every nested core schema
    dataclass_types: set[type]


def compile_coercion_plan(schema: CoreSchema, fields: Mapping[str, Field]) -> CoercionPlan:
    """Compile the core schema of the TypedDict that has `fields` as its keys."""
    compiler = _CoercerCompiler()
    root = compiler.compile_schema(schema)
    assert isinstance(root, ObjectCoercer)
    members = [
        ObjectMember(name, root.members[name].coercer, field.required, (field.key,)) for name, field in fields.items()
    ]
    return CoercionPlan(
        ObjectCoercer(members),
        compiler.allows_fast_path,
        compiler.has_unbounded_depth,
        compiler.schema_types,
        compiler.dataclass_types,
    )


class _CoercerCompiler:
    def __init__(self) -> None:
        self.allows_fast_path = True
        self.has_unbounded_depth = False
        self.schema_types: set[str] = set()
        self.dataclass_types: set[type] = set()
        self._definitions: dict[str, CoreSchema] = {}
        self._coercers_by_reference: dict[str, Coercer] = {}

    def compile_schema(self, schema: CoreSchema) -> Coercer:
        self.allows_fast_path &= not _runs_user_code(schema)
        self.allows_fast_path &= schema["type"] != "generator"  # pydantic validates its items lazily
        self.has_unbounded_depth |= schema["type"] == "any"
        self.schema_types.add(schema["type"])
        match schema["type"]:
            case "definitions":
                self._definitions.update((definition["ref"], definition) for definition in schema["definitions"])
                return self.compile_schema(schema["schema"])
            case "definition-ref":
                return self._compile_reference(schema["schema_ref"])
            case "default" | "function-after" | "custom-error":
                return self.compile_schema(schema["schema"])
            case "function-before" | "function-wrap":
                inner = schema["schema"]
                if inner["type"] in _OBJECT_TYPES:
                    return self._compile_object(inner, has_before_validator=True)
                return BeforeValidatorCoercer(self.compile_schema(inner))
            case "function-plain":
                return BeforeValidatorCoercer(self.compile_schema(schema.get("json_schema_input_schema", _ANY_SCHEMA)))
            case "json-or-python":
                return self.compile_schema(schema["json_schema"])
            case "lax-or-strict":
                return self._compile_lax_or_strict(schema)
            case "chain":
                return self.compile_schema(schema["steps"][0])
            case "nullable":
                return NullableCoercer(self.compile_schema(schema["schema"]))
            case "union":
                choices = [choice[0] if isinstance(choice, tuple) else choice for choice in schema["choices"]]
                return UnionCoercer([self.compile_schema(choice) for choice in choices])
            case "tagged-union":
                return UnionCoercer([self.compile_schema(choice) for choice in schema["choices"].values()])
            case "list" | "set" | "frozenset" | "generator" | "deque":
                return SequenceCoercer(list, self.compile_schema(schema.get("items_schema", _ANY_SCHEMA)))
            case "tuple":
                coercers = [self.compile_schema(item) for item in schema["items_schema"]]
                variadic_index = schema.get("variadic_item_index")
                if variadic_index is None:
                    return SequenceCoercer(tuple, None, coercers)
                return SequenceCoercer(tuple, coercers[variadic_index], coercers[:variadic_index])
            case "dict" | "ordered-dict" | "counter" | "frozendict":
                key_coercer = self.compile_schema(schema.get("keys_schema", _ANY_SCHEMA))
                value_coercer = self.compile_schema(schema.get("values_schema", _ANY_SCHEMA))
                return DictCoercer(key_coercer, value_coercer)
            case "call":
                arguments = schema["arguments_schema"]["arguments_schema"]
                return SequenceCoercer(tuple, None, [self.compile_schema(argument["schema"]) for argument in arguments])
            case "named-tuple":
                return SequenceCoercer(
                    tuple, None, [self.compile_schema(field["schema"]) for field in schema["fields"]]
                )
            case schema_type if schema_type in _OBJECT_TYPES:
                return self._compile_object(schema, has_before_validator=False)
        coercer = _compile_scalar(schema)
        return StrictCoercer(coercer) if schema.get("strict") else coercer

    def _compile_lax_or_strict(self, schema: CoreSchema) -> Coercer:
        coercer = self.compile_schema(schema["lax_schema"])
        instance_schema = schema["strict_schema"].get("python_schema", _ANY_SCHEMA)
        if instance_schema["type"] == "is-instance" and coercer.accepts_any_string:
            return _InstanceCoercer(instance_schema["cls"], coercer)
        return coercer

    def _compile_reference(self, reference: str) -> Coercer:
        if reference not in self._coercers_by_reference:
            placeholder = RecursiveCoercer()
            self._coercers_by_reference[reference] = placeholder
            placeholder.target = self.compile_schema(self._definitions[reference])
            self._coercers_by_reference[reference] = placeholder.target
        coercer = self._coercers_by_reference[reference]
        self.has_unbounded_depth |= isinstance(coercer, RecursiveCoercer)
        return coercer

    def _compile_object(self, schema: CoreSchema, *, has_before_validator: bool) -> Coercer:
        if schema.get("root_model"):
            return _InstanceCoercer(schema["cls"], self.compile_schema(schema["schema"]))
        if schema["type"] == "dataclass":
            self.dataclass_types.add(schema["cls"])
        extra_behavior = None
        validates_by_alias = True
        while True:
            self.allows_fast_path &= not _runs_user_code(schema)
            config = schema.get("config", {})
            extra_behavior = schema.get("extra_behavior") or config.get("extra_fields_behavior") or extra_behavior
            validates_by_alias = config.get("validate_by_alias", validates_by_alias)
            if schema["type"] in _BEFORE_VALIDATOR_TYPES or schema.get("custom_init"):
                has_before_validator = True
            if "schema" not in schema:
                break
            schema = schema["schema"]
        if "fields" not in schema:
            return BeforeValidatorCoercer(AnyCoercer())
        fields = schema["fields"]
        if not isinstance(fields, dict):
            fields = {field["name"]: field for field in fields}
        members = []
        for name, field in fields.items():
            key = field.get("validation_alias", name) if validates_by_alias else name
            if not isinstance(key, str):  # an AliasPath or AliasChoices, which pydantic must look up itself
                key = name
                has_before_validator = True
            required = field.get("required", True) and field["schema"]["type"] != "default" and field.get("init", True)
            alternate_keys = (name, field.get("serialization_alias", name))
            members.append(ObjectMember(key, self.compile_schema(field["schema"]), required, alternate_keys))
        self.allows_fast_path &= not has_before_validator and extra_behavior != "allow"
        return ObjectCoercer(
            members,
            allows_extra=extra_behavior == "allow",
            forbids_extra=extra_behavior == "forbid",
            has_before_validator=has_before_validator,
        )


class _InstanceCoercer(RecursiveCoercer):
    """Accepts an instance of a class such as `Path` or a RootModel, or the value that it is built from."""

    def __init__(self, instance_class: type, target: Coercer) -> None:
        self.instance_class = instance_class
        self.target = target
        self.expected = target.expected
        self.is_raw_text = target.is_raw_text
        self.accepts_any_string = target.accepts_any_string

    def convert_value(self, value: object, state: CoercionState) -> object:
        return value if isinstance(value, self.instance_class) else super().convert_value(value, state)


def _runs_user_code(schema: CoreSchema) -> bool:
    return schema["type"].startswith("function-") or any(map(schema.get, ("post_init", "custom_init", "missing")))


def _compile_scalar(schema: CoreSchema) -> Coercer:
    match schema["type"]:
        case "str":
            return StringCoercer()
        case "int":
            return NumberCoercer(int)
        case "float":
            return NumberCoercer(float)
        case "decimal":
            return NumberCoercer(Decimal)
        case "bool":
            return BooleanCoercer()
        case "literal":
            return ChoiceCoercer(schema["expected"])
        case "enum":
            coercer = ChoiceCoercer(schema["members"])
            return BeforeValidatorCoercer(coercer) if schema.get("missing") else coercer
        case "none":
            return ChoiceCoercer([None])
        case "date" | "datetime" as schema_type:
            return DateTimeCoercer(with_time=schema_type == "datetime")
        case "time":
            return TimeCoercer()
        case "any":
            return AnyCoercer()
    return Coercer()
