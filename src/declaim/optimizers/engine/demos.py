"""Create demos from labeled rows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from declaim.core.errors import AdapterParseError, DataError, InputError
from declaim.core.example import Example, get_row_fields
from declaim.core.serialization import format_cell
from declaim.modules.knn.demos import NearestDemos
from declaim.modules.knn.similarity import EmbeddingFunction
from declaim.modules.predict import Predict
from declaim.modules.state.params import Demo
from declaim.optimizers.engine.candidate import SourcedDemo
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, interleave_by_class


def has_valid_types(predictor: Predict[Any], demo: Demo) -> bool:
    """Return whether the values of `demo` match the predictor's field types. An invalid demo would fail every call."""
    compiled = predictor.signature.compiled
    try:
        for validator in (compiled.inputs, compiled.outputs):
            validator.coerce_values(get_row_fields(demo), partial=True)
    except AdapterParseError, InputError:
        return False
    return True


def _find_replacement_values(predictor: Predict[Any], demo: Demo) -> Mapping[str, object] | None:
    """Return the values to replace so that `demo` has valid types, or None if no replacement is faithful to it."""
    if has_valid_types(predictor, demo):
        return {}
    signature = predictor.signature
    replacements = {}
    for name, value in get_row_fields(demo).items():
        if name not in signature.fields or has_valid_types(predictor, {name: value}):
            continue
        if name in signature.output_fields and isinstance(value, list | tuple) and value:
            value = value[0]  # a list of accepted answers
        if signature.fields[name].annotation is str and value is not None:
            value = str(value) if isinstance(value, bool) else format_cell(value)
        replacements[name] = value
    return replacements if has_valid_types(predictor, {**get_row_fields(demo), **replacements}) else None


def has_input_and_output(predictor: Predict[Any], demo: Demo) -> bool:
    """Return whether `demo` has an input field and an output field of the predictor. Otherwise it is not rendered."""
    names = get_row_fields(demo).keys()
    signature = predictor.signature
    return not (names.isdisjoint(signature.input_fields) or names.isdisjoint(signature.output_fields))


def _is_usable(predictor: Predict[Any], demo: Demo) -> bool:
    return has_input_and_output(predictor, demo) and _find_replacement_values(predictor, demo) is not None


def require_labeled_rows(search: SearchState) -> None:
    """Raise `DataError` unless some training row is a usable demo for some predictor, and log those that are not."""
    predictors = search.predictors.values()
    unusable_indexes = [
        index
        for index, row in enumerate(search.train_rows)
        if not any(_is_usable(predictor, row.example) for predictor in predictors)
    ]
    if len(unusable_indexes) == len(search.train_rows):
        signatures = "; ".join(predictor.signature.signature for predictor in predictors)
        raise DataError(
            f"There is nothing to tune: no row holds an input and a valid output of any predictor ({signatures}). "
            f"The first row has: {', '.join(vars(search.train_rows[0].example))}. BootstrapFewShot needs no labels."
        )
    if unusable_indexes:
        logging.getLogger("declaim").warning(
            "Rows that cannot be demos, because a label is missing or has the wrong type: %d. The first is row %d.",
            len(unusable_indexes),
            unusable_indexes[0],
        )


def select_labeled_demos(
    predictor: Predict[Any], rows: Sequence[TrainingRow], count: int, *, balanced: bool = False
) -> list[SourcedDemo]:
    """Return the first `count` valid rows as demos. With `balanced`, every class occurs before any repeats."""
    if balanced:
        rows = interleave_by_class(rows, list(predictor.signature.output_fields))
    demos: list[SourcedDemo] = []
    for row in rows:
        if len(demos) >= count:
            break
        replacements = _find_replacement_values(predictor, row.example)
        if replacements is not None:
            demos.append(SourcedDemo.from_row(row, row.inputs, {**row.labels, **replacements}))
    return demos


def build_demo_pool(
    predictor: Predict[Any], demos: Iterable[Demo], k: int, embedder: EmbeddingFunction | None = None
) -> NearestDemos | None:
    """Return a nearest-neighbor pool of the `demos` that the predictor can use, or None if there are none."""
    usable_demos = []
    for demo in demos:
        replacements = _find_replacement_values(predictor, demo)
        if replacements is not None and has_input_and_output(predictor, demo):
            usable_demos.append(Example({**get_row_fields(demo), **replacements}) if replacements else demo)
    if not usable_demos:
        return None
    field_names = {name for demo in usable_demos for name in get_row_fields(demo)}
    input_names = [name for name in predictor.signature.input_fields if name in field_names]
    return NearestDemos(usable_demos, k, input_names, embedder)
