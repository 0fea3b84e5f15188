"""Anthropic's Messages API."""

import re
from base64 import b64decode
from collections.abc import Sequence
from typing import override

from pydantic_core import from_json

from declaim.core.errors import LMRefusalError, LMUnsupportedFeatureError
from declaim.core.messages import (
    JsonObject,
    MediaPart,
    Message,
    Prefix,
    Reply,
    Request,
    TextPart,
    ToolCall,
    get_message_text,
)
from declaim.core.usage import Usage
from declaim.lm.itemized_usage import ItemizedUsage, UsageItem
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.codec import (
    EMPTY_TURN_PLACEHOLDER,
    Codec,
    CodecTarget,
    StreamAccumulator,
    WireObject,
    get_dialect_schema,
    get_forced_tool_name,
    get_thinking_budget,
    parse_tool_arguments,
    serialize_tool_arguments,
    split_system_messages,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.models import Traits
from declaim.lm.wire.tool_schemas import rewrite_tools

_MAX_NON_STREAMING_TOKENS = 21_000  # Anthropic requires streaming above this, since the call may exceed ten minutes
_MAX_STALE_THINKING_HASHES = 10_000
_IMAGE_MIME_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")


class AnthropicCodec(Codec):
    """The codec for `POST /messages`.

    Args:
        target: The model to encode requests for.
    """

    api_name = "The Anthropic API"
    supported_media = frozenset({"image", "file"})
    sampling_options = frozenset({"temperature"})
    renamed_options = {"stop": "stop_sequences", "max_completion_tokens": "max_tokens"}
    unsupported_options = frozenset(
        {"seed", "n", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "response_format"}
    )

    def __init__(self, target: CodecTarget) -> None:
        super().__init__(target)
        self._stale_thinking_hashes: set[int] = set()  # blocks whose preceding conversation has been edited

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01"}  # the newer version rejects sampling options on every model
        if api_key:
            headers["x-api-key"] = api_key
        return headers

    @override
    def requires_streaming(self, options: JsonObject) -> bool:
        max_tokens = options.get("max_tokens")
        return isinstance(max_tokens, int) and max_tokens > _MAX_NON_STREAMING_TOKENS

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        return "/messages"

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        system_messages, other_messages = split_system_messages(prefix.messages)
        system = [{"type": "text", "text": text} for text in map(self._require_text, system_messages) if text.strip()]
        turns = self.encode_turns(other_messages)
        tools: list[JsonObject] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in rewrite_tools(prefix.tools, schema_dialects.ANTHROPIC)
        ]
        fields: JsonObject = {"model": self.target.model, "max_tokens": self.target.traits.max_tokens}
        default_cache_control = {"type": "ephemeral"} if self.target.traits.cache_marks else None
        if cache_control := options.pop("cache_control", default_cache_control):
            blocks: list[JsonObject] = system or tools
            if turns:
                blocks = _copy_as_blocks(turns[-1]["content"])
                turns[-1] = {**turns[-1], "content": blocks}
            if blocks and blocks[-1].get("type") not in _THINKING_BLOCK_TYPES:
                blocks[-1] = {**blocks[-1], "cache_control": cache_control}
            # A top-level `cache_control` applies to the last block without modifying any turn. A single-turn request
            # omits it: cache writes cost extra, and no later request would read that entry.
            if is_multi_turn or tools:
                fields["cache_control"] = cache_control
        if system:
            fields["system"] = system
        if tools:
            fields["tools"] = tools
        if stream:
            fields["stream"] = True
        return turns, fields | self._translate_options(options) | encode_thinking(self.target.traits, prefix, options)

    def _translate_options(self, options: JsonObject) -> JsonObject:
        fields: JsonObject = {}
        tool_choice = options.pop("tool_choice", None)
        allow_parallel_calls = options.pop("parallel_tool_calls", True)
        if tool_name := get_forced_tool_name(tool_choice):
            tool_choice = {"type": "tool", "name": tool_name}
        elif isinstance(tool_choice, str):
            tool_choice = {"type": "any" if tool_choice == "required" else tool_choice}
        if not allow_parallel_calls and tool_choice != {"type": "none"}:
            tool_choice = {**(tool_choice or {"type": "auto"}), "disable_parallel_tool_use": True}
        if tool_choice:
            fields["tool_choice"] = tool_choice
        if "user" in options:
            fields["metadata"] = {"user_id": options.pop("user")}
        return fields

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = get_dialect_schema(schema_dialects.ANTHROPIC, prefix)
        if schema is None:
            return None
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        turns: list[WireObject] = []
        tool_results: list[JsonObject] = []  # consecutive tool results share one user turn
        for message in messages:
            role = message["role"]
            if role == "tool":
                if not tool_results:
                    turns.append({"role": "user", "content": tool_results})
                tool_results.append(self._encode_tool_result(message))
                continue
            if tool_results:
                tool_results = []
            if role == "assistant":
                content = self._get_native_blocks(message) or _encode_assistant_content(message)
                turns.append({"role": role, "content": content})
            else:
                turns.append({"role": "user", "content": self._encode_content(message["content"])})
        return turns

    def _encode_content(self, content: str | list[TextPart | MediaPart]) -> str | list[WireObject]:
        if isinstance(content, str):
            return content if content and not content.isspace() else EMPTY_TURN_PLACEHOLDER
        blocks: list[WireObject] = []
        for part in content:
            if part["type"] != "text":
                blocks.append(self._encode_media(part))
            elif part["text"].strip():
                blocks.append(part)
        return blocks or EMPTY_TURN_PLACEHOLDER

    def _encode_tool_result(self, message: Message) -> JsonObject:
        result: JsonObject = {
            "type": "tool_result",
            "tool_use_id": _sanitize_call_id(message["tool_call_id"]),
            "content": self._encode_content(message["content"]),
        }
        if message.get("is_error"):
            result["is_error"] = True
        return result

    def _encode_media(self, part: MediaPart) -> JsonObject:
        if part["type"] == "audio":
            raise self._make_media_error(part, "Use a model with audio input, such as Gemini, or pass a transcript.")
        is_image = part["type"] == "image"
        block_type = "image" if is_image else "document"
        mime_type = part["mime_type"]
        if "url" in part and (is_image or mime_type in ("application/pdf", "application/octet-stream")):
            return {"type": block_type, "source": {"type": "url", "url": part["url"]}}
        binary_mime_types = _IMAGE_MIME_TYPES if is_image else ("application/pdf",)
        if "data" in part and mime_type in binary_mime_types:
            return {"type": block_type, "source": {"type": "base64", "media_type": mime_type, "data": part["data"]}}
        if is_image:
            raise self._make_media_error(part, "Convert it to PNG, JPEG, GIF or WebP.")
        if "data" not in part or not re.match(r"text/|application/(.*\+)?(json|xml|yaml)$", mime_type):
            raise self._make_media_error(part, "Pass a PDF, or the bytes of a text file.")
        try:
            text = b64decode(part["data"]).decode("utf-8-sig")
        except ValueError:
            raise self._make_media_error(part, "The file is not valid UTF-8. Convert it to UTF-8.") from None
        return {"type": block_type, "source": {"type": "text", "media_type": "text/plain", "data": text}}

    def _get_native_blocks(self, message: Message) -> list[JsonObject] | None:
        blocks: list[JsonObject] | None = self._get_native_turn(message)
        if blocks and self._stale_thinking_hashes:
            return [block for block in blocks if _hash_thinking_block(block) not in self._stale_thinking_hashes]
        return blocks

    @override
    def adapt_after_rejection(self, error_message: str, request: Request) -> bool:
        # A thinking block's signature covers everything before it. After an edit there, the block must be omitted.
        if "bound to a different conversation" not in error_message:
            return False
        if len(self._stale_thinking_hashes) > _MAX_STALE_THINKING_HASHES:
            self._stale_thinking_hashes.clear()
        blocks = [block for message in request.messages for block in self._get_native_turn(message) or ()]
        hashes = {block_hash for block_hash in map(_hash_thinking_block, blocks) if block_hash is not None}
        self._stale_thinking_hashes |= hashes
        return bool(hashes)

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        usage = _decode_usage(body.get("usage"))
        stop_reason = body.get("stop_reason")
        if stop_reason != "end_turn":
            _raise_for_stop_reason(body, usage)
        is_truncated = check_finish_reason(stop_reason, usage)
        blocks = body["content"]
        text = ""
        thinking = ""
        calls: list[ToolCall] = []
        for block in blocks:
            block_type = block["type"]
            if block_type == "text":
                text += block["text"]
            elif block_type == "thinking":
                thinking += block.get("thinking") or ""
            elif block_type == "tool_use":
                arguments = serialize_tool_arguments(block["input"])
                calls.append({"id": block["id"], "name": block["name"], "arguments": arguments})
        reply = Reply(text, usage, "tool_calls" if calls else "stop", thinking, calls or ())
        if is_truncated:
            reply.finish_reason = "length"
        elif len(blocks) > 1 and all(isinstance(block.get("input", {}), dict) for block in blocks):
            non_empty_blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            reply.native = {"origin": self.target.origin, "turn": non_empty_blocks}
        return reply

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _AnthropicStreamAccumulator()


