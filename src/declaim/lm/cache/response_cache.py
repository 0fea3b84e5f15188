"""Cache lookup and storage of replies. Concurrent identical calls share one request."""

import copy
import os
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from declaim.core.errors import LMAuthError, LMBillingError, LMError, LMTimeoutError
from declaim.core.messages import Reply, Request
from declaim.lm.cache.storage import get_reply_store
from declaim.lm.retry import apply_budget_deadline, make_timeout_error
from declaim.runtime.single_flight import Flight, SingleFlight
from declaim.tracing.request_keys import decode_reply, get_request_key

if TYPE_CHECKING:
    from declaim.lm.lm import LM

# These errors are not shared with followers, which may have another API key or a later deadline.
_CALLER_SPECIFIC_ERRORS = (LMAuthError, LMBillingError, LMTimeoutError)
_CACHE_HIT_USAGE = {"cost": 0.0}

_pending_requests: SingleFlight[bytes | LMError] = SingleFlight()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending_requests.discard_flights)


class CacheableReply(Reply):
    """A reply that is stored under `key` once its caller has validated it."""

    __slots__ = ("key",)
    key: str


def clear_cache() -> None:
    """Delete all cached replies, from this process's memory and from disk."""
    get_reply_store().clear_entries()


def store_reply(reply: Reply) -> None:
    """Store `reply` if `send_with_cache` gave it a key and it is JSON-serializable."""
    key = getattr(reply, "key", None)
    if not key:
        return
    encoded_reply = _encode_reply(reply)
    if encoded_reply:
        get_reply_store().put_entry(key, encoded_reply)


async def send_with_cache(
    lm: LM, request: Request, deadline: float, send_request: Callable[[LM, Request, float], Awaitable[Reply]]
) -> Reply:
    """Return the cached reply to `request`, the reply to an identical request in flight, or a new reply.

    Args:
        lm: The LM that the request is for.
        request: The request, with merged options.
        deadline: The monotonic time at which `LM.timeout` expires, or infinity.
        send_request: Sends the request on a cache miss.
    """
    try:
        key = get_request_key(lm, request) + lm.binding.cache_key_suffix
    except ValueError:  # a request that is not JSON-serializable has no key; the provider accepts or rejects it
        return await send_request(lm, request, deadline)
    while True:
        stored_reply = get_reply_store().get_entry(key) or _read_version_1_entry(lm, request)
        if stored_reply:
            return decode_reply(_expand_row(from_json(stored_reply), lm.model))
        flight, is_leader = _pending_requests.join_flight(key)
        if is_leader:
            return await _send_as_leader(key, flight, send_request(lm, request, deadline))
        started_at = monotonic()
        try:
            outcome = await _pending_requests.wait_for_outcome(flight, apply_budget_deadline(deadline))
        except TimeoutError:
            raise make_timeout_error(lm, started_at) from None
        if isinstance(outcome, LMError):
            raise copy.copy(outcome)
        if outcome:
            fields = _expand_row(from_json(outcome), lm.model)
            return _attach_key(decode_reply(fields), key)


def _read_version_1_entry(lm: LM, request: Request) -> bytes | None:
    scope = lm.binding.version_1_cache_scope
    if scope is None:
        return None
    return get_reply_store().get_entry(request.digest(scope))


async def _send_as_leader(key: str, flight: Flight[bytes | LMError], pending_reply: Awaitable[Reply]) -> Reply:
    outcome: bytes | LMError | None = None
    try:
        reply = await pending_reply
        outcome = _encode_reply(reply)
    except LMError as error:
        if not isinstance(error, _CALLER_SPECIFIC_ERRORS):
            outcome = error
        raise
    finally:
        _pending_requests.publish_outcome(flight, outcome)
    return _attach_key(reply, key)


def _attach_key(reply: Reply, key: str) -> CacheableReply:
    cacheable_reply = CacheableReply(*(getattr(reply, name) for name in Reply.__slots__))
    cacheable_reply.key = key
    return cacheable_reply


def _encode_reply(reply: Reply) -> bytes | None:
    try:
        return to_json(_build_row(reply))
    except ValueError:  # a provider set `native` to a value that is not JSON-serializable
        return None


def _build_row(reply: Reply) -> list[object]:
    others = [_build_row(choice) for choice in reply.others]
    row: list[object] = [reply.text, reply.finish_reason, reply.thinking, reply.tool_calls, reply.native]
    row += [reply.constrained, others]
    if reply.logprobs:
        row.append(reply.logprobs)
    return row


def _expand_row(row: list[Any], model: str) -> dict[str, object]:
    """Convert a stored row to the fields of a cached `Reply` from `model`."""
    text, finish_reason, thinking, tool_calls, native, constrained, other_rows, *optional_columns = row
    return {
        "text": text,
        "usage": _CACHE_HIT_USAGE,
        "finish_reason": finish_reason,
        "thinking": thinking,
        "tool_calls": tool_calls,
        "native": native,
        "constrained": constrained,
        "others": [_expand_row(other_row, model) for other_row in other_rows],
        "model": model,
        "cached": True,
        "logprobs": optional_columns[0] if optional_columns else (),
    }
