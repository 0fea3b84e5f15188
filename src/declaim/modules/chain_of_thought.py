"""`Augmentation`, which adds output fields to any signature, and `ChainOfThought`, which adds `reasoning`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from declaim.adapters.adapter import ProseAdapter
from declaim.core.errors import SignatureError
from declaim.core.example import get_stored_completions, make_prediction, metadata_of
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.modules.state.params import Demo
from declaim.signatures.fields import Field, InputField, OutputField
from declaim.signatures.signature import Signature, ensure_signature, make_signature_from_fields

if TYPE_CHECKING:
    from declaim.lm.lm import LM
    from declaim.signatures.static_types import DynamicPrediction, DynamicSignature, Reasoned

type FieldDeclarations = Mapping[str, object] | type[Signature]


def _parse_output_fields(declarations: FieldDeclarations | None) -> list[Field]:
    if not declarations:
        return []
    signature = ensure_signature(declarations)
    if signature.input_fields:
        raise SignatureError(
            f"An augmentation adds outputs, but these are inputs: {', '.join(signature.input_fields)}."
        )
    return list(signature.output_fields.values())


class Augmentation:
    """Add output fields to any signature. Calling an augmentation on a signature returns the extended signature.

    `a + b` has the fields of `a` before those of `b`, on both sides.

    Args:
        prepend: Fields to insert before the signature's outputs, as `{name: (type, OutputField(...))}` or as a
            signature with only outputs.
        append: Fields to insert after the signature's outputs, in the same forms.
    """

    def __init__(self, *, prepend: FieldDeclarations | None = None, append: FieldDeclarations | None = None) -> None:
        self.before = _parse_output_fields(prepend)
        self.after = _parse_output_fields(append)

    def __add__(self, other: Augmentation) -> Augmentation:
        combined = Augmentation()
        combined.before = self.before + other.before
        combined.after = self.after + other.after
        return combined

    def __call__(self, signature: type[Signature] | str) -> type[DynamicPrediction]:
        extended = ensure_signature(signature)
        for field in reversed(self.before):
            extended = extended.prepend(field.name, field)
        for field in self.after:
            extended = extended.append(field.name, field)
        return extended


def _create_reasoning_augmentation(field: object = None, annotation: object = str) -> Augmentation:
    # The description asks for an explanation, because some providers reject requests for a model's internal reasoning.
    field = field or OutputField(desc="work the answer out in short steps")
    return Augmentation(prepend={"reasoning": (annotation, field)})


with_reasoning = _create_reasoning_augmentation()


class ChainOfThought[S: Signature = Any, **P = ...](Module):
    """Request `reasoning` before a signature's outputs. With a reasoning model, use `Predict` instead.

    Args:
        signature: A `Signature` subclass, or a string such as "question -> answer".
        rationale_field: An `OutputField` that describes the reasoning.
        rationale_field_type: The type of the reasoning.
        two_step: Whether to request the reasoning as free text in one call, and the outputs in a second call.
        **options: Keyword arguments for `Predict`.
    """

    @overload
    def __init__(
        self: ChainOfThought[DynamicPrediction, ...],
        signature: DynamicSignature,
        rationale_field: object = None,
        rationale_field_type: object = str,
        *,
        two_step: bool = False,
        **options: object,
    ) -> None: ...
    @overload
    def __init__(
        self,
        signature: Callable[P, S],
        rationale_field: object = None,
        rationale_field_type: object = str,
        *,
        two_step: bool = False,
        **options: object,
    ) -> None: ...
    def __init__(
        self,
        signature: Any,
        rationale_field: object = None,
        rationale_field_type: object = str,
        *,
        two_step: bool = False,
        **options: Any,
    ) -> None:
        signature = ensure_signature(signature)
        if "reasoning" not in signature.output_fields:
            augmentation = with_reasoning
            if rationale_field is not None or rationale_field_type is not str:
                augmentation = _create_reasoning_augmentation(rationale_field, rationale_field_type)
            signature = augmentation(signature)
        self.name: str | None = options.get("name")
        self.reason: Predict | None = None
        self._full_signature: type[Signature] = signature
        if two_step:
            reasoning_signature, signature = _split_signature(signature)
            reasoning_options: dict[str, Any] = options | {"adapter": ProseAdapter(), "n": None, "confidence": False}
            self.reason = Predict(reasoning_signature, **reasoning_options)
        self.predict: Predict = Predict(signature, **options)

    # Without these properties, an assignment would create an attribute that has no effect.
    @property
    def signature(self) -> type[Signature]:
        """The inputs and outputs, including `reasoning`."""
        return self._full_signature if self.reason else self.predict.signature

    @signature.setter
    def signature(self, signature: type[Signature]) -> None:
        self._full_signature = ensure_signature(signature)
        if "reasoning" not in self._full_signature.output_fields:
            self._full_signature = with_reasoning(signature)
        if self.reason:
            self.reason.signature, self.predict.signature = _split_signature(self._full_signature)
        else:
            self.predict.signature = self._full_signature

    @property
    def demos(self) -> list[Demo]:
        """The demos. Assigning them sets them on both steps."""
        return self.predict.demos

    @demos.setter
    def demos(self, demos: Iterable[Demo]) -> None:
        shared_demos = list(demos)
        for predictor in self.predictors():
            predictor.demos = shared_demos

    @property
    def lm(self) -> LM | None:
        """The model. Assigning it sets it on both steps."""
        return self.get_lm()

    @lm.setter
    def lm(self, lm: LM | None) -> None:
        self.set_lm(lm)

    if TYPE_CHECKING:  # a signature without overloads gives clearer errors, and is assignable to Callable

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Reasoned[S]: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Reasoned[S]: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.reason is None:
            return await invoke_module(self.predict, args, kwargs)
        reasoning = vars(await invoke_module(self.reason, args, kwargs))
        answer = await invoke_module(self.predict, args, {**kwargs, **reasoning})
        completions = [
            make_prediction({**reasoning, **vars(completion)}, metadata_of(completion))
            for completion in get_stored_completions(answer)
        ]
        return make_prediction({**reasoning, **vars(answer)}, metadata_of(answer), completions)


def _split_signature(signature: type[Signature]) -> tuple[type[DynamicPrediction], type[DynamicPrediction]]:
    """Return the signatures of the two steps: one with `reasoning` as its output, and one with it as an input."""
    reasoning = signature.output_fields["reasoning"]
    if reasoning.annotation is not str:
        raise SignatureError("With two_step=True the reasoning is free text, so its type must be str.")
    output_keys = ", ".join(field.key for field in signature.output_fields.values() if field is not reasoning)
    reasoning = replace(reasoning, desc=f"{reasoning.desc}, leading to: {output_keys}")
    reasoning_signature = make_signature_from_fields(
        signature.__name__, signature.input_fields.values(), [reasoning], signature.instructions
    )
    answer_signature = signature.delete("reasoning").append("reasoning", InputField(), str)
    return reasoning_signature, answer_signature
