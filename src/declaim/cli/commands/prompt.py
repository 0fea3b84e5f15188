"""`declaim prompt`: run the program up to its first model calls, and print the requests instead of sending them."""

import asyncio
import json
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing, redirect_stdout, suppress
from typing import NamedTuple, NoReturn, TypedDict

from declaim.cli.console import print_json, print_result
from declaim.cli.input_file import InputFile
from declaim.cli.input_flags import parse_input_flags, require_inputs
from declaim.cli.loading import load_program
from declaim.core.errors import DataError
from declaim.core.messages import Message, Request, get_message_text
from declaim.core.usage import Usage
from declaim.lm.lm import LM
from declaim.lm.messages import CHARACTERS_PER_TOKEN, estimate_prompt_tokens
from declaim.lm.retry import get_price
from declaim.modules.module import Module, invoke_module
from declaim.modules.traversal import named_predictors
from declaim.runtime.calls import Call, use_interceptor
from declaim.runtime.settings import context, get_setting
from declaim.runtime.sync_bridge import run_on_event_loop, run_sync

CONCURRENT_CALL_WAIT_SECONDS = 0.05
_PLACEHOLDER_MODEL = "openai/any"


class _PreviewedRequest(NamedTuple):
    predictor_path: str
    lm: LM
    request: Request
    is_complete: bool  # False if the inputs depend on an earlier call, so that only the prefix is known


class _RequestEstimate(TypedDict):
    """One entry of `requests` in the --json output."""

    predictor: str
    model: str | None
    whole: bool
    messages: list[Message]
    schema: object
    tools: list[object]
    prompt_tokens: int
    reply_tokens: int
    cost: float | None


class _TotalEstimate(TypedDict):
    """`estimate` in the --json output."""

    rows: int
    calls: int
    prompt_tokens: int
    reply_tokens: int
    cost: float | None


class _CallIntercepted(BaseException):
    """Not an `Exception`, so that no retry or fallback in the program catches it."""


class _PreviewInterceptor:
    """Records each model call, and aborts model and tool calls."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[object]]) -> NoReturn:
        if call.kind == "lm":
            self.calls.append(call)
            await run_on_event_loop(
                asyncio.sleep(CONCURRENT_CALL_WAIT_SECONDS)
            )  # let concurrent steps reach their calls
        raise _CallIntercepted


def run_command(options: Namespace) -> int:
    """Print the program's requests and a cost estimate, and return the exit code."""
    program = load_program(options)
    inputs = parse_input_flags(options, program)
    row_count = 1
    extra_characters = 0.0
    if options.data:
        with closing(InputFile(options, program, inputs)) as input_file:
            inputs, row_count, extra_characters = _scan_rows(input_file)
    require_inputs(options, program, inputs)
    requests = [_estimate_request(options, preview, extra_characters) for preview in _preview_requests(program, inputs)]
    total = _sum_estimates(requests, row_count)
    if options.json:
        print_json({"requests": requests, "estimate": total})
    else:
        blocks = [block for request in requests for block in _format_request(request)]
        print_result("\n\n".join([*blocks, _format_total(total, requests)]))
    return 0


def _scan_rows(input_file: InputFile) -> tuple[dict[str, object], int, float]:
    """Return the first valid row's inputs, the valid row count, and the mean row length minus the first row's."""
    first_inputs = None
    row_count = 0
    total_length = 0
    for row in input_file.iter_rows():
        with suppress(DataError):  # an invalid row is never sent
            inputs = input_file.parse_inputs(row)
            first_inputs = first_inputs or inputs
            row_count += 1
            total_length += _count_characters(inputs)
    if not first_inputs:
        first_inputs = input_file.parse_inputs(next(input_file.iter_rows()))  # raises if no row is valid
    return first_inputs, row_count, total_length / row_count - _count_characters(first_inputs)


def _count_characters(inputs: Mapping[str, object]) -> int:
    return sum(len(str(value)) for value in inputs.values())


