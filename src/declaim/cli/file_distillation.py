"""`declaim run --min-agreement`: the program answers some rows of a file, and a classifier answers the rest."""

from argparse import Namespace
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import nullcontext
from random import Random
from typing import Any

from declaim.adapters.output_validation import validate_outputs
from declaim.adapters.parser import ParsedReply
from declaim.agents.base import tools_of
from declaim.agents.trajectory import make_unique_name
from declaim.cli.arguments import UsageError
from declaim.cli.checkpoint import RunCheckpoint
from declaim.cli.confidence import get_confidence_name
from declaim.cli.console import track_progress
from declaim.cli.input_file import InputFile
from declaim.cli.loading import load_embedder
from declaim.cli.writers import ResultRow
from declaim.core.errors import AdapterParseError, DataError
from declaim.core.metadata import CLASSIFIER_MODEL
from declaim.data.loading import FileRow
from declaim.modules.classifier.encoding import ClassCodec, encode_inputs, find_constant_inputs, require_label_outputs
from declaim.modules.classifier.estimator import ClassEstimate
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module
from declaim.optimizers.distill.certification import validate_min_agreement
from declaim.optimizers.distill.distillation import Distillation, Distiller
from declaim.runtime.calls import use_interceptor
from declaim.runtime.sync_bridge import run_sync

SEED = 0  # A repeated command must select the same rows, so that it reuses their replies.

type RowRunner = Callable[[int, FileRow], Awaitable[ResultRow]]
type RowProcessor = Callable[[tuple[int, FileRow]], Coroutine[Any, None, None]]
type RowScheduler = Callable[[RowProcessor, Iterable[tuple[int, FileRow]]], Coroutine[Any, None, None]]


class FileDistillation:
    """The distillation of one input file. Unlike a plain run, it holds the rows in memory.

    Args:
        options: The parsed command line.
        program: The program, whose outputs must all be labels.
        input_file: The rows.
        run_row: Runs the program on one row.
    """

    def __init__(self, options: Namespace, program: Module, input_file: InputFile, run_row: RowRunner) -> None:
        output_fields = get_module_interface(program).outputs
        validate_min_agreement(options.min_agreement)
        if tools_of(program):
            raise UsageError("--min-agreement cannot replace a program that has tools, which would not be called.")
        require_label_outputs("--min-agreement", output_fields)
        self._options = options
        self._signature = getattr(program, "signature", None)
        self._input_file = input_file
        self._run_row = run_row
        self._codec = ClassCodec(output_fields)
        self._embedder = load_embedder(options)
        self._result = Distillation()
        self._program_results: dict[int, ResultRow] = {}
        self._classifier_answers: dict[int, ClassEstimate] = {}
        self.classifier_row_count = 0
        self._confidence_name = get_confidence_name(output_fields)
        self.source_name = make_unique_name("answered_by", output_fields)

    def train_classifier(self, process_rows: RowScheduler, checkpoint: RunCheckpoint | None) -> None:
        """Run the program on the training rows and the certification sample, and find the classifier's rows."""
        rows = list(self._input_file.iter_rows())
        # The embedder's replies are stored like those of a row, so that a resumed run does not request them again.
        embedding_scope = use_interceptor(checkpoint.start_attempt(-1, {})) if checkpoint else nullcontext()
        embedder = self._embedder
        if checkpoint and embedder:
            from declaim.cli.stored_embeddings import store_local_embeddings

            embedder = store_local_embeddings(embedder, checkpoint.embedding_directory)
        with track_progress(self._options, None, "Labeling") as advance_progress:

            async def label_row(indexed_row: tuple[int, FileRow]) -> None:
                index, row = indexed_row
                self._program_results[index] = await self._run_row(index, row)
                advance_progress()

            def label_rows(indexes: list[int]) -> list[str | None]:
                run_sync(process_rows(label_row, [(index, rows[index]) for index in indexes]))
                return [self._codec.encode_outputs(self._program_results[index].outputs) for index in indexes]

            distiller = Distiller(
                texts=self._encode_rows(rows),
                teacher=label_rows,
                embedder=embedder,
                min_agreement=self._options.min_agreement,
                rng=Random(SEED),
                display_progress=not self._options.quiet,
                embedding_scope=embedding_scope,
            )
            self._result = distiller.distill_for_fixed_rows()
        self._classifier_answers = distiller.get_answers()

    def _encode_rows(self, rows: list[FileRow]) -> list[str | None]:
        row_inputs = [self._parse_row_inputs(row) for row in rows]
        constant_inputs = find_constant_inputs([inputs for inputs in row_inputs if inputs is not None])
        return [None if inputs is None else encode_inputs(inputs, constant_inputs) for inputs in row_inputs]

    def _parse_row_inputs(self, row: FileRow) -> dict[str, object] | None:
        try:
            inputs = self._input_file.parse_inputs(row)
        except DataError:
            return None  # reported when the row runs
        return {name: inputs[name] for name in sorted(inputs.keys() - self._input_file.constant_names)}

    async def answer_row(self, index: int, row: FileRow) -> ResultRow:
        """Return the row's result from the classifier or the program, with `confidence` and `answered_by`."""
        result = self._program_results.pop(index, None)
        if result is None:
            classifier_result = self._build_classifier_result(index, row)
            if classifier_result:
                return classifier_result
            result = await self._run_row(index, row)
        outputs = dict(result.outputs)
        outputs.setdefault(self._confidence_name, None)  # the program measures it only with --confidence
        outputs[self.source_name] = None if result.error else "model"
        return result._replace(outputs=outputs)

    def _build_classifier_result(self, index: int, row: FileRow) -> ResultRow | None:
        classifier = self._result.classifier
        estimate = self._classifier_answers.get(index)
        if classifier is None or estimate is None:
            return None
        raw = classifier.classes[estimate.class_index]
        outputs = self._codec.decode_class(raw) or {}
        if self._signature and self._signature.compiled.has_rules:
            inputs = self._input_file.parse_inputs(row)
            try:
                outputs = validate_outputs(self._signature.compiled, ParsedReply(outputs, {}), inputs, raw).values
            except AdapterParseError:
                return None
        self.classifier_row_count += 1
        outputs[self._confidence_name] = estimate.confidence
        return ResultRow(row.cells, {**outputs, self.source_name: CLASSIFIER_MODEL}, None)

    def dump_summary(self) -> dict[str, object]:
        """Return the keys that a distillation adds to the JSON summary."""
        return {
            "classifier_rows": self.classifier_row_count,
            "certified": self._result.classifier is not None,
            "distillation": self._result.describe_outcome(self._options.min_agreement),
        }

    def format_summary(self) -> str:
        """State the guarantee, and the number of rows that the model answered."""
        row_count = self._input_file.row_count
        model_row_count = row_count - self.classifier_row_count
        return (
            f"{self._result.describe_outcome(self._options.min_agreement)}\n"
            f"The model answered {model_row_count:,} rows ({model_row_count / row_count:.1%}), and the classifier "
            f"{self.classifier_row_count:,}."
        )
