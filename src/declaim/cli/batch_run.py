"""`declaim run --data`: run every row of a file, in order and in constant memory."""

import asyncio
import codecs
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext, redirect_stdout
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from declaim.agents.base import tools_of
from declaim.cli.checkpoint import RunCheckpoint
from declaim.cli.confidence import collect_outputs, get_confidence_name
from declaim.cli.console import print_json, print_status, track_progress, validate_output_path
from declaim.cli.input_file import InputFile
from declaim.cli.loading import is_program_file
from declaim.cli.writers import OUTPUT_SUFFIXES, CsvRowWriter, JsonRowWriter, OutputColumns, ResultRow, RowWriter
from declaim.cli.xlsx_writer import XlsxRowWriter, validate_xlsx_limits
from declaim.core.atomic_write import replace_atomically
from declaim.core.errors import ContextWindowExceededError, LMError, LMRefusalError, is_fatal
from declaim.core.terminal_escape import escape_control_characters
from declaim.core.usage import Usage
from declaim.data.loading import WORKBOOK_SUFFIXES, FileRow
from declaim.evaluation.errors import EvaluationError, FailureMonitor, describe_error
from declaim.evaluation.run_output import RunColumns, save_run_columns
from declaim.modules.batch import READ_AHEAD_FACTOR
from declaim.modules.batch_rounds import enter_batch_row, may_use_batches, run_in_rounds
from declaim.modules.chain_of_thought import ChainOfThought
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module, invoke_module
from declaim.modules.predict import Predict
from declaim.modules.ray_options import distribute_function
from declaim.reporting.formatting import format_single_line
from declaim.reporting.summary import format_count, summarize_usage
from declaim.runtime.calls import Call, Observer, use_interceptor, use_observer
from declaim.runtime.concurrency import for_each
from declaim.runtime.sync_bridge import run_sync
from declaim.signatures.labels import dump_valid_labels
from declaim.tracing.reply_log import RowReplyTracker

if TYPE_CHECKING:
    from declaim.cli.file_distillation import FileDistillation, RowProcessor

MAX_ERROR_CELL_LENGTH = 500
# The options that identify a job. Their values are hashed into the checkpoint, so the order is part of its format.
_JOB_OPTIONS = ("program", "lm", "instruction", "state", "flags", "input", "sheet")


def run_file(options: Namespace, program: Module, constant_inputs: Mapping[str, object]) -> int:
    """Run `program` on every row of --data, and return the exit code."""
    checkpoint = _open_checkpoint(options) if options.out else None
    with closing(InputFile(options, program, constant_inputs)) as input_file:
        if options.limit or options.sample:
            input_file.select_rows(int(options.limit or options.sample), is_random=bool(options.sample))
        batch = _BatchRun(options, program, input_file, checkpoint)
        if checkpoint:
            _write_output_file(options, batch, checkpoint)
        else:
            stdout = _EscapingStdout() if sys.stdout.isatty() else sys.stdout
            batch.write_results(batch.create_text_writer(stdout, ".jsonl" if options.json else ".csv"))
        return batch.print_summary()


def _open_checkpoint(options: Namespace) -> RunCheckpoint:
    job_options = [getattr(options, name) for name in _JOB_OPTIONS]
    if options.min_agreement is not None:  # omitted otherwise, so that earlier checkpoints keep their hash
        job_options += [options.min_agreement, options.embedder]
    checkpoint = RunCheckpoint(
        Path(options.out), Path(options.data), job_options, is_trial=bool(options.limit or options.sample)
    )
    validate_output_path(options, options.out, OUTPUT_SUFFIXES, is_own_output=checkpoint.owns_output())
    return checkpoint


def _write_output_file(options: Namespace, batch: _BatchRun, checkpoint: RunCheckpoint) -> None:
    output_path = Path(options.out)
    checkpoint.start_run(overwrite=options.overwrite)
    try:
        with replace_atomically(output_path) as temporary_path:
            _write_temporary_file(options, batch, temporary_path)
            # --out may have been created or edited during the run.
            validate_output_path(options, options.out, OUTPUT_SUFFIXES, is_own_output=checkpoint.owns_output())
            checkpoint.record_output(temporary_path)
            save_run_columns(output_path, batch.get_added_columns())
        if not batch.failed_count:
            checkpoint.mark_finished()
    except BaseException as error:
        if batch.written_count > batch.failed_count or batch.usage.total_tokens:
            error.add_note(f"The replies so far are stored in {checkpoint.directory}: run the command again to resume.")
        elif options.batch and isinstance(error, KeyboardInterrupt):
            error.add_note("Submitted batches keep running: run the command again to collect them.")
        raise
    finally:
        checkpoint.close()


