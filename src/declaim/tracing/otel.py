"""Export of calls as OpenTelemetry spans that follow the GenAI semantic conventions."""

import json
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from declaim import __version__
from declaim.core.messages import MediaPart, Message, Reply, TextPart
from declaim.core.optional_dependencies import require_extra
from declaim.runtime.callbacks import BaseCallback
from declaim.runtime.calls import Call
from declaim.tracing.snapshot import encode_json_line, snapshot_value

if TYPE_CHECKING:
    from contextvars import Token

    from opentelemetry.context import Context
    from opentelemetry.trace import Span, TracerProvider
    from opentelemetry.util.types import AttributeValue

_PROVIDER_NAMES = {  # other providers use their prefix
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "hosted_vllm": "vllm",
    "mistral": "mistral_ai",
    "ollama_chat": "ollama",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}
_OPTION_ATTRIBUTES = {
    **{name: name for name in ("temperature", "max_tokens", "top_p", "top_k", "seed")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    "stop": "stop_sequences",
    "n": "choice.count",
}


class OpenTelemetry(BaseCallback):
    """Emit a span for each module, model and tool call: `configure(callbacks=[OpenTelemetry()])`.

    Requires the `otel` extra.

    Args:
        include_content: Whether to include prompts, replies, tool arguments, tool results, and error messages, which
            may quote any of them.
        tracer_provider: The destination of the spans. Defaults to the global tracer provider.
    """

    def __init__(self, *, include_content: bool = False, tracer_provider: TracerProvider | None = None) -> None:
        with require_extra("otel", "OpenTelemetry"):
            from opentelemetry import context, trace
        self.include_content = include_content
        self._context = context
        self._trace = trace
        self._tracer = trace.get_tracer("declaim", __version__, tracer_provider)
        self._active_spans: dict[Call, tuple[Span, Token[Context]]] = {}

    def call_started(self, call: Call) -> None:
        try:
            name, attributes = _describe_call(call)
            kind = self._trace.SpanKind.CLIENT if call.kind == "lm" else self._trace.SpanKind.INTERNAL
            span = self._tracer.start_span(name, kind=kind, attributes=attributes)
            # As the current span, it is the parent of spans that a user's `forward` or tool starts.
            token = self._context.attach(self._trace.set_span_in_context(span))
            self._active_spans[call] = (span, token)
            if self.include_content and span.is_recording():
                span.set_attributes(_get_input_attributes(call))
        except Exception:
            logging.getLogger("declaim").exception("An OpenTelemetry span could not be started")

    def call_ended(self, call: Call) -> None:
        if call not in self._active_spans:
            return
        span, token = self._active_spans.pop(call)
        self._context.detach(token)
        try:
            self._record_outcome(span, call)
            span.end()
        except Exception:
            logging.getLogger("declaim").exception("An OpenTelemetry span could not be ended")

    def _record_outcome(self, span: Span, call: Call) -> None:
        output = call.output
        if call.error is not None:
            self._record_error(span, type(call.error).__name__, str(call.error))
        elif call.kind == "lm":
            span.set_attributes(_get_reply_attributes(output))
            if self.include_content:
                choices = [
                    _convert_message(choice.message) | {"finish_reason": choice.finish_reason}
                    for choice in (output, *output.others)
                ]
                span.set_attribute("gen_ai.output.messages", _encode_json(choices))
        elif call.kind == "tool":
            span.set_attribute("gen_ai.tool.call.id", output.id)
            if output.error:
                self._record_error(span, output.error, output.text)
            elif self.include_content:
                span.set_attribute("gen_ai.tool.call.result", output.text)

    def _record_error(self, span: Span, error_type: str, message: str) -> None:
        span.set_attribute("error.type", error_type)
        span.set_status(self._trace.StatusCode.ERROR, message if self.include_content else None)


def _describe_call(call: Call) -> tuple[str, dict[str, AttributeValue]]:
    """Return the name and initial attributes of the span for `call`."""
    owner = call.owner
    if call.kind == "lm":
        prefix, _, model = owner.model.partition("/")
        return f"chat {model or prefix}", {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDER_NAMES.get(prefix, prefix),
            "gen_ai.request.model": model or prefix,
            "gen_ai.output.type": "text" if call.inputs.prefix.schema is None else "json",
            **dict(_get_option_attributes(call)),
        }
    if call.kind == "tool":
        attributes = {"gen_ai.tool.name": owner.name, "gen_ai.tool.type": "function"}
        return f"execute_tool {owner.name}", {"gen_ai.operation.name": "execute_tool", **attributes}
    name = type(owner).__name__
    if getattr(owner, "is_predictor", False):
        name = owner.name or name
        if getattr(owner, "tools", None):
            return f"invoke_agent {name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    elif call.parent is None:
        return f"invoke_workflow {name}", {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name}
    return name, {}


def _get_option_attributes(call: Call) -> Iterator[tuple[str, AttributeValue]]:
    for name, value in call.inputs.options.items():
        if name in _OPTION_ATTRIBUTES and value is not None:
            yield f"gen_ai.request.{_OPTION_ATTRIBUTES[name]}", [value] if isinstance(value, str) else value


def _get_reply_attributes(reply: Reply) -> dict[str, AttributeValue]:
    usage = reply.usage
    return {
        "gen_ai.response.model": reply.model.partition("/")[2] or reply.model,
        "gen_ai.response.finish_reasons": [choice.finish_reason for choice in (reply, *reply.others)],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "declaim.cached": reply.cached,
    }


def _get_input_attributes(call: Call) -> dict[str, str]:
    if call.kind == "lm":
        return {"gen_ai.input.messages": _encode_json([_convert_message(message) for message in call.inputs.chat])}
    if call.kind == "tool":
        return {"gen_ai.tool.call.arguments": _encode_json(call.inputs)}
    return {}


def _convert_message(message: Message) -> dict[str, object]:
    content = message["content"]
    parts: list[dict[str, object]]
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content}]
    elif isinstance(content, str):
        parts = [{"type": "text", "content": content}] if content else []
    else:
        parts = [_convert_part(part) for part in content]
    for call in message.get("tool_calls", ()):
        parts.append({"type": "tool_call", **call, "arguments": _parse_arguments(call["arguments"])})
    return {"role": message["role"], "parts": parts}


def _convert_part(part: TextPart | MediaPart) -> dict[str, object]:
    if part["type"] == "text":
        return {"type": "text", "content": part["text"]}
    return {"type": part["type"], "mime_type": part["mime_type"]}  # media data is too large for an attribute


def _parse_arguments(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _encode_json(value: object) -> str:
    return encode_json_line(snapshot_value(value)).decode()
