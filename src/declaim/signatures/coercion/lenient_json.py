"""A parser for malformed JSON: comments, extra commas, Python literals and nonstandard quotes.

Truncated or ambiguous text raises `MalformedJsonError`, whose reason is sent to the model in the repair turn.
Unquoted values keep their spelling, so that the declared type decides what `3.10` or `007` means.
"""

import json
import re
from itertools import accumulate
from typing import Any

from declaim.signatures.coercion.discarded_text import is_inert_comment

MAX_DEPTH = 100
_DEPTH_EXCEEDED = f"it is nested more than {MAX_DEPTH} levels deep"


class UnquotedText(str):
    """Unquoted text: everything after a marker, or one list item in it."""

    __slots__ = ()


class JsonToken(UnquotedText):
    """An unquoted number or word inside JSON."""

    __slots__ = ()


class DuplicateValues:
    """The values of a duplicate key. They are accepted only if they are equal after coercion."""

    def __init__(self, first: object) -> None:
        self.values = [first]


class ParsedJsonObject(dict[str, Any]):
    """A parsed object. `spans` has the start and end offsets of each value in `source`."""

    __slots__ = ("source", "spans")

    def __init__(self, source: str) -> None:
        self.source = source
        self.spans: dict[str, tuple[int, int]] = {}


class MalformedJsonError(Exception):
    """Parsing failed at `position`, inside the values of `keys` (outermost first)."""

    def __init__(self, reason: str, position: int) -> None:
        self.reason = reason
        self.position = position
        self.keys: list[str] = []


def add_entry[K](members: dict[K, Any], key: K, value: object) -> None:
    """Set `members[key]`. If the key exists, keep all of its values."""
    if key not in members:
        members[key] = value
        return
    if not isinstance(members[key], DuplicateValues):
        members[key] = DuplicateValues(members[key])
    members[key].values.extend(value.values if isinstance(value, DuplicateValues) else [value])


_WHITESPACE_AND_COMMENTS = re.compile(r"(?:\s++|(?://|#(?=\s))[^\n]*+|/\*.*?(?:\*/|\Z))*+", re.S)
_SIMPLE_STRING = re.compile(r'"([^"\\]*+)"(?=[,:\]}])')
_DOUBLED_QUOTES = re.compile(r'""\w')
_UNQUOTED_KEY = re.compile(r"[\w$-]++(?:[ .][\w$-]++){0,5}")
_UNQUOTED_VALUE = re.compile(
    r"""(?:[^\s,:/"“”'()\[\]{}]++|/(?!\*)(?<!\d/(?=/))"""
    r"""|:(?=[^\s"'])|(?<=\w)'(?=\w)|[ \t]++(?!//|/\*|#\s)(?=[^\s"'“]))++"""
)
_CONSTRUCTOR_CALL = re.compile(r"[A-Za-z_]\w*+\((?=\s*+\w++\s*+=)")
_SET_LITERAL = re.compile(r"""\{\s*+(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|-?\d[\d.]*+)\s*+[,}]""")
_AFTER_STRING = re.compile(r"""[ \t]*+(?:[,:\]})\r\n]|//\s|/\*|#\s|\Z)|[ \t]++(?:["'“]|//)""")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.S)
# A valid JSON escape that is more likely the start of a TeX command, a regex boundary or a Windows path.
_AMBIGUOUS_ESCAPE = re.compile(
    r"\\(?:[bf](?=[a-z])|t(?=imes|heta|ilde|riangle|herefore|frac|ext[a-z]{0,4}\{)|r(?=ight|angle|floor|ceil|ho\b)"
    r"|n(?=abla|eq\b|otin\b)|(?<=[ $({=]\\)(?:t(?=(?:o|au|an|op)\b)|n(?=[ue][ $_^]))|(?<=\b[CD]:\\)[bfnrt](?=[a-z]))"
)
_BACKSLASH_PAIR_OR_AMBIGUOUS_ESCAPE = re.compile(rf"\\\\|{_AMBIGUOUS_ESCAPE.pattern}")
_PYTHON_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|U(000[0-9a-f]{5})|.)")
_AMBIGUOUS_COMMAS = re.compile(r",(?<=\d,)(?:\d{3}(?:\.\d++)?, -?\d| -?\d{1,3},\d{3}(?!\d))")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),0\d\d")
_PLACEHOLDER = re.compile(
    r"\.\.+|…|<.*|etc\.?|undefined|(str(ing)?|int(eger)?|float|number|bool(ean)?)( \|.*)?|NaN|-?Infinity"
)
_ARITHMETIC = re.compile(r"[\d.]++(?: [-+*/] |\*)[\d.]")
_CLOSING_QUOTES = {'"': '"', "'": "'", "“": '”"', "”": '”"', "‘": "’'"}
_QUOTE_OR_ESCAPE = {
    opener: re.compile(rf"\\.|[{opener}{closers}]", re.S) for opener, closers in _CLOSING_QUOTES.items()
}
_ESCAPED_CHARACTERS = {
    "n": "\n",
    "t": "\t",
    "r": "\r",
    "b": "\b",
    "f": "\f",
    **{character: character for character in "\"'\\/"},
}
_UNEXPECTED_END = "it ends before the value is complete"


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Return the value that begins at `start`, and its end offset. A placeholder is returned as `...`."""
    return _parse_value(text, _skip_whitespace(text, start), 0)


def exceeds_max_depth(text: str) -> bool:
    """Return whether well-formed JSON is nested deeper than `MAX_DEPTH`."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    brackets = re.sub(r'"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++', "", text)
    return any(depth > MAX_DEPTH for depth in accumulate(1 if bracket in "[{" else -1 for bracket in brackets))