def _write_temporary_file(options: Namespace, batch: _BatchRun, path: Path) -> None:
    suffix = Path(options.out).suffix.lower()
    if suffix == ".xlsx":
        validate_xlsx_limits(batch.input_file.iter_rows())
        with closing(XlsxRowWriter(path, batch.columns, batch.get_output_names())) as writer:
            batch.write_results(writer)
    else:
        with path.open("w", encoding=_choose_output_encoding(options), errors="backslashreplace", newline="") as file:
            batch.write_results(batch.create_text_writer(file, suffix))


def _choose_output_encoding(options: Namespace) -> str:
    """Use a byte order mark only for a table that came from Excel, which needs one; other tools fail on it."""
    with open(options.data, "rb") as file:
        has_bom = file.read(3) == codecs.BOM_UTF8
    is_from_excel = has_bom or options.data.lower().endswith(WORKBOOK_SUFFIXES) or options.encoding
    is_table = options.out.lower().endswith((".csv", ".tsv"))
    return "utf-8-sig" if is_from_excel and is_table else "utf-8"


class _EscapingStdout(io.StringIO):
    """Standard output with terminal control characters escaped."""

    def __init__(self) -> None:
        super().__init__()
        self._stdout = sys.stdout

    def write(self, text: str) -> int:
        return self._stdout.write(escape_control_characters(text))


