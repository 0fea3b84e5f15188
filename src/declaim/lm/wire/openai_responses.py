"""OpenAI's Responses API, used statelessly: the server stores nothing, and each request has the whole conversation."""

import re
from collections.abc import Sequence
from typing import override

from declaim.core.errors import LMRefusalError, LMServerError, LMUnsupportedFeatureError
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
    OLLAMA_MODEL_OPTIONS,
    StreamAccumulator,
    WireObject,
    get_forced_tool_name,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.openai_codec import CACHE_BREAKPOINT_REJECTED_PATTERN, OpenAICodec, get_filename, get_media_url

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DELTA_EVENTS = ("response.output_text.delta", "response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class ResponsesCodec(OpenAICodec):
    """The codec for `POST /responses`."""

    api_name = "The Responses API"
    turns_key = "input"
    supported_media = frozenset({"image", "file"})
    sampling_options = frozenset({"temperature"})
    renamed_options = {"max_tokens": "max_output_tokens", "max_completion_tokens": "max_output_tokens"}
    unsupported_options = frozenset(
        {"stop", "seed", "n", "frequency_penalty", "presence_penalty", "logit_bias", "response_format"}
    )
    unsupported_option_hint = 'Remove it, or pass model_type="chat" to LM.'

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        if self.target.host != "azure":
            return "/responses"
        return self._get_azure_path(options, "/responses", "")

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        if self.target.host == "ollama" and (ignored_names := options.keys() & OLLAMA_MODEL_OPTIONS):
            raise LMUnsupportedFeatureError(
                f"Ollama ignores {min(ignored_names)!r} with model_type='responses'. Remove model_type."
            )
        # The system turn stays in `input`: some models put `instructions` last, outside the cached prefix.
        turns = self.encode_turns(prefix.messages)
        fields: JsonObject = {"model": self.target.model, "store": False}
        if tools := self._rewrite_openai_tools(prefix):
            fields["tools"] = [{"type": "function", **tool, "strict": False} for tool in tools]
        if tool_name := get_forced_tool_name(options.get("tool_choice")):
            options["tool_choice"] = {"type": "function", "name": tool_name}
        if effort := options.pop("reasoning_effort", None):
            fields["reasoning"] = {"effort": effort}
            if effort != "none" and "summary" not in self._rejected_fields:
                fields["reasoning"]["summary"] = "auto"
        if "verbosity" in options:
            fields["text"] = {"verbosity": options.pop("verbosity")}
        if options.pop("logprobs", False):
            fields["include"] = [*options.pop("include", ()), "message.output_text.logprobs"]
        if stream:
            fields["stream"] = True
        if self._should_mark_openai_cache(options) and self.target.host in ("openai", "azure"):
            _add_cache_breakpoint(turns)
        return turns, fields

    @override
    def adapt_after_rejection(self, error_message: str, request: Request) -> bool:
        added_summary = "reasoning_effort" in request.options and "summary" not in request.options.get("reasoning", ())
        # OpenAI returns summaries only to verified organizations.
        if added_summary and re.search(r"reasoning[. ]summar", error_message):
            self._omit_rejected_field("summary")
        elif re.search(CACHE_BREAKPOINT_REJECTED_PATTERN, error_message):
            self._omit_rejected_field("prompt_cache_breakpoint")
        else:
            return False
        return True

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = self._encode_openai_schema(prefix)
        if schema is None:
            return None
        return {"text": {"format": {"type": "json_schema", **schema}}}

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        items: list[WireObject] = []
        for message in messages:
            role = message["role"]
            content = message["content"]
            if len(message) == 2 and isinstance(content, str):  # already in this API's format
                items.append(message)
            elif role == "assistant":
                items += self._get_native_turn(message) or _encode_assistant_items(message)
            else:
                parts = content if isinstance(content, str) else [self._encode_part(part) for part in content]
                if role == "tool":
                    items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": parts})
                else:
                    items.append({"role": role, "content": parts})
        return items

    def _encode_part(self, part: TextPart | MediaPart) -> JsonObject:
        if part["type"] == "text":
            return {"type": "input_text", "text": part["text"]}
        if part["type"] == "image":
            return {"type": "input_image", "image_url": get_media_url(part), "detail": "auto"}
        if part["type"] == "audio":
            raise self._make_media_error(part, 'Use an audio model with model_type="chat".')
        if "url" in part:
            return {"type": "input_file", "file_url": part["url"]}
        return {"type": "input_file", "filename": get_filename(part), "file_data": get_media_url(part)}

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        usage = apply_service_tier(_decode_usage(body.get("usage")), body.get("service_tier"))
        status = body.get("status")
        if body.get("error"):
            raise map_error_payload(body["error"], usage=usage)
        if status not in ("completed", "incomplete", None):
            raise LMServerError(f"The response ended with status {status!r}.", usage=usage)
        if status == "incomplete":
            check_finish_reason((body.get("incomplete_details") or {}).get("reason"), usage)
        output = body["output"]
        reply = _decode_output(output, usage)
        if status == "incomplete":
            reply.finish_reason = "length"
        elif self._should_echo_output(output):
            reply.native = {"origin": self.target.origin, "turn": output}
        return reply

    @override
    def is_silently_truncated(self, reply: Reply, request: Request) -> bool:
        if self.target.host in ("openai", "azure"):
            return False
        # llama.cpp always reports the status "completed".
        limits = map(request.options.get, ("max_output_tokens", *self.renamed_options))
        return any(isinstance(limit, int) and 0 < limit <= reply.usage.completion_tokens for limit in limits)

    def _should_echo_output(self, output: list[JsonObject]) -> bool:
        if not output or output[-1]["type"] == "reasoning":  # the API rejects reasoning without a following item
            return False
        if len(output) == 1:
            return output[0]["type"] != "message" or bool(output[0].get("phase"))
        # With `store: false`, OpenAI can resolve a reasoning item only from its encrypted content.
        is_encrypted = all(item.get("encrypted_content") for item in output if item["type"] == "reasoning")
        return is_encrypted or self.target.host not in ("openai", "azure")

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _ResponsesStreamAccumulator()


def _encode_assistant_items(message: Message) -> list[JsonObject]:
    text = get_message_text(message)
    calls = message.get("tool_calls", ())
    items: list[JsonObject] = [
        {"type": "function_call", "call_id": call["id"], "name": call["name"], "arguments": call["arguments"]}
        for call in calls
    ]
    if text or not calls:
        items.insert(0, {"role": "assistant", "content": text})
    return items


def _add_cache_breakpoint(turns: list[WireObject]) -> None:
    """Add a breakpoint to the last system or user turn. Assistant turns do not accept one."""
    for index in reversed(range(len(turns))):
        turn = turns[index]
        if turn.get("role") in ("system", "user") and turn["content"]:
            parts = turn["content"]
            if isinstance(parts, str):
                parts = [{"type": "input_text", "text": parts}]
            last_part = {**parts[-1], "prompt_cache_breakpoint": {"mode": "explicit"}}
            turns[index] = {**turn, "content": [*parts[:-1], last_part]}
            return


def _decode_output(output: list[JsonObject], usage: Usage) -> Reply:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    logprobs: list[JsonObject] = []
    for item in output:
        item_type = item["type"]
        if item_type == "message":
            for part in item["content"]:
                if part["type"] == "refusal":
                    raise LMRefusalError(f"The model refused: {part.get('refusal')}", usage=usage)
                if part["type"] == "output_text":
                    destination = thoughts if item.get("phase") == "commentary" else texts
                    destination.append(part["text"])
                    if destination is texts:
                        logprobs += part.get("logprobs") or ()
        elif item_type == "function_call":
            calls.append({"id": item["call_id"], "name": item["name"], "arguments": item.get("arguments") or "{}"})
        elif item_type == "reasoning":
            thoughts += [part["text"] for part in item.get("summary") or item.get("content") or ()]
    reply = Reply("".join(texts), usage, "tool_calls" if calls else "stop", "\n\n".join(thoughts), calls or ())
    if logprobs:
        reply.logprobs = decode_logprobs(logprobs)
    return reply


def _decode_usage(usage: JsonObject | None) -> Usage:
    if not usage:
        return Usage(requests=1)
    input_details = usage.get("input_tokens_details") or {}
    output_details = usage.get("output_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0),
        int(usage.get("output_tokens") or 0),
        int(input_details.get("cached_tokens") or 0),
        int(input_details.get("cache_write_tokens") or 0),
        int(output_details.get("reasoning_tokens") or 0),
        1,
    )


class _ResponsesStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._response: JsonObject | None = None
        self._items: list[JsonObject] = []
        self._in_commentary = False  # whether the current message has phase "commentary"
        self._thinking_position: tuple[int | None, ...] | None = None  # the indices of the previous thinking delta

    @override
    def add_event(self, event: JsonObject) -> None:
        event_type = event.get("type")
        if event_type == "response.output_text.delta" and not self._in_commentary:
            self.emit_delta("text", event["delta"])
        elif event_type in _DELTA_EVENTS:
            position = (event.get("output_index"), event.get("summary_index"), event.get("content_index"))
            separator = "" if self._thinking_position in (None, position) else "\n\n"
            self.emit_delta("thinking", separator + event["delta"])
            self._thinking_position = position
        elif event_type == "response.output_item.added":
            self._in_commentary = event["item"].get("phase") == "commentary"
        elif event_type == "response.output_item.done":
            self._items.append(event["item"])
        elif event_type in _FINAL_EVENTS:
            self._response = {"status": event_type.removeprefix("response."), **event["response"]}
            self.is_finished = True
        elif event_type == "error" or event.get("error"):
            raise map_error_payload(event)

    @override
    def build_body(self) -> JsonObject | None:
        if self._response is None:
            return None
        return {**self._response, "output": self._response.get("output") or self._items}

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._response.get("usage")) if self._response else None
