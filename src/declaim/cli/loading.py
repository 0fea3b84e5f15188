"""Resolve the program, model and budget that the command line specifies."""

import importlib
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from declaim.cli.arguments import UsageError
from declaim.core.errors import DeclaimError
from declaim.lm.lm import LM
from declaim.lm.pricing import Price
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.modules.traversal import named_predictors
from declaim.runtime.budget import Budget
from declaim.runtime.settings import configure, get_setting
from declaim.signatures.signature import SignatureMeta

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike
    from declaim.program_files.bindings import HostBindings

_OBJECT_REFERENCE = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<attribute>[\w.]+)")
_NAMED_VALUE = re.compile(r"(?:([\w-]+)=)?(.*)", re.DOTALL)
_LM_OPTIONS = (
    "api_base",
    "api_key_env",
    "temperature",
    "max_tokens",
    "timeout",
    "retries",
    "requests_per_minute",
    "price",
)


def load_program(options: Namespace, bindings_class: type[HostBindings] | None = None) -> Module:
    """Load PROGRAM, and apply --state and --lm to it.

    Args:
        options: The parsed command line.
        bindings_class: The class that resolves a program file's tools, functions and endpoints.
    """
    reference = options.program
    lm = _create_lm(options)
    if options.instruction is not None and "->" not in reference:
        raise UsageError("--instruction requires PROGRAM to be a signature. Other programs define their own.")
    if is_program_file(reference):
        program = _load_program_file(options, lm, bindings_class)
    elif options.tool or options.function or options.allow_endpoint:
        raise UsageError("--tool, --function and --allow-endpoint require PROGRAM to be a program file.")
    elif "->" in reference:
        program = Predict(reference, instruction=options.instruction)
    elif _OBJECT_REFERENCE.fullmatch(reference):
        program = _convert_to_module(import_object(reference), reference)
    else:
        raise UsageError(
            f"{reference[:80]!r} is not a program. Pass a .yaml file, module:attribute, or a quoted signature such as "
            '"question -> answer", before any input.'
        )
    if options.state:
        program.load(options.state, embedder=load_embedder(options))
    if lm:
        configure(lm=lm)  # after importing the user's module, which may configure another LM
        for _, predictor in named_predictors(program):
            if predictor.lm:
                predictor.lm = lm
    if getattr(options, "batch", False):
        _enable_batches(options, program)
    return program


def _enable_batches(options: Namespace, program: Module) -> None:
    """Apply --batch to every model of `program`."""
    if not options.data or options.ray:
        raise UsageError("--batch requires --data, and cannot be combined with --ray.")
    predictors = [predictor for _, predictor in named_predictors(program)]
    lms = [predictor.lm or get_setting("lm") for predictor in predictors] or [get_setting("lm")]
    for lm in filter(None, lms):
        lm.batch = True


def load_embedder(options: Namespace) -> EmbedderLike | None:
    """Return the model name or the imported object that --embedder specifies."""
    reference: str | None = options.embedder
    if reference is None or not _OBJECT_REFERENCE.fullmatch(reference):
        return reference
    embedder: EmbedderLike = import_object(reference)
    return embedder


def is_program_file(reference: str) -> bool:
    """Return whether the PROGRAM argument `reference` is the path of a program file."""
    return "->" not in reference and Path(reference).suffix.lower() in (".yaml", ".yml", ".json")


def _load_program_file(options: Namespace, lm: LM | None, bindings_class: type[HostBindings] | None) -> Module:
    from declaim.program_files.bindings import HostBindings
    from declaim.program_files.program import Program
    from declaim.program_files.yaml_loader import load_yaml_file
    from declaim.tools.toolset import ToolSet

    tools: dict[str, object] = {}
    for name, imported in _import_named_objects(options.tool):
        if isinstance(imported, list | tuple | ToolSet):
            tools.update(ToolSet(imported))
        else:
            tools[name] = imported
    endpoints = {}
    for key_variable, url in map(split_named_value, options.allow_endpoint):
        endpoints[url] = read_secret(key_variable) if key_variable else None
    functions = dict(_import_named_objects(options.function))
    bindings = (bindings_class or HostBindings)(
        lm=lm, tools=tools, functions=functions, endpoints=endpoints, embedder=load_embedder(options)
    )
    return Program(load_yaml_file(options.program), bindings)


def split_named_value(argument: str) -> tuple[str | None, str]:
    """Split `[NAME=]VALUE`."""
    name, value = _NAMED_VALUE.findall(argument)[0]
    return name or None, value


