"""The provider for `LM("local/...")`."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from declaim.core.errors import ConfigurationError, LMServerError, LMUnsupportedFeatureError
from declaim.core.messages import Delta, JsonObject, Message, Prefix, Reply, Request, get_message_text
from declaim.core.usage import Usage
from declaim.lm.logprobs import decode_logprobs
from declaim.lm.provider import Capabilities, Endpoint
from declaim.runtime.sync_bridge import run_in_thread, run_on_event_loop

DEFAULT_MAX_TOKENS = 1024
REPETITION_WINDOW_TOKENS = 192  # generation stops if this many tokens are one sequence repeated at least three times
_REPETITION_CHECK_INTERVAL = 16
_SEED_MODULUS = 2**32 - 1  # llama.cpp seeds have 32 bits, and the largest value selects a random seed

_CAPABILITIES = Capabilities(structured_output=True, options=frozenset({"temperature", "seed", "n"}), logprobs=True)
_SUPPORTED_OPTIONS = frozenset(
    {"temperature", "seed", "n", "max_tokens", "stop", "top_p", "top_k", "min_p", "logit_bias"}
    | {"repeat_penalty", "presence_penalty", "frequency_penalty", "logprobs", "top_logprobs"}
)


def create_provider(endpoint: Endpoint) -> LocalProvider:
    """Create the provider for a `local/` model.

    Args:
        endpoint: The user's model settings. `api_base` must not be set.
    """
    if endpoint.api_base:
        raise ConfigurationError(
            f"local/{endpoint.model} runs in this process and does not accept api_base. "
            'For a server, use LM("openai/NAME", api_base=...).'
        )
    return LocalProvider(endpoint.model)


class LocalProvider:
    """Run requests on an embedded model, which is loaded on the first request. A pickle contains only the name.

    Args:
        name: The model name, without the `local/` prefix.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._model_path: Path | None = None

    def __reduce__(self) -> tuple[type[LocalProvider], tuple[str]]:
        return LocalProvider, (self.name,)

    def capabilities(self) -> Capabilities:
        """Return the capabilities that all embedded models share."""
        return _CAPABILITIES

    async def chat(self, request: Request) -> Reply:
        """Generate the reply to one request.

        Args:
            request: The request. If `n` > 1, the choices are generated sequentially and only the first is streamed.
        """
        body = _build_request_body(request)
        choice_count = body.pop("n", 1)
        if self._model_path is None:
            self._model_path = await run_in_thread(self._resolve_model_path)
        replies: list[Reply] = []
        for index in range(max(choice_count, 1)):
            choice_body = dict(body)
            if "seed" in body:
                choice_body["seed"] = (body["seed"] + index) % _SEED_MODULUS
            on_delta = request.on_delta if index == 0 else None
            replies.append(await run_on_event_loop(_generate_reply(self._model_path, request, choice_body, on_delta)))
        total_usage = sum((reply.usage for reply in replies), Usage())
        return replace(replies[0], others=replies[1:], usage=replace(total_usage, requests=1))

    def _resolve_model_path(self) -> Path:
        from declaim.lm.local.download import resolve_gguf_path
        from declaim.lm.local.server import import_runtime

        import_runtime()  # report a missing runtime before a long download
        return resolve_gguf_path(self.name)


def _build_request_body(request: Request) -> JsonObject:
    options = {name: value for name, value in request.options.items() if value is not None}
    if unsupported := options.keys() - _SUPPORTED_OPTIONS:
        raise LMUnsupportedFeatureError(
            f"The embedded model does not support the option {min(unsupported)!r}. "
            f"Expected one of: {', '.join(sorted(_SUPPORTED_OPTIONS))}."
        )
    if request.prefix.tools:
        raise LMUnsupportedFeatureError(
            "The embedded model does not support native tool calls. Request each tool call with an output schema."
        )
    alternative_count = options.pop("top_logprobs", 0)
    if options.pop("logprobs", False):
        options["n_probs"] = max(alternative_count, 1)
    return {"temperature": 0, "max_tokens": DEFAULT_MAX_TOKENS, **options, "messages": _encode_messages(request.chat)}


