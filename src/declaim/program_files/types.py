"""Build the Python types and signatures that a document declares, each with its canonical data."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Annotated, Any, ForwardRef, Literal, NamedTuple, TypeVar, Union

import pydantic

from declaim.core.errors import AdapterParseError, SignatureError
from declaim.program_files.errors import DocumentError, DocumentPath, report_errors_at
from declaim.program_files.scalars import resolve_scalars
from declaim.program_files.schema import ClassSpec, FieldSpec, ProgramDocument, SignatureSpec
from declaim.signatures.fields import Field, FieldRole, SignatureField, apply_field_options
from declaim.signatures.signature import Signature, make_signature_from_fields
from declaim.signatures.string_parser import MAX_DEPTH, parse_type
from declaim.signatures.validator import FieldSetValidator

MAX_TYPE_SIZE = 20_000  # names and labels in one type, with every named type expanded
CONSTRAINT_NAMES = tuple(
    name for name in FieldSpec.model_fields if name not in ("type", "desc", "alias", "default", "checks", "asserts")
)
_TYPE_TOO_LARGE = f"when expanded, this type has more than {MAX_TYPE_SIZE:,} parts or {MAX_DEPTH} levels."
_TEMPORAL_FORMATS = ("date", "time", "duration")
# A run-time placeholder for a record inside its own fields, substituted when the class is created. The bound makes
# a default value that contains such a record fail validation.
_SelfReference = TypeVar("_SelfReference", bound=Literal[None])


class _DeclaredType(NamedTuple):
    annotation: Any
    data: object  # the canonical form
    size: int
    depth: int


class TypeDeclarations:
    """The types and signatures of `document`, and their canonical `data`. Raises `DocumentError`."""

    def __init__(self, document: ProgramDocument) -> None:
        self._type_specs = document.types
        self._types: dict[str, _DeclaredType] = {}
        self._resolution_stack: list[str] = []
        self.signatures: dict[str, type[Signature]] = {}
        self.data = {
            "types": {name: self._resolve_named_type(name).data for name in sorted(document.types)},
            "signatures": {name: self._add_signature(name, spec) for name, spec in sorted(document.signatures.items())},
        }

    def build_fields(
        self, specs: Mapping[str, FieldSpec], role: FieldRole, path: DocumentPath
    ) -> tuple[list[SignatureField], dict[str, object]]:
        """Return the fields that `specs` declares at `path`, and their canonical data."""
        fields = []
        data = {}
        for name, spec in specs.items():
            field, field_type = self._build_field(name, spec, role, (*path, name))
            fields.append(field)
            data[name] = field_type.data
        return fields, data

    def _add_signature(self, name: str, spec: SignatureSpec) -> dict[str, object]:
        """Add the signature to `signatures`, and return its canonical data."""
        path = ("signatures", name)
        inputs, input_data = self.build_fields(spec.inputs, "input", (*path, "inputs"))
        outputs, output_data = self.build_fields(spec.outputs, "output", (*path, "outputs"))
        # A block scalar ends in a newline that is not part of the instruction.
        instruction = spec.instruction and spec.instruction.strip()
        with report_errors_at(*path):
            self.signatures[name] = make_signature_from_fields(name, inputs, outputs, instruction)
        data = {"instruction": instruction, "inputs": input_data or None, "outputs": output_data}
        return {key: value for key, value in data.items() if value is not None}

    def _build_field(
        self, name: str, spec: FieldSpec, role: FieldRole, path: DocumentPath
    ) -> tuple[SignatureField, _DeclaredType]:
        """Return the field, and its type with the canonical data of the entire field."""
        field_type = self._parse_type_spec(spec.type, (*path, "type"))
        field = SignatureField(name, field_type.annotation, role=role)
        options = spec.model_dump(exclude_defaults=True, exclude={"type", "default"})
        for key, value in options.items():
            with report_errors_at(*path, key):
                field = apply_field_options(field, {key: value})
        if field.constraints:
            _validate_constraints(field, path)
        if "default" in spec.model_fields_set:
            default, options["default"] = coerce_value(field, spec.default, (*path, "default"))
            field = replace(field, default=default)
        if not options:
            return field, field_type
        for key in options.keys() & {"checks", "asserts"}:
            if all(label == rule for label, rule in options[key].items()):
                options[key] = list(options[key])
        data = {"type": field_type.data} | {key: options[key] for key in FieldSpec.model_fields if key in options}
        return field, field_type._replace(data=data)

    def _parse_type_spec(self, spec: str | list[str], path: DocumentPath) -> _DeclaredType:
        """Parse a type expression or a list of labels."""
        if isinstance(spec, list):
            if len(set(spec)) < len(spec):
                raise DocumentError(path, "the list has a duplicate label.")
            return _DeclaredType(Literal[tuple(spec)], spec, len(spec), 1)
        namespace = _LazyTypeNamespace(self._type_specs, self._resolve_named_type)
        with report_errors_at(*path):
            annotation = parse_type(spec, namespace)
        tree = ast.parse(spec.strip())
        size = sum(isinstance(node, ast.Name | ast.Constant) for node in ast.walk(tree)) + namespace.total_size
        depth = _measure_depth(tree.body[0]) - 1 + namespace.max_depth
        _check_type_limits(size, depth, path)
        return _DeclaredType(annotation, ast.unparse(tree), size, depth)

    def _resolve_named_type(self, name: str) -> _DeclaredType:
        if name in self._types:
            return self._types[name]
        path = ("types", name)
        spec = self._type_specs[name]
        if self._resolution_stack[-1:] == [name] and isinstance(spec, ClassSpec):
            return _DeclaredType(_SelfReference, name, 1, 1)
        if name in self._resolution_stack:
            raise DocumentError(path, "this type contains itself. Only a record may, directly in its own fields.")
        if len(self._resolution_stack) > MAX_DEPTH:
            raise DocumentError(path, f"a type may nest at most {MAX_DEPTH} levels deep.")
        if is_built_in_type(name):
            raise DocumentError(path, f"{name!r} is a built-in type. Choose another name.")
        self._resolution_stack.append(name)
        if isinstance(spec, ClassSpec):
            self._types[name] = self._build_class(name, spec)
        else:
            self._types[name] = self._parse_type_spec(spec, path)
        self._resolution_stack.pop()
        return self._types[name]

    def _build_class(self, name: str, spec: ClassSpec) -> _DeclaredType:
        path = ("types", name)
        if sum(map(bool, (spec.fields, spec.members, spec.labels))) != 1:
            raise DocumentError(path, "a type must have either `fields` or `members` or `labels`.")
        data = spec.model_dump(exclude_defaults=True, exclude={"fields"})
        if spec.labels:
            data["labels"] = {label: description or "" for label, description in spec.labels.items()}
            return _DeclaredType(_create_label_union(spec, path), data, len(spec.labels), 1)
        if spec.members:
            return _DeclaredType(_create_enum(name, spec, path), data, len(spec.members), 1)
        fields = []
        field_types = {}
        for field_name, field_spec in spec.fields.items():
            field, field_type = self._build_field(field_name, field_spec, "input", (*path, "fields", field_name))
            fields.append(field)
            field_types[field_name] = field_type
        data["fields"] = {field_name: field_type.data for field_name, field_type in field_types.items()}
        size = sum(field_type.size for field_type in field_types.values())
        depth = max(field_type.depth for field_type in field_types.values()) + 1
        _check_type_limits(size, depth, path)
        return _DeclaredType(_create_model(name, spec, fields), data, size, depth)


class _LazyTypeNamespace(dict[str, object]):
    """The namespace for `parse_type`. It resolves a declared type on lookup, and totals the types that were used."""

    def __init__(self, type_specs: Mapping[str, object], resolve_type: Callable[[str], _DeclaredType]) -> None:
        super().__init__(type_specs)
        self._resolve_type = resolve_type
        self.total_size = 0
        self.max_depth = 0

    def __getitem__(self, name: str) -> object:
        declared_type = self._resolve_type(name)
        self.total_size += declared_type.size
        self.max_depth = max(self.max_depth, declared_type.depth)
        # Check before the enclosing type is constructed, which takes time proportional to its size.
        if self.total_size > MAX_TYPE_SIZE:
            raise SignatureError(_TYPE_TOO_LARGE)
        return declared_type.annotation


def _check_type_limits(size: int, depth: int, path: DocumentPath) -> None:
    if size > MAX_TYPE_SIZE or depth > MAX_DEPTH:
        raise DocumentError(path, _TYPE_TOO_LARGE)


def _measure_depth(node: ast.AST) -> int:
    child_depth = max(map(_measure_depth, ast.iter_child_nodes(node)), default=1)
    return child_depth + 1 if isinstance(node, ast.Subscript) else child_depth


def is_built_in_type(name: str) -> bool:
    """Return whether `name` is predefined in type expressions, so that a file cannot declare it."""
    if name in ("Code", "Reasoning"):  # a type that a file declares takes precedence over these
        return False
    try:
        parse_type(name)
    except SignatureError:
        return name in ("Literal", "Optional", "Union")
    return True


def _is_public_identifier(name: str) -> bool:
    return name.isidentifier() and not name.startswith("_")


def _create_label_union(spec: ClassSpec, path: DocumentPath) -> object:
    if spec.desc:
        raise DocumentError((*path, "desc"), "`desc` does not apply to `labels`. Set it on the field.")
    options: list[Any] = []
    for label, description in spec.labels.items():
        option: Any = Literal[label]
        options.append(Annotated[option, pydantic.Field(description=description)] if description else option)
    return Union[*options]


def _create_enum(name: str, spec: ClassSpec, path: DocumentPath) -> type[Enum]:
    for member_name, value in spec.members.items():
        if not isinstance(value, str | int | float) or not _is_public_identifier(member_name):
            message = "a member must be an identifier with a string or a number as its value."
            raise DocumentError((*path, "members", member_name), message)
    value_types = {type(value) for value in spec.members.values()}
    mixin = value_types.pop() if value_types in ({str}, {int}) else None
    try:
        enum_class = Enum(name, spec.members, type=mixin, module=__name__)  # type: ignore[misc]
    except (TypeError, ValueError) as error:
        raise DocumentError(path, f"{error}.") from None
    enum_class.__doc__ = spec.desc or None
    return enum_class


def _create_model(name: str, spec: ClassSpec, fields: list[SignatureField]) -> type[pydantic.BaseModel]:
    definitions: dict[str, Any] = {}
    for field in fields:
        path = ("types", name, "fields", field.name)
        if not _is_public_identifier(field.name) or hasattr(pydantic.BaseModel, field.name):
            raise DocumentError(
                path,
                "a record cannot have a field of this name. Use an identifier that is not an attribute of pydantic's "
                "BaseModel, and set `alias` to the name for the prompt.",
            )
        if field.alias and any(field.alias in (other.name, other.alias) for other in fields if other is not field):
            raise DocumentError(path, f"two fields are called {field.alias!r}.")
        annotation = field.annotation
        if annotation is _SelfReference:
            raise DocumentError(path, f"this field recurses infinitely. Write `{name} | None`.")
        if _SelfReference in getattr(annotation, "__parameters__", ()):
            annotation = annotation[ForwardRef(name)]
        info = pydantic.Field(field.default, description=field.desc or None, alias=field.alias, **field.constraints)
        definitions[field.name] = (annotation, info)
    config = pydantic.ConfigDict(extra=spec.extra, populate_by_name=True, protected_namespaces=())
    return pydantic.create_model(name, __doc__=spec.desc or None, __config__=config, __module__=__name__, **definitions)


def _validate_constraints(field: SignatureField, path: DocumentPath) -> None:
    """Reject `ge` on a str, `min_length` on a number and the like, which pydantic reports only during validation."""
    with report_errors_at(*path):
        schema = FieldSetValidator(field.name, [Field(field.name, field.annotation)]).json_schema["properties"][
            field.name
        ]
        FieldSetValidator(field.name, [field])
    branches = [branch for branch in schema.get("anyOf", [schema]) if branch.get("type") != "null"]
    for name in field.constraints:
        if not all(_supports_constraint(branch, name) for branch in branches):
            raise DocumentError((*path, name), f"`{name}` does not apply to this field's type.")


def _supports_constraint(schema: Mapping[str, str], name: str) -> bool:
    is_ordered = schema.get("type") in ("integer", "number") or schema.get("format", "").startswith(_TEMPORAL_FORMATS)
    if name == "pattern":
        return schema.get("type") == "string" and not is_ordered
    if name in ("min_length", "max_length"):
        return not is_ordered
    return is_ordered


def coerce_value(field: Field, value: object, path: DocumentPath) -> tuple[object, object]:
    """Return the document's `value` at `path` converted to the type of `field`, and its canonical data."""
    with report_errors_at(*path):
        validator = FieldSetValidator("value", [Field("value", field.annotation, constraints=field.constraints)])
    try:
        coerced = validator.coerce_values(resolve_scalars({"value": value}, validator.json_schema))
    except AdapterParseError as error:
        message = "; ".join(map(str, error.failures)).removeprefix("value: ").rstrip(".")
        raise DocumentError(path, f"{message}.") from None
    return coerced["value"], validator.dump_values(coerced)["value"]
