"""Export a built-in module as document data, or report what a program file cannot express."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import annotated_types
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from declaim.core.errors import DataError, SignatureError
from declaim.core.serialization import to_strict_json_value
from declaim.modules.chain_of_thought import ChainOfThought, with_reasoning
from declaim.modules.classifier.state import get_classifier_embedder
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.program_files.bindings import HostBindings
from declaim.program_files.schema import FORMAT, VERSION, SamplingOptions
from declaim.program_files.steps import (
    ADAPTERS,
    MODULE_CLASSES,
    STRATEGIES,
    dump_learned_state,
    get_step_predictors,
    unwrap_strategy,
)
from declaim.program_files.types import CONSTRAINT_NAMES, is_built_in_type
from declaim.signatures.annotations import format_type_name, resolve_annotations
from declaim.signatures.compiled import DEFAULT_SIGNATURE_NAME
from declaim.signatures.fields import Field
from declaim.signatures.string_parser import parse_type

STEP_NAME = "main"
MODEL_NAME = "default"
_EXPORTABLE_CONFIG_KEYS = {"extra", "frozen", "title", "populate_by_name", "validate_by_name", "validate_by_alias"}


class _NotExportableError(Exception):
    """The module has a feature that a program file cannot express."""


def export_module(module: Module) -> tuple[dict[str, Any], HostBindings]:
    """Return the document data of `module`, and bindings for its model, tools and reward function."""
    try:
        return _export_document(module)
    except _NotExportableError as cause:
        raise DataError(
            f"{type(module).__name__} cannot be a program file: {cause}. Remove that, or keep the program in Python "
            "and save its state as JSON."
        ) from None


def _export_document(outer_module: Module) -> tuple[dict[str, object], HostBindings]:
    module = unwrap_strategy(outer_module)
    if type(module) not in MODULE_CLASSES.values():
        subject = "it" if module is outer_module else "the module inside it"
        raise _NotExportableError(f"{subject} is Python code, and not a Predict, ChainOfThought, ReAct or RespAct")
    main_predictor, *others = get_step_predictors(module).values()
    if any(predictor.lm is not main_predictor.lm for predictor in others):
        raise _NotExportableError("its predictors use different models")
    signature = module.signature
    types = _TypeExporter()
    name = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "", signature.__name__).replace(DEFAULT_SIGNATURE_NAME, "") or "Task"
    for _, validator in signature.compiled.validators:
        raise _NotExportableError(f"{name} has the Python validator {_format_callable_name(validator)}")
    outputs = dict(signature.output_fields)
    if isinstance(module, ChainOfThought) and next(iter(outputs.values())) == with_reasoning.before[0]:
        del outputs["reasoning"]
    declared = {
        "instruction": main_predictor.instruction,
        "inputs": types.export_fields(name, signature.input_fields.values()),
        "outputs": types.export_fields(name, outputs.values()),
    }
    tools = main_predictor.tools
    strategy_data, functions = _export_strategy(outer_module)
    step = {
        "module": type(module).__name__,
        "signature": name,
        **_export_settings(module, main_predictor, tools),
        **strategy_data,
    }
    step |= dump_learned_state(module, main_predictor.instruction.strip(), STEP_NAME)
    data: dict[str, object] = {
        "format": FORMAT,
        "version": VERSION,
        "types": types.data,
        "signatures": {name: declared},
        "tools": list(tools),
        "steps": {STEP_NAME: step},
        "lineage": to_strict_json_value(list(getattr(outer_module, "lineage", ()))),
    }
    # A provider object cannot be serialized; the host binds it.
    if main_predictor.lm and main_predictor.lm.binding.custom_provider is None:
        state = main_predictor.lm.dump_state()
        model_data = {key: state.pop(key) for key in ("model", "api_base", "model_type") if key in state}
        step["model"] = MODEL_NAME
        data["models"] = {MODEL_NAME: {**model_data, "options": _export_options(state)}}
    embedder = get_classifier_embedder(main_predictor.classifier)
    return data, HostBindings(lm=main_predictor.lm, tools=tools, functions=functions, embedder=embedder)


def _export_strategy(module: Module) -> tuple[dict[str, object], dict[str, Callable[..., object]]]:
    """Return the step's `best_of` or `refine` entry, and the reward function by name."""
    for key, strategy in STRATEGIES.items():
        if type(module) is strategy:
            name = getattr(module.reward_fn, "__name__", "")
            name = name if name.isidentifier() else "reward"
            threshold = None if module.threshold == math.inf else module.threshold
            fail_count = None if module.fail_count == module.N else module.fail_count
            spec = {"n": module.N, "reward": name, "threshold": threshold, "fail_count": fail_count}
            return {key: spec}, {name: module.reward_fn}
    return {}, {}


