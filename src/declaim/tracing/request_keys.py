"""Keys of stored requests, and the decoder of stored replies.

The cache, run directories and the optimizers' de-duplication all use `get_request_key`, so they agree on which requests
are equal. Replay uses `get_replay_key`, because a trace names only the public endpoint and may have been reformatted.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Protocol
from zlib import crc32

from pydantic_core import from_json

from declaim.core.messages import Prefix, Reply, Request
from declaim.core.usage import Usage
from declaim.runtime.calls import Call
from declaim.tracing.snapshot import encode_json_line, snapshot_fields, snapshot_value

if TYPE_CHECKING:
    from _hashlib import HASH

PER_CALL_KEYWORDS = frozenset({"lm", "config", "demos"})  # the arguments of a predictor's call that are not inputs
_SORTED_KEYS_ENCODER = json.JSONEncoder(sort_keys=True)


class RequestTarget(Protocol):
    """The owner of an LM call."""

    @property
    def request_scope(self) -> str:
        """The result of `build_request_scope` for its provider."""


def build_request_scope(provider_fields: Sequence[object], headers: Mapping[str, str]) -> str:
    """Return a string that differs between providers that may reply differently, and contains no credentials.

    Args:
        provider_fields: The endpoint's identity, the provider's class name and the provider's own identity.
        headers: The LM's `extra_headers`, which can select a route. They are hashed, as they may hold a token.
    """
    if not headers:
        return repr([*provider_fields])
    return repr([*provider_fields, hash_text(repr(sorted(headers.items())))])


def build_version_1_cache_scope(provider_fields: Sequence[object], headers: Mapping[str, str]) -> str | None:
    """Return the scope of the cache entries that declaim 0.1.0 wrote, or None if it equals the request scope."""
    if not headers:
        return None
    return repr([*provider_fields, *sorted(headers.items())])


def get_request_key(lm: RequestTarget, request: Request) -> str:
    """Return the hash of `request` and of the provider behind `lm`. Raise `ValueError` if it has no JSON form."""
    return request.digest(lm.request_scope)


def hash_text(text: str) -> str:
    """Return 128 bits of the SHA-256 of `text`, in hexadecimal."""
    return sha256(text.encode()).hexdigest()[:32]


def get_tool_key(name: str, arguments: object) -> tuple[str, str]:
    """Return the key of a tool call, which is independent of the order of its arguments."""
    return name, _encode_sorted_json(snapshot_value(arguments))


def get_replay_key(endpoint: str, request: Request) -> bytes:
    """Return a hash of `endpoint` and `request` that is independent of key order, which formatters change in a file."""
    digest = request.prefix.get_or_compute("replay", _hash_prefix).copy()
    digest.update(_encode_items([*request.messages, [endpoint, dict(request.options)]]))
    return digest.digest()


def _hash_prefix(prefix: Prefix) -> HASH:
    return sha256(_encode_items([[prefix.schema, prefix.tools], *prefix.messages]))


def _encode_items(values: list[object]) -> bytes:
    """Encode each value with a trailing separator, so that a chat's bytes do not depend on where its prefix ends."""
    return (_encode_sorted_json(values)[1:-1] + _SORTED_KEYS_ENCODER.item_separator).encode()


def _encode_sorted_json(value: object) -> str:
    return _SORTED_KEYS_ENCODER.encode(from_json(encode_json_line(value)))


def snapshot_call_inputs(call: Call) -> dict[str, Any]:
    """Copy a module call's inputs, excluding a predictor's per-call settings, which may contain an API key."""
    inputs = call.get_named_inputs() if call.args else call.inputs
    if not PER_CALL_KEYWORDS.isdisjoint(inputs) and getattr(call.owner, "is_predictor", False):
        excluded_names = PER_CALL_KEYWORDS.difference(call.owner.input_names())
        inputs = {name: value for name, value in inputs.items() if name not in excluded_names}
    return snapshot_fields(inputs)


def compute_lineage(parent_lineage: int, inputs: Mapping[str, object]) -> int:
    """Return a checksum of a module's `inputs` and of the inputs of its enclosing modules.

    Two rows can send the same request and receive different replies, on which their next requests depend. The lineage
    assigns each row its own reply in any execution order. It only selects among replies to equal requests, so a
    collision is harmless.
    """
    return crc32(encode_json_line(inputs), parent_lineage)


def decode_reply(fields: Mapping[str, Any]) -> Reply:
    """Build a `Reply` from the JSON form of its `fields`."""
    others = [decode_reply(choice) for choice in fields["others"]]
    return Reply(
        fields["text"],
        Usage(**fields["usage"]),
        fields["finish_reason"],
        fields["thinking"],
        fields["tool_calls"] or (),
        fields["native"],
        fields["constrained"],
        others or (),
        fields["model"],
        fields["cached"],
        fields.get("logprobs") or (),
    )


def as_cached_reply(reply: Reply) -> Reply:
    """Return a copy of a stored `reply` that is marked as cached and has no usage."""
    return replace(reply, usage=Usage(), cached=True)