def _raise_for_stop_reason(body: JsonObject, usage: Usage) -> None:
    stop_reason = body.get("stop_reason")
    if body.get("error"):
        raise map_error_payload(body["error"])
    if stop_reason == "refusal":
        details = body.get("stop_details") or {}
        explanation = details.get("explanation") or details.get("category") or "no reason given"
        raise LMRefusalError(f"The model refused: {explanation}", usage=usage)
    if stop_reason == "pause_turn":
        raise LMUnsupportedFeatureError(
            "A server-side tool paused the turn, and resuming is not supported.", usage=usage
        )


def encode_thinking(traits: Traits, prefix: Prefix, options: JsonObject) -> JsonObject:
    """Remove `reasoning_effort` from `options`, and return the body fields that configure Claude's thinking."""
    effort = options.pop("reasoning_effort", None)
    if effort == "none":
        effort = traits.lowest_effort
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if effort == "between_tools":
        return {"thinking": {"type": effort}}
    if effort and traits.thinking_budgets:
        return {"thinking": {"type": "enabled", "budget_tokens": get_thinking_budget(effort)}}
    fields: JsonObject = {}
    needs_summary = effort or (traits.native_reasoning and prefix.needs_thinking_summary)
    if needs_summary and options.get("thinking", {}).get("type", "adaptive") == "adaptive":
        fields["thinking"] = {"type": "adaptive", "display": "summarized"}  # current models omit it by default
    if effort:
        fields["output_config"] = {"effort": "low" if effort == "minimal" else effort}
    return fields