def _export_settings(module: Module, main_predictor: Predict[Any], tools: Iterable[str]) -> dict[str, object]:
    settings = {"options": _export_options(main_predictor.config), "max_repairs": main_predictor.max_repairs}
    if main_predictor.confidence is not None:
        settings["confidence"] = main_predictor.confidence
    if main_predictor.adapter:
        settings["adapter"] = next(
            (name for name, cls in ADAPTERS.items() if type(main_predictor.adapter) is cls), None
        )
        if not settings["adapter"]:
            raise _NotExportableError(f"its adapter, {type(main_predictor.adapter).__name__}, is Python code")
    if tools:
        settings |= {"tools": list(tools), "max_steps": main_predictor.max_turns}
    if getattr(module, "on_event", None):
        raise _NotExportableError("on_event is a Python function")
    if getattr(module, "reason", None):
        settings["two_step"] = True
    return settings


def _export_options(options: Mapping[str, object]) -> object:
    explicit_options = {name: value for name, value in options.items() if value is not None}
    for name in explicit_options.keys() - SamplingOptions.model_fields.keys():
        raise _NotExportableError(f"a file may not set the model option {name!r}")
    return to_strict_json_value(explicit_options)


def _format_callable_name(validator: object) -> str:
    function = getattr(validator, "func", validator)
    return repr(getattr(function, "__name__", type(function).__name__))


class _TypeExporter:
    """Formats type annotations, and collects the declarations of the classes that they reference in `data`."""

    def __init__(self) -> None:
        self.data: dict[str, object] = {}
        self._classes: dict[str, type] = {}

    def export_fields(self, owner: str, fields: Iterable[Field]) -> dict[str, object]:
        return {field.name: self._export_field(f"{owner}.{field.name}", field) for field in fields}

    def _export_field(self, location: str, field: Field) -> dict[str, object]:
        annotation = field.annotation
        metadata = list(field.validators)
        if get_origin(annotation) is Annotated:
            annotation, *annotated_metadata = get_args(annotation)
            metadata += annotated_metadata
        data = {
            "desc": field.desc,
            "alias": field.alias,
            **dict(_iter_constraints(location, metadata)),
            **field.constraints,
        }
        for name in data.keys() - {"desc", "alias", *CONSTRAINT_NAMES}:
            raise _NotExportableError(f"{location} has {name}=, which a file cannot express")
        if field.default_factory not in (None, list, dict, set, tuple):
            raise _NotExportableError(
                f"{location} has the Python default_factory {_format_callable_name(field.default_factory)}"
            )
        if not field.required:
            data["default"] = field.default_factory() if field.default_factory else field.default
        for rule_kind in ("checks", "asserts"):
            for check in getattr(field, rule_kind, ()):
                if not isinstance(check.rule, str):
                    hint = "(a file supports expressions, such as 'len(this) < 50')"
                    raise _NotExportableError(
                        f"{location} has the Python function {check.label!r} among its {rule_kind} {hint}"
                    )
                data.setdefault(rule_kind, {})[check.label] = check.rule
        labels = get_args(annotation) if get_origin(annotation) is Literal else ()
        is_label_list = labels and all(type(label) is str for label in labels)
        try:
            return {
                "type": list(labels) if is_label_list else self._format_type(location, annotation),
                **to_strict_json_value(data),
            }
        except ValueError as error:
            raise _NotExportableError(f"{location} has a default that is not JSON data ({error})") from None

    def _format_type(self, location: str, annotation: object) -> str:
        """Format `annotation`. Keep the order of labels and union members, because it affects prompts."""
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin is Annotated:
            for name, _ in _iter_constraints(location, arguments[1:]):
                raise _NotExportableError(
                    f"{location} has {name}= inside its type, and a file has constraints only on fields"
                )
            return self._format_type(location, arguments[0])
        if origin is Literal:
            return f"Literal[{', '.join(repr(to_strict_json_value(label)) for label in arguments)}]"
        if origin is Union and (labels := _get_label_descriptions(location, arguments)):
            name = self._add_labels(location, labels)
            return f"{name} | None" if NoneType in arguments else name
        formatted_arguments = [self._format_type(location, argument) for argument in arguments]
        if origin is Union:
            return " | ".join(formatted_arguments)
        name = format_type_name(origin or annotation)
        if annotation in (None, ...) or _is_parseable_as(name, origin or annotation):
            return f"{name}[{', '.join(formatted_arguments)}]" if formatted_arguments else name
        if arguments or not isinstance(annotation, type):
            raise _NotExportableError(f"{location} has the type {name}, which a file cannot express")
        if self._classes.get(name, annotation) is not annotation or is_built_in_type(name):
            raise _NotExportableError(f"two types are called {name}")
        if name not in self._classes:
            self._classes[name] = annotation
            self.data[name] = self._export_class(location, annotation)
        return name

    def _add_labels(self, location: str, labels: dict[str, str]) -> str:
        """Declare a type for `labels`, and return its name, which is derived from the field's name."""
        name = re.sub(r"[\W_]", "", location.rpartition(".")[2].title()) + "Label"
        while self.data.setdefault(name, {"labels": labels}) != {"labels": labels}:
            name += "_"
        self._classes.setdefault(name, str)
        return name

    def _export_class(self, location: str, cls: type) -> dict[str, object]:
        name = cls.__name__
        doc = inspect.cleandoc(cls.__doc__ or "")
        if issubclass(cls, Enum):
            if "_missing_" in vars(cls):
                raise _NotExportableError(f"{name} has the Python method '_missing_'")
            return {"desc": doc, "members": {member.name: to_strict_json_value(member.value) for member in cls}}
        if hasattr(cls, "__post_init__") or getattr(cls, "__pydantic_post_init__", None):
            raise _NotExportableError(f"{name} has a Python post-init hook")
        decorators = getattr(cls, "__pydantic_decorators__", None)
        for group in dataclasses.fields(decorators) if decorators else ():
            for method in getattr(decorators, group.name):
                raise _NotExportableError(f"{name} has the Python validator {method!r}")
        config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
        for key in config.keys() - _EXPORTABLE_CONFIG_KEYS:
            raise _NotExportableError(f"{name} has the pydantic setting {key!r}")
        class_fields = _get_class_fields(location, cls)
        fields = [_convert_field_info(name, field_name, info) for field_name, info in class_fields.items()]
        return {
            "desc": "" if doc.startswith(f"{name}(") else doc,  # the docstring that `dataclass` generates
            "fields": self.export_fields(name, fields),
            "extra": config.get("extra", "ignore"),
        }


