"""`declaim optimize`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from declaim.cli.arguments import UsageError
from declaim.cli.commands.evaluate import load_labelled_rows, load_metric
from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.cli.loading import build_search_options, create_prompt_lm, load_embedder, load_program
from declaim.modules.module import Module
from declaim.optimizers.auto import optimize
from declaim.optimizers.report import report_of


def run_command(options: Namespace) -> int:
    """Optimize the program on --data, save the result to --out, and return the exit code."""
    output_path = validate_output_path(options, options.out, (".yaml", ".yml", ".json"))
    report_path = options.report and validate_output_path(options, options.report, [".html"])
    is_state = output_path.suffix.lower() == ".json"
    if is_state and options.program == options.out:
        raise UsageError(f"{output_path} is the program, and saved state would overwrite it. Use a .yaml --out.")
    metric = load_metric(options.metric)
    program = load_program(options)
    if not is_state:
        # Convert first, so that a program that cannot be saved fails before any request is sent.
        program = _convert_to_program_file(program)
    with redirect_stdout(sys.stderr):
        optimized = optimize(
            program,
            trainset=load_labelled_rows(options, options.data, program, [options.metric]),
            valset=options.val and load_labelled_rows(options, options.val, program, [options.metric]),
            metric=metric,
            prompt_model=create_prompt_lm(options),
            embedder=load_embedder(options),
            display_summary=options.json,
            **build_search_options(options),
        )
    optimized.save(output_path)
    report = report_of(optimized)
    if report_path:
        report.save_html(report_path)
    if options.json:
        print_json(
            {"out": str(output_path), **report.lineage(), "out_of_budget": report.out_of_budget, "diff": report.diff}
        )
    else:
        print_result(f"{report}\n\nSaved in {output_path}.")
    return 0


def _convert_to_program_file(program: Module) -> Module:
    from declaim.program_files.program import Program

    return Program.from_module(program)
