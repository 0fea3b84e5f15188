"""Program inputs passed as `--NAME VALUE` or `--input NAME=VALUE`."""

import re
import sys
from argparse import Namespace
from collections.abc import Container, Iterator

from declaim.cli.arguments import UsageError
from declaim.core.errors import DataError
from declaim.data.columns import ColumnMapper
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module


def parse_input_flags(options: Namespace, program: Module) -> dict[str, object]:
    """Return the inputs on the command line, converted to the types of `program`'s input fields."""
    fields = get_module_interface(program).inputs
    converter = ColumnMapper(fields, {})
    raw_values: dict[str, str] = {}
    media_values: dict[str, object] = {}
    for flag, raw_value in _iter_input_flags(options):
        name = converter.get_field_name(flag)
        if name not in fields:
            expected = ", ".join(f"--{field_name}" for field_name in fields) or "none"
            raise UsageError(f"--{flag[:80]} is neither an option nor an input. The program's inputs are: {expected}.")
        if name in raw_values or name in media_values:
            raise UsageError(f"The input --{name} is passed twice.")
        annotation = fields[name].annotation
        if hasattr(annotation, "from_path"):  # Image, Audio or File
            is_url = re.match("https?://|data:", raw_value)
            media_values[name] = annotation.from_url(raw_value) if is_url else annotation.from_path(raw_value)
        elif raw_value == "-":
            raw_values[name] = sys.stdin.read().removesuffix("\n")
        else:
            raw_values[name] = raw_value
    try:
        return media_values | converter.convert_row(raw_values, "")
    except DataError as error:
        raise UsageError(re.sub(r"^, column '(\w+)'", r"--\1", str(error))) from None


def require_inputs(options: Namespace, program: Module, input_names: Container[str]) -> None:
    """Raise `UsageError` if a required input of `program` is not in `input_names`."""
    for name, field in get_module_interface(program).inputs.items():
        if field.required and name not in input_names:
            flag = f"--input {name}=VALUE" if hasattr(options, name) else f"--{name} VALUE"
            raise UsageError(f"The input {name!r} is missing. Add {flag}, or --data FILE for many rows.")


def _iter_input_flags(options: Namespace) -> Iterator[tuple[str, str]]:
    for pair in options.input:
        name, separator, value = pair.partition("=")
        if not separator:
            raise UsageError(f"--input must be NAME=VALUE, got {pair[:80]!r}. For an input named input: input=VALUE.")
        yield name, value
    arguments = iter(options.flags)
    for argument in arguments:
        if not argument.startswith("--"):
            raise UsageError(f"Unexpected {argument[:80]!r}. Pass an input as --NAME VALUE, and quote the value.")
        name, separator, value = argument[2:].partition("=")
        if not separator:
            value = next(arguments, None)
            if value is None or re.fullmatch(r"--[\w-]+", value):
                raise UsageError(f"--{name[:80]} is not an option, and as an input it requires a value.")
        yield name, value
