"""Formatting of a signature's inputs as history turns, text and attachments."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import get_args, get_origin

from pydantic_core import to_json

from declaim.core.errors import FieldFailure, InputError
from declaim.core.messages import MediaPart, Message, TextPart, current_attachments
from declaim.signatures.compiled import CompiledSignature
from declaim.signatures.validator import FieldSetValidator

_QUOTE_RUN = re.compile('"{3,}')


@dataclass(frozen=True, slots=True)
class InputLayout:
    history_fields: tuple[str, ...]  # the inputs that are formatted as earlier turns
    single_text_field: str | None  # the name of the only other input, if its type is str
    keys: frozenset[str]


def get_input_layout(compiled: CompiledSignature) -> InputLayout:
    """Return the input layout of `compiled`, which is computed once."""
    layout: InputLayout | None = compiled.derived_cache.get("layout")
    if layout is None:
        fields = compiled.input_fields.values()
        history_fields = tuple(field.name for field in fields if _is_history(field.annotation))
        other_fields = [field for field in fields if field.name not in history_fields]
        single_text_field = None
        if len(other_fields) == 1 and other_fields[0].annotation is str:
            single_text_field = other_fields[0].name
        layout = InputLayout(history_fields, single_text_field, frozenset(field.key for field in fields))
        compiled.derived_cache["layout"] = layout
    return layout


def _is_history(annotation: object) -> bool:
    origin = get_origin(annotation)
    if origin is not None:
        is_wrapper = origin.__module__ in ("types", "typing")  # a union, or Annotated
        return is_wrapper and any(map(_is_history, get_args(annotation)))
    if getattr(annotation, "input_only", False) is not True:
        return False
    from declaim.core.media import History  # already loaded, since the annotation is one of its classes

    return isinstance(annotation, type) and issubclass(annotation, History)


def reject_surrogates(text: str, subject: str, field: str | None = None) -> None:
    """Raise `InputError` if `text` contains a lone surrogate, which cannot be encoded in a request."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        reason = f"contains a lone surrogate, {text[error.start]!r}, at index {error.start}"
        failures = [FieldFailure(field, field, reason)] if field else []
        fix = 'Fix its decoding or truncation, or pass text.encode(errors="replace").decode().'
        raise InputError(f"{subject} {reason}. {fix}", failures=failures) from None


def resembles_reply(text: str) -> bool:
    """Return whether `text` could be parsed as JSON or markers if the model echoed it."""
    return "{" in text or "[[" in text


def format_labelled_inputs(record: FieldSetValidator, values: Mapping[str, object]) -> str:
    """Format `values` as `name: value` lines. A str that is not one printable line is fenced, without escaping."""
    entries = []
    for name, value in record.dump_values(values, polymorphic=True).items():
        key = record.fields[name].key
        if not isinstance(value, str):
            entries.append(f"{key}: {to_json(value, inf_nan_mode='strings').decode()}")
        elif '"""' in value:
            fence = max(_QUOTE_RUN.findall(value), key=len) + '"'
            entries.append(f"{key}: {fence}\n{value}\n{fence}")
        elif "\n" not in value and value.strip() and value.isprintable():
            entries.append(f"{key}: {value}")
        else:
            entries.append(f'{key}: """\n{value}\n"""')
    return "\n".join(entries)


def build_user_turn(
    format_inputs: Callable[[FieldSetValidator, Mapping[str, object]], str],
    record: FieldSetValidator,
    values: Mapping[str, object],
) -> Message:
    """Build a user turn from the text that `format_inputs` returns, followed by each attachment and its tag."""
    collected: dict[int, tuple[str, MediaPart]] = {}
    token = current_attachments.set(collected)
    try:
        text = format_inputs(record, values) or "Give your reply."
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"An input of {record.name} cannot be written as text or JSON: {error}") from error
    finally:
        current_attachments.reset(token)
    if not collected:
        return {"role": "user", "content": text}
    parts: list[TextPart | MediaPart] = []
    for tag, part in collected.values():
        parts += [{"type": "text", "text": f"{text}\n\n{tag}:".lstrip("\n")}, part]
        text = ""
    return {"role": "user", "content": parts}
