"""Gemini and Claude on Google Vertex AI. The bodies are their vendors'; the paths and a few fields differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast, override
from urllib.parse import quote

from declaim.core.messages import JsonObject, MediaPart, Message, Prefix, Request
from declaim.lm.wire.anthropic import AnthropicCodec
from declaim.lm.wire.codec import RequestTemplate, WireObject
from declaim.lm.wire.gemini import GeminiCodec


class VertexGeminiCodec(GeminiCodec):
    """The codec for Vertex AI's `generateContent` and `streamGenerateContent`."""

    api_name = "Vertex AI"

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        return {}

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/v1beta1{_get_model_path('google', self.target.model, options)}:{method}"


class VertexAnthropicCodec(AnthropicCodec):
    """The codec for Claude's `rawPredict` and `streamRawPredict`."""

    api_name = "Claude on Vertex AI"

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        return {}

    @override
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        method = "streamRawPredict" if stream else "rawPredict"
        return f"/v1{_get_model_path('anthropic', self.target.model, options)}:{method}"

    @override
    def encode_request(self, request: Request, *, constrain: bool) -> tuple[RequestTemplate, bytes]:
        messages = request.messages
        if messages and (len(messages) > 1 or request.prefix.tools):  # a later request may extend this one
            cache_control = request.options.get(
                "cache_control", self.target.traits.cache_marks and {"type": "ephemeral"}
            )
            last_message = cast(Message, {**messages[-1], "cache_control": cache_control})
            request = replace(request, messages=[*messages[:-1], last_message])
        return super().encode_request(request, constrain=constrain)

    @override
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        turns = super().encode_turns(messages)
        cache_control = messages[-1].get("cache_control") if messages else None
        if cache_control and turns[-1]["role"] == "user":
            content = turns[-1]["content"]
            *blocks, last_block = [{"type": "text", "text": content}] if isinstance(content, str) else content
            turns[-1] = {"role": "user", "content": [*blocks, {**last_block, "cache_control": cache_control}]}
        return turns

    @override
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        turns, fields = super().encode_prefix(prefix, options, stream=stream, is_multi_turn=is_multi_turn)
        del fields["model"]
        fields.pop("cache_control", None)  # Vertex AI has rejected this field, so `encode_turns` marks the last block
        fields["anthropic_version"] = "vertex-2023-10-16"  # Vertex AI's counterpart of the version in `AnthropicCodec`
        return turns, fields

    @override
    def _encode_media(self, part: MediaPart) -> JsonObject:
        if "url" in part:
            raise self._make_media_error(part, "Download the file and pass its content.")
        return super()._encode_media(part)


def _get_model_path(publisher: str, model: str, options: JsonObject) -> str:
    """Return a model's path, with placeholders that `VertexAuthorizer` fills in from the removed options."""
    options.pop("vertex_project", None)
    options.pop("vertex_location", None)
    return f"/projects/{{project}}/locations/{{location}}/publishers/{publisher}/models/{quote(model, safe='@')}"
