"""The `confidence` option of a predictor, and the confidence of a whole prediction."""

from collections.abc import Collection
from contextvars import ContextVar

from declaim.core.errors import ConfigurationError
from declaim.core.example import Prediction, metadata_of
from declaim.runtime.thread_context import create_scope_variable

MAX_SAMPLE_COUNT = 100

# True while a `Cascade` runs a module whose confidence it needs. Predictors with `confidence=None` then measure it.
is_confidence_required: ContextVar[bool] = create_scope_variable("declaim.confidence_required", False)


def validate_confidence_option(confidence: object, *, has_tools: bool) -> None:
    """Raise `ConfigurationError` unless `confidence` is a valid option for a predictor."""
    if confidence is None or confidence is False:
        return
    if confidence is not True and not (isinstance(confidence, int) and 2 <= confidence <= MAX_SAMPLE_COUNT):
        raise ConfigurationError(
            f"confidence must be True, False or a sample count from 2 to {MAX_SAMPLE_COUNT}, got {confidence!r}."
        )
    if has_tools:
        raise ConfigurationError(
            "confidence cannot be combined with tools, because each sample would run the tools again. "
            "Pass the agent's result to a Predict with confidence=True."
        )


def get_confidence(prediction: object, fields: Collection[str] | None = None) -> float | None:
    """Return the lowest confidence among the fields of a prediction, or None if one of them was not measured.

    Args:
        prediction: The result of a module call.
        fields: The names of the fields. By default, every output that a model generated, except `reasoning`.
    """
    if not isinstance(prediction, Prediction):
        return None
    metadata = metadata_of(prediction).fields
    if fields is None:
        fields = metadata.keys() - {"reasoning"} or metadata.keys()
    confidences = []
    for name in fields:
        confidence = metadata[name].confidence if name in metadata else None
        if confidence is None:
            return None
        confidences.append(confidence)
    return min(confidences, default=None)
