"""The fallback parser for malformed replies. It never accepts a draft, an echoed input or an example as the answer."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from declaim.adapters.markers import COMPLETED_MARKER, MarkerSection, is_placeholder, iter_strings, split_markers
from declaim.core.errors import FieldFailure
from declaim.signatures.coercion.containers import normalize_key
from declaim.signatures.coercion.discarded_text import is_correction, is_inert_preamble, is_inert_trailer
from declaim.signatures.coercion.lenient_json import (
    DuplicateValues,
    MalformedJsonError,
    ParsedJsonObject,
    UnquotedText,
    add_entry,
    parse_json,
    parse_json_at,
    parse_valid_json,
)
from declaim.signatures.coercion.scalars import CoercionError, CoercionState
from declaim.signatures.coercion.text_parsers import decode_quoted_string, strip_code_fence
from declaim.signatures.coercion.unions import try_coerce
from declaim.signatures.validator import FieldSetValidator, make_field_failure

_MAX_ANSWERS = 100
_OBJECT_START = r"""(?:\[\s*+)?\{(?=\s*+(?:["'“”‘}]|//|/\*|#\s|[\w$ -]{1,80}+:))"""
_PREMATURE_CLOSE = r"""\s*+,\s*+["'][^"'\n]{1,80}+["']\s*+:|[^\n"{]{0,200}+"\s*+\}"""
_OVERRIDING_KEY = "error|refus|correct(?:ed|ion)|revis|updated|final|actual"
_LABEL = r"(?m)^(?:[-*] )?(?:#{1,4} )?\**+([^\W\d][\w -]{0,60}+)\**+(?::\**+(?=\s|\Z)|(?:##)?[ \t\r]*+$)"


class UnparsableReplyError(Exception):
    """The reply contains no unambiguous answer. The message is sent to the model in the repair turn."""


class LenientParser:
    """Collects the uncoerced value, the raw text and the parsing flags of each field in one reply."""

    def __init__(self, record: FieldSetValidator, input_keys: Collection[str], inputs: Mapping[str, object]) -> None:
        self.record = record
        self.values: dict[str, Any] = {}
        self.raw: dict[str, str] = {}
        self.flags: dict[str, list[str]] = {}
        self.failures: list[FieldFailure] = []
        self.has_answer = False
        self._input_keys = [key for key in input_keys if key not in record.coercer.members]
        self._inputs = inputs
        self._unknown_values: dict[str, Any] = {}
        self._answer_count = 0

    def find_single_object(self, text: str) -> tuple[str, bool] | None:
        """Return the only JSON object in `text` and whether it is the entire reply, or None if a scan is needed."""
        start = text.find("{")
        end = text.rfind("}") + 1
        if not 0 <= start < end:
            return None
        source = text[start:end]
        before = text[:start]
        after = text[end:]
        if _is_entire_reply(text, start, end):
            return source, True
        if "[" in before or "[" in after or "{" in after or after.lstrip().startswith(",") or ":" not in source:
            return None
        if not is_inert_preamble(before, source) or not is_inert_trailer(after, source, self._labels):
            return None
        if self._is_echo(source):
            return None
        return source, False

    def parse_text(self, text: str, prefer: str) -> None:
        """Collect the fields in `text`. Raises `UnparsableReplyError` if it contains no answer."""
        if text.lstrip().startswith('"'):
            inner = decode_quoted_string(text.lstrip())
            if type(inner) is str and inner.startswith("{"):
                text = inner
        input_texts = iter_strings(self._inputs) if "#" in text else ()
        sections = split_markers(self.record, text, input_texts)
        end = sections[0].start if sections else len(text)
        json_flags = [] if prefer == "json" else ["other_format"]
        marker_flags = ["other_format"] if prefer == "json" else []
        if self._scan_objects(text, end, json_flags) > end:  # the first marker is inside a JSON string
            self.values = {}
            self.raw = {}
            self.has_answer = False
            self._scan_objects(text, len(text), json_flags)
        else:
            if not self.has_answer and any(section.key for section in sections):
                _check_preamble(text[:end], text[end:])
            for section in sections:
                self._add_section(section, marker_flags)
        if not self.has_answer and not any(section.key for section in sections):
            self._scan_unstructured(text[:end].strip())
        # A marker reply without values is valid if every output has a default.
        is_empty_answer = bool(sections) and sections[-1].key is None and not self._unknown_values and not end
        if not self.has_answer and not is_empty_answer:
            raise UnparsableReplyError("none of the fields can be found in it" if text else "it is empty")
        self._check_unknown_values()
        unknown_keys = self.record.coercer.find_misplaced_keys(self._unknown_values, self.values)
        self.failures += [make_field_failure(*unknown_key) for unknown_key in unknown_keys]

    @property
    def _labels(self) -> frozenset[str]:
        cache = self.record.derived_cache
        if "labels" not in cache:
            cache["labels"] = frozenset(_iter_labels(self.record.json_schema))
        labels: frozenset[str] = cache["labels"]
        return labels

    def _check_trailer(self, text: str, *, after_terminator: bool = False) -> None:
        """Reject the reply unless `text`, which follows the answer, can be discarded."""
        if not text or text.isspace():
            return
        answer = "\n".join(f"{name} {raw}" for name, raw in self.raw.items())
        if not is_inert_trailer(text, answer, self._labels, after_terminator=after_terminator):
            raise UnparsableReplyError("the text after the answer may change it; give the final answer alone")

    def _check_unknown_values(self) -> None:
        """Reject the reply if an extra field reports an error or overrides the answer."""
        for key, value in self._unknown_values.items():
            is_empty = not value or str(value).lower() in ("false", "none", "null")
            if not is_empty and re.search(_OVERRIDING_KEY, normalize_key(key)) and value not in self.values.values():
                raise UnparsableReplyError(f"the extra field {key[:60]!r} may change the answer")

    def _add_value(self, key: str, value: object, raw: str, flags: list[str]) -> None:
        """Record `value` for the field that `key` names. `...` represents an unfilled placeholder."""
        member = self.record.coercer.find_member(key)
        if not member:
            if key not in self._input_keys:
                self._unknown_values[key] = value
            return
        name = member.key
        self.has_answer = True
        if not member.coercer.accepts_any_string:
            inner = _unwrap_own_key(key, value)
            if inner is not ... and isinstance(try_coerce(member.coercer, value, CoercionState()), CoercionError):
                value = inner
                flags = [*flags, "envelope"]
        if self.values.get(name) is ...:  # the reply echoed the template before the answer
            del self.values[name]
        elif value is ... and name in self.values:
            return
        add_entry(self.values, name, value)
        self.raw[name] = raw
        if key != self.record.fields[name].key:
            flags = [*flags, "key_spelling"]
        self.flags[name] = flags

    def _add_section(self, section: MarkerSection, flags: list[str]) -> None:
        key, _, text, is_json = section
        if key is None:
            self._scan_after_terminator(text)
            return
        is_extra_field = not self.record.coercer.find_member(key) and key not in self._input_keys
        if self.has_answer and is_extra_field and is_correction(text):
            raise UnparsableReplyError(f"the extra field {key[:60]!r} may change the answer")
        value: object = ... if is_placeholder(text, key) else UnquotedText(text)
        if is_json and (member := self.record.coercer.find_member(key)):
            try:
                value = parse_json(strip_code_fence(text))
            except MalformedJsonError as error:
                self.failures.append(FieldFailure(member.key, member.key, f"expected JSON, but {error.reason}"))
        self._add_value(key, value, text, flags)

    def _scan_after_terminator(self, text: str) -> None:
        if text and any(COMPLETED_MARKER in input_text for input_text in iter_strings(self._inputs)):
            raise UnparsableReplyError(f"text follows {COMPLETED_MARKER}; write a value that contains it as JSON")
        answer_count = self._answer_count
        self._scan_objects(text, len(text), ["other_format"])
        if self.has_answer and self._answer_count == answer_count:
            self._check_trailer(text, after_terminator=True)

    def _scan_objects(self, text: str, stop: int, flags: list[str]) -> int:
        """Collect fields from each JSON object that starts before `stop`. Return the end index of the last one."""
        opening = re.compile(_OBJECT_START)
        position = 0
        answer_end = 0
        while match := opening.search(text, position):
            start = match.start()
            if start >= stop:
                break
            try:
                value, position = parse_json_at(text, start)
            except MalformedJsonError as error:
                position = max(error.position, match.end())
                self._reject_malformed_answer(error, text[match.end() : position + 1], spans_marker=position > stop)
                continue
            candidates = self.record.coercer.find_member_mappings(value, self._input_keys)
            is_entire_reply = _is_entire_reply(text, start, position)
            self.has_answer |= value == {} and is_entire_reply
            if not candidates or (not is_entire_reply and self._is_echo(text[start:position])):
                continue
            if not _is_unfilled_template(candidates):
                _check_preamble(text[answer_end:start], text[start:position])
            if re.compile(_PREMATURE_CLOSE).match(text, position):
                raise UnparsableReplyError("its JSON object closes too early")
            object_flags = [*flags, *_get_syntax_flags(text[start:position], is_entire_reply)]
            for candidate in candidates:
                self._add_object(candidate, object_flags if candidate is value else [*object_flags, "envelope"])
            answer_end = position
        if answer_end and ... not in self.values.values():
            self._check_trailer(text[answer_end:stop])
        return position

    def _add_object(self, candidate: Mapping[str, Any], flags: list[str]) -> None:
        self._answer_count += 1
        if self._answer_count > _MAX_ANSWERS:
            raise UnparsableReplyError("it holds many answers")
        for key, value in candidate.items():
            self._add_value(key, value, get_raw_text(candidate, key), flags)

    def _reject_malformed_answer(self, error: MalformedJsonError, content: str, *, spans_marker: bool) -> None:
        """Reject the reply if the malformed JSON may be the answer. Braces in prose are ignored."""
        names = [member.key for key in error.keys if (member := self.record.coercer.find_member(key))]
        if names or spans_marker or content.lstrip().startswith(('"', "'", "“")):
            location = f" at {names[0]}" if names else ""
            raise UnparsableReplyError(f"its JSON is broken{location}: {error.reason}")

    @cached_property
    def _input_text(self) -> str:
        data = [value for value in self._inputs.values() if not isinstance(value, str)]
        with suppress(ValueError):
            return _remove_whitespace("\0".join([*iter_strings(self._inputs), to_json(data, fallback=str).decode()]))
        return _remove_whitespace("\0".join(iter_strings(self._inputs)))

    def _is_echo(self, source: str) -> bool:
        if self._inputs and _remove_whitespace(source) in self._input_text:
            self._add_object({}, [])  # counts toward _MAX_ANSWERS, because each search is linear in the input size
            return True
        return False

    def _scan_unstructured(self, text: str) -> None:
        """Collect fields from a reply without markers or an object: from tags, labels, or the single field's value."""
        if not text or (self._inputs and _remove_whitespace(text) in self._input_text and re.search("[:<{]", text)):
            return
        body = strip_code_fence(text)
        if re.match(r'"\w++"\s*+:', body):
            self._scan_objects(f"{{{body}}}", 1, ["json_syntax"])
            return
        for key, value in _parse_tags(body) or self._parse_labels(body):
            self._add_value(key, ... if is_placeholder(value, key) else value, str(value), ["other_format"])
        if self.has_answer or len(self.record.fields) != 1:
            return
        [member] = self.record.coercer.members.values()
        # A model refusal must not be accepted as a str or as None, nor an unrelated object as a dict.
        if member.coercer.accepts_any_string or body.lower().strip(".") in ("none", "n/a"):
            return
        if body.startswith("{") and not any(
            map(member.coercer.find_member, re.findall(r"""["'](\w+)["']\s*+:""", body[:200]))
        ):
            return
        outcome = try_coerce(member.coercer, UnquotedText(text), CoercionState())
        if isinstance(outcome, tuple) and not ("list_from_text" in outcome[0] and body[:1].isalpha()):
            self._add_value(self.record.fields[member.key].key, UnquotedText(text), text, ["unlabelled"])

    def _parse_labels(self, text: str) -> list[tuple[str, str]]:
        """Parse `name: value` lines or headings. The first label must start the text."""
        opening = re.match(r"(?i)(?:sure|here|okay)\b[^\n]*[:.!]\s*\n", text)
        if opening and opening.end() < len(text) and is_inert_preamble(opening[0], text):
            text = text[opening.end() :]
        labels = [match for match in re.finditer(_LABEL, text) if ":" in match[0] or match[0][0] in "#*"]
        known = [match for match in labels if self.record.coercer.find_member(match[1].strip())]
        if (
            not known or known[0].start() or len(known) < len(labels)
        ):  # an unknown label makes the end of a value ambiguous
            return []
        ends = [*(match.start() for match in known[1:]), len(text)]
        pairs = [(match[1].strip(), text[match.end() : end].strip()) for match, end in zip(known, ends, strict=True)]
        if any(not value or re.match(r"[|>][+-]?\s", value) for _, value in pairs) or "\n\n" in pairs[-1][1]:
            return []
        return [(key, decode_quoted_string(value)) for key, value in pairs]


def _is_entire_reply(text: str, start: int, end: int) -> bool:
    return start < 20 and not text[:start].strip("`\n\r jsonJSON") and not text[end:].strip("`\n\r ")


def _check_preamble(text: str, answer: str) -> None:
    if text and not is_inert_preamble(text, answer):
        raise UnparsableReplyError("the text before the answer presents it as an example, a draft or a guess")


def _iter_labels(schema: object) -> Iterator[str]:
    """Yield the lowercase labels anywhere in a JSON Schema, including those of booleans."""
    if isinstance(schema, dict):
        if schema.get("type") == "boolean":
            yield from ("true", "false")
        if isinstance(schema.get("enum"), list):
            yield from (str(label).lower() for label in schema["enum"])
        if "const" in schema:
            yield str(schema["const"]).lower()
        schema = list(schema.values())
    if isinstance(schema, list):
        for child in schema:
            yield from _iter_labels(child)


def _parse_tags(text: str) -> list[tuple[str, str]]:
    """Parse a text that consists only of `<name>value</name>` elements. Any other text gives an empty list."""
    opening = re.compile(r"\s*+<(\w{1,80})>")
    pairs: list[tuple[str, str]] = []
    position = 0
    while tag := opening.match(text, position):
        end = text.find(f"</{tag[1]}>", tag.end())
        if end < 0:
            break
        pairs.append((tag[1], UnquotedText(text[tag.end() : end].strip())))
        position = end + len(tag[1]) + 3
    return pairs if position == len(text) else []


def _unwrap_own_key(key: str, value: object) -> object:
    """Return the inner value of `key: value` or `{"key": value}`, and `...` for anything else."""
    if isinstance(value, UnquotedText):
        if label := re.match(rf"(?i)\**{re.escape(key)}\**\s?[:=]\**\s*+", value):
            return UnquotedText(value[label.end() :])
        if key in value[:100]:
            with suppress(MalformedJsonError):
                value = parse_json(strip_code_fence(value))
    if isinstance(value, dict) and len(value) == 1 and normalize_key(next(iter(value))) == normalize_key(key):
        return next(iter(value.values()))
    return ...


def _is_unfilled_template(candidates: list[Mapping[str, Any]]) -> bool:
    return all(value is ... for candidate in candidates for value in candidate.values())


def _get_syntax_flags(source: str, is_entire_reply: bool) -> list[str]:
    flags = []
    if not is_entire_reply:
        flags.append("json_in_text")
    if parse_valid_json(source) is None:
        flags.append("json_syntax")
    return flags


def get_raw_text(candidate: Mapping[str, Any], key: str) -> str:
    """Return the content of a string member, or the source text of any other member."""
    value = candidate[key]
    if isinstance(value, DuplicateValues):
        value = value.values[-1]
    if isinstance(value, str) or not isinstance(candidate, ParsedJsonObject):
        return str(value)
    return candidate.source[slice(*candidate.spans[key])]


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