class _BatchRun(Observer):
    """One pass over an input file, with its row counts and usage."""

    def __init__(
        self, options: Namespace, program: Module, input_file: InputFile, checkpoint: RunCheckpoint | None
    ) -> None:
        self.options = options
        self.program = program
        self.input_file = input_file
        self.checkpoint = checkpoint
        self.columns = OutputColumns(input_file.columns, get_module_interface(program).outputs)
        self.written_count = 0
        self.failed_count = 0
        self.escaped_cell_count = 0
        self.first_failure = ""
        self.usage = Usage()
        self._attempts: dict[int, RowReplyTracker] = {}  # of unfinished rows, which run again after each provider batch
        self._invoke_program = distribute_function(options.ray, partial(invoke_module, program, ()))
        # The failed requests of a provider batch are consecutive, and stopping would save nothing.
        self._failure_monitor = None if options.keep_going or options.batch else FailureMonitor(input_file.row_count)
        self._distillation: FileDistillation | None = None
        if options.min_agreement is not None:
            from declaim.cli import file_distillation

            self._distillation = file_distillation.FileDistillation(options, program, input_file, self._run_row)

    def call_ended(self, call: Call) -> None:
        if call.parent is None:
            self.usage = sum(call.usage.values(), self.usage)

    def write_results(self, writer: RowWriter) -> None:
        """Run every row, and pass the results to `writer`."""
        row_count = self.input_file.row_count
        # Output printed by user code must not mix with the results on stdout.
        with redirect_stdout(sys.stderr), use_observer(self):
            if self._distillation:
                self._distillation.train_classifier(self._process_rows, self.checkpoint)
            with track_progress(self.options, row_count, "Running") as advance_progress:
                run_sync(self._run_rows(writer, advance_progress))
        writer.finish_output()
        if isinstance(writer, CsvRowWriter):
            self.escaped_cell_count = writer.escaped_cell_count

    def create_text_writer(self, file: TextIO, suffix: str) -> RowWriter:
        """Create the writer for the text format of `suffix`."""
        if suffix not in (".csv", ".tsv"):
            return JsonRowWriter(file, self.columns, as_array=suffix == ".json")
        return CsvRowWriter(file, self.columns, self.get_output_names(), delimiter="," if suffix == ".csv" else "\t")

    def get_output_names(self) -> list[str] | None:
        """Return every output that a row can have, or None if the program does not declare them."""
        is_single_predictor = type(self.program) in (Predict, ChainOfThought) and not tools_of(self.program)
        output_names = None
        if is_single_predictor or is_program_file(self.options.program):
            output_names = list(get_module_interface(self.program).outputs)
            if self.options.confidence or self._distillation:
                output_names.append(get_confidence_name(output_names))
            if self._distillation:
                output_names.append(self._distillation.source_name)
        return output_names

    def get_added_columns(self) -> RunColumns:
        """Return the role of each column that the run has added."""
        outputs = dict(self.columns.outputs)
        if self._distillation:
            outputs.pop(self._distillation.source_name, None)
        confidence_column = None
        if self.options.confidence or self._distillation:
            # The measured confidence has the last name that `get_confidence_name` would reject.
            confidence_column = outputs.pop(get_confidence_name(outputs).removeprefix("measured_"), None)
        labels = dump_valid_labels(get_module_interface(self.program).outputs)
        return RunColumns(outputs, confidence_column, self.columns.error, labels)

    async def _run_rows(self, writer: RowWriter, advance_progress: Callable[[], None]) -> None:
        """Write results in row order. Unlike `forward_iter`, raise a fatal error without waiting for earlier rows."""
        unwritten: dict[int, ResultRow] = {}
        # A row that waits for a provider's batch finishes only after all later rows have started.
        window_size = inf if may_use_batches(self.options.ray) else self.options.concurrency * READ_AHEAD_FACTOR
        window_advanced = asyncio.Event()
        answer_row = self._distillation.answer_row if self._distillation else self._run_row

        async def process_row(indexed_row: tuple[int, FileRow]) -> None:
            index, row = indexed_row
            while index - self.written_count >= window_size:
                window_advanced.clear()
                await window_advanced.wait()
            unwritten[index] = await answer_row(index, row)
            self._attempts.pop(index, None)
            advance_progress()
            while self.written_count in unwritten:
                writer.write_row(unwritten.pop(self.written_count))
                self.written_count += 1
                window_advanced.set()

        await self._process_rows(process_row, enumerate(self.input_file.iter_rows()))

    async def _process_rows(self, process_row: RowProcessor, indexed_rows: Iterable[tuple[int, FileRow]]) -> None:
        await run_in_rounds(
            partial(for_each, limit=self.options.concurrency),
            process_row,
            indexed_rows,
            program=self.program,
            ray=self.options.ray,
            run_dir=self.checkpoint.directory if self.checkpoint else None,
            show_progress=not self.options.quiet,
        )

    async def _run_row(self, index: int, row: FileRow) -> ResultRow:
        if self.checkpoint and index not in self._attempts:
            self._attempts[index] = self.checkpoint.start_attempt(index, self.input_file.get_input_cells(row))
        attempt = self._attempts.get(index)
        with use_interceptor(attempt) if attempt else nullcontext():
            try:
                with enter_batch_row():
                    result = await self._invoke_program(self.input_file.parse_inputs(row))
                return ResultRow(row.cells, collect_outputs(self.options, result), None)
            except Exception as error:
                if is_fatal(error):
                    raise
                if attempt and getattr(error, "kind", None) == "bad_response":
                    attempt.discard_replies()
                return ResultRow(row.cells, {}, self._record_failure(index, row, error))

    def _record_failure(self, index: int, row: FileRow, error: Exception) -> str:
        """Count a failed row, and return the text of its error cell."""
        message = format_single_line(
            " ".join([describe_error(error), *getattr(error, "__notes__", ())]), MAX_ERROR_CELL_LENGTH
        )
        self.failed_count += 1
        if not self.first_failure:
            cause = message.removeprefix(f"DataError: line {row.line}, ")
            self.first_failure = f"line {row.line}: {cause}"
        is_row_specific = isinstance(error, LMRefusalError | ContextWindowExceededError)
        if self._failure_monitor and isinstance(error, LMError) and not is_row_specific:
            try:
                self._failure_monitor.record_failure(index, error)
            except EvaluationError:
                error.add_note("The run stopped after consecutive rows failed (--keep-going disables this limit).")
                raise error from None
        return message

    def print_summary(self) -> int:
        """Print the totals, and return the exit code."""
        reused_count = self.checkpoint.reused_reply_count if self.checkpoint else 0
        if self.options.json and self.options.out:
            print_json(
                {
                    "out": self.options.out,
                    "rows": self.written_count,
                    "failed": self.failed_count,
                    "reused": reused_count,
                    "columns": self.columns.outputs,
                    "error_column": self.columns.error,
                    "usage": self.usage,
                    **(self._distillation.dump_summary() if self._distillation else {}),
                }
            )
        print_status(self.options, self._format_summary(reused_count))
        if not self.failed_count:
            return 0
        message = f"{format_count(self.failed_count, 'row')} failed; see the column {self.columns.error!r}."
        if self.checkpoint:
            message += " Run the command again to retry them."
        print(escape_control_characters(f"declaim: {message} First failure, at {self.first_failure}"), file=sys.stderr)
        return 1

    def _format_summary(self, reused_count: int) -> str:
        lines = [
            f"The output {name!r} is in the column {column!r}."
            for name, column in self.columns.outputs.items()
            if name != column
        ]
        lines.append(f"{format_count(self.written_count, 'row')} in {self.options.out or 'total'}.")
        if self._distillation:
            lines.append(self._distillation.format_summary())
        if self.written_count < self.input_file.total_row_count:
            lines.append(f"This was a trial: {self.options.data} has {self.input_file.total_row_count:,} rows.")
        if self.usage.requests:
            _, amount, detail = summarize_usage("", self.usage)
            lines.append(f"Spent {amount}, {detail}.")
        if self.input_file.has_changed():
            lines.append(f"{self.options.data} changed during the run. The results are for its rows at the start.")
        if self.escaped_cell_count:
            cells = format_count(self.escaped_cell_count, "cell")
            lines.append(f"Escaped {cells} with an apostrophe to prevent formula evaluation. JSON output is unescaped.")
        if reused_count:
            lines.append(f"Replies reused from an earlier run: {reused_count:,}.")
        return "\n".join(lines)
