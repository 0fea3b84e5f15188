"""Command and option definitions. This module imports nothing heavy, so that `--help` starts quickly."""

import argparse
from typing import Any, NoReturn

from declaim import __version__

PROGRAM_HELP = """PROGRAM is a program file (.yaml), a Python object (module:attribute or file.py:attribute),
or a signature such as "message -> team: Literal['billing', 'tech']"."""
EXIT_CODES_HELP = """\
exit codes: 0 success; 1 a call or a row failed, or the score is too low or regressed;
2 invalid arguments, program or data; 3 the model is unavailable (key, billing, network);
4 the budget is exhausted; 130 interrupted."""
INPUTS_HELP = "Pass each input after PROGRAM as --NAME VALUE. A VALUE of - reads standard input."
BATCH_HELP = "use the provider's batch API: half the price, and up to 24 hours for each step"
METRIC_HELP = "match (outputs equal their label columns; the default), exact or f1 (on `answer`), or module:attribute"
TOKEN_VARIABLE = "DECLAIM_TOKEN"


class UsageError(Exception):
    """The command line is invalid."""


class _StoreOnce(argparse.Action):
    """Store an option's value, and reject a second, different value instead of silently keeping the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        given_values = vars(namespace).setdefault("given_values", {})
        if given_values.setdefault(self.dest, values) != values:
            parser.error(f"{flag} takes one value, got {given_values[self.dest]!r} and {values!r}")
        setattr(namespace, self.dest, values)


class _CommandParser(argparse.ArgumentParser):
    """A parser that raises `UsageError` instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            suggest_on_error=True,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **options,
        )
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


type _Subparsers = argparse._SubParsersAction[_CommandParser]


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse the command line. The result's `flags` holds the unrecognized arguments, which are program inputs."""
    description = "Run typed programs over language models."
    parser = _CommandParser(prog="declaim", description=description, epilog=EXIT_CODES_HELP)
    parser.add_argument("--version", action="version", version=f"declaim {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command_builders = (
        _add_run,
        _add_eval,
        _add_compare,
        _add_optimize,
        _add_finetune,
        _add_check,
        _add_prompt,
        _add_view,
        _add_serve,
    )
    for add_command in command_builders:
        command = add_command(subparsers)
        if add_command is not _add_serve:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--debug", action="store_true", help="print the traceback of an error")
    options, flags = parser.parse_known_args(arguments or ["--help"])
    options.flags = flags
    if flags and options.command not in ("run", "prompt"):
        raise UsageError(f"unknown argument {flags[0]!r}. See `declaim {options.command} --help`.")
    return options


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer >= 1, got {text!r}")
    return int(text)


