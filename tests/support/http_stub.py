"""A scriptable HTTP server on loopback, served from a background thread.

    with HttpStub(chat_reply("hi")) as stub:            # or several replies in order; the last repeats
        LM("openai/m", api_base=stub.url + "/v1")("hello")
        stub.requests[0].json["messages"]

A reply is a `Response`, a dict (sent as JSON), a string (a Chat Completions reply, streamed if requested),
or a function, sync or async, that takes the `RecordedRequest` and returns one of those.
"""

import asyncio
import inspect
import json
import socket
import struct
import threading
import time
from dataclasses import dataclass, field


@dataclass
class RecordedRequest:
    """One request, with its header names in lower case. `connection` is the sequence number of its socket."""

    method: str
    path: str
    headers: dict
    body: bytes
    connection: int

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class StubResponse:
    """`body` is JSON data, text or bytes. `chunks` sends a chunked body instead, `pause` seconds apart.

    `fault` is "reset" (TCP reset), "stall" (no response until the client disconnects), "half" (half of the body, or all
    chunks without the terminator, then close), "hang" (the same, then stall) or "close" (a full response, then close).
    """

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunks: list | None = None
    delay: float = 0
    chunk_interval: float = 0
    fault: str | None = None


def _to_bytes(value):
    return value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()


def _build_usage(prompt_tokens, completion_tokens):
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def make_chat_reply(text, *, finish_reason="stop", prompt_tokens=10, completion_tokens=5, **message):
    """Return a Chat Completions body."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return {"id": "chatcmpl-1", "choices": [choice], "usage": _build_usage(prompt_tokens, completion_tokens)}


def make_error_reply(status, message="failed", *, headers=None, **error):
    return StubResponse({"error": {"message": message, **error}}, status, headers or {})


def make_sse_response(events, **options):
    """Return an event stream with one chunk for each event."""
    chunks = [b"data: " + _to_bytes(event) + b"\n\n" for event in events]
    return StubResponse(chunks=chunks, headers={"Content-Type": "text/event-stream"}, **options)


def make_chat_stream(fragments, *, finish_reason="stop", **options):
    """Return a Chat Completions stream of `fragments`. With `finish_reason=None` the stream is incomplete."""
    events = [{"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": fragment}}]} for fragment in fragments]
    if finish_reason:
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
        events += [{"choices": [], "usage": _build_usage(10, 5)}, "[DONE]"]
    return make_sse_response(events, **options)


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.005)


class HttpStub:
    """Records `requests`, and counts accepted `connections` and `open_connections`."""

    def __init__(self, *replies, ssl=None):
        self.replies = list(replies) or ["ok"]
        self.requests = []
        self.connections = 0
        self._ssl = ssl
        self._writers = set()

    @property
    def open_connections(self):
        return len(self._writers)

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run_server(started)), name="http-stub", daemon=True
        )
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)

    def drop_connections(self):
        """Close every connection, as a server does with idle ones."""
        self._loop.call_soon_threadsafe(self._abort_all)
        wait_until(lambda: not self._writers)

    def _abort_all(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _run_server(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0, ssl=self._ssl, backlog=4096)
        self.port = server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self._ssl else 'http'}://127.0.0.1:{self.port}"
        started.set()
        await self._stop.wait()
        server.close()
        self._abort_all()

    async def _handle_connection(self, reader, writer):
        self.connections += 1
        connection_number = self.connections
        self._writers.add(writer)
        try:
            while True:
                request_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                request = RecordedRequest(*request_line.split()[:2], headers, body, connection_number)
                self.requests.append(request)
                if not await self._send_response(await self._get_response(request), reader, writer):
                    break
        except OSError, asyncio.IncompleteReadError, asyncio.CancelledError:
            pass
        finally:
            self._writers.discard(writer)
            writer.close()

    async def _get_response(self, request):
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, str):
            fragments = [reply[index : index + 4] for index in range(0, len(reply), 4)]
            reply = make_chat_stream(fragments) if request.json.get("stream") else make_chat_reply(reply)
        return reply if isinstance(reply, StubResponse) else StubResponse(reply)

    async def _send_response(self, reply, reader, writer):
        """Send `reply`, and return whether the connection stays open."""
        if reply.delay:
            await asyncio.sleep(reply.delay)
        if reply.fault == "reset":
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()
            return False
        if reply.fault != "stall":
            await self._write_response(reply, writer, complete=reply.fault not in ("half", "hang"))
        if reply.fault in ("stall", "hang"):
            await reader.read()
        return reply.fault is None

    async def _write_response(self, reply, writer, *, complete):
        body = _to_bytes(reply.body)
        framing = {"Content-Length": len(body)} if reply.chunks is None else {"Transfer-Encoding": "chunked"}
        headers = {"Content-Type": "application/json", **framing, **reply.headers}
        head = f"HTTP/1.1 {reply.status} Stub\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        writer.write(head.encode() + b"\r\n" + (body if complete else body[: len(body) // 2]))
        for chunk in filter(None, map(_to_bytes, reply.chunks or ())):
            writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            await writer.drain()
            if reply.chunk_interval:
                await asyncio.sleep(reply.chunk_interval)
        if reply.chunks is not None and complete:
            writer.write(b"0\r\n\r\n")
        await writer.drain()
