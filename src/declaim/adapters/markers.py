"""Formatting and splitting of the `[[ ## field ## ]]` format.

A str follows its marker verbatim. A value that would not round-trip that way is written as JSON after a marker tagged
`(JSON)`, and the markers inside it are escaped.
"""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

from pydantic_core import to_json

from declaim.adapters.json_formatting import format_json
from declaim.signatures.coercion.containers import normalize_key
from declaim.signatures.coercion.lenient_json import UnquotedText, disambiguate_escapes
from declaim.signatures.coercion.scalars import JSON_NUMBER, Coercer, CoercionState, StringCoercer
from declaim.signatures.coercion.unions import try_coerce
from declaim.signatures.validator import FieldSetValidator

COMPLETED_MARKER = "[[ ## completed ## ]]"
JSON_TAG = " (JSON)"
MARKER_PATTERN = re.compile(
    r"(\[(?:\[ ## (?:(?!##)[^\n]){1,200}? ## \]\]"
    r"|(?: ?\[[^\S\n]{0,3}+#|[ \t]{0,3}+##)#{0,3}+[^\[\]#\n]{1,80}+#{0,4}+[^\S\n]{0,3}+\](?: ?\])?"
    r"|\[[\w -]{1,80}+#{1,4}+ ?\]\]|\[ ?##[\w #]{1,80}+(?=\r?\n)|\[ ?#[\w #]{0,80}+\Z))"
)
# Emphasis, a colon or a type name that is part of the preceding marker.
MARKER_SUFFIX = r"\]?[*_`]{0,3}+(?::(?=[\s*]))?\**+(?: \((?:str|string|text|int|float|bool)\)(?=\r?\n))?(?=\s|\Z)"
MARKER_PREFIX_CHARACTERS = " \t*_`#>[-"  # may precede a marker at the start of a line
_HASHLESS_MARKER = r"(?m)^[ \t*]*+(\[\[[\w -]{1,80}+\]\])"
_MALFORMED_TERMINATOR = r"(?i)(?:\n#+|\n\[|\[\[) ?completed ?[#\]]*\Z"
_FENCE_LINE = r"(?m)^[ \t]*+(`{3,}+)([^`\n]*+)$"

type _TextSpan = tuple[int, int]


class MarkerSection(NamedTuple):
    key: str | None  # None after the closing marker
    start: int  # the index of the section's marker
    text: str
    is_json: bool = False


def format_marker(key: str) -> str:
    return f"[[ ## {key} ## ]]"


def get_marker_key(marker: str) -> str:
    if marker.startswith("[[ ## ") and marker.endswith(" ## ]]"):
        return marker[6:-6].strip()
    return marker.strip("[]# \t\xa0")


def is_placeholder(text: str, key: str) -> bool:
    """Return whether `text` is an unfilled template placeholder for `key`, or starts with a reasoning block."""
    if not text.startswith(("{", "<")):
        return False
    if text.startswith("<think>") and "</think>\n" in text:
        return True
    name = rf"(?:your )?{re.escape(key)}(?: here)?"
    return bool(
        re.fullmatch(rf"(?i)(?:\{{{name}\}}|<(?:{name}|\.\.\.|(?:text|string)(?:[;,] .*)?)>)(?:\s++# .*)?", text)
    )


def format_markers(record: FieldSetValidator, values: Mapping[str, object], *, completed: bool) -> str:
    """Format each value after its marker. With `completed`, the result is a reply that parses to the same values."""
    exact = completed and record.has_decimals
    sections = []
    for name, data in record.dump_values(values, decimals=exact, polymorphic=not completed).items():
        key = record.fields[name].key
        if isinstance(data, str):
            text = data
            may_contain_marker = completed or "[[" in text or "#" in text
            is_verbatim = not (may_contain_marker and _contains_marker(text))
        else:
            text = _format_escaped_json(data, exact=exact, is_reply=completed)
            is_verbatim = True
        if is_verbatim and completed and not isinstance(data, list | dict | Decimal):
            is_verbatim = _is_round_trip_safe(record.coercer.members[name].coercer, key, text, (values[name], data))
        if is_verbatim:
            sections.append(f"[[ ## {key} ## ]]\n{text}")
        else:
            text = _format_escaped_json(data, exact=exact, is_reply=completed)
            sections.append(f"{format_marker(key)}{JSON_TAG}\n{text}")
    if completed:
        sections.append(COMPLETED_MARKER)
    return "\n\n".join(sections)


def _contains_marker(text: str) -> bool:
    return bool(MARKER_PATTERN.search(text) or re.search(_HASHLESS_MARKER, text))


def _format_escaped_json(data: object, *, exact: bool, is_reply: bool) -> str:
    text = format_json(data, ",", ":") if exact else to_json(data, inf_nan_mode="strings").decode()
    if is_reply:
        text = disambiguate_escapes(text)
    return text.replace("#", "\\u0023") if MARKER_PATTERN.search(text) else text