def _format_sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def _add_program_command(subparsers: _Subparsers, name: str, summary: str, details: str = "") -> _CommandParser:
    """Add a command that takes PROGRAM, with the model and program options."""
    description = f"{_format_sentence(summary)}\n\n{PROGRAM_HELP}\n{details}"
    command = subparsers.add_parser(name, help=summary, description=description, usage="%(prog)s PROGRAM [options]")
    command.add_argument("program", metavar="PROGRAM", help=argparse.SUPPRESS)
    add = command.add_argument_group("model options").add_argument
    add("--lm", metavar="MODEL", help="provider/name; overrides every model in the program")
    add("--api-base", metavar="URL", help="the base URL for --lm")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the API key for --lm")
    add("--temperature", type=float, metavar="T")
    add("--max-tokens", type=_parse_positive_int, metavar="N", help="the maximum reply length")
    add("--timeout", type=float, metavar="SECONDS", help="per call, including retries")
    add("--retries", type=int, metavar="N", help="retries after a temporary failure (3)")
    add("--requests-per-minute", type=float, metavar="N")
    add("--price", metavar="IN,OUT", help="US dollars per million tokens; overrides the listed price")
    add = command.add_argument_group("program options").add_argument
    add("--instruction", metavar="TEXT", help="the instruction, when PROGRAM is a signature")
    add("--state", metavar="FILE", help="learned state to load, as saved by `optimize --out FILE.json`")
    add("--embedder", metavar="MODEL", help="provider/name or MODULE:ATTRIBUTE; the embeddings for a classifier")
    for flag, metavar, help_text in (
        ("--tool", "[NAME=]MODULE:ATTRIBUTE", "a tool that a program file may use"),
        ("--function", "[NAME=]MODULE:ATTRIBUTE", "a function that a program file may call"),
        ("--allow-endpoint", "[KEY_ENV=]URL", "an api_base that a program file may use, and its API key"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=help_text)
    return command


def _add_data_options(command: _CommandParser, purpose: str, *, required: bool = False) -> None:
    add = command.add_argument
    add("--data", metavar="FILE", required=required, help=f"{purpose}: CSV, TSV, JSON, JSONL or xlsx")
    add("--encoding", metavar="NAME", help="the encoding of --data, if it is not UTF-8")
    add("--sheet", metavar="NAME", help="the sheet to read, if --data is a workbook")


def _add_execution_options(command: _CommandParser) -> None:
    add = command.add_argument
    add("--concurrency", type=_parse_positive_int, default=16, metavar="N", help="maximum concurrent rows (16)")
    ray_help = "run the rows on Ray, by default with one worker per CPU"
    add("--ray", type=_parse_positive_int, nargs="?", const=True, default=False, metavar="WORKERS", help=ray_help)
    add("--max-calls", type=_parse_positive_int, metavar="N", help="a budget in model requests")
    add("--max-usd", type=float, metavar="USD", help="a budget in US dollars")
    add("--quiet", action="store_true", help="no progress or summary on stderr")


def _add_input_option(command: _CommandParser) -> None:
    help_text = "an input whose name conflicts with an option"
    command.add_argument("--input", action="append", default=[], metavar="NAME=VALUE", help=help_text)


def _add_run(subparsers: _Subparsers) -> _CommandParser:
    summary = "run a program on one input or on every row of a file"
    command = _add_program_command(subparsers, "run", summary, INPUTS_HELP)
    _add_input_option(command)
    _add_data_options(command, "the rows to run")
    add = command.add_argument
    add("--out", metavar="FILE", help=".csv, .tsv, .xlsx, .jsonl or .json; repeat the command to resume a run")
    add("--limit", metavar="N", help="a trial on the first N rows")
    add("--sample", metavar="N", help="a trial on N random rows, the same each time")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--confidence", action="store_true", help="add each result's measured confidence, from 0 to 1")
    agreement_help = "let a classifier answer rows, keeping this agreement with the program, such as 0.95"
    add("--min-agreement", type=float, metavar="FRACTION", help=agreement_help)
    add("--keep-going", action="store_true", help="continue after any number of consecutive server errors")
    add("--trace", metavar="FILE", help="record every call, for `declaim view`")
    add("--batch", action="store_true", help=BATCH_HELP)
    _add_execution_options(command)
    return command


def _add_eval(subparsers: _Subparsers) -> _CommandParser:
    command = _add_program_command(subparsers, "eval", "score a program on labelled rows")
    _add_data_options(command, "inputs and labels", required=True)
    add = command.add_argument
    add("--metric", action="append", metavar="[NAME=]METRIC", help=f"{METRIC_HELP}; repeat it for several")
    add("--confidence", action="store_true", help="measure confidence, and report how well it predicts the score")
    add("--min-score", type=float, metavar="PERCENT", help="exit with 1 below this score")
    add("--out", metavar="FILE", help="per-row results, as .csv, .json or .html")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--run-dir", metavar="DIRECTORY", help="store replies here, so that an interrupted run resumes")
    add("--batch", action="store_true", help=BATCH_HELP)
    _add_execution_options(command)
    return command


def _add_compare(subparsers: _Subparsers) -> _CommandParser:
    summary = "compare two saved evaluations on the rows that they share"
    command = subparsers.add_parser("compare", help=summary, description=_format_sentence(summary))
    add = command.add_argument
    add("before", metavar="BEFORE", help="the baseline, from `declaim eval --out FILE.json`")
    add("after", metavar="AFTER", help="the evaluation to compare with it")
    add("--metric", metavar="NAME", help="the metric to compare; by default, the first that both have")
    add("--fail-on-regression", action="store_true", help="exit with 1 if the score decreased beyond noise")
    add("--out", metavar="FILE", help="a page with every changed row, as .html")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    return command


def _add_optimize(subparsers: _Subparsers) -> _CommandParser:
    command = _add_program_command(subparsers, "optimize", "search for better instructions, demos and a classifier")
    _add_data_options(command, "inputs and labels", required=True)
    add = command.add_argument
    add("--val", metavar="FILE", help="validation rows, instead of a split of --data")
    add("--metric", default="match", help=METRIC_HELP)
    add("--out", metavar="FILE", required=True, help="the result: a program file (.yaml) or learned state (.json)")
    add("--prompt-model", metavar="MODEL", help="provider/name of the model that writes instructions (--lm)")
    add("--report", metavar="FILE", help="the report, as .html")
    add("--overwrite", action="store_true", help="replace --out and --report if they exist")
    add("--run-dir", metavar="DIRECTORY", help="store progress here, so that an interrupted search resumes")
    add("--seed", type=int, default=0, metavar="N")
    _add_execution_options(command)
    return command


def _add_finetune(subparsers: _Subparsers) -> _CommandParser:
    command = _add_program_command(subparsers, "finetune", "train a local/ model on labels or on a teacher's outputs")
    _add_data_options(command, "inputs, with or without labels", required=True)
    add = command.add_argument
    add("--val", metavar="FILE", help="validation rows, instead of a tenth of --data")
    add("--metric", help="match, exact, f1 or module:attribute; by default, similarity to the labels")
    out_help = "a program file (.yaml) or state (.json), with the model beside it; or only the training chats (.jsonl)"
    add("--out", metavar="FILE", required=True, help=out_help)
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--teacher", metavar="MODEL", help="provider/name; answers the rows that lack labels")
    add("--teacher-api-base", metavar="URL", help="the base URL for --teacher")
    add("--teacher-api-key-env", metavar="NAME", help="the environment variable that holds the API key for --teacher")
    add("--epochs", type=float, metavar="N", help="passes over the training data (2)")
    add("--learning-rate", type=float, metavar="RATE", help="the peak learning rate (0.0002)")
    add("--exclude-demos", action="store_true", help="remove the program's demos")
    add("--run-dir", metavar="DIRECTORY", help="store the teacher's replies here, so that they are requested once")
    add("--seed", type=int, default=0, metavar="N")
    _add_execution_options(command)
    return command


def _add_check(subparsers: _Subparsers) -> _CommandParser:
    summary = "validate a program without a model call, and list its requirements"
    command = _add_program_command(subparsers, "check", summary)
    command.add_argument("--canonical", action="store_true", help="print it as a program file, in canonical form")
    return command


def _add_prompt(subparsers: _Subparsers) -> _CommandParser:
    summary = "print the messages and a cost estimate, without a model call"
    command = _add_program_command(subparsers, "prompt", summary, INPUTS_HELP)
    _add_input_option(command)
    _add_data_options(command, "print the first row and estimate for all rows")
    help_text = "the assumed reply length (100)"
    command.add_argument("--reply-tokens", type=_parse_positive_int, default=100, metavar="N", help=help_text)
    return command


def _add_view(subparsers: _Subparsers) -> _CommandParser:
    summary = "render a run's output, a saved evaluation or a trace as an HTML page"
    command = subparsers.add_parser("view", help=summary, description=_format_sentence(summary))
    command.add_argument("file", metavar="FILE", help="from `run --out`, `eval --out FILE.json` or `run --trace`")
    help_text = "a column that holds predictions, if FILE.resume no longer exists"
    command.add_argument("--output-column", action="append", default=[], metavar="NAME", help=help_text)
    help_text = "the page; by default standard output, or FILE's name with .html in a terminal or with --json"
    command.add_argument("--out", metavar="FILE", help=help_text)
    command.add_argument("--overwrite", action="store_true", help="replace the page if it exists")
    return command


def _add_serve(subparsers: _Subparsers) -> _CommandParser:
    command = _add_program_command(subparsers, "serve", "serve a program over HTTP")
    add = command.add_argument
    add("--host", default="127.0.0.1", help="127.0.0.1 by default; a non-loopback address requires a token")
    add("--port", type=int, default=8000, help="8000 by default; 0 selects a free port")
    add("--token-env", metavar="NAME", help=f"the environment variable with the bearer token ({TOKEN_VARIABLE})")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a host name that clients may use")
    add("--allow-origin", action="append", default=[], metavar="URL", help="an origin that may call the server")
    streamed_help = "predictors whose text clients may stream; by default, those whose result is returned unchanged"
    add("--streamed", action="extend", nargs="*", metavar="PATH", help=streamed_help)
    add("--max-concurrency", type=_parse_positive_int, metavar="N", help="maximum concurrent runs; then HTTP 429")
    add("--max-body-bytes", type=_parse_positive_int, metavar="N", help="maximum body size; then HTTP 413")
    add("--workers", type=_parse_positive_int, default=1, metavar="N", help="server processes (1)")
    add = command.add_argument_group("stored state").add_argument
    add("--store", metavar="FILE|URL", help="a SQLite file or postgresql:// URL (DECLAIM_STORE, or a private file)")
    add("--approval-timeout", type=_parse_positive_int, metavar="SECONDS", help="how long a run waits (900)")
    add("--conversations", action="store_true", help="keep the History input of conversations, by id")
    add("--conversation-timeout", type=_parse_positive_int, metavar="SECONDS", help="after the last turn (86400)")
    add = command.add_argument_group("monitoring").add_argument
    add("--access-log", action="store_true", help="print a line of JSON for each request, without inputs or outputs")
    add("--trace-dir", metavar="DIRECTORY", help="write a trace file for each run, for `declaim view`")
    add("--otel", action="store_true", help="export spans by OTLP, as the OTEL_* environment variables configure")
    return command