def _preview_requests(program: Module, inputs: dict[str, object]) -> Iterator[_PreviewedRequest]:
    """Yield the intercepted requests, then the prefix of each predictor that was not reached."""
    interceptor = _PreviewInterceptor()
    default_lm = get_setting("lm") or LM(_PLACEHOLDER_MODEL)
    with context(lm=default_lm), use_interceptor(interceptor), redirect_stdout(sys.stderr), suppress(_CallIntercepted):
        run_sync(invoke_module(program, (), inputs))
    path_by_id = {id(predictor): path for path, predictor in named_predictors(program)}
    caller_ids = [id(call.parent and call.parent.owner) for call in interceptor.calls]
    for call, caller_id in zip(interceptor.calls, caller_ids, strict=True):
        yield _PreviewedRequest(path_by_id.get(caller_id, "lm"), call.owner, call.inputs, is_complete=True)
    for path, predictor in named_predictors(program):
        if id(predictor) not in caller_ids:
            lm = predictor.lm or default_lm
            request = Request(predictor.get_cached_prompt(lm, None).prefix, [], {**lm.kwargs, **predictor.config})
            yield _PreviewedRequest(path, lm, request, is_complete=False)


def _estimate_request(options: Namespace, preview: _PreviewedRequest, extra_characters: float) -> _RequestEstimate:
    request = preview.request
    prefix = request.prefix
    uncounted_characters: float = sum(len(json.dumps(part)) for part in (prefix.schema, list(prefix.tools)) if part)
    if preview.is_complete:
        uncounted_characters += extra_characters
    prompt_tokens = estimate_prompt_tokens(request) + round(uncounted_characters / CHARACTERS_PER_TOKEN)
    reply_tokens = min(options.reply_tokens, request.options.get("max_tokens") or options.reply_tokens)
    has_model = preview.lm.model != _PLACEHOLDER_MODEL
    price = get_price(preview.lm, request) if has_model else None
    return {
        "predictor": preview.predictor_path,
        "model": preview.lm.model if has_model else None,
        "whole": preview.is_complete,
        "messages": list(request.chat),
        "schema": prefix.schema,
        "tools": list(prefix.tools),
        "prompt_tokens": prompt_tokens,
        "reply_tokens": reply_tokens,
        "cost": price.cost(Usage(prompt_tokens, reply_tokens, requests=1)) if price else None,
    }


def _sum_estimates(requests: list[_RequestEstimate], row_count: int) -> _TotalEstimate:
    costs = [request["cost"] for request in requests if request["cost"] is not None]
    return {
        "rows": row_count,
        "calls": row_count * len(requests),
        "prompt_tokens": row_count * sum(request["prompt_tokens"] for request in requests),
        "reply_tokens": row_count * sum(request["reply_tokens"] for request in requests),
        "cost": row_count * sum(costs) if len(costs) == len(requests) else None,
    }


def _format_request(request: _RequestEstimate) -> Iterator[str]:
    heading = [request["predictor"], request["model"], f"about {request['prompt_tokens']:,} tokens"]
    yield f"=== {', '.join(part for part in heading if part and part != 'self')} ==="
    for message in request["messages"]:
        yield f"[{message['role']}]\n{get_message_text(message)}"
    if not request["whole"]:
        yield "[user]\n(the inputs, which are known only after an earlier call)"
    for name, value in (("tools", request["tools"]), ("schema", request["schema"])):
        if value:
            yield f"[{name}]\n{json.dumps(value, ensure_ascii=False)}"


def _format_total(total: _TotalEstimate, requests: list[_RequestEstimate]) -> str:
    rows = f"{total['rows']:,} rows" if total["rows"] > 1 else "1 row"
    summary = (
        f"Estimate for {rows}: about {total['prompt_tokens']:,} prompt tokens and, assuming --reply-tokens per reply, "
        f"{total['reply_tokens']:,} reply tokens; {_format_cost(total['cost'])}."
    )
    if not all(request["whole"] for request in requests):
        summary += " This counts one call per predictor, and excludes unknown inputs."
    return f"{summary} No request was sent."


def _format_cost(cost: float | None) -> str:
    if cost is None:
        return "price unknown (add --lm and --price IN,OUT)"
    decimals = 2 if cost >= 1 else 6
    return f"${cost:,.{decimals}f}"
