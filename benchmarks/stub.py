"""A model server on loopback that answers the workloads in four providers' formats, whole or streamed.

It runs in a process of its own, and fills in prepared replies without parsing requests, so it is rarely the bottleneck.
"""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from workloads import TAG_PLACEHOLDER, WORKLOADS, format_xml

CHUNK_CHARACTERS = 4  # characters in each streamed event, about one token
Json = dict[str, Any]


@contextmanager
def serve_stub(latency: float = 0.0) -> Iterator[str]:
    """Run the server for the length of a block, and yield its base URL. `GET /count` returns the request count."""
    with subprocess.Popen([sys.executable, __file__, str(latency)], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


def build_chat_completion(text: str, chunks: list[str], *, as_tool: bool = False) -> tuple[Json, list[Json | str]]:
    header = {"id": "chatcmpl-1", "created": 1, "model": "stub"}
    usage = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}
    call = {"id": "call_1", "type": "function", "function": {"name": "final_result", "arguments": text}}
    message = {"role": "assistant", **({"content": None, "tool_calls": [call]} if as_tool else {"content": text})}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if as_tool else "stop"}

    def build_chunk(delta: Json, reason: str | None = None) -> Json:
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return {**header, "object": "chat.completion.chunk", "choices": choices}

    events = [
        build_chunk({"role": "assistant"}),
        *(build_chunk({"content": chunk_text}) for chunk_text in chunks),
        build_chunk({}, "stop"),
    ]
    complete_body = {**header, "object": "chat.completion", "choices": [choice], "usage": usage}
    return complete_body, [*events, {**build_chunk({}), "choices": [], "usage": usage}, "[DONE]"]


def build_response(text: str, chunks: list[str]) -> tuple[Json, list[Json]]:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}
    header = {"id": "resp_1", "object": "response", "created_at": 1, "model": "stub"}
    usage = {"input_tokens": 20, "output_tokens": 5, "total_tokens": 25}
    complete_body = {**header, "status": "completed", "output": [item], "usage": usage}
    position = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return complete_body, [
        {"type": "response.created", "response": {**header, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        *({"type": "response.output_text.delta", **position, "delta": chunk_text} for chunk_text in chunks),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": complete_body},
    ]


def build_anthropic_message(text: str, chunks: list[str]) -> tuple[Json, list[Json]]:
    usage = {"input_tokens": 20, "output_tokens": 5}
    header = {"id": "msg_1", "type": "message", "role": "assistant", "model": "stub", "usage": usage}
    return {**header, "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}, [
        {"type": "message_start", "message": {**header, "content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": chunk}}
            for chunk in chunks
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def build_gemini_response(text: str, chunks: list[str]) -> tuple[Json, list[Json]]:
    def build_body(part: str, **finish_fields: str) -> Json:
        candidate = {"content": {"role": "model", "parts": [{"text": part}]}, "index": 0, **finish_fields}
        usage = {"promptTokenCount": 20, "candidatesTokenCount": 5, "totalTokenCount": 25}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "stub", "responseId": "1"}

    return build_body(text, finishReason="STOP"), [
        *map(build_body, chunks[:-1]),
        build_body(chunks[-1], finishReason="STOP"),
    ]


FORMATS = {
    b"completions": build_chat_completion,
    b"responses": build_response,
    b"messages": build_anthropic_message,
    b"generateContent": build_gemini_response,
    b"streamGenerateContent": build_gemini_response,
}


@cache
def prepare_reply(action: bytes, workload: str, *, as_xml: bool, as_tool: bool, streamed: bool) -> list[bytes]:
    """Return a complete body, or each event of a stream."""
    output = WORKLOADS[workload].output
    text = format_xml(output.model_dump(mode="json")) if as_xml else output.model_dump_json()
    chunks = [
        text[start_index : start_index + CHUNK_CHARACTERS] for start_index in range(0, len(text), CHUNK_CHARACTERS)
    ]
    complete_body, events = (
        build_chat_completion(text, chunks, as_tool=True) if as_tool else FORMATS[action](text, chunks)
    )
    return [format_sse_event(event).encode() for event in events] if streamed else [json.dumps(complete_body).encode()]


def format_sse_event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def build_http_response(body: bytes, status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def build_reply(action: bytes, body: bytes) -> bytes:
    tag = re.compile(rb"tag-\d+").match(body, max(body.rfind(b"tag-"), 0))
    if action not in FORMATS or not tag:
        return build_http_response(b'{"error": {"message": "not a request of the benchmark"}}', b"400 Bad Request")
    streamed = action.startswith(b"stream") or b'"stream":true' in body or b'"stream": true' in body
    parts = prepare_reply(
        action,
        "large" if b"findings" in body else "small",
        as_xml=b"Put field tags" in body,
        as_tool=b'"final_result"' in body,  # how pydantic-ai asks for typed output
        streamed=streamed,
    )
    parts = [part.replace(TAG_PLACEHOLDER.encode(), tag[0]) for part in parts]
    if not streamed:
        return build_http_response(parts[0])
    header = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return header + b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])


class Connection(asyncio.Protocol):
    latency = 0.0
    request_count = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        header, separator, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", header)
        if not separator or (length and len(body) < int(length[1])):
            return
        self.received = b""  # no client here sends a request before the last one is answered
        action = re.split(rb"[/:]", header.split(b" ")[1].partition(b"?")[0])[-1]
        if action == b"count":
            self.transport.write(build_http_response(b"%d" % Connection.request_count))
            return
        Connection.request_count += 1
        if self.latency:
            asyncio.get_running_loop().call_later(self.latency, self.transport.write, build_reply(action, body))
        else:
            self.transport.write(build_reply(action, body))


async def run_server() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    Connection.latency = float(sys.argv[1])
    asyncio.run(run_server())
