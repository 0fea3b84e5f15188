"""`@predict` and `@cot`, which convert typed functions to predictors."""

import inspect
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, overload

from declaim.core.errors import InputError, SignatureError
from declaim.modules.chain_of_thought import with_reasoning
from declaim.modules.module import invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.modules.wrappers import Wrapper
from declaim.signatures.annotations import get_signature, resolve_annotations
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import ensure_signature
from declaim.signatures.static_types import DynamicPrediction


class PredictorFunction[R = Any, **P = ...](Wrapper[R, P]):
    """The result of `@predict` and `@cot`. Its single output field is named after the function."""

    module: Predict

    def __init__(self, function: Callable[..., object], add_reasoning: bool, options: dict[str, Any]) -> None:
        self.name = options.setdefault("name", function.__name__)
        self._function_signature = get_signature(function)
        signature = _build_signature(function)
        self.output = next(iter(signature.output_fields))
        if add_reasoning:
            signature = with_reasoning(signature)
        super().__init__(Predict(signature, **options))
        self.__doc__ = function.__doc__
        self.__name__ = function.__name__

    def _get_child_attributes(self) -> Iterable[tuple[str, object]]:
        return [("", self.module)]

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> Any:
        try:
            inputs = self._function_signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{self.__name__}{self._function_signature}: {error}.") from None
        prediction = await invoke_module(self.module, (), inputs)
        return prediction[self.output]


def _build_signature(function: Callable[..., object]) -> type[DynamicPrediction]:
    import docstring_parser

    name = function.__name__
    if inspect.iscoroutinefunction(function):
        raise SignatureError(f"Declare {name} with plain `def`, and call it as `await {name}.acall(...)`.")
    try:
        annotations = resolve_annotations(function, local_names=_get_caller_locals(), strict=True)
    except NameError as error:
        raise SignatureError(f"An annotation of {name} cannot be resolved: {error}.") from None
    if annotations.get("return", NoneType) is NoneType:
        raise SignatureError(f"{name} needs a return annotation, which is the type of the model's answer.")
    docstring = docstring_parser.parse(function.__doc__ or "")
    descriptions = {entry.arg_name: entry.description or "" for entry in docstring.params}
    fields = {}
    for parameter in get_signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise SignatureError(f"{name} cannot take {parameter}: every input needs a name.")
        default = ... if parameter.default is parameter.empty else parameter.default
        field = InputField(desc=descriptions.get(parameter.name, ""), default=default)
        fields[parameter.name] = (annotations.get(parameter.name, str), field)
    output_name = f"{name}_result" if name in fields else name
    output_description = (docstring.returns and docstring.returns.description) or ""
    fields[output_name] = (annotations["return"], OutputField(desc=output_description))
    signature = ensure_signature(fields)
    # Docstring sections are removed from the instruction only if all of them became field descriptions.
    if docstring.meta and all(entry in docstring.params or entry is docstring.returns for entry in docstring.meta):
        instruction = docstring.description
    else:
        instruction = inspect.getdoc(function)
    return signature.with_instructions(instruction.strip()) if instruction else signature


def _get_caller_locals() -> dict[str, object]:
    """Return the locals of the frame that applies the decorator, which string annotations may refer to."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


@overload
def predict[**P, T](function: Callable[P, T], /) -> PredictorFunction[T, P]: ...
@overload
def predict[**P, T](**options: object) -> Callable[[Callable[P, T]], PredictorFunction[T, P]]: ...
def predict(function: Any = None, /, **options: object) -> object:
    """Convert a typed function to a predictor. The function's body never runs.

    Args:
        function: Its parameters are the inputs, its return type is the output, and its docstring is the instruction.
        **options: Keyword arguments for `Predict`.
    """
    return _apply_decorator(function, options, add_reasoning=False)


@overload
def cot[**P, T](function: Callable[P, T], /) -> PredictorFunction[T, P]: ...
@overload
def cot[**P, T](**options: object) -> Callable[[Callable[P, T]], PredictorFunction[T, P]]: ...
def cot(function: Any = None, /, **options: object) -> object:
    """Convert a typed function to a predictor that writes its reasoning before the answer.

    Args:
        function: A function, as for `@predict`.
        **options: Keyword arguments for `Predict`.
    """
    return _apply_decorator(function, options, add_reasoning=True)


def _apply_decorator(
    function: Callable[..., object] | None, options: dict[str, object], *, add_reasoning: bool
) -> object:
    if function is None:
        return lambda function: PredictorFunction(function, add_reasoning, dict(options))
    return PredictorFunction(function, add_reasoning, options)
