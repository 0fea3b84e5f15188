"""Detect outputs, demos and classifiers that contradict the labels of a row."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from declaim.core.example import get_row_fields
from declaim.evaluation.answer_normalization import tokenize_answer
from declaim.evaluation.metrics import matches_label
from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.fitting import refit_classifier, resolve_duplicates
from declaim.modules.knn.demos import NearestDemos
from declaim.modules.predict import Predict
from declaim.modules.state.params import Demo
from declaim.optimizers.engine.row_encoder import RowEncoder
from declaim.optimizers.engine.training_rows import TrainingRow, serialize_fields

MAX_SHORT_LABEL_WORDS = 5


def contradicts_labels(outputs: Mapping[str, object], labels: Mapping[str, object], *, is_generated: bool) -> bool:
    """Return whether an output differs from the label of the same name. A label of None is missing.

    Args:
        outputs: The outputs of a run or a demo.
        labels: The labels of the row.
        is_generated: Whether a model wrote `outputs`. It may paraphrase, so long text labels are then not compared.
    """
    for name in outputs.keys() & labels.keys():
        label = labels[name]
        if label is None or matches_label(label, outputs[name]):
            continue
        if not (is_generated and isinstance(label, str)):
            return True
        label_words = tokenize_answer(label)
        if len(label_words) <= MAX_SHORT_LABEL_WORDS and label_words != tokenize_answer(outputs[name]):
            return True
    return False


class _LabelIndex:
    """The labels of rows, by the values of the inputs that a demo shares with them."""

    def __init__(self, rows: Sequence[TrainingRow]) -> None:
        self._rows = rows
        self._input_names = {name for row in rows for name in row.inputs}
        self._indexes: dict[frozenset[str], dict[str, list[TrainingRow]]] = {}

    def is_stale(self, demo: Demo, output_names: Collection[str]) -> bool:
        """Return whether some rows have the inputs of `demo`, and all of them contradict its outputs."""
        fields = get_row_fields(demo)
        names = frozenset(self._input_names & fields.keys())
        if not names:
            return False
        if names not in self._indexes:
            self._indexes[names] = defaultdict(list)
            for row in self._rows:
                self._indexes[names][_serialize_subset(row.inputs, names)].append(row)
        rows = self._indexes[names].get(_serialize_subset(fields, names), [])
        outputs = {name: fields[name] for name in output_names if name in fields}
        is_generated = bool(fields.get("augmented"))
        return bool(rows) and all(contradicts_labels(outputs, row.labels, is_generated=is_generated) for row in rows)


def _serialize_subset(fields: Mapping[str, object], names: Collection[str]) -> str:
    return serialize_fields({name: fields[name] for name in names if name in fields})


def apply_labels(predictors: Collection[Predict[Any]], rows: Sequence[TrainingRow]) -> list[str]:
    """Make what `predictors` learned in an earlier search agree with the labels of `rows`, which may be corrected.

    Returns:
        A sentence for each kind of change.
    """
    corrections = []
    if removed_count := _remove_stale_demos(predictors, rows):
        corrections.append(f"Demos removed because they contradict the labels: {removed_count}.")
    for predictor in predictors:
        if predictor.classifier:
            labeled_texts = RowEncoder(predictor, predictor.classifier.constant_inputs).encode_labeled_rows(rows)
            predictor.classifier, corrected_count = _relabel_classifier(predictor.classifier, labeled_texts)
            if corrected_count:
                action = "refitted" if predictor.classifier else "removed"
                corrections.append(
                    f"The classifier was {action}. Its training rows that now have other labels: {corrected_count}."
                )
    for correction in corrections:
        logging.getLogger("declaim").warning("%s", correction)
    return corrections


def _relabel_classifier(
    classifier: Classifier, labeled_texts: Sequence[tuple[str, str]]
) -> tuple[Classifier | None, int]:
    """Return `classifier` with its texts' new classes, or None if one class remains, and the number that changed.

    The result is scored on each training text without that text, whose label it would otherwise reproduce.
    """
    estimator = classifier.estimator
    classes_by_text = resolve_duplicates(labeled_texts)
    if classes_by_text.keys().isdisjoint(estimator.texts):
        return classifier, 0
    valid_pairs = set(labeled_texts)
    row_classes = [classifier.classes[index] for index in estimator.class_indexes]
    corrected_count = 0
    for position, text in enumerate(estimator.texts):
        if text in classes_by_text and (text, row_classes[position]) not in valid_pairs:
            row_classes[position] = classes_by_text[text]
            corrected_count += 1
    if len(set(row_classes)) == 1:
        return None, corrected_count
    return refit_classifier(classifier, row_classes), corrected_count


def _remove_stale_demos(predictors: Iterable[Predict[Any]], rows: Sequence[TrainingRow]) -> int:
    """Remove each demo whose outputs contradict the `rows` with the same inputs, and return their number."""
    index = _LabelIndex(rows)
    removed_count = 0
    for predictor in predictors:
        output_names = predictor.signature.output_fields
        demos = [demo for demo in predictor.demos if not index.is_stale(demo, output_names)]
        if len(demos) < len(predictor.demos):
            removed_count += len(predictor.demos) - len(demos)
            predictor.demos = demos
        if nearest := predictor.nearest:
            pool = [demo for demo in nearest.pool if not index.is_stale(demo, output_names)]
            if len(pool) < len(nearest.pool):
                removed_count += len(nearest.pool) - len(pool)
                predictor.nearest = NearestDemos(pool, nearest.k, nearest.input_names, nearest.embedder)
    return removed_count
