"""`Classifier`: an estimator, and the conditions under which it answers for a predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Self

from declaim.adapters.output_validation import validate_outputs
from declaim.adapters.parser import ParsedReply
from declaim.core.errors import AdapterParseError, InputError
from declaim.core.example import Prediction, make_prediction
from declaim.core.metadata import CLASSIFIER_MODEL, FieldMetadata, Metadata
from declaim.core.serialization import format_cell
from declaim.modules.classifier.encoding import ClassCodec, encode_inputs
from declaim.modules.classifier.estimator import ClassEstimate, Estimator
from declaim.modules.confidence.inheritance import record_measured_fields
from declaim.runtime.calls import Call, get_current_call
from declaim.signatures.compiled import CompiledSignature

type Outputs = dict[str, object]


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Answer a predictor's calls whose inputs are near the training rows, when the estimator is confident.

    Args:
        estimator: The fitted model.
        classes: The classes, encoded by `ClassCodec`, in the estimator's order.
        min_confidence: The minimum probability of the predicted class.
        min_similarity: The minimum similarity of an input to its nearest training row.
        validation_estimates: Estimates that replace the estimator's during a search, by text. A training row's
            estimate excludes that row, so that scoring it does not leak its label.
        constant_inputs: The hash of each input that the training rows share, by name. It is not part of the text, and
            the model answers a call in which it differs.
    """

    estimator: Estimator
    classes: Sequence[str]
    min_confidence: float
    min_similarity: float
    validation_estimates: Mapping[str, ClassEstimate] = field(default_factory=dict)
    constant_inputs: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_enabled(self) -> bool:
        """Whether `min_confidence` can be reached."""
        return self.min_confidence <= 1

    def with_min_confidence(self, min_confidence: float) -> Self:
        """Return a copy with another `min_confidence`, which shares the estimator."""
        return replace(self, min_confidence=min_confidence)

    def to_disabled(self) -> Self:
        """Return a copy that never answers, with which an overlay removes a predictor's classifier."""
        return self.with_min_confidence(inf)

    def accepts_estimate(self, estimate: ClassEstimate) -> bool:
        """Return whether `estimate` reaches both `min_confidence` and `min_similarity`."""
        return estimate.confidence >= self.min_confidence and estimate.similarity >= self.min_similarity

    async def predict_outputs(self, compiled: CompiledSignature, inputs: Mapping[str, object]) -> Prediction | None:
        """Return the prediction for the validated `inputs`, or None if the model must answer."""
        text = encode_inputs(inputs, self.constant_inputs)
        if text is None or not self.is_enabled:
            return None
        predictor_call = get_current_call()
        prediction = None
        # The decision is recorded as a call, so that traces and callbacks show who answered, and why.
        with Call("module", self, dict(inputs)) as call:
            estimate = self.validation_estimates.get(text)
            if estimate is None:
                [estimate] = await self.estimator.estimate_texts([text])
            if estimate and self.accepts_estimate(estimate):
                prediction = self._build_prediction(compiled, inputs, estimate, predictor_call)
            call.output = Prediction(
                answered=prediction is not None,
                confidence=estimate.confidence if estimate else None,
                similarity=estimate.similarity if estimate else None,
            )
        return prediction

    def _build_prediction(
        self, compiled: CompiledSignature, inputs: Mapping[str, object], estimate: ClassEstimate, call: Call
    ) -> Prediction | None:
        """Return the estimate as a prediction, or None if the signature rejects it."""
        codec, decoded_classes = self._decode_classes(compiled)
        if not decoded_classes:
            return None
        raw = self.classes[estimate.class_index]
        fields = {}
        for name, label in decoded_classes[estimate.class_index].items():
            probabilities = dict.fromkeys(codec.labels_by_field[name].values(), 0.0)
            for outputs, probability in zip(decoded_classes, estimate.probabilities, strict=True):
                probabilities[outputs[name]] += float(probability)
            confidence = min(probabilities[label], 1.0)
            fields[name] = FieldMetadata(format_cell(label), confidence=confidence, probabilities=probabilities)
        try:
            parsed = ParsedReply(compiled.outputs.validate(decoded_classes[estimate.class_index]), fields)
            if compiled.has_rules:
                parsed = validate_outputs(compiled, parsed, inputs, raw)
        except AdapterParseError, InputError:
            return None
        metadata = Metadata(raw, parsed.fields, call.usage, model=CLASSIFIER_MODEL, span_id=call.id)
        prediction = make_prediction(parsed.values, metadata)
        record_measured_fields(prediction)
        return prediction

    def _decode_classes(self, compiled: CompiledSignature) -> tuple[ClassCodec, list[Outputs]]:
        """Return the outputs of each class, or no outputs if the signature was changed and some class is invalid."""
        cache_key = ("classes", tuple(self.classes))
        if cache_key not in compiled.derived_cache:
            codec = ClassCodec(compiled.output_fields)
            decoded_classes = [codec.decode_class(encoded_class) for encoded_class in self.classes]
            compiled.derived_cache[cache_key] = (codec, decoded_classes if all(decoded_classes) else [])
        result: tuple[ClassCodec, list[Outputs]] = compiled.derived_cache[cache_key]
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __str__(self) -> str:
        return (
            f"{self.estimator.description}, with {len(self.estimator.texts):,} rows and {len(self.classes):,} classes, "
            f"from confidence {self.min_confidence:.2f} and similarity {self.min_similarity:.2f}"
        )

    def __repr__(self) -> str:
        return f"<Classifier: {self}>"
