"""Results on stdout, status on stderr, and output-path validation."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from declaim.cli.arguments import UsageError
from declaim.core.serialization import to_json_value
from declaim.core.terminal_escape import escape_control_characters
from declaim.runtime.progress import open_progress_bar

PROGRESS_LOG_INTERVAL_SECONDS = 5


def print_result(text: str) -> None:
    """Print `text` on stdout, with control characters escaped if stdout is a terminal."""
    print(escape_control_characters(text) if sys.stdout.isatty() else text)


def print_json(value: object) -> None:
    """Print `value` on stdout as one line of JSON."""
    print_result(json.dumps(to_json_value(value), ensure_ascii=False))


def print_status(options: Namespace, text: str) -> None:
    """Print `text` on stderr, unless --quiet is set."""
    if not getattr(options, "quiet", False):
        print(escape_control_characters(text), file=sys.stderr)


@contextmanager
def track_progress(options: Namespace, row_count: int | None, description: str) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each row. It updates a bar in a terminal, and logs periodically otherwise."""
    completed_count = 0
    last_log_time = time.monotonic()

    def log_progress() -> None:
        nonlocal completed_count, last_log_time
        completed_count += 1
        if time.monotonic() - last_log_time >= PROGRESS_LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            total = "" if row_count is None else f" of {row_count:,}"
            print_status(options, f"{description}: {completed_count:,}{total} rows")

    with open_progress_bar(row_count, description, not options.quiet) as bar:
        yield bar.update if sys.stderr.isatty() else log_progress


def validate_output_path(
    options: Namespace, file_name: str, suffixes: Collection[str], *, is_own_output: bool = False
) -> Path:
    """Check that a file may be written, and create its directory. Call this before sending any request.

    Args:
        options: The parsed command line.
        file_name: The path to write.
        suffixes: The allowed file name extensions.
        is_own_output: Whether an existing file is this job's earlier output, which needs no --overwrite.
    """
    path = Path(file_name)
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Pass a file name.")
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path}: the extension must be one of: {', '.join(suffixes)}")
    if path.exists():
        for option_name in ("data", "val"):
            input_path = getattr(options, option_name, None)
            if input_path and Path(input_path).exists() and path.samefile(input_path):
                raise UsageError(f"{path} is the --{option_name} file, which is never replaced. Choose another name.")
        if not (options.overwrite or is_own_output):
            raise UsageError(f"{path} already exists. Choose another name, or add --overwrite.")
    output_directory = path.resolve().parent
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        TemporaryFile(dir=output_directory).close()
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from error
    return path
