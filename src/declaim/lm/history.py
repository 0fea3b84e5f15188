"""Recording and printing of recent requests and replies."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from declaim.core.messages import Message, Reply, Request, ToolCall
from declaim.core.terminal_escape import escape_control_characters
from declaim.runtime.call_log import CallLog
from declaim.runtime.calls import Call
from declaim.runtime.settings import get_setting

_global_history = CallLog()


def record_lm_call(call: Call, request: Request, reply: Reply, request_size: int) -> None:
    """Append a completed request to the history of the process, of its LM and of every enclosing module.

    Args:
        call: The LM call that sent the request.
        request: The request, with merged options.
        reply: The reply to it.
        request_size: The character count of the request.
    """
    if get_setting("disable_history"):
        return
    size = request_size + len(reply.text) + len(reply.thinking)
    for choice in reply.others:
        size += len(choice.text)
    entry = (size, time.time(), request.prefix, tuple(request.messages), {**request.options}, reply)
    _global_history.add_record(entry)
    call.owner._history.add_record(entry)
    caller = call.parent
    while caller:
        # A user module may have an unrelated `history` attribute, and a recursive module occurs twice in the chain.
        log = getattr(caller.owner, "history", None)
        if type(log) is CallLog and caller.kind == "module" and not log.ends_with(entry):
            log.add_record(entry)
        caller = caller.parent


def inspect_history(n: int = 1, *, file: TextIO | None = None) -> None:
    """Print the most recent requests of all LMs, each with its reply.

    Args:
        n: The number of requests to print.
        file: The output stream. Defaults to stdout.
    """
    print_history(_global_history, n, file=file)


def print_history(log: Sequence[dict[str, Any]], n: int = 1, *, file: TextIO | None = None) -> None:
    """Print the last `n` entries of an LM's or a module's history to `file`."""
    if not log:
        print("No model has been called yet.", file=file)
    if n <= 0:
        return
    for entry in log[-n:]:
        print(escape_control_characters("\n\n".join(_format_entry(entry))), end="\n\n", file=file)


def _format_entry(entry: dict[str, Any]) -> Iterator[str]:
    reply: Reply = entry["response"]
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["timestamp"]))
    usage = "cached" if reply.cached else f"{reply.usage.prompt_tokens} + {reply.usage.completion_tokens} tokens"
    yield f"=== {entry['model']}, {timestamp}, {usage} ==="
    for message in entry["messages"]:
        yield _format_section(message["role"], _format_content(message), message.get("tool_calls", ()))
    for choice in (reply, *reply.others):
        if choice.thinking:
            yield _format_section("thinking", choice.thinking, ())
        yield _format_section("reply", choice.text, choice.tool_calls)


def _format_content(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    lines = []
    for part in content:
        if part["type"] == "text":
            lines.append(part["text"])
        else:
            lines.append(f"<{part['type']}: {part['mime_type']}>")
    return "\n".join(lines)


def _format_section(title: str, text: str, tool_calls: Sequence[ToolCall]) -> str:
    lines = [f"[{title}]"]
    if text:
        lines.append(text)
    lines.extend(f"{call['name']}({call['arguments']})" for call in tool_calls)
    return "\n".join(lines)
