"""The loopback model that answers the jobs of scaling_calls.py, and embeds texts."""

import base64
import json
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scaling_calls import CALLS, WORDS, Job, Json, embed_texts
from stub import CHUNK_CHARACTERS, build_chat_completion, build_http_response, format_sse_event

BUILDER_BY_NAME = {build_job.__name__: build_job for build_job in CALLS}
ALTERNATIVE_COUNT = 5


@contextmanager
def serve_model() -> Iterator[str]:
    """Run the model in another process for the length of a block, and yield its URL."""
    with ModelServer(("127.0.0.1", 0), ModelHandler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        process.kill()
        process.join()


@cache
def get_job(name: str, size: str) -> Job:
    return BUILDER_BY_NAME[name](int(size))


def build_logprobs(tokens: list[str]) -> Json:
    alternatives = [{"token": word[:CHUNK_CHARACTERS], "logprob": -5.0} for word in WORDS[:ALTERNATIVE_COUNT]]
    return {"content": [{"token": token, "logprob": -0.1, "top_logprobs": alternatives} for token in tokens]}


@cache
def build_chat_response(name: str, size: str, step_index: int, *, is_streamed: bool, has_logprobs: bool) -> bytes:
    """Return the job's tool call at `step_index`, or its reply if it has no more tool calls."""
    job = get_job(name, size)
    is_tool_call = step_index < len(job.tool_calls)
    text = "" if is_tool_call else job.reply or json.dumps(job.outputs)
    tokens = [text[index : index + CHUNK_CHARACTERS] for index in range(0, len(text), CHUNK_CHARACTERS)]
    body, events = build_chat_completion(text, tokens)
    if is_tool_call:
        tool_name, arguments = job.tool_calls[step_index]
        function = {"name": tool_name, "arguments": json.dumps(arguments)}
        calls = [{"index": 0, "id": f"call_{step_index}", "type": "function", "function": function}]
        body["choices"][0]["message"]["tool_calls"] = calls
        events[0]["choices"][0]["delta"]["tool_calls"] = calls
    if has_logprobs:
        body["choices"][0]["logprobs"] = build_logprobs(tokens)
        for event, token in zip(events[1:], tokens, strict=False):
            event["choices"][0]["logprobs"] = build_logprobs([token])
    if not is_streamed:
        return build_http_response(json.dumps(body).encode())
    response = build_http_response("".join(map(format_sse_event, events)).encode())
    return response.replace(b"application/json", b"text/event-stream", 1)


def build_embeddings_response(request: Json) -> bytes:
    vectors = embed_texts(request["input"]).astype("<f4")
    if request.get("encoding_format") == "base64":
        embeddings = [base64.b64encode(vector).decode() for vector in vectors]
    else:
        embeddings = vectors.tolist()
    data = [{"index": index, "embedding": embedding} for index, embedding in enumerate(embeddings)]
    return build_http_response(json.dumps({"data": data, "usage": {"prompt_tokens": len(data)}}).encode())


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128


class ModelHandler(BaseHTTPRequestHandler):
    """Answers /embeddings, and /NAME/SIZE/chat/completions for the job that the builder NAME returns."""

    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/embeddings":
            self.wfile.write(build_embeddings_response(json.loads(body)))
            return
        name, size = self.path.split("/")[1:3]
        job = get_job(name, size)
        step_index = body.count(b'"tool_call_id"')
        if step_index == len(job.tool_calls) and job.tool_output.encode() not in body:
            self.wfile.write(build_http_response(b'{"error": {"message": "A tool failed."}}', b"400 Bad Request"))
            return
        options = {"is_streamed": b'"stream":true' in body, "has_logprobs": b'"logprobs":true' in body}
        self.wfile.write(build_chat_response(name, size, step_index, **options))
