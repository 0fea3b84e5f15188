"""The prompt of an `RLM`, which describes each input instead of containing it."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from declaim.adapters.input_formatting import get_input_layout
from declaim.agents.native_calls import NativeCallFormat
from declaim.agents.prompted_calls import PromptedCallFormat
from declaim.agents.tool_call_formats import ToolCallFormat
from declaim.core.errors import InputError
from declaim.core.messages import Message, Prefix
from declaim.signatures.signature import SignatureMeta

MAX_WHOLE_CHARS = 2000
PREVIEW_CHARS = 500

# The key of a `History` message under which the description of its inputs replaces their values.
VARIABLES_KEY = "variables_info"


def dump_variables(signature: SignatureMeta, inputs: Mapping[str, object]) -> dict[str, Any]:
    """Return the validated inputs other than a `History` as JSON data, by field name."""
    compiled = signature.compiled
    history_fields = get_input_layout(compiled).history_fields
    values = {name: value for name, value in inputs.items() if name not in history_fields}
    try:
        return compiled.inputs.dump_values(values, polymorphic=True)
    except ValueError as error:
        raise InputError(f"An input of {compiled.display_name} cannot be written as JSON: {error}") from error


def describe_variables(variables: Mapping[str, object]) -> str:
    """Return the type and size of each variable, with its value or with the start and end of a long value."""
    lines = ["These Python variables are defined:"]
    for name, value in variables.items():
        text = value if isinstance(value, str) else to_json(value, inf_nan_mode="strings").decode()
        size = f", length {len(value):,}" if isinstance(value, str | list | dict) else ""
        label = f"{name} ({type(value).__name__}{size})"
        if len(text) <= MAX_WHOLE_CHARS:
            lines.append(f"{label}: {value!r}")
        else:
            # The checksum makes the request depend on the whole value, so a replay detects a change in its middle.
            checksum = zlib.crc32(text.encode(errors="surrogatepass"))
            lines.append(f"{label}, too long to show (checksum {checksum:08x}).")
            lines.append(f"  It starts with: {text[:PREVIEW_CHARS]!r}")
            lines.append(f"  It ends with: {text[-PREVIEW_CHARS:]!r}")
    return "\n".join(lines)


class _VariableFormat(ToolCallFormat):
    """Describes the inputs of the current turn, of demos and of earlier turns as variables."""

    def prefix(self, signature: SignatureMeta, instruction: str, demos: Sequence[Mapping[str, object]]) -> Prefix:
        outputs = ", ".join(f"{field.key}=..." for field in signature.output_fields.values())
        guide = (
            "The inputs are Python variables, and may be too long to read. Inspect them with run_python, one script at "
            "a time, and print only what you need. Search and count with code, and pass excerpts that need "
            f"interpretation to llm_query. Once you have checked the answer, end with SUBMIT({outputs}) in a script."
        )
        return super().prefix(signature, f"{instruction}\n{guide}", demos)  # type: ignore[safe-super]  # mixin

    def _format_inputs(self, signature: SignatureMeta, inputs: dict[str, Any]) -> list[Message]:
        return [{"role": "user", "content": describe_variables(dump_variables(signature, inputs))}]

    def _format_plain_row(self, signature: SignatureMeta, name: str, row: Mapping[str, object]) -> list[Message]:
        inputs, outputs = signature.compiled.coerce_row(row, f"A message in {name}")
        if not inputs and not outputs and VARIABLES_KEY not in row:
            return super()._format_plain_row(signature, name, row)  # raises the error that lists the expected keys
        description = row.get(VARIABLES_KEY) or describe_variables(dump_variables(signature, inputs))
        turns: list[Message] = [
            {"role": "user", "content": f"(An earlier turn. Its variables are gone.)\n{description}"}
        ]
        if outputs:
            turns.append({"role": "assistant", "content": self.adapter.output_text(signature, outputs)})
        return turns

    def _has_custom_history(self, signature: SignatureMeta, inputs: Mapping[str, Any]) -> bool:
        return True


class NativeVariableFormat(_VariableFormat, NativeCallFormat):
    """The prompt of an `RLM` for a model with native tool calls."""


class PromptedVariableFormat(_VariableFormat, PromptedCallFormat):
    """The prompt of an `RLM` for any other model."""