def _copy_as_blocks(content: str | list[JsonObject]) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _encode_assistant_content(message: Message) -> str | list[JsonObject]:
    text = get_message_text(message)
    if "tool_calls" not in message:
        return text if text.strip() else EMPTY_TURN_PLACEHOLDER
    blocks: list[JsonObject] = [{"type": "text", "text": text}] if text.strip() else []
    for call in message["tool_calls"]:
        call_id = _sanitize_call_id(call["id"])
        blocks.append({"type": "tool_use", "id": call_id, "name": call["name"], "input": parse_tool_arguments(call)})
    return blocks or EMPTY_TURN_PLACEHOLDER


def _sanitize_call_id(call_id: str) -> str:
    """Replace the characters that Anthropic rejects in another provider's tool call ID."""
    if call_id.isascii() and call_id.isidentifier():
        return call_id
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


def _hash_thinking_block(block: JsonObject) -> int | None:
    if block["type"] not in _THINKING_BLOCK_TYPES:
        return None
    return hash(block.get("signature") or block.get("data"))


def _decode_usage(usage: JsonObject | None) -> Usage:
    if not usage:
        return Usage(requests=1)
    iterations = usage.get("iterations")
    speed = usage.get("speed")
    if not (iterations or speed or _get_long_cache_write_tokens(usage)):
        return _decode_token_counts(usage)
    # The top-level counts omit the iterations of compaction, advisors and fallbacks.
    price_context = {"speed": speed} if speed else {}
    items = [
        UsageItem(
            _decode_token_counts(counts), counts.get("model"), price_context, _get_long_cache_write_tokens(counts)
        )
        for counts in iterations or [usage]
    ]
    itemized_usage = ItemizedUsage(items)
    itemized_usage.reasoning_tokens = itemized_usage.reasoning_tokens or _decode_token_counts(usage).reasoning_tokens
    return itemized_usage


def _get_long_cache_write_tokens(usage: JsonObject) -> int:
    return int((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0)


def _decode_token_counts(usage: JsonObject) -> Usage:
    cache_read_tokens = int(usage.get("cache_read_input_tokens") or 0)
    cache_write_tokens = int(usage.get("cache_creation_input_tokens") or 0)
    output_details = usage.get("output_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0) + cache_read_tokens + cache_write_tokens,
        int(usage.get("output_tokens") or 0),
        cache_read_tokens,
        cache_write_tokens,
        int(output_details.get("thinking_tokens") or 0),
        1,
    )


class _AnthropicStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._message: JsonObject = {}
        self._usage: JsonObject = {}
        self._blocks: dict[int, JsonObject] = {}
        self._fragments: dict[tuple[int, str], list[str]] = {}  # keyed by block index and field name

    @override
    def add_event(self, event: JsonObject) -> None:
        event_type = event.get("type")
        if event_type == "content_block_delta":
            self._add_delta(event["index"], event["delta"])
        elif event_type == "content_block_start":
            block = event["content_block"]
            self._blocks[event["index"]] = block
            if block["type"] in ("text", "thinking"):
                self.emit_delta(block["type"], block.get(block["type"]))
        elif event_type == "message_start":
            self._usage |= event["message"].get("usage") or {}
        elif event_type == "message_delta":
            self._message |= event["delta"]
            self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count}
        elif event_type == "message_stop":
            self.is_finished = True
        elif event_type == "error" or event.get("error"):
            raise map_error_payload(event)

    def _add_delta(self, index: int, delta: JsonObject) -> None:
        for field in ("text", "thinking", "partial_json", "signature"):
            if field in delta:
                self._fragments.setdefault((index, field), []).append(delta[field])
                if field == "text" or field == "thinking":
                    self.emit_delta(field, delta[field])
                return
        if "citation" in delta:
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    @override
    def build_body(self) -> JsonObject | None:
        if not (self.is_finished and self._message.get("stop_reason")):
            return None
        for (index, field), fragments in self._fragments.items():
            block = self._blocks[index]
            text = "".join(fragments)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                try:
                    block["input"] = from_json(text)
                except ValueError:  # kept as a string, so that the tool's validator reports the error
                    block["input"] = text
        return {**self._message, "content": list(self._blocks.values()), "usage": self._usage}

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._usage) if self._usage else None
