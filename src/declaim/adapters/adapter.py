"""Adapters convert signatures to messages and replies to fields. They are stateless and perform no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from declaim.adapters.input_formatting import (
    build_user_turn,
    format_labelled_inputs,
    get_input_layout,
    reject_surrogates,
    resembles_reply,
)
from declaim.adapters.json_formatting import format_json
from declaim.adapters.markers import format_markers
from declaim.adapters.output_validation import validate_outputs
from declaim.adapters.parser import ParsedReply, is_field_placeholder, parse_reply
from declaim.adapters.schema_description import SchemaFormatter, collapse_whitespace
from declaim.core.errors import AdapterParseError, FieldFailure, InputError, TruncatedReplyError
from declaim.core.example import Example
from declaim.core.messages import Message, Prefix, Reply, ToolSpec, append_text
from declaim.lm.provider import Capabilities
from declaim.signatures.coercion.lenient_json import disambiguate_escapes
from declaim.signatures.compiled import CompiledSignature
from declaim.signatures.signature import SignatureMeta
from declaim.signatures.validator import FieldSetValidator

if TYPE_CHECKING:
    from declaim.lm.lm import LM

type _ExampleLike = Mapping[str, Any] | Example

_MAX_REPORTED_FAILURES = 12


class Adapter(ABC):
    """Base class of prompt and reply formats. All formats share one validator."""

    format: ClassVar[Literal["json", "markers"]]
    reply_format_hint: ClassVar[str] = ""  # replaces the repair turn's description of `format`
    extraction_model: LM | None = None  # if set, a second call extracts the outputs from the reply

    def get_tool_loop_adapter(self) -> Adapter:
        """Return the adapter for an agent's steps, which are written as JSON or with markers."""
        return self

    def prefix(
        self, signature: SignatureMeta, instruction: str, demos: Sequence[_ExampleLike], tools: Sequence[ToolSpec] = ()
    ) -> Prefix:
        """Build the part of a request that is identical on every call: the system turn and the demo turns.

        Args:
            signature: The signature of the predictor.
            instruction: The task instruction.
            demos: The few-shot examples.
            tools: The tools that the model may call.
        """
        compiled = signature.compiled
        key = (type(self), bool(tools))
        if key not in compiled.derived_cache:
            opening = "Call tools when they help. Give the final reply" if tools else "Reply"
            compiled.derived_cache[key] = "\n".join(
                [*self._describe_inputs(compiled), self._describe_reply(compiled, opening)]
            )
        text = f"{instruction}\n{compiled.derived_cache[key]}".strip()
        system: Message = {"role": "system", "content": text}
        reject_surrogates(text, f"The instruction or a description of {compiled.display_name}")
        turns = [turn for demo in demos for turn in self.demo_turns(signature, demo)]
        schema = compiled.outputs.json_schema if self.format == "json" else None
        return Prefix([system, *turns], schema, tools)

    def demo_turns(self, signature: SignatureMeta, demo: _ExampleLike) -> list[Message]:
        """Format a demo as a user turn and an assistant turn.

        Args:
            signature: The signature of the predictor.
            demo: The demo. If it has no outputs, or none of the inputs, the result is empty.
        """
        if not isinstance(demo, Mapping | Example):
            raise InputError(f"A demo must be an Example or a dictionary of fields, got {type(demo).__name__}.")
        compiled = signature.compiled
        inputs, outputs = compiled.coerce_row(demo, "A demo")
        if not outputs or (not inputs and any(field.required for field in compiled.input_fields.values())):
            return []
        turns = self.input_turns(signature, inputs)
        # Without this note, the model would infer from the demo that these outputs are optional.
        missing_keys = [
            field.key for field in compiled.output_fields.values() if field.required and field.name not in outputs
        ]
        if missing_keys:
            turns[-1] = append_text(turns[-1], f"\n\n(This time only, leave out: {', '.join(missing_keys)})")
        return [*turns, self._build_assistant_turn(signature, outputs)]

    def input_turns(self, signature: SignatureMeta, inputs: dict[str, Any]) -> list[Message]:
        """Format inputs as the turns of each `History` input, followed by one user turn.

        Args:
            signature: The signature of the predictor.
            inputs: The validated inputs, by field name.
        """
        compiled = signature.compiled
        layout = get_input_layout(compiled)
        turns: list[Message] = []
        for name, value in inputs.items():
            if isinstance(value, str) and not value.isascii():
                reject_surrogates(value, f"The input {name} of {compiled.display_name}", name)
        if layout.history_fields:
            inputs = dict(inputs)
            for name in layout.history_fields:
                if history := inputs.pop(name, None):
                    turns += self.history_turns(signature, name, history.messages)
        if layout.single_text_field and self.format == "json":
            # A single input cannot be confused with another, so it needs no label or escaping.
            text = inputs.get(layout.single_text_field)
            if text and not text.isspace() and not resembles_reply(text):
                turns.append({"role": "user", "content": text})
                return turns
        turns.append(build_user_turn(self._format_fields, compiled.inputs, inputs))
        return turns

    @abstractmethod
    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        """Format outputs as a well-formed reply.

        Args:
            signature: The signature of the predictor.
            values: The typed outputs, by field name.
        """

    def parse(self, signature: SignatureMeta, reply: Reply, inputs: Mapping[str, object]) -> ParsedReply:
        """Parse a reply into typed outputs and their metadata. Raises `AdapterParseError` if it is invalid.

        Args:
            signature: The signature of the predictor.
            reply: The model's reply.
            inputs: The inputs of the call. They are used to detect echoes, and are passed to model validators.
        """
        compiled = signature.compiled
        if reply.finish_reason == "length":
            raise TruncatedReplyError(
                f"The reply for {compiled.display_name} was cut off at the token limit. "
                "Raise max_tokens, or ask for less.",
                failures=[FieldFailure(name, name, "the reply was cut off") for name in compiled.output_fields],
                raw=reply.text,
            )
        keys = get_input_layout(compiled).keys
        parsed = parse_reply(compiled.outputs, reply.text, prefer=self.format, input_keys=keys, inputs=inputs)
        if compiled.has_rules:
            return validate_outputs(compiled, parsed, inputs, reply.text)
        return parsed

    def repair_turn(self, signature: SignatureMeta, error: AdapterParseError) -> Message:
        """Build the user turn that lists the validation failures and requests a corrected reply.

        Args:
            signature: The signature of the predictor.
            error: The error that `parse` raised.
        """
        reasons = _describe_failures(signature, error)
        bullets = "".join(f"- {collapse_whitespace(reason)}\n" for reason in reasons)
        output_format = "as one JSON object" if self.format == "json" else "with each section under its marker"
        output_format = self.reply_format_hint or output_format
        return {
            "role": "user",
            "content": f"That reply cannot be used:\n{bullets}Write it again in full, {output_format}.",
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def history_turns(self, signature: SignatureMeta, name: str, rows: Sequence[_ExampleLike]) -> list[Message]:
        """Format each message of a `History` as a user turn for its inputs and an assistant turn for its outputs.

        Args:
            signature: The signature of the predictor.
            name: The name of the `History` input.
            rows: Its messages.
        """
        try:
            return [turn for row in rows for turn in self._format_history_message(signature, name, row)]
        except InputError as error:
            raise InputError(str(error), failures=[FieldFailure(name, f"{name}.messages", str(error))]) from None

    def _format_history_message(self, signature: SignatureMeta, name: str, row: _ExampleLike) -> list[Message]:
        compiled = signature.compiled
        inputs, outputs = compiled.coerce_row(row, f"A message in {name}")
        history_fields = get_input_layout(compiled).history_fields
        inputs = {key: value for key, value in inputs.items() if key not in history_fields}
        if not inputs and not outputs:
            field_names = ", ".join(field for field in compiled.fields if field not in history_fields)
            raise InputError(
                f"A message in {name} has the keys {list(row)}. "
                f"Expected fields of {compiled.display_name}: {field_names}."
            )
        turns = self.input_turns(signature, inputs) if inputs else []
        if outputs:
            return [*turns, self._build_assistant_turn(signature, outputs)]
        return turns

    def _build_assistant_turn(self, signature: SignatureMeta, outputs: Mapping[str, object]) -> Message:
        title = signature.compiled.display_name
        try:
            text = self.output_text(signature, outputs)
        except ValueError as error:
            raise InputError(f"An earlier output of {title} cannot be written as text or JSON: {error}") from error
        reject_surrogates(text, f"An earlier output of {title}")
        return {"role": "assistant", "content": text}

    def _describe_inputs(self, compiled: CompiledSignature) -> list[str]:
        """Return one line for each input that has a description. Other inputs are not described."""
        lines = []
        for field in compiled.input_fields.values():
            description = collapse_whitespace(field.desc)
            shape = ""
            if field.annotation is not str or field.constraints:
                description, shape = _describe_input(compiled.inputs, field.key, description)
            if description or shape:
                lines.append(f"Input {field.key}: {' '.join(filter(None, [description, shape]))}")
        return lines

    @abstractmethod
    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str: ...

    @abstractmethod
    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str: ...


class JSONAdapter(Adapter):
    """Requests one JSON object, constrained by the output schema if the provider supports that."""

    format = "json"

    def __init__(self, *, use_native_function_calling: bool = True) -> None:
        """Create the adapter.

        Args:
            use_native_function_calling: Has no effect. An agent uses native tool calls if its model supports them.
        """

    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        record = signature.compiled.outputs
        members = []
        for name, value in record.dump_values(values, decimals=record.has_decimals).items():
            key = record.fields[name].key
            text = format_json(value)
            if is_field_placeholder(value, key):  # escape it, so that it is not parsed as a placeholder
                text = f'"\\u{ord(value[0]):04x}{text[2:]}'
            members.append(f"{format_json(key)}: {text}")
        return disambiguate_escapes(f"{{{', '.join(members)}}}")

    def _describe_inputs(self, compiled: CompiledSignature) -> list[str]:
        lines = super()._describe_inputs(compiled)
        if name := get_input_layout(compiled).single_text_field:
            field = compiled.input_fields[name]
            lines = [line for line in lines if not line.startswith(f"Input {field.key}:")]
            lines.append(
                f"The user gives the {field.key}" + (f": {collapse_whitespace(field.desc)}" if field.desc else ".")
            )
        return lines

    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        schema = compiled.outputs.prompt_schema
        formatter = SchemaFormatter(schema)
        return "\n".join([f"{opening} in JSON: {formatter.format_schema(schema)}", *formatter.format_definitions()])

    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str:
        return format_labelled_inputs(record, values)


class ChatAdapter(Adapter):
    """Requests each output after a `[[ ## name ## ]]` marker: strings verbatim, and other values as JSON."""

    format = "markers"

    def __init__(self, *, use_native_function_calling: bool = False, use_json_adapter_fallback: bool = True) -> None:
        """Create the adapter.

        Args:
            use_native_function_calling: Has no effect. An agent uses native tool calls if its model supports them.
            use_json_adapter_fallback: Has no effect. A predictor's `max_repairs` limits the additional calls.
        """

    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        return format_markers(signature.compiled.outputs, values, completed=True)

    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        schema = compiled.outputs.prompt_schema
        formatter = SchemaFormatter(schema)
        sections = []
        for key, field_schema in schema["properties"].items():
            hint = formatter.format_schema(field_schema)
            if hint.startswith("string"):
                hint = "text" + hint.removeprefix("string")
            if hint[0] in "[{" or hint[0].isupper():
                hint = f"JSON: {hint}"
            description = formatter.describe_property(schema, key)
            if description:
                hint += f"; {description}"
            sections.append(f"[[ ## {key} ## ]]\n<{hint}>")
        output_format = "\n\n".join([*sections, "[[ ## completed ## ]]"])
        return "\n".join(
            [*formatter.format_definitions(), f"{opening} in this form, filling in each <...>:\n", output_format]
        )

    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str:
        return format_markers(record, values, completed=False)


def _describe_failures(signature: SignatureMeta, error: AdapterParseError) -> list[str]:
    """Return one line for each failure in `error`, using the field keys that appear in the prompt."""
    if isinstance(error, TruncatedReplyError):
        return ["it was cut off at the length limit, so be briefer"]
    fields = signature.output_fields
    reasons = []
    for name, path, reason in error.failures[:_MAX_REPORTED_FAILURES]:
        if name in fields:
            path = fields[name].key + path.removeprefix(name)
        reasons.append(f"{path}: {reason}")
    omitted_count = len(error.failures) - _MAX_REPORTED_FAILURES
    if omitted_count > 0:
        reasons.append(f"and {omitted_count} more")
    return reasons or [str(error)]


def _describe_input(record: FieldSetValidator, key: str, desc: str) -> tuple[str, str]:
    """Return an input's description, and its type notation if any nested field has a description."""
    schema = record.json_schema
    formatter = SchemaFormatter(schema)
    shape = "\n".join([formatter.format_schema(schema["properties"][key]), *formatter.format_definitions()])
    description = formatter.get_description(schema["properties"][key]) or desc
    if " // " not in shape:
        return description, ""
    return description, shape


_JSON_ADAPTER = JSONAdapter()
_CHAT_ADAPTER = ChatAdapter()


def get_marker_adapter() -> Adapter:
    """Return the shared `ChatAdapter`."""
    return _CHAT_ADAPTER


def get_default_adapter(capabilities: Capabilities) -> Adapter:
    """Return `JSONAdapter` if the model supports structured output, and `ChatAdapter` otherwise."""
    return _JSON_ADAPTER if capabilities.structured_output else _CHAT_ADAPTER


class ProseAdapter(ChatAdapter):
    """Requests plain text, and uses the entire reply as the signature's single str output."""

    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        return "".join(values.values())

    def parse(self, signature: SignatureMeta, reply: Reply, inputs: Mapping[str, object]) -> ParsedReply:
        with suppress(AdapterParseError):  # the model may use markers or JSON anyway
            return super().parse(signature, reply, inputs)
        values = dict.fromkeys(signature.output_fields, reply.text.strip())
        labelled = format_markers(signature.compiled.outputs, values, completed=True) if reply.text.strip() else ""
        return super().parse(signature, replace(reply, text=labelled), inputs)

    def repair_turn(self, signature: SignatureMeta, error: AdapterParseError) -> Message:
        return {"role": "user", "content": f"That reply cannot be used: {error}\nWrite it again, in plain text."}

    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        return f"{opening} in plain text: {''.join(field.desc for field in compiled.output_fields.values())}."