def _is_round_trip_safe(shape: Coercer, key: str, text: str, expected_values: tuple[object, object]) -> bool:
    if text != text.strip() or is_placeholder(text, key):
        return False
    if "```" in text and (_find_fences(text)[1] is not None or count_fences(f"\n{text}") % 2):
        return False
    if (
        not shape.is_raw_text
        and isinstance(expected_values[0], str)
        and re.fullmatch(rf"null|true|false|{JSON_NUMBER}", text)
    ):
        return False
    if type(shape) in (StringCoercer, Coercer):
        return True
    outcome = try_coerce(shape, UnquotedText(text), CoercionState())
    return isinstance(outcome, tuple) and not outcome[0] and outcome[1] in expected_values


def count_fences(text: str) -> int:
    """Count the lines of `text`, other than the first, that start with a code fence."""
    return len(re.findall(r"\n[ \t]*+```", text)) if "`" in text else 0


def _find_fences(text: str, start: int = 0, end: int | None = None) -> tuple[list[_TextSpan], int | None]:
    """Return the spans of the closed code blocks, and the start index of an unclosed one, if any."""
    spans = []
    opening_fence = None
    for line in re.compile(_FENCE_LINE).finditer(text, start, len(text) if end is None else end):
        if opening_fence is not None and len(line[1]) >= len(opening_fence[1]) and not line[2].strip():
            spans.append((opening_fence.start(), line.end()))
            opening_fence = None
        elif opening_fence is None or len(line[1]) == len(opening_fence[1]):
            opening_fence = line
    return spans, opening_fence.start() if opening_fence else None


def iter_strings(value: object, depth: int = 0) -> Iterator[str]:
    """Yield the strings nested in `value`, to a depth of 8."""
    if isinstance(value, str):
        yield value
    elif depth < 8 and not isinstance(value, int | float | Enum):
        items: Iterable[object]
        if isinstance(value, list | tuple | set | frozenset):
            items = value
        elif isinstance(value, Mapping):
            items = value.values()
        else:
            items = getattr(value, "__dict__", {}).values()
        for item in items:
            yield from iter_strings(item, depth + 1)


def _find_echoes(text: str, inputs: Iterable[str]) -> Iterator[_TextSpan]:
    """Yield the spans of `text` that repeat an input that contains markers."""
    for input_text in inputs:
        input_text = input_text.strip()
        if MARKER_PATTERN.sub("", input_text).strip() in (
            input_text,
            "",
        ):  # an input of only markers would match the real markers
            continue
        position = text.find(input_text)
        while position >= 0:
            end = position + len(input_text)
            if not text[end : end + 1].isalnum():
                yield position, end
            position = text.find(input_text, end)


class _MarkerMatch(NamedTuple):
    key: str
    start: int
    end: int
    line_prefix: str | None  # the preceding text on its line, if that is only indentation and emphasis
    ends_line: bool
    quoted: bool
    is_truncated: bool  # the reply ends inside the marker


def _find_markers(record: FieldSetValidator, text: str) -> list[_MarkerMatch]:
    spans = [match.span() for match in MARKER_PATTERN.finditer(text)]
    hashed_keys = {normalize_key(get_marker_key(text[start:end])) for start, end in spans}
    for match in re.finditer(_HASHLESS_MARKER, text):
        normalized_key = normalize_key(match[1])
        if normalized_key not in hashed_keys and (
            normalized_key == "completed" or record.coercer.find_member(get_marker_key(match[1]))
        ):
            spans.append(match.span(1))
    markers: list[_MarkerMatch] = []
    suffix_pattern = re.compile(MARKER_SUFFIX)
    for start, end in sorted(spans):
        key = get_marker_key(text[start:end])
        is_known = record.coercer.find_member(key) or normalize_key(key) == "completed"
        if not is_known and text.count("#", start, end) < 2 and text[end - 1] == "]":
            continue  # a link such as [[#Heading]]
        _, newline, line = text[max(start - 60, 0) : start].rpartition("\n")
        numbered = re.fullmatch(r"\d+[.)] ", line) and (not markers or re.match(r"\d", markers[0].line_prefix or ""))
        starts_line = (newline or start <= 60) and (numbered or not line.strip(MARKER_PREFIX_CHARACTERS))
        line_prefix = line if starts_line else None
        is_truncated = end == len(text) and not text.endswith("]")
        quoted = bool(re.search(r"""(?<![\w.!?])[`"'“]\Z""", line)) and text.startswith(tuple("`\"'”"), end)
        if line_prefix is not None or (text.endswith("**", 0, start) and text.startswith("**", end)):
            start -= len(line_prefix) if line_prefix is not None else 2
            suffix = suffix_pattern.match(text, end)
            if suffix:
                end = suffix.end()
        ends_line = not text[end : end + 60].removeprefix(JSON_TAG).partition("\n")[0].strip()
        if line_prefix is not None and ends_line:
            quoted = False
        markers.append(_MarkerMatch(key, start, end, line_prefix, ends_line, quoted, is_truncated))
    return markers


