"""One model loaded in llama.cpp. All calls block."""

import json
import secrets
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from declaim.core.errors import (
    ConfigurationError,
    ContextWindowExceededError,
    LMError,
    LMInvalidRequestError,
    LMServerError,
    LMUnsupportedModelError,
)
from declaim.core.messages import JsonObject
from declaim.lm.local.grammar import build_grammar, format_grammar
from declaim.lm.local.server import build_server_params, import_runtime, read_int_variable, start_server

DEFAULT_CONTEXT_TOKENS = 8192
DEFAULT_BATCH_SIZE = 8
MIN_SLOT_TOKENS = 3072  # a prompt of 2,048 tokens, and a reply of the default `max_tokens`


def _get_file_version(path: Path) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


def _make_context_error(prompt_tokens: int, context_tokens: int) -> ContextWindowExceededError:
    return ContextWindowExceededError(
        f"The prompt has {prompt_tokens} tokens, but the context size is {context_tokens}. Shorten the "
        "inputs, use fewer demos, or increase DECLAIM_LOCAL_CONTEXT if the model supports a longer context."
    )


def _map_server_error(error: JsonObject) -> LMError:
    if error.get("type") == "exceed_context_size_error":
        return _make_context_error(error["n_prompt_tokens"], error["n_ctx"])
    error_class = LMInvalidRequestError if error.get("code") == 400 else LMServerError
    return error_class(f"llama.cpp rejected the request: {error.get('message')}")


