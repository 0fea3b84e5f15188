"""Read the JSON that `EvaluationResult.save_json` writes. Keys that declaim 0.1.0 did not write have defaults."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from declaim.core.atomic_write import StrPath
from declaim.core.errors import DataError
from declaim.core.example import Example, Prediction, set_metadata
from declaim.core.metadata import FieldMetadata, Metadata
from declaim.core.usage import Usage
from declaim.evaluation.errors import SavedRowError
from declaim.evaluation.scoring import RowResult
from declaim.reporting.export import FORMAT_VERSION
from declaim.tracing.trace import Trace


class _SavedRow(BaseModel):
    example: dict[str, Any]
    prediction: dict[str, Any]
    score: FiniteFloat
    feedback: str
    error: str | None
    seconds: FiniteFloat
    inputs: list[str] | None = None
    scores: dict[str, FiniteFloat] = {}
    confidences: dict[str, FiniteFloat | None] = {}
    usage: Usage = Usage()
    judge_usage: Usage = Usage()


class SavedResult(BaseModel):
    """The validated content of a result file. Totals that the rows determine are recomputed, not read."""

    program: str
    metric: str
    seconds: FiniteFloat
    usage: Usage
    judge_usage: Usage
    results: list[_SavedRow] = Field(min_length=1)
    stored_replies: int = 0
    model: str | None = None
    program_hash: str | None = None
    data_hash: str | None = None
    date: datetime | None = None
    valid_labels: dict[str, list[Any]] = {}

    def build_rows(self) -> list[RowResult]:
        """Convert the saved rows. Their values stay JSON data, and their traces are empty."""
        output_names = {name for row in self.results for name in row.prediction}
        return [_build_row(row, output_names) for row in self.results]


def _build_row(row: _SavedRow, output_names: set[str]) -> RowResult:
    input_names = row.inputs
    if input_names is None:  # declaim 0.1.0 did not record which fields are inputs.
        input_names = [name for name in row.example if name not in output_names] or list(row.example)
    prediction = Prediction(row.prediction)
    if row.confidences:
        fields = {name: FieldMetadata("", confidence=confidence) for name, confidence in row.confidences.items()}
        set_metadata(prediction, Metadata(fields=fields))
    return RowResult(
        example=Example.with_inputs(Example(row.example), *input_names),
        prediction=prediction,
        score=row.score,
        feedback=row.feedback,
        credit={},
        error=None if row.error is None else SavedRowError(row.error),
        trace=Trace(),
        usage=row.usage,
        judge_usage=row.judge_usage,
        seconds=row.seconds,
        scores=row.scores,
    )


def read_result_file(path: StrPath) -> SavedResult:
    """Read and validate the file at `path`. Raises `DataError`, which names the invalid key."""
    try:
        data = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict) or not {"version", "results"} <= data.keys():
        raise DataError(f"{path} is not an evaluation. Write one with save_json() or `declaim eval --out FILE.json`.")
    if data["version"] != FORMAT_VERSION:
        raise DataError(f"{path} has format version {data['version']!r}; this declaim reads version {FORMAT_VERSION}.")
    try:
        saved = SavedResult.model_validate(data)
    except ValidationError as error:
        failure = error.errors()[0]
        raise DataError(f"{path} is corrupt: {'.'.join(map(str, failure['loc']))}: {failure['msg']}.") from None
    if len({tuple(sorted(row.scores)) for row in saved.results}) > 1:
        raise DataError(f"{path} is corrupt: its rows have different metric names in `scores`.")
    return saved
