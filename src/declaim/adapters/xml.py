"""`XMLAdapter`: each field is one XML element."""

import re
from collections.abc import Mapping
from html import escape
from typing import Any, override

from declaim.adapters.adapter import Adapter, ChatAdapter, get_marker_adapter
from declaim.adapters.json_formatting import format_json
from declaim.adapters.output_validation import validate_outputs
from declaim.adapters.parser import ParsedReply
from declaim.adapters.schema_description import SchemaFormatter
from declaim.adapters.thinking import split_thinking
from declaim.core.errors import AdapterParseError, FieldFailure
from declaim.core.messages import Reply
from declaim.core.metadata import FieldMetadata
from declaim.signatures.coercion.lenient_json import UnquotedText
from declaim.signatures.compiled import CompiledSignature
from declaim.signatures.signature import SignatureMeta
from declaim.signatures.validator import MAX_LENGTH, FieldSetValidator

_OPENING_TAG = re.compile(r"\s*+<([^<>\n]{1,200})>")
_FENCED_REPLY = re.compile(r"```(?:xml)?\n(.*)```", re.DOTALL)
_CDATA_SECTION = re.compile(r"\s*+<!\[CDATA\[(.*)\]\]>\s*+", re.DOTALL)
_ENTITY = re.compile(r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});")
_NAMED_ENTITIES = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}


class XMLAdapter(ChatAdapter):
    """Requests each output in a `<name>` element: strings as escaped text, and other values as JSON."""

    reply_format_hint = "with each output in its own XML element, and no text outside them"

    @override
    def get_tool_loop_adapter(self) -> Adapter:
        return get_marker_adapter()

    @override
    def output_text(self, signature: SignatureMeta, values: Mapping[str, Any]) -> str:
        return self._format_fields(signature.compiled.outputs, values)

    @override
    def parse(self, signature: SignatureMeta, reply: Reply, inputs: Mapping[str, object]) -> ParsedReply:
        compiled = signature.compiled
        record = compiled.outputs
        parts = split_thinking(record, reply.text) if len(reply.text) <= MAX_LENGTH else None
        has_elements = any(f"<{field.key}>" in reply.text for field in record.fields.values())
        is_xml = has_elements and not reply.text.lstrip().startswith(("{", "[["))
        if parts is None or not is_xml or reply.finish_reason == "length":
            return super().parse(signature, reply, inputs)
        thinking, answer = parts
        try:
            texts = _read_elements(record, answer)
            values, flags = record.coerce_with_flags(
                {
                    name: text if record.fields[name].annotation is str else UnquotedText(text)
                    for name, text in texts.items()
                }
            )
        except AdapterParseError as error:
            message = f"The reply for {record.name} cannot be used. {error}. The reply began: {reply.text[:200]!r}"
            raise AdapterParseError(message, failures=error.failures, raw=reply.text) from None
        fields = {name: FieldMetadata(texts.get(name, ""), flags.get(name, ("default",))) for name in record.fields}
        parsed = ParsedReply(values, fields, thinking)
        return validate_outputs(compiled, parsed, inputs, reply.text) if compiled.has_rules else parsed

    @override
    def _describe_reply(self, compiled: CompiledSignature, opening: str) -> str:
        schema = compiled.outputs.prompt_schema
        formatter = SchemaFormatter(schema)
        lines = [f"{opening} with only these XML elements. Escape & and <, and write lists and objects as JSON."]
        for key, field_schema in schema["properties"].items():
            hints = [formatter.format_schema(field_schema), formatter.describe_property(schema, key)]
            lines.append(f"<{key}>: {'; '.join(filter(None, hints))}")
        return "\n".join([*formatter.format_definitions(), *lines])

    @override
    def _format_fields(self, record: FieldSetValidator, values: Mapping[str, object]) -> str:
        elements = []
        for name, value in record.dump_values(values, polymorphic=True).items():
            key = record.fields[name].key
            is_raw_text = isinstance(value, str) and record.coercer.members[name].coercer.is_raw_text
            text = value if is_raw_text else format_json(value)
            elements.append(f"<{key}>\n{escape(text, quote=False)}\n</{key}>")
        return "\n".join(elements)


def _read_elements(record: FieldSetValidator, answer: str) -> dict[str, str]:
    """Return the unescaped text of each element by field name. Raises `AdapterParseError` for any other content."""
    answer = answer.strip()
    if fenced := _FENCED_REPLY.fullmatch(answer):
        answer = fenced[1].strip()
    names_by_key = {field.key: name for name, field in record.fields.items()}
    texts: dict[str, str] = {}
    position = 0
    while position < len(answer):
        tag = _OPENING_TAG.match(answer, position)
        if not tag or tag[1] not in names_by_key:
            raise _make_error("reply", f"expected an output element, got {answer[position : position + 40]!r}")
        name = names_by_key[tag[1]]
        closing_tag = f"</{tag[1]}>"
        end = answer.find(closing_tag, tag.end())
        if end < 0 or name in texts:
            raise _make_error(name, f"expected exactly one <{tag[1]}> element, closed by {closing_tag}")
        body = answer[tag.end() : end].removeprefix("\n").removesuffix("\n")
        if cdata := _CDATA_SECTION.fullmatch(body):
            texts[name] = cdata[1]
        elif body.lstrip().startswith("<") and not record.coercer.members[name].coercer.is_raw_text:
            raise _make_error(name, "expected JSON, got nested elements")
        else:
            texts[name] = _ENTITY.sub(_decode_entity, body)
        position = end + len(closing_tag)
    return texts


def _decode_entity(entity: re.Match[str]) -> str:
    name = entity[1]
    if name in _NAMED_ENTITIES:
        return _NAMED_ENTITIES[name]
    code_point = int(name[2:], 16) if name.startswith("#x") else int(name[1:])
    is_character = code_point <= 0x10FFFF and not 0xD800 <= code_point <= 0xDFFF
    return chr(code_point) if is_character else entity[0]


def _make_error(name: str, reason: str) -> AdapterParseError:
    failure = FieldFailure(name, name, reason)
    return AdapterParseError(str(failure), failures=[failure])