def has_ambiguous_commas(text: str) -> bool:
    """Return whether `text` mixes thousands and item separators, as `[1,200, 35]` does, which is valid JSON."""
    return "[" in text and _AMBIGUOUS_COMMAS.search(text) is not None


def has_ambiguous_escape(text: str) -> bool:
    r"""Return whether JSON `text` has an escape that may be a literal backslash, as in `\frac` or `\times`."""
    return "\\" in text and _AMBIGUOUS_ESCAPE.search(text.replace("\\\\", "/")) is not None


def disambiguate_escapes(text: str) -> str:
    """Rewrite each ambiguous escape in JSON `text` as a Unicode escape."""

    def rewrite_escape(escape: re.Match[str]) -> str:
        code = escape[0][1]
        return escape[0] if code == "\\" else f"\\u{ord(_ESCAPED_CHARACTERS[code]):04x}"

    return _BACKSLASH_PAIR_OR_AMBIGUOUS_ESCAPE.sub(rewrite_escape, text)


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members = {}
        for key, value in pairs:
            add_entry(members, key, value)
    return members


_DECODER = json.JSONDecoder(
    object_pairs_hook=_build_object, parse_int=JsonToken, parse_float=JsonToken, parse_constant=lambda _: ...
)


def parse_valid_json(text: str) -> Any:
    """Parse valid JSON with the much faster standard decoder, without spans. Invalid JSON gives None."""
    # The decoder would accept an unpaired surrogate.
    if "\\ud" in text or "\\uD" in text or exceeds_max_depth(text) or has_ambiguous_commas(text):
        return None
    if has_ambiguous_escape(text):
        return None
    try:
        return _DECODER.decode(text)
    except ValueError:
        return None


def parse_json(text: str) -> Any:
    """Parse `text`, which must contain exactly one value."""
    value, end = parse_json_at(text, 0)
    if _skip_whitespace(text, end) < len(text):
        raise MalformedJsonError("more text follows the value", end)
    return value


def _skip_whitespace(text: str, position: int) -> int:
    """Return the offset after any whitespace and comments. A comment that may change the value is an error."""
    end = _WHITESPACE_AND_COMMENTS.match(text, position).end()  # type: ignore[union-attr]
    comment = text[position:end].strip()
    if comment:
        preceding = text[max(position - 10, 0) : position]
        replaces_items = text.startswith("]", end) and (preceding.endswith((",", "[")) or text[position] in "\r\n")
        if replaces_items or not is_inert_comment(comment, preceding):
            raise MalformedJsonError("a comment may change the value; give the complete value without comments", end)
    return end


def _make_syntax_error(text: str, position: int, expected: str) -> MalformedJsonError:
    if position >= len(text):
        return MalformedJsonError(_UNEXPECTED_END, position)
    return MalformedJsonError(f"expected {expected} at {text[position : position + 20]!r}", position)


def _parse_value(text: str, position: int, depth: int) -> tuple[object, int]:
    first = text[position : position + 1]
    if first in _CLOSING_QUOTES:
        return _parse_string(text, position)
    if first in ("{", "[", "("):
        if first == "{" and not _SET_LITERAL.match(text, position):
            return _parse_object(text, position + 1, "}", depth + 1)
        return _parse_array(text, position + 1, {"{": "}", "[": "]", "(": ")"}[first], depth + 1)
    if call := _CONSTRUCTOR_CALL.match(text, position):
        return _parse_object(text, call.end(), ")", depth + 1)
    token = _UNQUOTED_VALUE.match(text, position)
    if not token:
        raise _make_syntax_error(text, position, "a value")
    word = token[0].rstrip()
    end = position + len(word)
    if word in ("null", "None", "NULL"):
        return None, end
    if _PLACEHOLDER.fullmatch(word) or _ARITHMETIC.match(word):
        return ..., end
    return JsonToken(word), end


