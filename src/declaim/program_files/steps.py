"""Build the module of one step, and load and dump its learned state."""

from collections.abc import Callable, Mapping
from typing import Any

from declaim.adapters.adapter import ChatAdapter, JSONAdapter
from declaim.agents.react import ReAct
from declaim.agents.respact import RespAct
from declaim.agents.trajectory import get_trajectory_key, make_unique_name
from declaim.core.errors import AdapterParseError, ConversionError, DataError, InputError
from declaim.core.example import Example, Prediction
from declaim.lm.lm import LM
from declaim.modules.best_of_n import BestOfN, Refine
from declaim.modules.chain_of_thought import ChainOfThought
from declaim.modules.classifier.state import dump_classifier, load_classifier
from declaim.modules.confidence.options import validate_confidence_option
from declaim.modules.knn.demos import NearestDemos
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.modules.state.demo_state import dump_demos
from declaim.modules.state.exact_values import ExactCodec, is_exact_value
from declaim.modules.state.params import Demo
from declaim.program_files.bindings import HostBindings
from declaim.program_files.errors import DocumentError, DocumentPath, format_unknown_name, report_errors_at
from declaim.program_files.scalars import resolve_scalars
from declaim.program_files.schema import LearnedStateSpec, StepSpec
from declaim.runtime.sync_bridge import call_user_function
from declaim.signatures.annotations import get_signature
from declaim.signatures.fields import Field
from declaim.signatures.signature import Signature
from declaim.tools.tool import Tool

MAIN_PREDICTOR_KEY = ""  # its learned state is stored directly in the step, not under a key
ADAPTERS = {"json": JSONAdapter, "chat": ChatAdapter}
STRATEGIES: dict[str, type[BestOfN[Any]]] = {"best_of": BestOfN, "refine": Refine}
MODULE_CLASSES: dict[str | None, Callable[..., Module]] = {
    "Predict": Predict,
    "ChainOfThought": ChainOfThought,
    "ReAct": ReAct,
    "RespAct": RespAct,
}
_WIRING_KEYS = {"signature", "when", "wires"}
_SETTING_KEYS = {"module", "model", "options", "adapter", "max_repairs", "confidence", "tools", "max_steps"}
_MODULE_STEP_KEYS = {*_WIRING_KEYS, *_SETTING_KEYS, *STRATEGIES, *LearnedStateSpec.model_fields}
_ALLOWED_KEYS = {
    "function": {*_WIRING_KEYS, "function"},
    "Predict": _MODULE_STEP_KEYS,
    "ChainOfThought": {*_MODULE_STEP_KEYS, "two_step", "reason"},
    "ReAct": {*_MODULE_STEP_KEYS, "extract"},
    "RespAct": _MODULE_STEP_KEYS,
}


class HostFunction(Module):
    """A host function validated against a signature. Optimizers skip it, because a file cannot store its state."""

    _shared_attribute_names = ("function",)

    def __init__(self, name: str, function: Callable[..., object], signature: type[Signature]) -> None:
        self.name = name
        self.function = function
        self.signature = signature

    def _get_child_attributes(self) -> tuple[()]:
        return ()

    @loop_free
    async def aforward(self, /, **inputs: object) -> Prediction:
        compiled = self.signature.compiled
        inputs = compiled.inputs.validate(inputs)
        if isinstance(self.function, Module):
            result = await invoke_module(self.function, (), inputs)
        else:
            result = await call_user_function(self.function, **inputs)
        names = list(compiled.output_fields)
        if isinstance(result, Example):
            result = {name: value for name, value in vars(result).items() if name in names}
        elif len(names) == 1 and not (isinstance(result, Mapping) and list(result) == names):
            result = {names[0]: result}
        try:
            if not isinstance(result, Mapping):
                raise InputError(f"it returned a {type(result).__name__}, not a dict of: {', '.join(names)}.")
            return Prediction(compiled.outputs.validate(result))
        except InputError as error:
            raise ConversionError(f"The result of the function {self.name!r} breaks its signature: {error}") from None


