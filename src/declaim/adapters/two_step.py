"""`TwoStepAdapter`: one model answers in prose, and a second model extracts the typed outputs."""

from collections.abc import Mapping
from typing import Any, override

from declaim.adapters.adapter import Adapter, ChatAdapter, get_marker_adapter
from declaim.adapters.input_formatting import format_labelled_inputs
from declaim.adapters.schema_description import SchemaFormatter
from declaim.core.errors import ConfigurationError
from declaim.lm.lm import LM
from declaim.signatures.compiled import CompiledSignature
from declaim.signatures.signature import SignatureMeta
from declaim.signatures.validator import FieldSetValidator


class TwoStepAdapter(ChatAdapter):
    """Requests a reply in free text, from which `extraction_model` extracts the outputs in a second call.

    Args:
        extraction_model: The model that extracts the outputs.
    """

    reply_format_hint = "in plain text"

    def __init__(self, extraction_model: LM) -> None:
        if not isinstance(extraction_model, LM):
            raise ConfigurationError(f"extraction_model must be an LM, got {type(extraction_model).__name__}.")
        self.extraction_model = extraction_model

    @override
    def get_tool_loop_adapter(self) -> Adapter:
        return get_marker_adapter()

    @override
    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        return format_labelled_inputs(signature.compiled.outputs, values)

    @override
    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        schema = compiled.outputs.prompt_schema
        formatter = SchemaFormatter(schema)
        line = f"{opening} in plain text, not JSON, that states each of these: {formatter.format_schema(schema)}"
        return "\n".join([line, *formatter.format_definitions()])

    @override
    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str:
        return format_labelled_inputs(record, values)
