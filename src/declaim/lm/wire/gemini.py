"""Gemini's generateContent API."""

from collections.abc import Sequence
from typing import override
from urllib.parse import quote

from pydantic_core import to_json

from declaim.core.errors import LMInvalidRequestError, LMRefusalError, LMServerError
from declaim.core.messages import JsonObject, MediaPart, Message, Prefix, Reply, TextPart, ToolCall, get_message_text
from declaim.core.usage import Usage
from declaim.lm.continuation import PartialReply
from declaim.lm.logprobs import decode_logprobs
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.codec import (
    EMPTY_TURN_PLACEHOLDER,
    GENERATED_ID_PREFIX,
    Codec,
    StreamAccumulator,
    WireObject,
    combine_choices,
    deep_merge,
    generate_tool_call_id,
    get_dialect_schema,
    get_forced_tool_name,
    get_thinking_budget,
    parse_tool_arguments,
    split_system_messages,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.tool_schemas import rewrite_tools

# Maps an option name to its key in `generationConfig`.
_GENERATION_CONFIG_KEYS = {
    "temperature": "temperature",
    "max_tokens": "maxOutputTokens",
    "max_completion_tokens": "maxOutputTokens",
    "top_p": "topP",
    "top_k": "topK",
    "stop": "stopSequences",
    "seed": "seed",
    "n": "candidateCount",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
    "logprobs": "responseLogprobs",
    "top_logprobs": "logprobs",
    "thinking_config": "thinkingConfig",
    "media_resolution": "mediaResolution",
}
_FUNCTION_CALLING_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
# Base64 of "skip_thought_signature_validator", for function calls that Gemini did not generate.
_PLACEHOLDER_THOUGHT_SIGNATURE = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="


class GeminiCodec(Codec):
    """The codec for `generateContent` and `streamGenerateContent`."""

    api_name = "The Gemini API"
    turns_key = "contents"
    supported_media = frozenset({"image", "audio", "file"})
    sampling_options = frozenset({"temperature", "seed", "n"})
    renamed_options = {"generation_config": "generationConfig", "safety_settings": "safetySettings"}
    unsupported_options = frozenset({"logit_bias", "parallel_tool_calls", "response_format"})

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        return {"x-goog-api-key": api_key} if api_key else {}

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/models/{quote(self.target.model.removeprefix('models/'), safe='')}:{method}"

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        system_messages, other_messages = split_system_messages(prefix.messages)
        fields: JsonObject = {}
        system_parts = [{"text": text} for text in map(self._require_text, system_messages) if text]
        if system_parts:
            fields["systemInstruction"] = {"parts": system_parts}
        if prefix.tools:
            declarations = [
                {"name": tool["name"], "description": tool["description"], "parametersJsonSchema": tool["parameters"]}
                for tool in rewrite_tools(prefix.tools, schema_dialects.GEMINI)
            ]
            fields["tools"] = [{"functionDeclarations": declarations}]
        if tool_choice := options.pop("tool_choice", None):
            fields["toolConfig"] = {"functionCallingConfig": _encode_tool_choice(tool_choice)}
        config = {key: options.pop(name) for name, key in _GENERATION_CONFIG_KEYS.items() if name in options}
        if effort := options.pop("reasoning_effort", None):
            config = deep_merge({"thinkingConfig": self._build_thinking_config(effort)}, config)
        if config:
            fields["generationConfig"] = config
        return self.encode_turns(other_messages), fields

    def _build_thinking_config(self, effort: str) -> JsonObject:
        lowest_effort = self.target.traits.lowest_effort
        if effort == "none" or (effort == "minimal" and lowest_effort == "low"):
            effort = lowest_effort
        if effort == "none":
            return {"thinkingBudget": 0}
        if self.target.traits.thinking_budgets:
            return {"thinkingBudget": get_thinking_budget(effort), "includeThoughts": True}
        return {"thinkingLevel": str(effort).upper(), "includeThoughts": True}

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = get_dialect_schema(schema_dialects.GEMINI, prefix)
        if schema is None:
            return None
        return {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": schema}}

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        turns: list[WireObject] = []
        tool_results: list[JsonObject] = []  # consecutive tool results share one user turn
        calls: Sequence[ToolCall] = ()
        for message in messages:
            role = message["role"]
            content = message["content"]
            if role == "tool":
                if not tool_results:
                    turns.append({"role": "user", "parts": tool_results})
                tool_results.append(self._encode_tool_result(message, calls))
                continue
            if tool_results:
                tool_results = []
            if role == "assistant":
                calls = message.get("tool_calls", ())
                parts = self._get_native_turn(message) or _encode_model_parts(get_message_text(message), calls)
                turns.append({"role": "model", "parts": parts})
            elif isinstance(content, str):
                turns.append({"role": "user", "parts": [{"text": content or EMPTY_TURN_PLACEHOLDER}]})
            else:
                parts = [_encode_part(part) for part in content if part["type"] != "text" or part["text"]]
                turns.append({"role": "user", "parts": parts or [{"text": EMPTY_TURN_PLACEHOLDER}]})
        return turns

    def _encode_tool_result(self, message: Message, calls: Sequence[ToolCall]) -> JsonObject:
        call_id = message["tool_call_id"]
        name = next((call["name"] for call in calls if call["id"] == call_id), message.get("name", ""))
        response_key = "error" if message.get("is_error") else "output"
        result = {"name": name, "response": {response_key: self._require_text(message)}}
        return {"functionResponse": _add_provider_call_id(result, call_id)}

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        usage = _decode_usage(body.get("usageMetadata"))
        if body.get("error"):
            raise map_error_payload(body["error"])
        candidates = body.get("candidates")
        if not candidates:
            if block_reason := _get_block_reason(body):
                raise LMRefusalError(f"The provider blocked the prompt ({block_reason}).", usage=usage)
            raise LMServerError("The response contains no candidates.", usage=usage)
        return combine_choices([self._decode_candidate(candidate, body, usage) for candidate in candidates])

    def _decode_candidate(self, candidate: JsonObject, body: JsonObject, usage: Usage) -> Reply:
        finish_reason = candidate.get("finishReason")
        details = candidate.get("finishMessage", "")
        if finish_reason == "MISSING_THOUGHT_SIGNATURE":
            raise LMInvalidRequestError(f"The request failed with {finish_reason}. {details}".strip(), usage=usage)
        is_truncated = check_finish_reason(finish_reason or "FINISH_REASON_UNSPECIFIED", usage, details)
        parts = (candidate.get("content") or {}).get("parts") or []
        text = ""
        thinking = ""
        has_signature = False
        calls: list[ToolCall] = []
        for part in parts:
            has_signature = has_signature or "thoughtSignature" in part
            if call := part.get("functionCall"):
                call_id = call.get("id") or generate_tool_call_id(body.get("responseId"), len(calls))
                arguments = to_json(call.get("args") or {}).decode()
                calls.append({"id": call_id, "name": call["name"], "arguments": arguments})
            elif part.get("thought"):
                thinking += part.get("text", "")
            else:
                text += part.get("text", "")
        reply = Reply(text, usage, "tool_calls" if calls else "stop", thinking, calls or ())
        if logprobs_result := candidate.get("logprobsResult"):
            reply.logprobs = decode_logprobs(_convert_logprobs(logprobs_result))
        if finish_reason == "CONTINUATION" and candidate.get("continuationToken") and len(body["candidates"]) == 1:
            return PartialReply(
                text,
                usage,
                "length",
                thinking,
                calls,
                native={"origin": self.target.origin, "turn": parts},
                logprobs=reply.logprobs,
                continuation_options={"continuationToken": candidate["continuationToken"]},
            )
        if is_truncated:
            reply.finish_reason = "length"
        elif has_signature or calls:
            reply.native = {"origin": self.target.origin, "turn": parts}
        return reply

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _GeminiStreamAccumulator()


def _encode_tool_choice(tool_choice: object) -> JsonObject:
    if tool_name := get_forced_tool_name(tool_choice):
        return {"mode": "ANY", "allowedFunctionNames": [tool_name]}
    return {"mode": _FUNCTION_CALLING_MODES.get(str(tool_choice), tool_choice)}


def _encode_part(part: TextPart | MediaPart) -> JsonObject:
    if part["type"] == "text":
        return {"text": part["text"]}
    if "url" in part:
        return {"fileData": {"mimeType": part["mime_type"], "fileUri": part["url"]}}
    return {"inlineData": {"mimeType": part["mime_type"], "data": part["data"]}}


def _encode_model_parts(text: str, calls: Sequence[ToolCall]) -> list[JsonObject]:
    if not calls:
        return [{"text": text or EMPTY_TURN_PLACEHOLDER}]
    parts: list[JsonObject] = []
    for call in calls:
        function_call = {"name": call["name"], "args": parse_tool_arguments(call)}
        parts.append({"functionCall": _add_provider_call_id(function_call, call["id"])})
    parts[0]["thoughtSignature"] = _PLACEHOLDER_THOUGHT_SIGNATURE
    return [{"text": text}, *parts] if text else parts


def _add_provider_call_id(fields: JsonObject, call_id: str) -> JsonObject:
    if not call_id.startswith(GENERATED_ID_PREFIX):
        fields["id"] = call_id
    return fields


def _convert_logprobs(logprobs_result: JsonObject) -> list[JsonObject]:
    """Convert a `logprobsResult` to entries in OpenAI's format."""
    entries = [_convert_token(token) for token in logprobs_result.get("chosenCandidates") or ()]
    for entry, position in zip(entries, logprobs_result.get("topCandidates") or (), strict=False):
        entry["top_logprobs"] = [_convert_token(token) for token in position.get("candidates") or ()]
    return entries


def _convert_token(token: JsonObject) -> JsonObject:
    return {"token": token.get("token", ""), "logprob": token.get("logProbability", 0.0)}  # zero values are omitted


def _get_block_reason(body: JsonObject) -> str | None:
    return (body.get("promptFeedback") or {}).get("blockReason")


def _decode_usage(usage: JsonObject | None) -> Usage:
    if not usage:
        return Usage(requests=1)
    thinking_tokens = int(usage.get("thoughtsTokenCount") or 0)
    return Usage(
        int(usage.get("promptTokenCount") or 0) + int(usage.get("toolUsePromptTokenCount") or 0),
        int(usage.get("candidatesTokenCount") or 0) + thinking_tokens,
        int(usage.get("cachedContentTokenCount") or 0),
        0,
        thinking_tokens,
        1,
    )


class _GeminiStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._body: JsonObject = {}
        self._candidates: dict[int, JsonObject] = {}
        self._part_groups: dict[int, list[list[JsonObject]]] = {}  # per candidate; each group is merged into one part

    @override
    def add_event(self, event: JsonObject) -> None:
        if event.get("error"):
            raise map_error_payload(event["error"])
        self._body |= event
        for candidate in event.get("candidates") or ():
            index = candidate.get("index", 0)
            self._candidates.setdefault(index, {}).update(candidate)
            groups = self._part_groups.setdefault(index, [])
            for part in (candidate.get("content") or {}).get("parts") or ():
                if index == 0:
                    self.emit_delta("thinking" if part.get("thought") else "text", part.get("text"))
                # A part with a thought signature is never merged with another part.
                is_text_only = "text" in part and part.keys() <= {"text", "thought"}
                if is_text_only and groups and {**groups[-1][0], "text": part["text"]} == part:
                    groups[-1].append(part)
                elif part.get("text") or not is_text_only:
                    groups.append([part])

    @override
    def build_body(self) -> JsonObject | None:
        all_finished = self._candidates and all(value.get("finishReason") for value in self._candidates.values())
        if not (_get_block_reason(self._body) or all_finished):
            return None
        candidates = []
        for index in sorted(self._candidates):
            parts = [_merge_text_parts(group) for group in self._part_groups[index]]
            candidates.append({**self._candidates[index], "content": {"parts": parts}})
        return {**self._body, "candidates": candidates}

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._body["usageMetadata"]) if "usageMetadata" in self._body else None


def _merge_text_parts(parts: list[JsonObject]) -> JsonObject:
    if len(parts) == 1:
        return parts[0]
    return {**parts[0], "text": "".join(part["text"] for part in parts)}
