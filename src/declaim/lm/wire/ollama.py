"""Ollama's native chat API. Unlike its `/v1` routes, it accepts `num_ctx` and can disable prompt truncation."""

from collections.abc import Sequence
from typing import override

from declaim.core.errors import LMServerError, LMUnsupportedFeatureError
from declaim.core.messages import JsonObject, Message, Prefix, Reply, ToolCall, get_message_text
from declaim.core.usage import Usage
from declaim.lm.logprobs import decode_logprobs
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.codec import (
    OLLAMA_MODEL_OPTIONS,
    Codec,
    StreamAccumulator,
    WireObject,
    generate_tool_call_id,
    get_dialect_schema,
    parse_tool_arguments,
    serialize_tool_arguments,
)
from declaim.lm.wire.error_mapping import map_error_payload
from declaim.lm.wire.finish_reasons import check_finish_reason
from declaim.lm.wire.tool_schemas import rewrite_tools

# Maps an option name to its key in the body's `options` object.
_MODEL_OPTION_KEYS = {
    **{name: name for name in ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty")},
    **{name: name for name in sorted(OLLAMA_MODEL_OPTIONS)},
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
}
_BODY_OPTIONS = frozenset({"format", "keep_alive", "logprobs", "top_logprobs", "options", "think", "truncate", "shift"})


class OllamaCodec(Codec):
    """The codec for `POST /api/chat`."""

    api_name = "The Ollama API"
    supported_media = frozenset({"image"})
    sampling_options = frozenset({"temperature", "seed"})

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        return "/api/chat"

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        # By default, `truncate` drops the oldest messages and `shift` drops prompt tokens during generation.
        fields: JsonObject = {"model": self.target.model, "stream": stream, "truncate": False, "shift": False}
        tool_choice = options.pop("tool_choice", "auto")
        if tool_choice not in ("auto", "none"):
            raise LMUnsupportedFeatureError(
                f"{self.api_name} cannot force a tool call. tool_choice must be 'auto' or 'none', got {tool_choice!r}."
            )
        if prefix.tools and tool_choice == "auto":
            tools = rewrite_tools(prefix.tools, schema_dialects.OLLAMA_TOOLS)
            fields["tools"] = [{"type": "function", "function": tool} for tool in tools]
        return self.encode_turns(prefix.messages), fields | self._translate_options(options)

    def _translate_options(self, options: JsonObject) -> JsonObject:
        fields: JsonObject = {}
        if model_options := {key: options.pop(name) for name, key in _MODEL_OPTION_KEYS.items() if name in options}:
            fields["options"] = model_options
        if effort := options.pop("reasoning_effort", None):
            fields["think"] = False if effort == "none" else effort
        response_format = options.pop("response_format", {})
        if response_format.get("type") == "json_schema":
            fields["format"] = response_format["json_schema"]["schema"]
        elif response_format.get("type") == "json_object":
            fields["format"] = "json"
        options.pop("user", None)  # identifies an end user to a hosted provider, and does not affect the reply
        if unknown_names := options.keys() - _BODY_OPTIONS:
            raise LMUnsupportedFeatureError(
                f"{self.api_name} would ignore the option {min(unknown_names)!r}. Remove it, or pass a parameter of a "
                "newer Ollama in options={...} or extra_body={...}."
            )
        return fields

    @override
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        schema = get_dialect_schema(schema_dialects.COMPATIBLE, prefix)
        if schema is None:
            return None
        return {"format": schema}

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        turns: list[WireObject] = []
        tool_names: dict[str, str] = {}  # by call ID
        for message in messages:
            if len(message) == 2 and isinstance(message["content"], str):  # already in this API's format
                turns.append(message)
                continue
            turn = self._encode_content(message)
            if message["role"] == "tool":
                call_id = message["tool_call_id"]
                turn |= {"tool_call_id": call_id, "tool_name": tool_names.get(call_id, message.get("name", ""))}
            if calls := message.get("tool_calls"):
                tool_names |= {call["id"]: call["name"] for call in calls}
                turn["tool_calls"] = [_encode_tool_call(call) for call in calls]
            if native_turn := self._get_native_turn(message):
                turn["thinking"] = native_turn.get("reasoning", "")
            turns.append(turn)
        return turns

    def _encode_content(self, message: Message) -> JsonObject:
        content = message["content"]
        turn: JsonObject = {"role": message["role"], "content": get_message_text(message)}
        for part in () if isinstance(content, str) else content:
            if part["type"] == "text":
                continue
            if "data" not in part:
                raise self._make_media_error(part, "Download it and pass its bytes.")
            turn.setdefault("images", []).append(part["data"])
        return turn

    @override
    def decode_response(self, body: JsonObject) -> Reply:
        if body.get("error"):
            raise map_error_payload(body)
        usage = _decode_usage(body)
        message = body["message"]
        if not body.get("done"):  # Ollama aborts a reply that repeats one token
            raise LMServerError("The server aborted the reply (done=false).", usage=usage)
        reply = Reply(message.get("content") or "", usage, "stop", message.get("thinking") or "")
        if calls := message.get("tool_calls"):
            reply.tool_calls = [_decode_tool_call(call, body, index) for index, call in enumerate(calls)]
            reply.finish_reason = "tool_calls"
        if check_finish_reason(body.get("done_reason"), usage):
            reply.finish_reason = "length"
        if reply.thinking:  # under the key that Ollama's Chat Completions route uses, as in stored conversations
            reply.native = {"origin": self.target.origin, "turn": {"reasoning": reply.thinking}}
        if logprobs := body.get("logprobs"):
            reply.logprobs = decode_logprobs(logprobs)
        return reply

    @override
    def create_accumulator(self) -> StreamAccumulator:
        return _OllamaStreamAccumulator()


def _encode_tool_call(call: ToolCall) -> JsonObject:
    return {"id": call["id"], "function": {"name": call["name"], "arguments": parse_tool_arguments(call)}}


def _decode_tool_call(call: JsonObject, body: JsonObject, index: int) -> ToolCall:
    return {
        "id": call.get("id") or generate_tool_call_id(body.get("created_at"), index),
        "name": call["function"]["name"],
        "arguments": serialize_tool_arguments(call["function"].get("arguments") or {}),
    }


def _decode_usage(body: JsonObject) -> Usage:
    return Usage(int(body.get("prompt_eval_count") or 0), int(body.get("eval_count") or 0), requests=1)


class _OllamaStreamAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        super().__init__()
        self._final_event: JsonObject | None = None
        self._text_fragments: list[str] = []
        self._thinking_fragments: list[str] = []
        self._calls: list[JsonObject] = []
        self._logprobs: list[JsonObject] = []

    @override
    def add_event(self, event: JsonObject) -> None:
        if event.get("error"):
            raise map_error_payload(event)
        message = event.get("message") or {}
        if thinking := message.get("thinking"):
            self._thinking_fragments.append(thinking)
            self.emit_delta("thinking", thinking)
        if text := message.get("content"):
            self._text_fragments.append(text)
            self.emit_delta("text", text)
        self._calls += message.get("tool_calls") or ()
        self._logprobs += event.get("logprobs") or ()
        if event.get("done"):
            self._final_event = event
            self.is_finished = True

    @override
    def build_body(self) -> JsonObject | None:
        if self._final_event is None:
            return None
        message = {
            "content": "".join(self._text_fragments),
            "thinking": "".join(self._thinking_fragments),
            "tool_calls": self._calls,
        }
        return {**self._final_event, "message": message, "logprobs": self._logprobs}

    @override
    def get_usage(self) -> Usage | None:
        return _decode_usage(self._final_event) if self._final_event else None
