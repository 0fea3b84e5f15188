"""Amazon Bedrock's Converse API: options, the fixed prefix and responses."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import cast, override
from urllib.parse import quote

from pydantic_core import from_json, to_json

from declaim.core.errors import (
    LMUnsupportedFeatureError,
)
from declaim.core.messages import JsonObject, Message, Prefix, Reply, Request, ToolCall, ToolSpec
from declaim.core.usage import Usage
from declaim.lm.itemized_usage import ItemizedUsage, UsageItem
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.anthropic import encode_thinking
from declaim.lm.wire.bedrock_turns import ConverseTurnEncoder, add_cache_point, convert_tool_turns_to_text
from declaim.lm.wire.codec import (
    Codec,
    RequestTemplate,
    StreamAccumulator,
    WireObject,
    deep_merge,
    get_dialect_schema,
    get_forced_tool_name,
    serialize_tool_arguments,
    split_system_messages,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.tool_schemas import rewrite_tools

# Maps an option name to its key in `inferenceConfig`.
_INFERENCE_CONFIG_KEYS = {
    "max_tokens": "maxTokens",
    "max_completion_tokens": "maxTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "stop": "stopSequences",
}
# Any other unknown option is specific to the model, and goes into `additionalModelRequestFields`.
_TOP_LEVEL_OPTIONS = frozenset(
    {"additionalModelRequestFields", "guardrailConfig", "outputConfig", "performanceConfig", "requestMetadata"}
)
_STATUS_BY_STREAM_EXCEPTION = {"validationException": 400, "throttlingException": 429}


class BedrockCodec(Codec):
    """The codec for `converse` and `converse-stream`."""

    api_name = "The Bedrock Converse API"
    supported_media = frozenset({"image", "audio", "file"})
    sampling_options = frozenset({"temperature"})
    unsupported_options = frozenset(
        {"seed", "n", "logit_bias", "logprobs", "response_format", "parallel_tool_calls", "tools"}
    )

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        options.pop("aws_region_name", None)  # read by `BedrockAuthorizer`
        model = quote(self.target.model.removeprefix("converse/"), safe=":")
        return f"/model/{model}/{'converse-stream' if stream else 'converse'}"

    @override
    def encode_request(self, request: Request, *, constrain: bool) -> tuple[RequestTemplate, bytes]:
        if len(request.messages) > 1 or request.prefix.tools:
            request = self._prepare_conversation(request)
        return super().encode_request(request, constrain=constrain)

    def _prepare_conversation(self, request: Request) -> Request:
        """Adapt the turns of a request that a later request may extend to its options."""
        messages = list(request.messages)
        if not _get_callable_tools(request.prefix, request.options.get("tool_choice")):
            messages = convert_tool_turns_to_text(messages)
        cache_point = self._build_cache_point(request.options.get("cache_control"))
        if cache_point and messages:
            messages[-1] = cast(Message, {**messages[-1], "cache_point": cache_point})
        return Request(request.prefix, messages, request.options, request.on_delta)

    def _build_cache_point(self, cache_control: object) -> JsonObject | None:
        if not (self.target.traits.cache_marks if cache_control is None else cache_control):
            return None
        if isinstance(cache_control, dict) and "ttl" in cache_control:
            return {"cachePoint": {"type": "default", "ttl": cache_control["ttl"]}}
        return {"cachePoint": {"type": "default"}}

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        system_messages, other_messages = split_system_messages(prefix.messages)
        system: list[WireObject] = [{"text": text} for text in map(self._require_text, system_messages) if text.strip()]
        tool_choice = options.pop("tool_choice", None)
        tools = _get_callable_tools(prefix, tool_choice)
        if not tools:
            other_messages = convert_tool_turns_to_text(other_messages)
        turns = self._create_turn_encoder("Example document").encode_turns(other_messages)
        if cache_point := self._build_cache_point(options.pop("cache_control", None)):
            add_cache_point(turns[-1]["content"] if turns else system, cache_point)
        fields: JsonObject = {}
        if system:
            fields["system"] = system
        if tools:
            specifications = [_encode_tool(tool) for tool in rewrite_tools(tools, schema_dialects.ANTHROPIC)]
            fields["toolConfig"] = {"tools": specifications, **_encode_tool_choice(tool_choice)}
        return turns, fields | self._translate_options(prefix, options)

    def _translate_options(self, prefix: Prefix, options: JsonObject) -> JsonObject:
        is_claude = "claude" in self.target.model
        fields: JsonObject = {}
        config = {"maxTokens": self.target.traits.max_tokens} if is_claude else {}  # Bedrock's default is 4,096
        config |= {key: options.pop(name) for name, key in _INFERENCE_CONFIG_KEYS.items() if name in options}
        if config:
            fields["inferenceConfig"] = config
        if "service_tier" in options:
            fields["serviceTier"] = {"type": options.pop("service_tier")}
        if is_claude:
            thinking_fields = encode_thinking(self.target.traits, prefix, options)
            if "output_config" in thinking_fields:
                fields["outputConfig"] = thinking_fields.pop("output_config")
            options |= deep_merge(thinking_fields, options)
        model_fields = {name: options.pop(name) for name in list(options) if name not in _TOP_LEVEL_OPTIONS}
        if model_fields:
            fields["additionalModelRequestFields"] = model_fields
        return fields

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = get_dialect_schema(schema_dialects.ANTHROPIC, prefix)  # Bedrock documents the same subset
        if schema is None:
            return None
        structure = {"jsonSchema": {"name": "reply", "schema": to_json(schema).decode()}}
        return {"outputConfig": {"textFormat": {"type": "json_schema", "structure": structure}}}

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        if len(messages) == 1:
            message = messages[0]
            text = message["content"]
            if len(message) == 2 and message["role"] == "user" and isinstance(text, str) and text.strip():
                return [{"role": "user", "content": [{"text": text}]}]  # the usual request of a predictor
        return self._create_turn_encoder("Document").encode_turns(messages)

    def _create_turn_encoder(self, document_label: str) -> ConverseTurnEncoder:
        return ConverseTurnEncoder(document_label, self._get_native_turn, self._make_media_error)

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        usage = _decode_usage(body.get("usage"))
        is_truncated = check_finish_reason(body["stopReason"], usage)
        blocks = body["output"]["message"]["content"]
        text = ""
        thinking = ""
        has_reasoning = False
        calls: list[ToolCall] = []
        for block in blocks:
            if "text" in block:
                text += block["text"]
            elif "reasoningContent" in block:
                has_reasoning = True
                thinking += block["reasoningContent"].get("reasoningText", {}).get("text", "")
            elif "toolUse" in block and block["toolUse"].get("type") != "server_tool_use":
                call = block["toolUse"]
                arguments = serialize_tool_arguments(call["input"])
                calls.append({"id": call["toolUseId"], "name": call["name"], "arguments": arguments})
            elif "citationsContent" in block:
                text += "".join(part["text"] for part in block["citationsContent"]["content"])
        reply = Reply(text, usage, "tool_calls" if calls else "stop", thinking, calls or ())
        if is_truncated:
            reply.finish_reason = "length"
        elif has_reasoning and all(isinstance(block.get("toolUse", {}).get("input", {}), dict) for block in blocks):
            non_empty_blocks = [block for block in blocks if "text" not in block or block["text"].strip()]
            reply.native = {"origin": self.target.origin, "turn": non_empty_blocks}
        return reply

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _ConverseStreamAccumulator()


def _get_callable_tools(prefix: Prefix, tool_choice: object) -> Sequence[ToolSpec]:
    """Return the tools to send. Converse has no `toolChoice` that forbids calls, so "none" omits them."""
    return () if tool_choice == "none" else prefix.tools


def _encode_tool(tool: ToolSpec) -> JsonObject:
    specification: JsonObject = {"name": tool["name"], "inputSchema": {"json": tool["parameters"]}}
    if tool["description"]:
        specification["description"] = tool["description"]
    return {"toolSpec": specification}


def _encode_tool_choice(tool_choice: object) -> JsonObject:
    if tool_name := get_forced_tool_name(tool_choice):
        return {"toolChoice": {"tool": {"name": tool_name}}}
    if tool_choice == "required":
        return {"toolChoice": {"any": {}}}
    if tool_choice in (None, "auto"):
        return {}
    raise LMUnsupportedFeatureError(
        f"tool_choice must be 'auto', 'none', 'required' or a named function, got {tool_choice!r}."
    )


def _decode_usage(usage: JsonObject | None) -> Usage:
    if not usage:
        return Usage(requests=1)
    cache_read_tokens = int(usage.get("cacheReadInputTokens") or 0)
    cache_write_tokens = int(usage.get("cacheWriteInputTokens") or 0)
    prompt_tokens = int(usage["inputTokens"]) + cache_read_tokens + cache_write_tokens
    counts = Usage(prompt_tokens, int(usage["outputTokens"]), cache_read_tokens, cache_write_tokens, 0, 1)
    for detail in usage.get("cacheDetails") or ():
        if detail["ttl"] == "1h":
            return ItemizedUsage([UsageItem(counts, None, {}, int(detail["inputTokens"]))])
    return counts


class _ConverseStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._body: JsonObject = {}
        self._tool_calls: dict[int, JsonObject] = {}
        self._fragments: dict[int, dict[str, list[str]]] = {}  # by block index, then by field name

    @override
    def add_event(self, event: JsonObject) -> None:
        [(event_type, payload)] = event.items()
        if event_type == "contentBlockDelta":
            self._add_delta(self._fragments.setdefault(payload["contentBlockIndex"], {}), payload["delta"])
        elif event_type == "contentBlockStart" and "toolUse" in payload["start"]:
            self._tool_calls[payload["contentBlockIndex"]] = payload["start"]["toolUse"]
            self._fragments.setdefault(payload["contentBlockIndex"], {})
        elif event_type in ("messageStop", "metadata"):
            self._body |= payload
            self.is_finished = "stopReason" in self._body and "usage" in self._body
        elif event_type == "error" or event_type.endswith("Exception"):
            error = map_error_payload(payload, _STATUS_BY_STREAM_EXCEPTION.get(event_type, 500))
            error.add_note(f"The stream ended with {event_type}.")
            raise error

    def _add_delta(self, fragments: dict[str, list[str]], delta: JsonObject) -> None:
        if "text" in delta:
            fragments.setdefault("text", []).append(delta["text"])
            self.emit_delta("text", delta["text"])
        elif "toolUse" in delta:
            fragments.setdefault("input", []).append(delta["toolUse"]["input"])
        elif "reasoningContent" in delta:
            for field, fragment in delta["reasoningContent"].items():
                fragments.setdefault("reasoning" if field == "text" else field, []).append(fragment)
            self.emit_delta("thinking", delta["reasoningContent"].get("text"))

    @override
    def build_body(self) -> JsonObject | None:
        if not self.is_finished:
            return None
        blocks = [self._build_block(index, fragments) for index, fragments in sorted(self._fragments.items())]
        return {**self._body, "output": {"message": {"content": blocks}}}

    def _build_block(self, index: int, fragments: dict[str, list[str]]) -> JsonObject:
        if "redactedContent" in fragments:
            content = b"".join(map(b64decode, fragments["redactedContent"]))
            return {"reasoningContent": {"redactedContent": b64encode(content).decode()}}
        fields = {field: "".join(parts) for field, parts in fragments.items()}
        if index in self._tool_calls:
            try:
                arguments = from_json(fields.get("input") or "{}")
            except ValueError:  # kept as a string, so that the tool's validator reports the error
                arguments = fields["input"]
            return {"toolUse": {**self._tool_calls[index], "input": arguments}}
        if "reasoning" in fields or "signature" in fields:
            return {"reasoningContent": {"reasoningText": {"text": fields.pop("reasoning", ""), **fields}}}
        return {"text": fields.get("text", "")}

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._body["usage"]) if "usage" in self._body else None