def _get_label_descriptions(location: str, members: Iterable[object]) -> dict[str, str]:
    """Return the description of each label, if the union `members` are str labels and at least one is described."""
    descriptions: dict[str, str] = {}
    for member in members:
        if member is NoneType:
            continue
        literal, *metadata = get_args(member) if get_origin(member) is Annotated else (member,)
        options = dict(_iter_constraints(location, metadata))
        labels = get_args(literal)
        if get_origin(literal) is not Literal or options.keys() - {"desc"} or set(map(type, labels)) != {str}:
            return {}
        descriptions |= dict.fromkeys(labels, str(options.get("desc", "")))
    return descriptions if any(descriptions.values()) else {}


def _is_parseable_as(name: str, annotation: object) -> bool:
    try:
        return parse_type(name) is annotation
    except SignatureError:
        return False


def _get_class_fields(location: str, cls: type) -> Mapping[str, FieldInfo]:
    if issubclass(cls, BaseModel) and not cls.__pydantic_root_model__:
        return dict(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        hints = resolve_annotations(cls, strict=True)
        return {
            field.name: FieldInfo.from_annotated_attribute(hints[field.name], field)
            for field in dataclasses.fields(cls)
        }
    # A TypedDict whose keys are all required. `typing.is_typeddict` misses those of `typing_extensions`.
    if getattr(cls, "__optional_keys__", None) == frozenset():
        return {key: FieldInfo.from_annotation(hint) for key, hint in resolve_annotations(cls, strict=True).items()}
    raise _NotExportableError(f"{location} has the type {cls.__name__}, which a file cannot express")


def _convert_field_info(owner: str, name: str, info: FieldInfo) -> Field:
    if info.validation_alias not in (None, info.alias):
        raise _NotExportableError(f"{owner}.{name} has validation_alias= (a file supports alias=)")
    for option in ("examples", "json_schema_extra", "exclude"):  # these affect the prompt
        if getattr(info, option):
            raise _NotExportableError(f"{owner}.{name} has {option}=, which a file cannot express")
    factory: Any = info.default_factory
    default = PydanticUndefined if factory else info.default
    return Field(name, info.annotation, info.description or "", info.alias, default, factory, {}, tuple(info.metadata))


def _iter_constraints(location: str, metadata: Iterable[object]) -> Iterator[tuple[str, object]]:
    """Yield `Annotated` metadata as field keywords."""
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from _iter_constraints(location, item.metadata)
            if item.description:
                yield "desc", item.description
        elif isinstance(item, annotated_types.GroupedMetadata):
            yield from _iter_constraints(location, item)
        elif isinstance(item, annotated_types.BaseMetadata) and not hasattr(item, "func"):
            values = dataclasses.asdict(item) if dataclasses.is_dataclass(item) else vars(item)
            yield from ((name, value) for name, value in values.items() if value is not None)
        elif not isinstance(item, str | None):
            raise _NotExportableError(f"{location} has the Python validator {_format_callable_name(item)}")
