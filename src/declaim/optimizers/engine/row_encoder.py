"""Encode training rows as the texts and classes of a predictor's classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from declaim.core.errors import AdapterParseError, InputError
from declaim.modules.classifier.encoding import ClassCodec, encode_inputs, find_constant_inputs
from declaim.modules.predict import Predict
from declaim.optimizers.engine.training_rows import TrainingRow


class RowEncoder:
    """Encode rows as a call of a predictor would encode their inputs.

    Args:
        predictor: The predictor whose signature selects and validates the inputs.
        constant_inputs: Those of the classifier.
    """

    def __init__(self, predictor: Predict[Any], constant_inputs: Mapping[str, str]) -> None:
        self.constant_inputs = constant_inputs
        self._compiled = predictor.signature.compiled
        self._codec = ClassCodec(predictor.signature.output_fields)

    @classmethod
    def from_rows(cls, predictor: Predict[Any], rows: Sequence[TrainingRow]) -> Self:
        """Create the encoder of a classifier that will be fitted on `rows`."""
        encoder = cls(predictor, {})
        row_inputs = (encoder._validate_inputs(row.inputs) for row in rows)
        encoder.constant_inputs = find_constant_inputs([inputs for inputs in row_inputs if inputs is not None])
        return encoder

    def encode_row(self, fields: Mapping[str, object]) -> str | None:
        """Return the text for a call with the inputs among `fields`, or None if only the model can answer it."""
        inputs = self._validate_inputs(fields)
        return None if inputs is None else encode_inputs(inputs, self.constant_inputs)

    def encode_labeled_rows(self, rows: Sequence[TrainingRow]) -> list[tuple[str, str]]:
        """Return `(text, class)` for each row that has a text and a valid label for every output."""
        labeled_texts = []
        for row in rows:
            row_class = self._encode_labels(row)
            text = None if row_class is None else self.encode_row(row.inputs)
            if text is not None and row_class is not None:
                labeled_texts.append((text, row_class))
        return labeled_texts

    def _encode_labels(self, row: TrainingRow) -> str | None:
        try:
            return self._codec.encode_outputs(self._compiled.outputs.coerce_values(row.labels, partial=True))
        except AdapterParseError:
            return None

    def _validate_inputs(self, fields: Mapping[str, object]) -> dict[str, object] | None:
        validator = self._compiled.inputs
        try:
            return validator.validate({name: fields[name] for name in validator.fields if name in fields})
        except InputError:
            return None