def _check_depth(text: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise MalformedJsonError(_DEPTH_EXCEEDED, len(text))


def _parse_array(text: str, position: int, closer: str, depth: int) -> tuple[list[object], int]:
    _check_depth(text, depth)
    items = []
    position = _skip_whitespace(text, position)
    while not text.startswith(closer, position):
        item, end = _parse_value(text, position, depth)
        items.append(item)
        position = _skip_whitespace(text, end)
        needs_separator = type(item) is JsonToken or text[end - 1] == "'"  # Python concatenates 'a' 'b'
        if text.startswith(",", position):
            if _AMBIGUOUS_COMMAS.match(text, position) or _THOUSANDS_SEPARATOR.match(text, position):
                raise MalformedJsonError("a comma inside a number cannot be told from one between items", position)
            position = _skip_whitespace(text, position + 1)
        elif not text.startswith(closer, position) and (
            position == end or (needs_separator and "\n" not in text[end:position])
        ):
            raise _make_syntax_error(text, position, f"',' or '{closer}'")
    return items, position + 1


def _parse_object(text: str, position: int, closer: str, depth: int) -> tuple[ParsedJsonObject, int]:
    _check_depth(text, depth)
    members = ParsedJsonObject(text)
    position = _skip_whitespace(text, position)
    key = None
    try:
        while not text.startswith(closer, position):
            if _DOUBLED_QUOTES.match(text, position):
                raise MalformedJsonError("its quotes are doubled", position)
            if text[position : position + 1] in _CLOSING_QUOTES:
                next_key, position = _parse_string(text, position)
            elif word := _UNQUOTED_KEY.match(text, position):
                next_key = word[0]
                position = word.end()
            else:
                raise _make_syntax_error(text, position, "a key")
            position = _skip_whitespace(text, position)
            if not text.startswith(":" if closer == "}" else "=", position):
                raise _make_syntax_error(text, position, "':'")
            key = next_key
            start = _skip_whitespace(text, position + 1)
            value, end = _parse_value(text, start, depth)
            add_entry(members, key, value)
            members.spans[key] = start, end
            position = _skip_whitespace(text, end)
            while text.startswith(",", position):
                position = _skip_whitespace(text, position + 1)
    except MalformedJsonError as error:
        if key is not None:
            error.keys.insert(0, key)
        raise
    return members, position + 1


def _parse_string(text: str, start: int) -> tuple[str, int]:
    if simple_match := _SIMPLE_STRING.match(text, start):
        return simple_match[1], simple_match.end()
    opener = text[start]
    if text.startswith(opener * 3, start):
        end = text.find(opener * 3, start + 3)
        if end < 0:
            raise MalformedJsonError(_UNEXPECTED_END, len(text))
        return _decode_escapes(text[start + 3 : end], end), end + 3
    in_nested_quotes = False  # between two unescaped quotes that belong to the text
    for match in _QUOTE_OR_ESCAPE[opener].finditer(text, start + 1):
        position = match.start()
        before = text[position - 1]
        after = text[position + 1 : position + 3]
        if len(match[0]) == 2 or (match[0] in "'’" and before.isalnum() and after[:1].isalpha()):
            continue
        if in_nested_quotes:
            in_nested_quotes = False
        elif match[0] in _CLOSING_QUOTES[opener] and _AFTER_STRING.match(text, position + 1):
            body = text[start + 1 : position]
            if opener == "'":
                body = _PYTHON_ESCAPE.sub(_to_json_escape, body)
            return _decode_escapes(body, position), position + 1
        elif (position == start + 1 or before in " \t\n([{=:>-—/") and after[:1].strip():
            in_nested_quotes = True
        elif not (before.isdigit() and after[:1] == " " and after[1:].isalpha()):  # inches, as in: a 5" nail
            raise MalformedJsonError("a quote inside a string must be escaped", position)
    raise MalformedJsonError(_UNEXPECTED_END, len(text))


def _to_json_escape(escape: re.Match[str]) -> str:
    if not escape.lastindex:
        return escape[0]
    character = chr(int(escape[escape.lastindex], 16))
    return json.dumps(character)[1:-1]


def _decode_escapes(body: str, position: int) -> str:
    if "\\" not in body:
        return body
    escapes = _ESCAPED_CHARACTERS
    if any(len(code) == 1 and code not in escapes for code in _ESCAPE.findall(body)):
        # Backslashes are unescaped in this string, so an apparent escape may be part of a path, a regex or TeX.
        if re.match(r"[A-Za-z]:\\[^\\]", body):
            return body
        if any(
            escape[1] in "ntr" and body[escape.end() : escape.end() + 1].islower() for escape in _ESCAPE.finditer(body)
        ):
            raise MalformedJsonError("each backslash inside a string must be doubled", position)
        escapes = {code: character for code, character in escapes.items() if code not in "bf"}
    elif has_ambiguous_escape(body):
        reason = "each backslash inside a string must be doubled, and a control character written as \\u00XX"
        raise MalformedJsonError(reason, position)

    def decode_escape(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else escapes.get(code, escape[0])

    decoded = _ESCAPE.sub(decode_escape, body)
    try:
        return decoded.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise MalformedJsonError("a string holds half of a surrogate pair", position) from None
