"""`declaim compare`."""

import sys
from argparse import Namespace

from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.evaluation.compare import Comparison, compare
from declaim.evaluation.report_builder import build_report_data
from declaim.reporting.export import get_totals


def run_command(options: Namespace) -> int:
    """Compare two saved evaluations, and return the exit code."""
    output_path = options.out and validate_output_path(options, options.out, [".html"])
    comparison = compare(options.before, options.after, metric=options.metric)
    if output_path:
        comparison.save_html(output_path, title=f"{options.before} → {options.after}")
    if options.json:
        print_json(_dump_comparison(comparison))
    else:
        print_result(comparison.summary())
    if options.fail_on_regression and comparison.is_regression:
        print(f"declaim: The score decreased by {-comparison.difference:g} points, beyond noise.", file=sys.stderr)
        return 1
    return 0


def _dump_comparison(comparison: Comparison) -> dict[str, object]:
    return {
        "difference": comparison.difference,
        "interval": comparison.interval,
        "significant": comparison.significant,
        "metrics": {name: metric._asdict() for name, metric in comparison.metrics.items()},
        "rows": comparison.matched_count,
        "improved": [change.position for change in comparison.improved],
        "regressed": [change.position for change in comparison.regressed],
        "changed": [change.position for change in comparison.changed],
        "notes": comparison.notes,
        "before": get_totals(build_report_data(comparison.before)),
        "after": get_totals(build_report_data(comparison.after)),
    }
