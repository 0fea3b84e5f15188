"""Fill the `reasoning` output from a model's thinking summary, for models that may refuse to write that output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, override

from declaim.adapters.adapter import Adapter
from declaim.adapters.output_validation import validate_outputs
from declaim.adapters.parser import ParsedReply
from declaim.core.errors import AdapterParseError
from declaim.core.example import Example
from declaim.core.messages import Message, Prefix, Reply, ToolSpec
from declaim.core.metadata import FieldMetadata
from declaim.signatures.compiled import CompiledSignature
from declaim.signatures.signature import SignatureMeta, make_signature_from_fields
from declaim.signatures.validator import FieldSetValidator

REASONING_FIELD = "reasoning"


def use_native_reasoning(adapter: Adapter, signature: SignatureMeta) -> Adapter:
    """Return an adapter that omits the `reasoning` output from requests, or `adapter` if a summary cannot replace it.

    Args:
        adapter: The predictor's adapter.
        signature: The predictor's signature.
    """
    compiled = signature.compiled
    field = compiled.output_fields.get(REASONING_FIELD)
    if field is None or len(compiled.output_fields) == 1 or adapter.extraction_model:
        return adapter
    # A summary is arbitrary text, possibly empty, so it cannot satisfy another type or a constraint.
    if field.annotation is not str or field.constraints or field.validators or field.asserts:
        return adapter
    key = (NativeReasoningAdapter, type(adapter))
    wrapper: NativeReasoningAdapter | None = compiled.derived_cache.get(key)
    if wrapper is None or wrapper.adapter is not adapter:
        wrapper = NativeReasoningAdapter(adapter, compiled)
        compiled.derived_cache[key] = wrapper
    return wrapper


class NativeReasoningAdapter(Adapter):
    """Render and parse one signature without its `reasoning` output, and set that output to `Reply.thinking`.

    Args:
        adapter: The adapter that renders and parses the other fields.
        compiled: The signature with `reasoning`. Other signatures are passed to `adapter` unchanged.
    """

    def __init__(self, adapter: Adapter, compiled: CompiledSignature) -> None:
        self.adapter = adapter
        self.format = adapter.format  # type: ignore[misc]
        self._compiled = compiled
        # Checks and asserts run in `parse`, after the model validators of the full signature.
        outputs = [
            replace(field, checks=(), asserts=())
            for field in compiled.output_fields.values()
            if field.name != REASONING_FIELD
        ]
        self._reduced_signature = make_signature_from_fields(compiled.name, compiled.input_fields.values(), outputs)

    def _reduce_signature(self, signature: SignatureMeta) -> SignatureMeta:
        return self._reduced_signature if signature.compiled is self._compiled else signature

    @override
    def prefix(
        self,
        signature: SignatureMeta,
        instruction: str,
        demos: Sequence[Mapping[str, Any] | Example],
        tools: Sequence[ToolSpec] = (),
    ) -> Prefix:
        prefix = self.adapter.prefix(self._reduce_signature(signature), instruction, demos, tools)
        return Prefix(prefix.messages, prefix.schema, prefix.tools, needs_thinking_summary=True)

    @override
    def demo_turns(self, signature: SignatureMeta, demo: Mapping[str, Any] | Example) -> list[Message]:
        return self.adapter.demo_turns(self._reduce_signature(signature), demo)

    @override
    def input_turns(self, signature: SignatureMeta, inputs: dict[str, Any]) -> list[Message]:
        return self.adapter.input_turns(self._reduce_signature(signature), inputs)

    @override
    def history_turns(
        self, signature: SignatureMeta, name: str, rows: Sequence[Mapping[str, Any] | Example]
    ) -> list[Message]:
        return self.adapter.history_turns(self._reduce_signature(signature), name, rows)

    @override
    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        other_values = {name: value for name, value in values.items() if name != REASONING_FIELD}
        return self.adapter.output_text(self._reduce_signature(signature), other_values)

    @override
    def repair_turn(self, signature: SignatureMeta, error: AdapterParseError) -> Message:
        return self.adapter.repair_turn(self._reduce_signature(signature), error)

    @override
    def parse(self, signature: SignatureMeta, reply: Reply, inputs: Mapping[str, object]) -> ParsedReply:
        parsed = self.adapter.parse(self._reduced_signature, reply, inputs)
        summary = reply.thinking or parsed.thinking
        values = {name: parsed.values.get(name, summary) for name in self._compiled.output_fields}
        fields = {REASONING_FIELD: FieldMetadata(summary), **parsed.fields}
        parsed = ParsedReply(values, fields, parsed.thinking)
        if self._compiled.has_rules:
            return validate_outputs(self._compiled, parsed, inputs, reply.text)
        return parsed

    @override
    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        return self.adapter._describe_reply(compiled, opening)

    @override
    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str:
        return self.adapter._format_fields(record, values)
