"""`declaim eval`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from declaim.cli.arguments import UsageError
from declaim.cli.confidence import enable_confidence
from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.cli.loading import enforce_budget, import_object, load_program, split_named_value
from declaim.core.errors import DataError
from declaim.core.example import Example
from declaim.core.terminal_escape import escape_control_characters
from declaim.data.examples import convert_to_examples
from declaim.data.labelled_rows import select_labelled_rows
from declaim.data.loading import read_raw_examples
from declaim.evaluation import metrics
from declaim.evaluation.evaluate import Evaluate, Metrics
from declaim.evaluation.report_builder import build_report_data
from declaim.evaluation.scoring import MetricAdapter
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module
from declaim.reporting.export import get_totals

_BUILT_IN_METRICS: dict[str, Callable[..., Any]] = {
    "match": metrics.field_match(),
    "exact": metrics.answer_exact_match,
    "f1": metrics.answer_f1,
}


def load_metric(reference: str) -> Callable[..., Any]:
    """Return the built-in or imported metric that a --metric value names."""
    if reference in _BUILT_IN_METRICS:
        return _BUILT_IN_METRICS[reference]
    if ":" not in reference:
        raise UsageError(f"--metric must be {', '.join(_BUILT_IN_METRICS)} or module:attribute, got {reference!r}.")
    metric: Callable[..., Any] = import_object(reference)
    return metric


def _load_metrics(arguments: Sequence[str]) -> Metrics:
    """Return the metrics of the `[NAME=]METRIC` arguments. NAME defaults to the metric's own name."""
    if len(arguments) == 1 and "=" not in arguments[0]:
        return load_metric(arguments[0])  # It may be a dict of metrics.
    named_metrics = {}
    for explicit_name, reference in map(split_named_value, arguments):
        metric = load_metric(reference)
        name = explicit_name or MetricAdapter(metric).name
        if name in named_metrics:
            raise UsageError(f"Two metrics are named {name!r}. Rename one with --metric NAME=METRIC.")
        named_metrics[name] = metric
    return named_metrics


def load_labelled_rows(options: Namespace, path: str, program: Module, metric_names: Sequence[str]) -> list[Example]:
    """Load the labelled rows of `path`, or all rows if none is labelled and no built-in metric requires labels."""
    rows = list(read_raw_examples(path, signature=program, encoding=options.encoding, sheet=options.sheet))
    if not rows:
        raise DataError(f"{path} has no rows. A table needs a header and at least one row under it.")
    outputs = get_module_interface(program).outputs
    labelled_rows = list(select_labelled_rows(rows, outputs))
    if 0 < len(labelled_rows) < len(rows):
        message = f"Using the {len(labelled_rows):,} labelled rows of {len(rows):,} in {path}."
        print(escape_control_characters(message), file=sys.stderr)
    examples = list(convert_to_examples(labelled_rows or rows, program))
    for metric_name in metric_names:
        if metric_name not in _BUILT_IN_METRICS or not outputs:
            continue
        label_columns = list(outputs) if metric_name == "match" else ["answer"]
        has_column = any(name in example for example in examples for name in label_columns)
        if not has_column or (not labelled_rows and label_columns[0] in outputs):
            raise UsageError(
                f"{path} has no labels. --metric {metric_name} requires a column: {' or '.join(label_columns)}."
            )
    return examples


def run_command(options: Namespace) -> int:
    """Evaluate the program on --data, and return the exit code."""
    output_path = options.out and validate_output_path(options, options.out, (".csv", ".json", ".html"))
    metric_arguments = options.metric or ["match"]
    metric = _load_metrics(metric_arguments)
    metric_names = [split_named_value(argument)[1] for argument in metric_arguments]
    program = load_program(options)
    if options.confidence:
        enable_confidence(program)
    evaluate = Evaluate(
        devset=load_labelled_rows(options, options.data, program, metric_names),
        metric=metric,
        num_threads=options.concurrency,
        display_progress=not options.quiet,
        run_dir=options.run_dir,
        ray=options.ray,
    )
    logging.getLogger("declaim").setLevel(logging.ERROR)  # the warning about failed rows duplicates the summary
    with enforce_budget(options), redirect_stdout(sys.stderr):
        result = evaluate(program)
    if output_path:
        getattr(result, f"save_{output_path.suffix[1:].lower()}")(output_path)
    if options.json:
        print_json(get_totals(build_report_data(result)))
    else:
        print_result(str(result))
    if options.min_score is not None and result.score < options.min_score:
        print(f"declaim: The score, {result.score:g}, is below --min-score {options.min_score:g}.", file=sys.stderr)
        return 1
    if result.failures and options.min_score is None:
        print(f"declaim: {len(result.failures):,} of {len(result.results):,} rows failed.", file=sys.stderr)
        return 1
    return 0
