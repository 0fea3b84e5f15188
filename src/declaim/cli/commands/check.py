"""`declaim check`."""

from argparse import Namespace
from collections.abc import Callable, Mapping

from declaim.agents.base import tools_of
from declaim.cli.console import print_json, print_result
from declaim.cli.loading import load_program
from declaim.modules.introspection import get_module_interface
from declaim.modules.traversal import named_predictors
from declaim.program_files.bindings import HostBindings
from declaim.program_files.errors import DocumentPath
from declaim.program_files.program import Program
from declaim.signatures.annotations import format_type_name
from declaim.signatures.fields import Field
from declaim.tools.tool import Tool


class _PlaceholderBindings(HostBindings):
    """Supplies placeholders for missing bindings, because `check` runs nothing. Provided ones are still validated."""

    def get_api_key(self, url: str, path: DocumentPath) -> None:
        return None

    def get_tool(self, name: str, path: DocumentPath) -> Tool:
        return self.tools.get(name) or Tool(name=name, args={})

    def get_function(self, name: str, path: DocumentPath) -> Callable[..., object]:
        return self.functions.get(name, dict)


def run_command(options: Namespace) -> int:
    """Validate the program, print its interface and requirements, and return the exit code."""
    program = load_program(options, _PlaceholderBindings)
    if options.canonical:
        print_result(Program.from_module(program).to_text().removesuffix("\n"))
        return 0
    interface = get_module_interface(program)
    summary: dict[str, str | list[str] | dict[str, str]] = {
        "inputs": _format_field_types(interface.inputs),
        "outputs": _format_field_types(interface.outputs),
        "predictors": [path for path, _ in named_predictors(program)],
        "tools": list(tools_of(program)),
    }
    if isinstance(program, Program):
        summary |= {**program.needs, "hash": program.content_hash}
    if options.json:
        print_json(summary)
        return 0
    print_result(f"{options.program}: ok")
    for name, value in summary.items():
        if value:
            print_result(f"  {name:<11} {_format_summary_value(value)}")
    return 0


def _format_summary_value(value: str | list[str] | dict[str, str]) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return ", ".join(f"{name}: {field_type}" for name, field_type in value.items())
    return ", ".join(value)


def _format_field_types(fields: Mapping[str, Field]) -> dict[str, str]:
    return {name: format_type_name(field.annotation) for name, field in fields.items()}
