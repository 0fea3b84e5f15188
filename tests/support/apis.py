"""Server responses in the four wire formats, handwritten from the providers' API references.

with HttpStub(api.make_reply("hi")) as stub:        # streamed if the request has `stream`
    api.create_lm(stub)("hello")
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import pytest
from support.http_stub import StubResponse, make_sse_response

from declaim import LM, Request
from declaim.core.messages import Prefix
from declaim.lm.wire import hosts
from declaim.runtime.sync_bridge import run_sync

WEATHER_TOOL = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
_path_counter = count()


def split_text(text):
    return [text[index : index + 3] for index in range(0, len(text), 3)]


def _build_chat_response(text, thinking, calls, ending):
    reason = {"stop": "tool_calls" if calls else "stop", "length": "length", "refusal": "stop"}[ending]
    key = "refusal" if ending == "refusal" else "content"
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 60},
        "completion_tokens_details": {"reasoning_tokens": 20},
    }
    message = {"role": "assistant", key: text or None, **({"reasoning_content": thinking} if thinking else {})}
    deltas = [{"reasoning_content": fragment} for fragment in split_text(thinking)] + [
        {key: fragment} for fragment in split_text(text)
    ]
    for index, (name, arguments) in enumerate(calls):
        call = {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
        deltas.append({"tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}
            for fragment in split_text(arguments)
        ]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage})
    return {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}, events


def _build_responses_response(text, thinking, calls, ending):
    output, events = [], []
    if thinking:
        summary = [{"type": "summary_text", "text": thinking}]
        output.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "SEALED"})
        events += [
            {"type": "response.reasoning_summary_text.delta", "delta": fragment} for fragment in split_text(thinking)
        ]
    if text:
        part = {"type": "output_text", "text": text, "annotations": []}
        part = {"type": "refusal", "refusal": text} if ending == "refusal" else part
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]})
        events += [{"type": f"response.{part['type']}.delta", "delta": fragment} for fragment in split_text(text)]
    for index, (name, arguments) in enumerate(calls):
        output.append({"type": "function_call", "call_id": f"call_{index}", "name": name, "arguments": arguments})
    usage = {
        "input_tokens": 100,
        "output_tokens": 30,
        "input_tokens_details": {"cached_tokens": 60},
        "output_tokens_details": {"reasoning_tokens": 20},
    }
    body = {"status": "incomplete" if ending == "length" else "completed", "output": output, "usage": usage}
    return body, [*events, {"type": f"response.{body['status']}", "response": body}]


def _build_anthropic_response(text, thinking, calls, ending):
    reason = {"stop": "tool_use" if calls else "end_turn", "length": "max_tokens", "refusal": "refusal"}[ending]
    blocks, events = [], [{"type": "message_start", "message": {"usage": {"input_tokens": 40, "output_tokens": 1}}}]

    def add_block(block, empty_fields, deltas):
        position = {"index": len(blocks)}
        blocks.append(block)
        events.append({"type": "content_block_start", **position, "content_block": block | empty_fields})
        events.extend({"type": "content_block_delta", **position, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", **position})

    if thinking:
        deltas = [{"type": "thinking_delta", "thinking": fragment} for fragment in split_text(thinking)]
        deltas.append({"type": "signature_delta", "signature": "SEALED"})
        add_block(
            {"type": "thinking", "thinking": thinking, "signature": "SEALED"}, {"thinking": "", "signature": ""}, deltas
        )
    if text:
        add_block(
            {"type": "text", "text": text}, {"text": ""}, [{"type": "text_delta", "text": p} for p in split_text(text)]
        )
    for index, (name, arguments) in enumerate(calls):
        deltas = [{"type": "input_json_delta", "partial_json": fragment} for fragment in split_text(arguments)]
        add_block(
            {"type": "tool_use", "id": f"call_{index}", "name": name, "input": json.loads(arguments)},
            {"input": {}},
            deltas,
        )
    details = {"thinking_tokens": 20}
    usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 30, "output_tokens_details": details}
    events += [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}]
    return {"content": blocks, "stop_reason": reason, "usage": usage}, events


def _build_gemini_response(text, thinking, calls, ending):
    reason = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[ending]
    usage = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 60,
        "candidatesTokenCount": 10,
        "thoughtsTokenCount": 20,
    }
    call_parts = [
        {"functionCall": {"id": f"call_{index}", "name": name, "args": json.loads(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    if call_parts and thinking:
        call_parts[0]["thoughtSignature"] = "SEALED00"

    def build_parts(split_text):
        return (
            [{"text": p, "thought": True} for p in split_text(thinking)]
            + [{"text": p} for p in split_text(text)]
            + call_parts
        )

    def build_body(parts, **ending):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **ending}], "usageMetadata": usage}

    events = [*(build_body([part]) for part in build_parts(split_text)), build_body([], finishReason=reason)]
    return build_body(build_parts(lambda value: [value] if value else []), finishReason=reason), events


@dataclass(frozen=True)
class MockApi:
    name: str
    model: str
    build_response: Callable
    model_type: str | None = None

    def create_lm(self, stub, model=None, **options):
        # A unique path, so that capabilities recorded for an earlier server on the same port do not apply.
        options = {"api_base": f"{stub.url}/{next(_path_counter)}", "num_retries": 0, **options}
        return LM(model or self.model, model_type=self.model_type, **options)

    def build_events(self, text="", *, thinking="", calls=(), ending="stop"):
        return self.build_response(text, thinking, calls, ending)[1]

    def make_reply(self, text="", *, thinking="", calls=(), ending="stop"):
        """Return a reply for `HttpStub`. `calls` are (name, JSON); `ending` is "stop", "length" or "refusal"."""
        body, events = self.build_response(text, thinking, calls, ending)
        return lambda request: (
            make_sse_response(events) if request.json.get("stream") or ":stream" in request.path else body
        )


CHAT = MockApi("chat", "openai/gpt-5.6", _build_chat_response, "chat")
RESPONSES = MockApi("responses", "openai/gpt-5.6", _build_responses_response, "responses")
ANTHROPIC = MockApi("anthropic", "anthropic/claude-sonnet-5-5", _build_anthropic_response)
GEMINI = MockApi("gemini", "gemini/gemini-3-flash", _build_gemini_response)
APIS = [CHAT, RESPONSES, ANTHROPIC, GEMINI]
parametrize_apis = pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
parametrize_streaming = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


def make_ollama_reply(text="", *, done_reason="stop", **message):
    """Return a reply of Ollama's `/api/chat` for `HttpStub`, as JSON lines if the request has `stream`."""
    ending = {"done": True, "done_reason": done_reason, "prompt_eval_count": 100, "eval_count": 30}
    messages = [message, *({"content": fragment} for fragment in split_text(text))]
    events = [*({"message": item, "done": False} for item in messages), {"message": {"content": ""}, **ending}]
    stream = "".join(json.dumps(event) + "\n" for event in events)
    response = StubResponse(chunks=split_text(stream), headers={"Content-Type": "application/x-ndjson"})
    return lambda request: response if request.json["stream"] else {"message": {"content": text, **message}, **ending}


def override_base_url(monkeypatch, prefix, stub):
    """Point a hosted provider's default base URL at `stub`, and return that URL."""
    address = f"{stub.url}/{next(_path_counter)}/v1"
    monkeypatch.setitem(hosts.HOSTS, prefix, replace(hosts.HOSTS[prefix], base_url=address))
    return address


def send_request(lm, messages="Hello.", *, tools=(), schema=None, streamed=False, deltas=None, **options):
    """Send one request and return its `Reply`. Stream deltas are appended to `deltas`."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    on_delta = (lambda _: None) if streamed else None
    request = Request(Prefix((), schema, tools), messages, options, on_delta if deltas is None else deltas.append)
    return run_sync(lm.send(request))


def join_deltas(deltas, kind):
    return "".join(delta["text"] for delta in deltas if delta["kind"] == kind)