def _import_named_objects(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Import each `[NAME=]MODULE:ATTRIBUTE`. NAME defaults to the object's `name`, then to the attribute name."""
    for explicit_name, reference in map(split_named_value, arguments):
        imported = import_object(reference)
        default_name = getattr(imported, "name", None)
        if not isinstance(default_name, str):
            default_name = re.split("[:.]", reference)[-1]
        yield explicit_name or default_name, imported


def import_object(reference: str) -> Any:
    """Import `module:attribute` from the working directory, or `file.py:attribute`."""
    match = _OBJECT_REFERENCE.fullmatch(reference)
    if not match:
        raise UsageError(f"{reference[:80]!r} is not module:attribute or file.py:attribute.")
    module_name = match["module"]
    path = Path(module_name).resolve() if module_name.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"{module_name}: No such file.")
    sys.path.insert(0, str(path.parent) if path else os.getcwd())
    try:
        with redirect_stdout(sys.stderr):
            module = importlib.import_module(path.stem if path else module_name)
    except DeclaimError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"{module_name} cannot be imported: {cause} (--debug prints the traceback)") from error
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UsageError(f"{module_name} has the name of a module that is already imported. Rename the file.")
    try:
        return reduce(getattr, match["attribute"].split("."), module)
    except AttributeError:
        raise UsageError(f"{module_name} has no attribute {match['attribute']!r}.") from None


def _convert_to_module(imported: Any, reference: str) -> Module:
    if isinstance(imported, SignatureMeta):
        return Predict(imported)
    if isinstance(imported, type) and issubclass(imported, Module):
        return imported()
    if isinstance(imported, Module):
        return imported
    if isinstance(imported, type) or not callable(imported):
        raise UsageError(f"{reference} is a {type(imported).__name__}, not a module, a signature or a function.")
    from declaim.modules.function_module import module

    return module(imported)


def read_secret(variable: str) -> str:
    """Return the value of the environment variable `variable`, which must be set."""
    value = os.environ.get(variable, "").strip()
    if not value:
        # Print the argument only if it looks like a variable name: it may be the secret itself.
        name = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else "of that name"
        raise UsageError(f"The environment variable {name} is not set. Pass the variable's name, not its value.")
    return value


def _create_lm(options: Namespace) -> LM | None:
    if not options.lm:
        for name in _LM_OPTIONS:
            if getattr(options, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} requires --lm MODEL.")
        return None
    price = _parse_price(options.price) if options.price else None
    retry_options: dict[str, Any] = {} if options.retries is None else {"num_retries": options.retries}
    return LM(
        options.lm,
        api_base=options.api_base,
        api_key=read_secret(options.api_key_env) if options.api_key_env else None,
        temperature=options.temperature,
        max_tokens=options.max_tokens,
        timeout=options.timeout,
        requests_per_minute=options.requests_per_minute,
        price=price,
        **retry_options,
    )


def create_prompt_lm(options: Namespace) -> LM | None:
    """Return the LM of --prompt-model. It shares the URL and the key of --lm only if their providers are equal."""
    name = options.prompt_model
    if not name:
        return None
    connection_options: dict[str, Any] = {} if options.retries is None else {"num_retries": options.retries}
    if options.lm and name.partition("/")[0] == options.lm.partition("/")[0]:
        connection_options["api_base"] = options.api_base
        connection_options["api_key"] = read_secret(options.api_key_env) if options.api_key_env else None
    return LM(name, timeout=options.timeout, **connection_options)


def _parse_price(argument: str) -> Price:
    try:
        input_price, output_price = map(float, argument.split(","))
    except ValueError:
        raise UsageError(f"--price must be two numbers, such as 0.15,0.60, got {argument[:80]!r}.") from None
    return Price(input_price, output_price)


def create_budget(options: Namespace) -> Budget | None:
    """Return the budget of --max-calls and --max-usd, or None if neither is set."""
    if options.max_calls is None and options.max_usd is None:
        return None
    return Budget(lm_calls=options.max_calls, usd=options.max_usd)


def build_search_options(options: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that every optimizer takes from the command line."""
    return {
        "budget": create_budget(options),
        "run_dir": options.run_dir,
        "seed": options.seed,
        "ray": options.ray,
        "num_threads": options.concurrency,
        "display_progress": not options.quiet,
    }


def enforce_budget(options: Namespace) -> AbstractContextManager[object]:
    """Return a context manager that applies --max-calls and --max-usd."""
    return create_budget(options) or nullcontext()
