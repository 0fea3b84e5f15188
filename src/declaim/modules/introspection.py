"""Determine a module's input and output fields from its declarations."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard, get_args

from pydantic_core import PydanticUndefined

from declaim.modules.cascade import Cascade
from declaim.modules.module import Module
from declaim.modules.traversal import named_predictors
from declaim.modules.wrappers import Mapped, Wrapper
from declaim.signatures.annotations import get_signature, resolve_annotations
from declaim.signatures.fields import Field
from declaim.signatures.signature import Signature


class ModuleInterface(NamedTuple):
    """The input and output fields of a module. A field with no declared type has the type `Any`."""

    inputs: Mapping[str, Field]
    outputs: Mapping[str, Field]
    validates_inputs: bool  # whether the module validates its inputs against a signature
    declares_outputs: bool  # if false, `outputs` are only the outputs of its predictors


def _is_signature(value: object) -> TypeGuard[type[Signature]]:
    return isinstance(value, type) and issubclass(value, Signature)


def _get_input_declaration(module: Any) -> Callable[..., object]:
    """Return the signature or the function that declares a module's inputs."""
    while isinstance(module, Wrapper):
        module = module.module
    function: Callable[..., object] = module.get_entry_function() if isinstance(module, Module) else module
    signature = getattr(module, "signature", None)
    if _is_signature(signature) and not get_named_parameters(function):
        return signature
    return function


def _transforms_result(module: object) -> bool:
    return isinstance(module, Mapped) or (isinstance(module, Wrapper) and _transforms_result(module.module))


def get_named_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters of `function` other than `*args` and `**kwargs`."""
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = get_signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind not in variadic_kinds]


def get_input_names(module: object) -> list[str]:
    """Return the input names of `module`, in order."""
    declaration = _get_input_declaration(module)
    if _is_signature(declaration):
        return list(declaration.input_fields)
    return [parameter.name for parameter in get_named_parameters(declaration)] or list(
        get_module_interface(module).inputs
    )


def get_module_interface(module: object) -> ModuleInterface:
    """Return the fields of `module`: from its signature, or else from its `forward` and its predictors' fields."""
    if isinstance(module, Cascade):
        return _intersect_outputs([get_module_interface(stage) for stage in module.modules])
    if isinstance(module, Wrapper) and not _transforms_result(module):
        return get_module_interface(module.module)
    declaration = _get_input_declaration(module)
    returns_fields = not _transforms_result(module)
    if _is_signature(declaration):
        return ModuleInterface(declaration.input_fields, declaration.output_fields, True, returns_fields)
    annotations = resolve_annotations(inspect.unwrap(declaration))
    signatures = [predictor.signature for _, predictor in named_predictors(module)]
    inputs = _infer_input_fields(declaration, annotations, signatures)
    return_type = annotations.get("return")
    for candidate in (return_type, *get_args(return_type)):
        if _is_signature(candidate):
            return ModuleInterface(inputs, candidate.output_fields, False, returns_fields)
    outputs = {name: field for signature in signatures for name, field in signature.output_fields.items()}
    return ModuleInterface(inputs, outputs, False, False)


def _intersect_outputs(interfaces: list[ModuleInterface]) -> ModuleInterface:
    """Return the first interface, with only the outputs that all of `interfaces` have."""
    outputs = {
        name: field
        for name, field in interfaces[0].outputs.items()
        if all(name in interface.outputs for interface in interfaces)
    }
    declares_outputs = all(interface.declares_outputs for interface in interfaces)
    return interfaces[0]._replace(outputs=outputs, declares_outputs=declares_outputs)


def _infer_input_fields(
    function: Callable[..., object], annotations: Mapping[str, object], signatures: list[type[Signature]]
) -> dict[str, Field]:
    """Return a field for each parameter. An unannotated one has the type of the first predictor input of that name."""
    types = {
        name: field.annotation for signature in reversed(signatures) for name, field in signature.input_fields.items()
    }
    types.update(annotations)
    inputs = {}
    for parameter in get_named_parameters(function):
        default = PydanticUndefined if parameter.default is parameter.empty else parameter.default
        inputs[parameter.name] = Field(parameter.name, types.get(parameter.name, Any), default=default)
    if not inputs and signatures and get_signature(function).parameters:  # forward(**kwargs) passes its inputs on
        return dict(signatures[0].input_fields)
    return inputs