class LlamaCppEngine:
    """An in-process llama.cpp server with one model.

    The server decodes one request in each of its slots, and allocates each slot's context in advance. It starts with
    one slot of the full context. For a batch, it is replaced by a server with several smaller slots. Slots that share
    one context need no replacement, but are a third slower on a CPU, because each attends over the tokens of all.

    Args:
        model_path: The GGUF file to load.
    """

    def __init__(self, model_path: Path) -> None:
        self.api_key = secrets.token_hex(16)
        self._model_path = model_path.absolute()
        self._context_tokens = read_int_variable("DECLAIM_LOCAL_CONTEXT", DEFAULT_CONTEXT_TOKENS)
        self._batch_size = read_int_variable("DECLAIM_LOCAL_BATCH_SIZE", DEFAULT_BATCH_SIZE)
        self._slot_directory = user_cache_path("declaim", appauthor=False) / f"slots-{secrets.token_hex(16)}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._get_grammar = lru_cache(256)(lambda schema: build_grammar(json.loads(schema), self._is_valid_grammar))
        self._file_version = _get_file_version(model_path)
        self._min_slot_tokens = min(MIN_SLOT_TOKENS, self._context_tokens)
        self._start_server(1, self._context_tokens)

    def _start_server(self, slot_count: int, slot_tokens: int) -> None:
        runtime = import_runtime()
        params = build_server_params(self._model_path, self.api_key)
        params.n_parallel = slot_count
        params.n_ctx = slot_count * slot_tokens
        if slot_count > 1:
            params.slot_save_path = f"{self._slot_directory}/"
            cpu_type = runtime.ggml_backend_dev_type.GGML_BACKEND_DEVICE_TYPE_CPU
            if all(device["type"] == cpu_type for device in runtime.get_device_info()):
                params.flash_attn_type = runtime.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED  # a fifth faster
        self.server = start_server(params)
        self.slot_count = slot_count
        self._slot_tokens = slot_tokens

    def can_fit_request(self, body: JsonObject) -> bool:
        """Return whether a slot has the full context, or can hold the prompt and the longest reply of `body`."""
        return self._slot_tokens == self._context_tokens or self._count_required_tokens(body) <= self._slot_tokens

    def resize_slots(self, body: JsonObject, *, is_batch: bool) -> None:
        """Replace the server if its slots do not suit `body`. No request may be running.

        Args:
            body: The next request.
            is_batch: Whether other requests are waiting to be decoded together with it.
        """
        if self.slot_count == 1 and not (is_batch and self._batch_size > 1):
            return
        # The minimum never decreases, so that alternating short and long prompts do not reload the model each time.
        required_tokens = self._count_required_tokens(body)
        while self._min_slot_tokens < required_tokens:
            self._min_slot_tokens = min(2 * self._min_slot_tokens, self._context_tokens)
        slot_tokens = self._min_slot_tokens
        slot_count = min(self._batch_size * MIN_SLOT_TOKENS // slot_tokens, self._batch_size)
        if slot_count <= 1:
            slot_count = 1
            slot_tokens = self._context_tokens
        if (slot_count, slot_tokens) == (self.slot_count, self._slot_tokens):
            return
        if _get_file_version(self._model_path) == self._file_version:
            self._replace_server(slot_count, slot_tokens)
        elif required_tokens > self._slot_tokens:
            raise ConfigurationError(
                f"The request needs {required_tokens} tokens, so the model must be reloaded, but {self._model_path} "
                "was changed or removed. Restart the process."
            )

    def _replace_server(self, slot_count: int, slot_tokens: int) -> None:
        # The destructor hangs if it runs before the server's loop has started. A reply proves that the loop runs.
        self.server.handle_completions({"prompt": "!", "max_tokens": 1})
        del self.server  # first, so that the model is never in memory twice
        try:
            self._start_server(slot_count, slot_tokens)
        except LMUnsupportedModelError:  # insufficient memory for several slots
            self._batch_size = 1
            self._start_server(1, self._context_tokens)
        # llama.cpp caches a grammar tokenizer by its model's address, at which another model could now be loaded.
        self._is_valid_grammar(format_grammar({"type": "null"}))

    def share_prompt(self, body: JsonObject, schema_json: str | None, is_cancelled: Callable[[], bool]) -> bool:
        """Process a prompt once and copy it to every slot, which would otherwise each process the common prefix.

        Args:
            body: The first request of a batch. No request may be running.
            schema_json: Its schema, on which the chat template's output depends.
            is_cancelled: Returns whether to stop.

        Returns:
            False if it was cancelled.
        """
        chunks: list[JsonObject] = []

        def add_chunk(chunk: JsonObject) -> bool:
            chunks.append(chunk)
            return is_cancelled()

        self.stream_completion({**body, "max_tokens": 1, "verbose": True}, schema_json, add_chunk)
        source_slot = next((chunk["__verbose"]["id_slot"] for chunk in chunks if "__verbose" in chunk), None)
        if source_slot is None:
            return False
        with suppress(OSError, LMError):  # without a writable cache directory, each slot processes the prefix
            self._copy_slot(source_slot)
        return True

    def _copy_slot(self, source_slot: int) -> None:
        self._slot_directory.mkdir(mode=0o700, parents=True)  # llama.cpp copies a slot only through a file
        try:
            self._post_json(f"/slots/{source_slot}?action=save", {"filename": "prompt"})
            for slot in range(self.slot_count):
                if slot != source_slot:
                    self._post_json(f"/slots/{slot}?action=restore", {"filename": "prompt"})
        finally:
            shutil.rmtree(self._slot_directory)

    def _count_required_tokens(self, body: JsonObject) -> int:
        """Return an upper bound on the context that `body` can use. Raises if its prompt alone exceeds the context."""
        prompt = self._post_json("/apply-template", {"messages": body["messages"]})["prompt"]
        # Control tokens are counted as text, which is longer, because those in a message are tokenized as text.
        max_prompt_tokens = len(self._tokenize_text(prompt, parse_special=False, add_special=True))
        if max_prompt_tokens > self._context_tokens:
            prompt_tokens = len(self._tokenize_text(prompt, parse_special=True, add_special=True))
            if prompt_tokens > self._context_tokens:
                raise _make_context_error(prompt_tokens, self._context_tokens)
        max_tokens = body["max_tokens"]
        if not isinstance(max_tokens, int) or max_tokens < 1:
            return self._context_tokens
        return min(max_prompt_tokens + max_tokens, self._context_tokens)

    def stream_completion(
        self, body: JsonObject, schema_json: str | None, on_chunk: Callable[[JsonObject], bool]
    ) -> None:
        """Generate one reply.

        Args:
            body: A Chat Completions request body.
            schema_json: The serialized JSON Schema that constrains the reply, if any.
            on_chunk: Receives each stream chunk, and returns True to stop generation.
        """
        body = {**body, "stream": True, "return_progress": True, "timings_per_token": True}
        if schema_json:
            # The grammar applies from the first token, so the model cannot generate a thinking block.
            body |= {"grammar": self._get_grammar(schema_json), "chat_template_kwargs": {"enable_thinking": False}}
        handle_request = self.server.handle_chat_completions
        if self._has_control_tokens("\n".join(message["content"] for message in body["messages"])):
            body["prompt"] = self._tokenize_escaped_prompt(body)
            handle_request = self.server.handle_completions
        errors: list[JsonObject] = []

        def handle_chunk(chunk: JsonObject) -> bool:
            if "error" in chunk:
                errors.append(chunk["error"])
            return bool(errors) or on_chunk(chunk)

        try:
            handle_request(body, handle_chunk)
        except (RuntimeError, TypeError, ValueError) as error:
            raise LMInvalidRequestError(f"llama.cpp rejected the request: {error}") from error
        if errors:
            raise _map_server_error(errors[0])

    def _is_valid_grammar(self, grammar: str) -> bool:
        """Return whether `grammar` masks a token that cannot start a JSON value, despite a large logit bias."""
        probe = {"prompt": "!", "grammar": grammar, "max_tokens": 1, "temperature": 0, "logit_bias": [["!", 1000]]}
        reply = self.server.handle_completions(probe)
        return "choices" in reply and reply["choices"][0]["text"].strip().startswith(tuple('{["-0123456789tfn'))

    def _has_control_tokens(self, text: str) -> bool:
        return self._tokenize_text(text, parse_special=True) != self._tokenize_text(text, parse_special=False)

    def _tokenize_escaped_prompt(self, body: JsonObject) -> list[int]:
        """Tokenize the prompt so that control tokens come only from the chat template, never from a message."""
        delimiter = secrets.token_hex(16)
        messages = body["messages"]
        masked_messages = list(messages)
        for index, message in enumerate(messages):
            if self._has_control_tokens(message["content"]):
                masked_messages[index] = {**message, "content": f"{delimiter}{index}{delimiter}"}
        segments = self._post_json("/apply-template", {**body, "messages": masked_messages})["prompt"].split(delimiter)
        tokens = self._tokenize_text(segments[0], parse_special=True, add_special=True)
        for message_index, template_text in zip(segments[1::2], segments[2::2], strict=True):
            tokens += self._tokenize_text(messages[int(message_index)]["content"], parse_special=False)
            tokens += self._tokenize_text(template_text, parse_special=True)
        return tokens

    def _tokenize_text(self, text: str, **options: bool) -> list[int]:
        tokens: list[int] = self._post_json("/tokenize", {"content": text, **options})["tokens"]
        return tokens

    def _post_json(self, path: str, body: JsonObject) -> JsonObject:
        """Call a server route for which the binding has no method."""
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.server.listening_address + path, json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request) as response:
                response_body: JsonObject = json.load(response)
        except urllib.error.HTTPError as error:
            raise _map_server_error(json.load(error)["error"]) from None
        return response_body
