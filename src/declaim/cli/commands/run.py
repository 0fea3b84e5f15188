"""`declaim run`."""

import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout

from declaim.cli.arguments import UsageError
from declaim.cli.confidence import collect_outputs, enable_confidence
from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.cli.input_flags import parse_input_flags, require_inputs
from declaim.cli.loading import enforce_budget, load_program
from declaim.core.serialization import format_cell
from declaim.modules.module import Module, invoke_module
from declaim.runtime.sync_bridge import run_sync


def _resolve_trial_options(options: Namespace, program: Module) -> None:
    """Validate --limit and --sample. If `program` has an input of that name, the flag is that input."""
    for name in ("limit", "sample"):
        value = getattr(options, name)
        if value is None:
            continue
        if name in program.input_names():
            options.flags += [f"--{name}", value]
            setattr(options, name, None)
        elif not options.data:
            raise UsageError(f"--{name} requires --data.")
        elif not value.isdecimal() or int(value) < 1:
            raise UsageError(f"--{name} must be an integer >= 1, got {value[:80]!r}.")
    if options.limit and options.sample:
        raise UsageError("--limit and --sample cannot be combined.")


def run_command(options: Namespace) -> int:
    """Run the program on the input flags or on every row of --data, and return the exit code."""
    if options.out and not options.data:
        raise UsageError("--out requires --data. A single result is printed on stdout; redirect it with > FILE.")
    if options.ray and not options.data:
        raise UsageError("--ray requires --data.")
    if options.min_agreement is not None and not options.data:
        raise UsageError("--min-agreement requires --data.")
    program = load_program(options)
    if options.confidence:
        enable_confidence(program)
    _resolve_trial_options(options, program)
    inputs = parse_input_flags(options, program)
    with enforce_budget(options), ExitStack() as stack:
        if options.trace:
            from declaim.tracing.capture import capture

            if options.trace == options.out:
                raise UsageError("--trace and --out name the same file.")
            stack.enter_context(capture(validate_output_path(options, options.trace, [".jsonl"])))
        if options.data:
            from declaim.cli.batch_run import run_file

            return run_file(options, program, inputs)
        require_inputs(options, program, inputs)
        with redirect_stdout(sys.stderr):  # output printed by user code must not mix with the result
            outputs = collect_outputs(options, run_sync(invoke_module(program, (), inputs)))
    if options.json:
        print_json(dict(outputs))
    else:
        for name, value in outputs.items():
            print_result(format_cell(value) if len(outputs) == 1 else f"{name}: {format_cell(value)}")
    return 0