def _encode_messages(messages: Sequence[Message]) -> list[JsonObject]:
    for message in messages:
        content = message["content"]
        if message["role"] == "tool" or message.get("tool_calls"):
            raise LMUnsupportedFeatureError("The embedded model does not accept native tool calls or their results.")
        if not isinstance(content, str) and any(part["type"] != "text" for part in content):
            raise LMUnsupportedFeatureError("The embedded model accepts text only, not images, audio or files.")
    return [{"role": message["role"], "content": get_message_text(message)} for message in messages]


def _compute_hash_and_schema(prefix: Prefix) -> tuple[int, str | None]:
    schema_json = None if prefix.schema is None else json.dumps(prefix.schema)
    return hash(tuple(map(get_message_text, prefix.messages))), schema_json


async def _generate_reply(
    model_path: Path, request: Request, body: JsonObject, on_delta: Callable[[Delta], None] | None
) -> Reply:
    """Run a job on the inference thread. Any exit from this coroutine cancels the job, queued or running."""
    from declaim.lm.local.worker import InferenceEvent, LocalInferenceJob, inference_worker

    loop = asyncio.get_running_loop()
    events: asyncio.Queue[InferenceEvent] = asyncio.Queue()

    def enqueue_event(event: InferenceEvent) -> None:
        try:
            loop.call_soon_threadsafe(events.put_nowait, event)
        except RuntimeError:  # the caller's loop is closed
            job.is_cancelled = True

    prefix_hash, schema_json = request.prefix.get_or_compute("local", _compute_hash_and_schema)
    job = LocalInferenceJob(model_path, prefix_hash, body, schema_json, enqueue_event)
    builder = _LocalReplyBuilder(on_delta, detect_repetition=request.options.get("max_tokens") is None)
    inference_worker.submit_job(job)
    try:
        while not builder.is_repeating:
            event = await events.get()
            if event is None:
                break
            if isinstance(event, Exception):
                raise event
            builder.add_chunk(event)
    finally:
        job.is_cancelled = True
    return builder.build_reply(is_constrained=schema_json is not None)


class _LocalReplyBuilder:
    """Assemble a reply from llama.cpp's stream chunks."""

    def __init__(self, on_delta: Callable[[Delta], None] | None, *, detect_repetition: bool) -> None:
        self.is_repeating = False
        self._on_delta = on_delta
        self._detect_repetition = detect_repetition
        self._deltas: list[Delta] = []
        self._logprobs: list[JsonObject] = []
        self._timings: Mapping[str, int] = {}
        self._finish_reason: str | None = None

    def add_chunk(self, chunk: JsonObject) -> None:
        self._timings = chunk.get("timings", self._timings)
        for choice in chunk["choices"]:
            self._finish_reason = choice["finish_reason"] or self._finish_reason
            if logprobs := choice.get("logprobs"):
                self._logprobs += logprobs["content"]
            delta = choice.get("delta", {})
            self._add_delta({"kind": "thinking", "text": delta.get("reasoning_content") or ""})
            self._add_delta({"kind": "text", "text": delta.get("content") or choice.get("text") or ""})

    def _add_delta(self, delta: Delta) -> None:
        if not delta["text"]:
            return
        self._deltas.append(delta)
        if self._on_delta:
            self._on_delta(delta)
        count = len(self._deltas)
        if self._detect_repetition and count % _REPETITION_CHECK_INTERVAL == 0 and count >= REPETITION_WINDOW_TOKENS:
            window = self._deltas[-REPETITION_WINDOW_TOKENS:]
            periods = range(1, REPETITION_WINDOW_TOKENS // 3 + 1)
            self.is_repeating = any(window[period:] == window[:-period] for period in periods)

    def build_reply(self, *, is_constrained: bool) -> Reply:
        if not (self._finish_reason or self.is_repeating):
            raise LMServerError("The embedded model stopped before its reply was complete.")
        cached_tokens = self._timings["cache_n"]
        prompt_tokens = cached_tokens + self._timings["prompt_n"]
        is_truncated = self.is_repeating or self._finish_reason == "length"
        return Reply(
            "".join(delta["text"] for delta in self._deltas if delta["kind"] == "text"),
            Usage(prompt_tokens, self._timings["predicted_n"], cached_tokens, requests=1, cost=0.0),
            "length" if is_truncated else "stop",
            thinking="".join(delta["text"] for delta in self._deltas if delta["kind"] == "thinking"),
            constrained=is_constrained,
            logprobs=decode_logprobs(self._logprobs) or (),
        )
