"""Replies that a provider returns in several parts. Each part is a request with its own retries, budget and cost."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from declaim.core.messages import Reply, Request
from declaim.runtime.calls import current_call

MAX_CONTINUATIONS = 32


@dataclass(slots=True)
class PartialReply(Reply):
    """A reply that the provider can continue. Its native turn is a list of content parts.

    Args:
        continuation_options: The options to add to the original request to get the next part.
    """

    continuation_options: Mapping[str, object] = field(default_factory=dict)


async def complete_partial_reply(
    reply: PartialReply, request: Request, send_request: Callable[[Request], Awaitable[Reply]]
) -> Reply:
    """Request the remaining parts of `reply`, and return their concatenation.

    Args:
        reply: The first part.
        request: The request that produced it.
        send_request: Sends one request, with retries.
    """
    parts: list[Reply] = [reply]
    last_part: Reply = reply
    # A part is forwarded only when it is complete, because a retry would restart the stream from the first part.
    discard_delta = (lambda _: None) if request.on_delta else None
    try:
        while isinstance(last_part, PartialReply) and len(parts) <= MAX_CONTINUATIONS:
            options = {**request.options, **last_part.continuation_options}
            last_part = await send_request(Request(request.prefix, request.messages, options, discard_delta))
            parts.append(last_part)
            if request.on_delta and last_part.thinking:
                request.on_delta({"kind": "thinking", "text": last_part.thinking})
            if request.on_delta and last_part.text:
                request.on_delta({"kind": "text", "text": last_part.text})
    except BaseException:
        if call := current_call.get():  # the completed parts are billed despite the error
            for part in parts:
                call.add_usage(part.model, part.usage)
        raise
    return _concatenate_replies(parts)


def _concatenate_replies(parts: list[Reply]) -> Reply:
    first_part = parts[0]
    reply = Reply(
        "".join(part.text for part in parts),
        sum((part.usage for part in parts[1:]), first_part.usage),
        parts[-1].finish_reason,
        "".join(part.thinking for part in parts),
        [call for part in parts for call in part.tool_calls] or (),
        constrained=first_part.constrained,
        model=first_part.model,
        logprobs=[token for part in parts for token in part.logprobs] or (),
    )
    if reply.finish_reason == "length":
        return reply
    if reply.tool_calls:
        reply.finish_reason = "tool_calls"
    if first_part.native:
        turn = [item for part in parts for item in (part.native["turn"] if part.native else [{"text": part.text}])]
        reply.native = {"origin": first_part.native["origin"], "turn": turn}
    return reply