def validate_step_keys(spec: StepSpec, path: DocumentPath) -> None:
    """Check that `spec` has only keys that are valid for its kind of step. Raises `DocumentError`."""
    kind = "function" if spec.function else spec.module
    if kind is None:
        raise DocumentError(
            path, "a step requires a `module` (Predict, ChainOfThought, ReAct or RespAct) or a `function`."
        )
    if unexpected_keys := spec.model_fields_set - _ALLOWED_KEYS[kind]:
        raise DocumentError((*path, min(unexpected_keys)), f"a {kind} step has no such key.")
    if spec.best_of and spec.refine:
        raise DocumentError((*path, "refine"), "a step may have `best_of` or `refine`, not both.")
    if spec.reason and not spec.two_step:
        raise DocumentError((*path, "reason"), "this requires `two_step: true`.")
    if not spec.tools and (spec.max_steps or kind in ("ReAct", "RespAct")):
        raise DocumentError(path, "`tools` is missing.")


def build_function_step(
    name: str, function: Callable[..., object], signature: type[Signature], path: DocumentPath
) -> Module:
    """Build the step that calls the host function `name`. Raises `DocumentError`."""
    if signature.compiled.has_rules:
        raise DocumentError((*path, "signature"), "checks and asserts apply to a model's outputs, not to a function's.")
    _validate_arguments(function, (*path, "function"), f"the inputs of {signature.__name__}", **signature.input_fields)
    return HostFunction(name, function, signature)


def _validate_arguments(
    function: Callable[..., object], path: DocumentPath, description: str, /, *args: object, **kwargs: object
) -> None:
    try:
        get_signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise DocumentError(path, f"the function cannot accept {description}: {error}.") from None
    except ValueError:  # some built-in functions have no introspectable signature
        pass


def build_module_step(
    spec: StepSpec,
    signature: type[Signature],
    lm: LM | None,
    tools: list[Tool],
    bindings: HostBindings,
    path: DocumentPath,
) -> Module:
    """Build the step's built-in module, with its learned state. Raises `DocumentError`."""
    options = {"lm": lm, "max_repairs": spec.max_repairs, **spec.options.model_dump(exclude_defaults=True)}
    if spec.adapter:
        options["adapter"] = ADAPTERS[spec.adapter]()
    if spec.confidence is not None:
        with report_errors_at(*path, "confidence"):
            validate_confidence_option(spec.confidence, has_tools=bool(tools))
        options["confidence"] = spec.confidence
    if tools:
        options["tools"] = tools
    if spec.two_step:
        options["two_step"] = True
    with report_errors_at(*path):
        module = MODULE_CLASSES[spec.module](signature, **options)
    for key, predictor in get_step_predictors(module).items():
        if key == MAIN_PREDICTOR_KEY:
            if spec.max_steps:
                predictor.max_turns = spec.max_steps
            _apply_learned_state(predictor, spec, bindings, path)
        elif learned := getattr(spec, key):
            _apply_learned_state(predictor, learned, bindings, (*path, key))
    return module


def apply_strategy(module: Module, spec: StepSpec, bindings: HostBindings, path: DocumentPath) -> Module:
    """Wrap `module` in the `BestOfN` or `Refine` that `spec` declares, if any."""
    for key, strategy in STRATEGIES.items():
        if strategy_spec := getattr(spec, key):
            reward = bindings.get_function(strategy_spec.reward, (*path, key, "reward"))
            _validate_arguments(reward, (*path, key, "reward"), "the two arguments (inputs, result)", {}, None)
            return strategy(module, strategy_spec.n, reward, strategy_spec.threshold, strategy_spec.fail_count)
    return module


def unwrap_strategy(step: Any) -> Any:
    """Return the module inside a `BestOfN` or `Refine` step, or `step` itself."""
    return step.module if type(step) in STRATEGIES.values() else step


def get_step_predictors(step: Module) -> dict[str, Predict[Any]]:
    """Return the predictors of `step`, by the key under which the file stores their state."""
    module = unwrap_strategy(step)
    if isinstance(module, ReAct):
        return {MAIN_PREDICTOR_KEY: module.react, "extract": module.extract.predict}
    if isinstance(module, ChainOfThought):
        predictors = {MAIN_PREDICTOR_KEY: module.predict}
        if module.reason:
            predictors["reason"] = module.reason
        return predictors
    if isinstance(module, RespAct):
        return {MAIN_PREDICTOR_KEY: module.act}
    if isinstance(module, Predict):
        return {MAIN_PREDICTOR_KEY: module}
    return {}


def get_step_outputs(module: Any) -> dict[str, Field]:
    """Return the fields of the step's result: the signature's outputs, and those that `module` adds."""
    signature = module.signature
    added = []
    if any(predictor.tools for predictor in get_step_predictors(module).values()):
        added.append(Field(get_trajectory_key(signature), dict[str, Any]))
    if isinstance(module, ReAct):
        added.append(Field("reasoning", str))
    if isinstance(module, RespAct):
        added.append(Field(make_unique_name("steps", signature.output_fields), int))
    return {**{field.name: field for field in added}, **signature.output_fields}