def _exclude_spans(markers: list[_MarkerMatch], spans: list[_TextSpan]) -> list[_MarkerMatch]:
    """Return the markers that do not end inside one of `spans`, which must be sorted."""
    starts = [start for start, _ in spans]
    kept = []
    for marker in markers:
        index = bisect(starts, marker.end - 1)
        if index == 0 or spans[index - 1][1] <= marker.start:
            kept.append(marker)
    return kept


def _exclude_mentions(record: FieldSetValidator, markers: list[_MarkerMatch], text: str) -> list[_MarkerMatch]:
    """Remove the markers that are mentioned in a sentence and do not start a section."""
    last_heading = {normalize_key(marker.key): marker.start for marker in markers if marker.line_prefix is not None}
    kept: list[_MarkerMatch] = []
    for marker in markers:
        if marker.quoted:
            continue
        normalized_key = normalize_key(marker.key)
        is_inline = marker.line_prefix is None and (not kept or kept[-1].ends_line) and text[marker.start - 1] in " ("
        if is_inline and text[marker.end - 1] == "]":
            if not record.coercer.find_member(marker.key) and normalized_key != "completed":
                if not re.match(r"[ \t\r]*\n[^\s\[]", text[marker.end : marker.end + 20]):
                    continue
            elif (
                last_heading.get(normalized_key, -1) > marker.start
                and not marker.ends_line
                and text[marker.start - 2] not in ".!?"
            ):
                continue
        kept.append(marker)
    return kept


def split_markers(record: FieldSetValidator, text: str, inputs: Iterable[str] = ()) -> list[MarkerSection]:
    """Split `text` into sections. Markers in quotes, in code blocks and in echoes of `inputs` are treated as text."""
    markers = _exclude_spans(_find_markers(record, text), sorted(_find_echoes(text, inputs)))
    markers = _exclude_mentions(record, markers, text)
    if not markers:
        return []
    is_fenced = _find_fences(text, 0, markers[0].start)[1] is not None
    if not is_fenced:
        markers = _exclude_spans(markers, _find_fences(text, markers[0].end)[0])
    sections = []
    has_own_completed = record.coercer.find_member("completed") is not None
    for marker, next_marker in zip(markers, [*markers[1:], None], strict=True):
        end = next_marker.start if next_marker else len(text)
        body = text[marker.end : end]
        if next_marker and not body.strip():
            if next_marker.key == marker.key != "completed":
                continue
            if next_marker.line_prefix != marker.line_prefix and re.fullmatch(
                r"[-#>*_] ", next_marker.line_prefix or ""
            ):
                body = next_marker.line_prefix or ""  # the prefix is the value, not list formatting
        is_json = body.startswith(JSON_TAG)
        if end == len(text):
            terminator = re.search(_MALFORMED_TERMINATOR, body[-30:])
            if terminator:
                body = body[: -len(terminator[0])]
        body = _clean_section_body(body.removeprefix(JSON_TAG), marker, is_fenced)
        is_terminator = normalize_key(marker.key) == "completed" or marker.is_truncated
        if is_terminator and has_own_completed and (body or end < len(text)):
            is_terminator = False
            has_own_completed = False
        if is_terminator or body or end < len(text):  # a marker at the very end of the reply has no value
            sections.append(MarkerSection(None if is_terminator else marker.key, marker.start, body, is_json))
    return sections


def _clean_section_body(body: str, marker: _MarkerMatch, is_fenced: bool) -> str:
    if is_fenced:
        lines = body.rstrip().split("\n")
        if len(lines) > 2 and lines[-1].startswith("```") and "```" in (lines[-2].strip(), lines[-3].strip()):
            reopened = "\n".join(lines[:-1]).rstrip()  # each section has a fence of its own
            if _find_fences(reopened)[1] is not None:
                body = reopened
        _, unclosed_start = _find_fences(body)
        if unclosed_start is not None:
            body = body[:unclosed_start]
    if marker.line_prefix and marker.line_prefix.isspace():
        body = body.replace(f"\n{marker.line_prefix}", "\n")
    return trim_body(body) if marker.ends_line else body.strip()


def trim_body(body: str) -> str:
    """Strip surrounding whitespace from `body`. A multi-line body keeps the indentation of its first line."""
    text = body.strip()
    if "\n" not in text:
        return text
    indent = body[: len(body) - len(body.lstrip())].rpartition("\n")[2]
    return text if indent == " " else indent + text
