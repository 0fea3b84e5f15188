"""Entry point of the `declaim` command: dispatch and exit codes. Each command's module is imported on demand."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from declaim.cli.arguments import UsageError, parse_arguments

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_MODEL_UNAVAILABLE = 3
EXIT_BUDGET_EXCEEDED = 4
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
MAX_ERROR_LENGTH = 1000

_COMMAND_MODULES = {"eval": "evaluate"}
# Python API hints in error messages, and their command-line equivalents.
_HINT_REPLACEMENTS = {
    "specify its encoding": "add --encoding NAME",
    "Budget(usd=)": "--max-usd",
    "LM(..., price=Price(input=, output=))": "--price IN,OUT",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code.

    Args:
        arguments: The command line without the program name. Defaults to `sys.argv[1:]`.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Output is UTF-8 in every locale, and the writers choose their own line endings.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    try:
        options = parse_arguments(arguments)
        if options.command != "serve":  # the server installs its own handler, for graceful shutdown
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        module_name = _COMMAND_MODULES.get(options.command, options.command)
        exit_code: int = import_module(f"declaim.cli.commands.{module_name}").run_command(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit raises again
        return EXIT_BROKEN_PIPE
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - user code may raise anything
        if "--debug" in arguments:
            import traceback

            traceback.print_exception(error)
        exit_code, message = _classify_error(error)
        print(f"declaim: {_format_error_line(message, error)}", file=sys.stderr)
    return exit_code


def _classify_error(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message for `error`."""
    if isinstance(error, UsageError):
        return EXIT_USAGE_ERROR, str(error)
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED, "Interrupted."
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        return EXIT_USAGE_ERROR, f"{prefix}{error.strerror}."
    from declaim.core import errors

    if isinstance(error, errors.LMNotConfiguredError):
        example = "--lm local/HuggingFaceTB/SmolLM2-360M-Instruct"
        return EXIT_USAGE_ERROR, f"No model is configured. Add --lm PROVIDER/NAME, such as {example}."
    from declaim.agents.suspension import Suspended

    if isinstance(error, Suspended):
        tool_names = ", ".join(call["name"] for call in error.pending)
        message = f"The agent is waiting on {tool_names}, and this command cannot approve a tool. Use `declaim serve`."
        return EXIT_USAGE_ERROR, message
    if isinstance(error, errors.BudgetExceeded):
        return EXIT_BUDGET_EXCEEDED, str(error)
    if not isinstance(error, errors.DeclaimError):
        return EXIT_FAILURE, f"{type(error).__name__}: {error} (--debug prints the traceback)"
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.LMRefusalError | errors.ContextWindowExceededError):  # specific to one prompt
            return EXIT_FAILURE, str(error)
        if isinstance(cause, errors.LMError):
            return EXIT_MODEL_UNAVAILABLE, str(error)
    message = str(error)
    for python_hint, option_hint in _HINT_REPLACEMENTS.items():
        message = message.replace(python_hint, option_hint)
    exit_code = EXIT_USAGE_ERROR if error.kind == "bad_request" else EXIT_FAILURE
    return exit_code, message


def _format_error_line(message: str, error: BaseException) -> str:
    from declaim.core.terminal_escape import escape_control_characters

    line = " ".join(message.split())
    if len(line) > MAX_ERROR_LENGTH:
        line = f"{line[:MAX_ERROR_LENGTH]}..."
    notes = [" ".join(note.split()) for note in getattr(error, "__notes__", ())]
    return escape_control_characters(" ".join([line, *notes]))