def _apply_learned_state(
    predictor: Predict[Any], learned: LearnedStateSpec, bindings: HostBindings, path: DocumentPath
) -> None:
    signature = predictor.signature
    if learned.instruction is not None:
        predictor.instruction = learned.instruction
    tool_names = [nested.name for tool in predictor.tools.values() for nested in tool.walk()]
    for name in learned.tool_descriptions.keys() - set(tool_names):
        raise DocumentError((*path, "tool_descriptions", name), format_unknown_name("tool", name, tool_names))
    predictor.tool_descriptions = learned.tool_descriptions or None
    predictor.demos = _parse_demos(predictor, learned.demos, (*path, "demos"))
    if learned.classifier:
        with report_errors_at(*path, "classifier"):
            predictor.classifier = load_classifier(learned.classifier, signature.output_fields, bindings.embedder)
    if nearest := learned.nearest:
        names = nearest.input_names or list(signature.input_fields)
        for name in set(names) - set(signature.input_fields):
            raise DocumentError(
                (*path, "nearest", "input_names"), format_unknown_name("input", name, signature.input_fields)
            )
        pool = _parse_demos(predictor, nearest.pool, (*path, "nearest", "pool"))
        embedder = None
        if nearest.embedder:
            from declaim.embeddings.embedder import Embedder  # imports numpy

            embedder = Embedder(nearest.embedder)
        predictor.nearest = NearestDemos(pool, nearest.k, names, embedder)


def _parse_demos(predictor: Predict[Any], rows: list[dict[str, object]], path: DocumentPath) -> list[Demo]:
    if not rows:
        return []
    compiled = predictor.demo_signature.compiled
    schemas = {
        name: {**validator.json_schema["properties"][field.key], "$defs": validator.json_schema.get("$defs", {})}
        for validator in (compiled.inputs, compiled.outputs)
        for name, field in validator.fields.items()
    }
    codec = ExactCodec(predictor.demo_signature)
    demos: list[Demo] = []
    for index, row in enumerate(rows):
        for name in row.keys() - schemas.keys():
            raise DocumentError((*path, index, name), format_unknown_name("field", name, schemas))
        data: dict[str, object] = {}
        exact_values = {}
        for name, value in row.items():
            if not is_exact_value(value):
                data[name] = resolve_scalars(value, schemas[name], schemas[name]["$defs"])
                continue
            try:
                data[name] = exact_values[name] = codec.load_value(resolve_scalars(value, {}, {}))
            except ValueError as error:
                raise DocumentError((*path, index, name), str(error)) from None
        try:
            inputs = compiled.inputs.coerce_values(data, partial=True)
            outputs = compiled.outputs.coerce_values(data, partial=True)
        except AdapterParseError as error:
            failure = error.failures[0]
            message = str(failure).removeprefix(f"{failure.field}: ")
            raise DocumentError((*path, index, failure.field), message) from None
        demos.append(Example.with_inputs(Example(inputs | outputs | exact_values), *inputs))
    return demos


def dump_learned_state(module: Module, default_instruction: str, step_name: str) -> dict[str, object]:
    """Return the learned state of the step's predictors as step keys. `default_instruction` is omitted."""
    data: dict[str, object] = {}
    for key, predictor in get_step_predictors(module).items():
        signature = predictor.demo_signature
        state: dict[str, object] = {
            "instruction": None if predictor.instruction == default_instruction else predictor.instruction,
            "tool_descriptions": dict(sorted((predictor.tool_descriptions or {}).items())) or None,
            "demos": dump_demos(step_name, signature, predictor.demos) or None,
        }
        if nearest := predictor.nearest:
            settings = nearest.dump_settings()
            if settings.pop("embedded", False):
                settings["embedder"] = settings.get("embedder", {}).get("model", "")
                if not settings["embedder"].startswith("local/"):
                    raise DataError(
                        f"The nearest demos of {step_name!r} use an embedder, which a program file cannot store "
                        "unless it is a local/ model. Save state as JSON."
                    )
            state["nearest"] = {**settings, "pool": dump_demos(step_name, signature, nearest.pool)}
        if predictor.classifier:
            state["classifier"] = dump_classifier(predictor.classifier)
        state = {name: value for name, value in state.items() if value is not None}
        if key == MAIN_PREDICTOR_KEY:
            data |= state
        elif state:
            data[key] = state
    return data
