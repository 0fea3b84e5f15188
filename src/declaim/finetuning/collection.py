"""Collect training chats from labeled rows and from the accepted runs of teachers."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from declaim.core.errors import ConfigurationError, DataError
from declaim.core.example import Example
from declaim.evaluation.metrics import answer_f1, get_labels, get_outputs, matches_label
from declaim.finetuning.chats import TrainingChat, render_chats
from declaim.modules.knn.demos import demo_exclusion
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.modules.state.params import Params, with_params
from declaim.optimizers.bootstrap import find_accepted_spans, validate_teacher
from declaim.optimizers.engine.candidate import Candidate, SourcedDemo, is_derived_from
from declaim.optimizers.engine.demos import has_valid_types, select_labeled_demos
from declaim.optimizers.engine.search import Rollout, RolloutConfig, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow
from declaim.runtime.thread_context import use_context_value

ROLLOUT_BATCH_SIZE = 64  # a batch that the budget interrupts is discarded
MIN_FREE_TEXT_WORDS = 4
_INTERMEDIATE_OUTPUTS = ("reasoning", "trajectory")


def score_against_labels(example: Example, prediction: object, trace: object = None) -> float:
    """Return the mean similarity of the labeled outputs to their labels, or 1 for a row without labels."""
    labels = get_labels(example)
    outputs = get_outputs(prediction, next(iter(labels), "output"), labels)
    scores = [_compute_similarity(label, outputs[name]) for name, label in labels.items() if name in outputs]
    return fmean(scores) if scores else 1.0


def _compute_similarity(label: object, output: object) -> float:
    if isinstance(label, str) and isinstance(output, str) and len(label.split()) >= MIN_FREE_TEXT_WORDS:
        return answer_f1(Example(answer=label), Example(answer=output))
    return float(matches_label(label, output))


def _get_labeled_demos(predictor: Predict[Any], row: TrainingRow) -> list[SourcedDemo]:
    """Return `row` as a demo if it has every required field of `predictor`, and an empty list otherwise."""
    signature = predictor.signature
    names = vars(row.example).keys()
    if predictor.tool_loop or row.labels.keys().isdisjoint(signature.output_fields):
        return []
    if any(field.required and name not in names for name, field in signature.fields.items()):
        return []
    return select_labeled_demos(predictor, [row], 1)


class ChatCollector:
    """Collect the chats of the predictors at `paths`. A row's labels take precedence over a teacher's outputs.

    Args:
        search: The state of the run.
        student: The program whose prompts the chats contain.
        paths: The predictors to collect chats for.
        teachers: The programs to run on rows that lack labels for a predictor.
        teacher_settings: Settings that apply only to the teachers.
    """

    def __init__(
        self,
        search: SearchState,
        student: Module,
        paths: Sequence[str],
        teachers: Sequence[Module],
        teacher_settings: Mapping[str, object],
    ) -> None:
        self._search = search
        self._student = student
        predictors = dict(student.named_predictors())
        self._predictors = {path: predictors[path] for path in paths}
        self._teachers = []
        for teacher in teachers:
            validate_teacher(search, teacher)
            program = teacher.deepcopy()
            config = RolloutConfig(program, teacher_settings, bootstrap=True)
            self._teachers.append((Candidate(Params.of(program), "teacher"), config))

    def count_teacher_rollouts(self, rows: Sequence[TrainingRow]) -> int:
        """Return the number of rollouts that `collect_chats(rows)` needs."""
        return len(self._teachers) * sum(bool(self._get_unlabeled_paths(row)) for row in rows)

    def _get_unlabeled_paths(self, row: TrainingRow) -> list[str]:
        return [path for path, predictor in self._predictors.items() if not _get_labeled_demos(predictor, row)]

    def label_rows(self, rows: Sequence[TrainingRow]) -> list[TrainingRow]:
        """Return `rows` with the first teacher's outputs as labels. A row on which the teacher fails is omitted."""
        candidate, config = self._teachers[0]
        results = self._search.run_rollouts([Rollout(candidate, row) for row in rows], config)
        labeled_rows = []
        for row, result in zip(rows, results, strict=True):
            if not result.error:
                outputs = get_outputs(result.prediction)
                labels = {name: value for name, value in outputs.items() if name not in _INTERMEDIATE_OUTPUTS}
                labeled_rows.append(TrainingRow(Example({**labels, **row.inputs}).with_inputs(*row.inputs)))
        return labeled_rows

    def collect_chats(
        self, rows: Sequence[TrainingRow], *, threshold: float | None, reserved_rollouts: int
    ) -> dict[str, list[TrainingChat]]:
        """Return the chats from `rows`, by predictor path. Teachers leave `reserved_rollouts` of the budget unspent."""
        demos_by_row = {
            row: {path: _get_labeled_demos(predictor, row) for path, predictor in self._predictors.items()}
            for row in rows
        }
        with self._search.budget_tracker.stop_on_exhaustion(reserved_rollouts=reserved_rollouts):
            self._add_teacher_demos(demos_by_row, threshold)
        chats: dict[str, list[TrainingChat]] = {path: [] for path in self._predictors}
        student = Candidate(Params.of(self._student), "student")
        for row, demos_by_path in demos_by_row.items():
            # A prompt must not show the reply that it is trained to produce.
            with (
                with_params(self._student, student.get_params_for_row(row)),
                use_context_value(demo_exclusion, partial(is_derived_from, row)),
            ):
                for path, demos in demos_by_path.items():
                    chats[path] += [chat for demo in demos for chat in render_chats(self._predictors[path], demo)]
        unused_count = sum(not any(demos_by_path.values()) for demos_by_path in demos_by_row.values())
        self._report_missing_data(chats, rows, unused_count)
        return chats

    def _add_teacher_demos(
        self, demos_by_row: Mapping[TrainingRow, dict[str, list[SourcedDemo]]], threshold: float | None
    ) -> None:
        search = self._search
        unlabeled_paths = {row: self._get_unlabeled_paths(row) for row in demos_by_row}
        for candidate, config in self._teachers:
            pending_rows = [row for row, paths in unlabeled_paths.items() if paths]
            while pending_rows:
                batch_size = int(max(1, min(ROLLOUT_BATCH_SIZE, search.budget_tracker.remaining_rollouts)))
                batch = pending_rows[:batch_size]
                del pending_rows[:batch_size]
                results = search.run_rollouts([Rollout(candidate, row) for row in batch], config)
                for row, result in zip(batch, results, strict=True):
                    spans_by_path = find_accepted_spans(search, row, result, threshold)
                    for path in unlabeled_paths[row]:
                        spans = spans_by_path.get(path, [])
                        demos = [SourcedDemo.from_row(row, span.inputs, span.outputs) for span in spans]
                        demos_by_row[row][path] += filter(partial(has_valid_types, self._predictors[path]), demos)

    def _report_missing_data(
        self, chats: Mapping[str, list[TrainingChat]], rows: Sequence[TrainingRow], unused_count: int
    ) -> None:
        missing = [f"{path!r} ({self._predictors[path].signature.signature})" for path in chats if not chats[path]]
        if len(missing) == len(chats):
            cause = "no teacher run was accepted" if self._teachers else "there is no teacher= or metric="
            raise DataError(
                f"There is no training data for predictor {', '.join(missing)}: no row has valid values for all of "
                f"its fields, and {cause}. The first row has: {', '.join(vars(rows[0].example))}."
            )
        logger = logging.getLogger("declaim")
        if missing:
            logger.warning("There is no training data for predictor %s.", ", ".join(missing))
        if unused_count:
            message = "%d of %d training rows are not used: they have neither valid labels nor an accepted teacher run."
            logger.warning(message, unused_count, len(rows))


def split_rows(rows: Sequence[TrainingRow], validation_count: int) -> tuple[list[TrainingRow], list[TrainingRow]]:
    """Return training rows, and the first `validation_count` rows with distinct inputs. No input is in both."""
    distinct_rows = list({row.input_hash: row for row in rows}.values())
    if len(distinct_rows) < 2:
        raise ConfigurationError("trainset must have at least 2 rows with different inputs, unless there is a valset.")
    validation_rows = distinct_rows[: min(validation_count, len(distinct_rows) // 2)]
    validation_hashes = {row.input_hash for row in validation_rows}
    return [row for row in rows if row.input_hash not in validation_hashes], validation_rows
