"""The Chat Completions API of OpenAI, Azure and compatible servers."""

import re
from collections.abc import Sequence
from typing import override
from urllib.parse import quote

from pydantic_core import from_json

from declaim.core.errors import LMRefusalError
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
from declaim.lm.itemized_usage import apply_service_tier
from declaim.lm.logprobs import decode_logprobs
from declaim.lm.wire.codec import (
    StreamAccumulator,
    WireObject,
    combine_choices,
    generate_tool_call_id,
    serialize_tool_arguments,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.openai_codec import CACHE_BREAKPOINT_REJECTED_PATTERN, OpenAICodec, get_filename, get_media_url

_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav", "vnd.wave": "wav", "x-flac": "flac", "mp4": "m4a"}
_ECHOED_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
# The lookahead excludes errors that only quote the request body.
_STREAM_OPTIONS_REJECTED_PATTERN = r"stream_options(?!\W+include_usage)"


class ChatCompletionsCodec(OpenAICodec):
    """The codec for `POST /chat/completions`."""

    api_name = "The Chat Completions API"
    supported_media = frozenset({"image", "audio", "file"})
    sampling_options = frozenset({"temperature", "seed", "n"})

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        if self.target.host != "azure":
            return "/chat/completions"
        return self._get_azure_path(options, "/chat/completions", f"/deployments/{quote(self.target.model, safe='')}")

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        host = self.target.host
        turns = self.encode_turns(prefix.messages)
        fields: JsonObject = {"model": self.target.model}
        # OpenAI's reasoning models reject `max_tokens`, even behind a gateway.
        if "max_tokens" in options and (host in ("openai", "azure") or "max_tokens" in self._rejected_fields):
            fields["max_completion_tokens"] = options.pop("max_tokens")
        if prefix.tools:
            fields["tools"] = [{"type": "function", "function": tool} for tool in self._rewrite_openai_tools(prefix)]
        if stream:
            fields["stream"] = True
            if "stream_options" not in self._rejected_fields:
                fields["stream_options"] = {"include_usage": True}
        text = turns[-1]["content"] if turns else None
        if self._should_mark_openai_cache(options) and text and isinstance(text, str):
            if host == "openrouter":
                cache_breakpoint = {"cache_control": {"type": "ephemeral"}}
                if (is_multi_turn or prefix.tools) and "anthropic/" in self.target.model:
                    fields.update(cache_breakpoint)
            else:
                cache_breakpoint = {"prompt_cache_breakpoint": {"mode": "explicit"}}
            turns[-1] = {**turns[-1], "content": [{"type": "text", "text": text, **cache_breakpoint}]}
        return turns, fields

    @override
    def adapt_after_rejection(self, error_message: str, request: Request) -> bool:
        added_stream_options = request.on_delta and "stream_options" not in request.options
        if added_stream_options and re.search(_STREAM_OPTIONS_REJECTED_PATTERN, error_message):
            field = "stream_options"
        elif "max_tokens" in request.options and re.search(r"use \W?max_completion_tokens", error_message):
            field = "max_tokens"
        elif re.search(CACHE_BREAKPOINT_REJECTED_PATTERN, error_message):
            field = "prompt_cache_breakpoint"
        else:
            return False
        self._omit_rejected_field(field)
        return True

    @override
    def is_silently_truncated(self, reply: Reply, request: Request) -> bool:
        if self.target.host != "compatible" or reply.others:
            return False
        # Some gateways omit the finish reason, or always report "stop".
        limits = map(request.options.get, ("max_tokens", "max_completion_tokens"))
        return reply.usage.completion_tokens in limits

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = self._encode_openai_schema(prefix)
        if schema is None:
            return None
        fields: JsonObject = {"response_format": {"type": "json_schema", "json_schema": schema}}
        if self.target.host == "openrouter":
            fields["provider"] = {"require_parameters": True}
        return fields

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        turns: list[WireObject] = []
        for message in messages:
            if len(message) == 2 and isinstance(message["content"], str):  # already in this API's format
                turns.append(message)
            else:
                turns.append(self._encode_turn(message))
        return turns

    def _encode_turn(self, message: Message) -> WireObject:
        role = message["role"]
        content = message["content"]
        if role == "tool":
            return {"role": role, "tool_call_id": message["tool_call_id"], "content": self._require_text(message)}
        if role == "assistant":
            native_turn: JsonObject | None = self._get_native_turn(message)
            return native_turn or _encode_assistant_turn(get_message_text(message), message.get("tool_calls", ()))
        if isinstance(content, str):
            return {"role": role, "content": content}
        return {"role": role, "content": [self._encode_part(part) for part in content]}

    def _encode_part(self, part: TextPart | MediaPart) -> WireObject:
        if part["type"] == "text":
            return part
        if part["type"] == "image":
            return {"type": "image_url", "image_url": {"url": get_media_url(part)}}
        if "data" not in part and not (part["type"] == "file" and self.target.host == "openrouter"):
            raise self._make_media_error(part, "Download it and pass its bytes.")
        if part["type"] == "file":
            return {"type": "file", "file": {"filename": get_filename(part), "file_data": get_media_url(part)}}
        subtype = part["mime_type"].partition("/")[2]
        audio_format = _AUDIO_FORMATS.get(subtype, subtype)
        if audio_format not in ("wav", "mp3") and self.target.host in ("openai", "azure"):
            raise self._make_media_error(part, "Convert it to WAV or MP3.")
        return {"type": "input_audio", "input_audio": {"data": part["data"], "format": audio_format}}

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        usage = apply_service_tier(_decode_usage(body.get("usage")), body.get("service_tier"))
        if body.get("error"):
            raise map_error_payload(body["error"], usage=usage)
        choices = body["choices"]
        if len(choices) > 1:
            choices = _merge_split_choices(choices)
        return combine_choices([self._decode_choice(choice, body, usage) for choice in choices])

    def _decode_choice(self, choice: JsonObject, body: JsonObject, usage: Usage) -> Reply:
        if choice.get("error"):
            raise map_error_payload(choice["error"], usage=usage)
        is_truncated = check_finish_reason(choice.get("finish_reason"), usage)
        message = choice["message"]
        if refusal := message.get("refusal"):
            raise LMRefusalError(f"The model refused: {refusal}", usage=usage)
        text = message.get("content") or ""
        thinking = message.get("reasoning_content") or message.get("reasoning")
        if not isinstance(text, str):
            text, thinking = _decode_content_parts(text)
        reply = Reply(text, usage, "stop", thinking if isinstance(thinking, str) else "")
        if logprobs := choice.get("logprobs"):
            reply.logprobs = decode_logprobs(logprobs.get("content") or ()) or ()
        calls = message.get("tool_calls")
        if calls:
            reply.tool_calls = [_decode_tool_call(call, body.get("id"), index) for index, call in enumerate(calls)]
            reply.finish_reason = "tool_calls"
        if is_truncated:
            reply.finish_reason = "length"
        if calls or thinking or "reasoning_details" in message or "extra_content" in message:
            self._attach_native_turn(reply, message)
        return reply

    def _attach_native_turn(self, reply: Reply, message: JsonObject) -> None:
        """Set `reply.native` if `message` has provider-specific fields that later requests must include."""
        turn = _encode_assistant_turn(reply.text, reply.tool_calls)
        turn |= {key: message[key] for key in _ECHOED_FIELDS if message.get(key)}
        for encoded_call, call in zip(turn.get("tool_calls", ()), message.get("tool_calls") or (), strict=True):
            if call.get("extra_content"):
                encoded_call["extra_content"] = call["extra_content"]
        if turn != _encode_assistant_turn(reply.text, reply.tool_calls):
            reply.native = {"origin": self.target.origin, "turn": turn}

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _ChatStreamAccumulator()


def _encode_assistant_turn(text: str, calls: Sequence[ToolCall]) -> JsonObject:
    if not calls:
        return {"role": "assistant", "content": text}
    encoded_calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": encoded_calls}


def _merge_split_choices(choices: list[JsonObject]) -> list[JsonObject]:
    """Merge one turn that a gateway has split into a choice for its text and further choices for its tool calls."""
    first_message = choices[0].get("message") or {}
    if first_message.get("tool_calls") or any(choice.get("finish_reason") != "tool_calls" for choice in choices):
        return choices
    messages = [choice["message"] for choice in choices]
    content = "".join(message.get("content") or "" for message in messages)
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return [{**choices[0], "message": {**first_message, "content": content, "tool_calls": calls}}]


def _decode_tool_call(call: JsonObject, response_id: object, index: int) -> ToolCall:
    return {
        "id": call.get("id") or generate_tool_call_id(response_id, index),
        "name": call["function"]["name"],
        "arguments": serialize_tool_arguments(call["function"].get("arguments") or "{}"),
    }


def _decode_content_parts(parts: list[JsonObject]) -> tuple[str, str]:
    """Return the text and the thinking of list-valued content, which Mistral sends."""
    text = "".join(part["text"] for part in parts if part["type"] == "text")
    thoughts = [thought for part in parts if part["type"] == "thinking" for thought in part["thinking"]]
    return text, "".join(thought.get("text", "") for thought in thoughts)


def _decode_usage(usage: JsonObject | None) -> Usage:
    if not usage:
        return Usage(requests=1)
    prompt_details = usage.get("prompt_tokens_details") or {}
    completion_details = usage.get("completion_tokens_details") or {}
    cost = usage.get("cost")
    if not isinstance(cost, int | float) or usage.get("is_byok"):
        cost = None
    prompt_tokens = int(usage.get("prompt_tokens") or 0)
    completion_tokens = int(usage.get("completion_tokens") or 0)
    # Gemini and xAI count reasoning tokens in `total_tokens`, but not in `completion_tokens`.
    omitted_tokens = max(int(usage.get("total_tokens") or 0) - prompt_tokens - completion_tokens, 0)
    return Usage(
        prompt_tokens,
        completion_tokens + omitted_tokens,
        int(prompt_details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0),
        int(prompt_details.get("cache_write_tokens") or 0),
        int(completion_details.get("reasoning_tokens") or omitted_tokens),
        1,
        cost,
    )


class _StreamedChoice:
    """One choice of a stream. Text fragments are buffered and joined once."""

    def __init__(self) -> None:
        self.fragments: dict[str, list[str]] = {"content": [], "reasoning": [], "reasoning_content": [], "refusal": []}
        self.calls: list[JsonObject] = []
        self.calls_by_index: dict[int | None, JsonObject] = {}
        self.reasoning_details: list[list[JsonObject]] = []
        self.extra_content: JsonObject | None = None
        self.finish_reason: str | None = None
        self.logprobs: list[JsonObject] = []

    def add_tool_call_delta(self, delta: JsonObject) -> None:
        call = self.calls_by_index.get(delta.get("index"))
        function = delta.get("function") or {}
        if call is None or _starts_new_call(call, delta.get("id"), function):
            previous_name = call["name"] if call else ""
            call = {"id": None, "name": function.get("name") or previous_name, "arguments": []}
            self.calls_by_index[delta.get("index")] = call
            self.calls.append(call)
        call["id"] = call["id"] or delta.get("id")
        call["name"] = call["name"] or function.get("name")
        call["extra_content"] = call.get("extra_content") or delta.get("extra_content")
        if arguments := function.get("arguments"):
            call["arguments"].append(serialize_tool_arguments(arguments))

    def add_reasoning_delta(self, delta: JsonObject) -> None:
        current = self.reasoning_details[-1][0] if self.reasoning_details else None
        if current and "data" not in delta and all(current.get(key) == delta.get(key) for key in ("type", "index")):
            self.reasoning_details[-1].append(delta)
        else:
            self.reasoning_details.append([delta])

    def build_choice(self) -> JsonObject:
        message: JsonObject = {key: "".join(fragments) for key, fragments in self.fragments.items()}
        message["tool_calls"] = [
            {**call, "function": {"name": call["name"], "arguments": "".join(call["arguments"])}} for call in self.calls
        ]
        message["reasoning_details"] = [_merge_reasoning_deltas(deltas) for deltas in self.reasoning_details]
        message["extra_content"] = self.extra_content
        return {"message": message, "finish_reason": self.finish_reason, "logprobs": {"content": self.logprobs}}


def _starts_new_call(call: JsonObject, delta_id: str | None, function: JsonObject) -> bool:
    """Return whether a delta starts a call after `call`. Some servers give every call the same index, or none."""
    name = function.get("name")
    if delta_id or call["id"]:
        return bool(name and call["name"] and delta_id and delta_id != call["id"])
    if name and call["name"] and name != call["name"]:
        return True
    # Without IDs, two calls to one tool differ only in that a new arguments object follows a complete one.
    arguments = serialize_tool_arguments(function.get("arguments") or "")
    if not (arguments.startswith("{") and call["arguments"] and call["arguments"][-1].rstrip().endswith("}")):
        return False
    try:
        from_json("".join(call["arguments"]))
    except ValueError:
        return False
    return True


def _merge_reasoning_deltas(deltas: list[JsonObject]) -> JsonObject:
    detail = deltas[0] | {key: value for delta in deltas for key, value in delta.items() if value}
    for key in ("text", "summary"):
        if key in detail:
            detail[key] = "".join(delta.get(key) or "" for delta in deltas)
    return detail


class _ChatStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[int, _StreamedChoice] = {}
        self._response_id: str | None = None
        self._usage: JsonObject | None = None
        self._service_tier: str | None = None

    @override
    def add_event(self, event: JsonObject) -> None:
        self._response_id = self._response_id or event.get("id")
        self._usage = event.get("usage") or self._usage
        self._service_tier = event.get("service_tier") or self._service_tier
        if event.get("error"):
            raise map_error_payload(event["error"])
        for update in event.get("choices") or ():
            if update.get("error"):
                raise map_error_payload(update["error"])
            index = update.get("index") or 0
            choice = self._choices.get(index) or self._choices.setdefault(index, _StreamedChoice())
            choice.finish_reason = update.get("finish_reason") or choice.finish_reason
            if logprobs := update.get("logprobs"):
                choice.logprobs += logprobs.get("content") or ()
            if delta := update.get("delta"):
                self._add_delta(choice, delta, should_emit=index == 0)

    def _add_delta(self, choice: _StreamedChoice, delta: JsonObject, *, should_emit: bool) -> None:
        if isinstance(delta.get("content"), list):
            delta["content"], delta["reasoning"] = _decode_content_parts(delta["content"])
        for key, value in delta.items():
            if not value:
                continue
            if key in choice.fragments:
                choice.fragments[key].append(value)
            elif key == "tool_calls":
                for call in value:
                    choice.add_tool_call_delta(call)
            elif key == "reasoning_details":
                for detail in value:
                    choice.add_reasoning_delta(detail)
            elif key == "extra_content":
                choice.extra_content = value
        if should_emit:
            self.emit_delta("thinking", delta.get("reasoning_content") or delta.get("reasoning"))
            self.emit_delta("text", delta.get("content"))

    @override
    def build_body(self) -> JsonObject | None:
        has_finish_reasons = all(choice.finish_reason for choice in self._choices.values())
        # Snowflake Cortex sends no finish reason. `[DONE]` alone is insufficient: gateways send it after a failure too.
        if not self._choices or not (has_finish_reasons or (self.has_end_marker and self._usage)):
            return None
        return {
            "id": self._response_id,
            "choices": [self._choices[index].build_choice() for index in sorted(self._choices)],
            "usage": self._usage,
            "service_tier": self._service_tier,
        }

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._usage) if self._usage else None
