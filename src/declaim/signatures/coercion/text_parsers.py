"""Parsers for numbers, dates, lists and key-value lines in free text. Ambiguous text gives None."""

import re
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal

from declaim.signatures.coercion.discarded_text import (
    is_courtesy,
    is_inert_comment,
    is_inert_preamble,
    is_inert_trailer,
)
from declaim.signatures.coercion.lenient_json import (
    MalformedJsonError,
    UnquotedText,
    add_entry,
    parse_json,
    parse_json_at,
    parse_valid_json,
)

# Patterns are compiled on first use, because well-formed replies never need them.
_MAX_SCALAR_LENGTH = 2000
_DELIMITER_PAIRS = [(mark, mark) for mark in ("**", "__", "*", "_", "`", '"', "'", "$")]
_DELIMITER_PAIRS += [("“", "”"), ("‘", "’"), ("«", "»"), ("\\(", "\\)"), ("\\boxed{", "}")]
_CURRENCY = r"(?:(?:US)?[$€£¥₹]|USD|EUR|GBP|JPY|CHF|CAD|AUD|INR)"
_NUMBER = (
    rf"(?P<sign>[+-]?)(?:{_CURRENCY} ?(?P<amount_sign>-?))?"
    r"(?P<integer>[0-9]+(?:_[0-9]+)*|[1-9][0-9]{0,2}(?P<separator>[,'’\xa0\u202f\u2009])[0-9]{3}(?:(?P=separator)[0-9]{3})*"
    r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}|[1-9][0-9]?(?: [0-9]{3})+|)"
    rf"(?P<fraction>(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,4}})?)(?:\s?(?:%|percent|{_CURRENCY}))?"
)
_ASCII_TRANSLATION = str.maketrans("−–－．％０１２３４５６７８９", "---.%0123456789")
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<month>[a-z]{{3,9}})\.? {_DAY},? (?P<year>\d{{4}})",
    rf"(?:the )?{_DAY}(?: of |[ -])(?P<month>[a-z]{{3,9}})\.?,?[ -](?P<year>\d{{4}})",
    r"(?P<day>\d\d?)(?P<ambiguous_order>[-/.])(?P<month>\d\d?)[-/.](?P<year>\d{4})",
)
_TIME_PATTERN = (
    r"(?:t|,? (?:at )?)(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d(?:\.\d+)?)?)? ?(?:(?P<meridiem>[ap])\.?m\.?)?"
    r" ?(?P<utc>z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
)
_BULLET = r"(?:[-*+•–·‣▪]|\(?(\d{1,6})[.)])[ \t]+(.*)"
_MAX_FORMATTING_LAYERS = 8
_TRAILING_COMMENT = r"\s(?:#|//)\s[^\n]*\Z|\n-{3,}+\Z"
_CONTAINER_START = r"(?:\A|(?<=[\s`])|(?<=```json))(?:[\[{]|\w++\(\w++=)|(?:\A|(?<=: )|(?<=\n))\("
_ELIDED_ITEMS = (
    r"(?i)\W*+(?:etc|and (?:so on|more|others)|(?:and |plus )?(?:\d++|many) (?:more|others)(?: \w++)?)\W*+"
    r"|[(\[].*\b(?:omitted|truncated|more|continue[sd]|remaining)\b.*"
)
_NO_ITEMS = r"(?i)\W*+(?:(?:none|nothing|n/a|not applicable|there (?:are|were|is) no)\b|no \w|(?:null|empty)\W*+\Z)"


def strip_code_fence(text: str) -> str:
    """Remove a code fence that encloses all of `text`."""
    if len(text) < 6 or not (text.startswith("```") and text.endswith("```")):
        return text
    return re.sub(r"\A(?:[A-Za-z][\w+-]*+[ \t\r]*+\n(?=\s*+\S)|json\b)", "", text.strip("`")).strip()


def strip_formatting(text: str) -> Iterator[str]:
    """Yield `text`, then the result of removing each layer: a code fence, a comment, emphasis, quotes or a period."""
    text = text.strip()
    for _ in range(_MAX_FORMATTING_LAYERS):
        if len(text) > _MAX_SCALAR_LENGTH:
            return
        yield text
        inner = _strip_outer_layer(text).strip()
        if inner in (text, ""):
            return
        text = inner


def _strip_outer_layer(text: str) -> str:
    inner = strip_code_fence(text)
    if inner != text:
        return inner
    comment = re.search(_TRAILING_COMMENT, text)
    if comment and is_inert_comment(comment[0], text[: comment.start()]):
        return text[: comment.start()]
    inner = _strip_sign_off(text)
    if inner != text:
        return inner
    for opener, closer in _DELIMITER_PAIRS:
        if text.startswith(opener) and text.endswith(closer):
            return text[len(opener) : -len(closer)]
    if text.endswith((".", "!")) and not text.endswith(".."):
        return text[:-1]
    return text


def _strip_sign_off(text: str) -> str:
    """Remove the last paragraph of `text` if it is a courtesy."""
    body, _, last_paragraph = text.replace("\r\n", "\n").rpartition("\n\n")
    return body if body and is_courtesy(last_paragraph) else text


def parse_number(text: str) -> Decimal | None:
    """Parse a number such as `1,200`, `$4.50` or `87%` (which gives 87), without rounding."""
    for candidate in strip_formatting(text):
        if re.search(r"\d!", candidate):
            return None  # may be a factorial
        match = re.fullmatch(_NUMBER, candidate.translate(_ASCII_TRANSLATION))
        if not match or (match["sign"] and match["amount_sign"]):
            continue
        if match["integer"] or match["fraction"].startswith("."):
            sign = match["sign"] or match["amount_sign"] or ""
            digits = re.sub(r"\D", "", match["integer"])
            return Decimal(f"{sign}{digits}{match['fraction']}")
    return None


def parse_datetime(text: str) -> date | datetime | None:
    """Parse a date, or a datetime if `text` has a time. An ambiguous date such as `03/04/2031` gives None."""
    for candidate in strip_formatting(text):
        candidate = " ".join(candidate.lower().split())
        weekday = None
        if first_word := re.match(r"([a-z]{3,9})\.?,? ", candidate):
            weekday = _find_ordinal(first_word[1], _WEEKDAYS)
            if weekday:
                candidate = candidate[first_word.end() :]
        for pattern in _DATE_PATTERNS:
            if match := re.match(pattern, candidate):
                try:
                    parsed = _add_time(_build_date(match), candidate[match.end() :])
                except ValueError:
                    continue
                return parsed if weekday in (None, parsed.isoweekday()) else None
    return None


def _find_ordinal(prefix: str, names: str) -> int | None:
    return next((ordinal for ordinal, name in enumerate(names.split(), 1) if name.startswith(prefix)), None)


def _build_date(match: re.Match[str]) -> date:
    year = int(match["year"])
    month = _find_ordinal(match["month"], _MONTHS) or int(match["month"])
    day = int(match["day"])
    if "ambiguous_order" in match.groupdict() and day != month and day <= 12:
        if month <= 12:
            raise ValueError("the order of day and month is ambiguous")
        return date(year, month=day, day=month)
    return date(year, month, day)


def is_time_range(text: str) -> bool:
    """Return whether the negative UTC offset that ends `text` could be the end of a range, as in `09:00-10:30`."""
    match = re.search(r"(?i)(t)?(?<![\d:])(\d\d?)(:\d\d)?(:[\d.]++)? ?([ap]\.?m\.?)? ?-(\d\d):?(\d\d)?\Z", text[-40:])
    if not match or not (match[3] or match[5]):
        return False
    iso_separator, hour, minutes, seconds, _, end_hour, end_minutes = match.groups("")
    if int(end_hour) > 12:  # no time zone has this offset
        return True
    if seconds:
        return False
    return not iso_separator or f"{end_hour}:{end_minutes}" > f"{hour:0>2}{minutes}"


def _add_time(day: date, time_text: str) -> date | datetime:
    if not time_text:
        return day
    match = re.fullmatch(_TIME_PATTERN, time_text)
    if not match or not (match["minutes"] or match["meridiem"]):
        raise ValueError("invalid time of day")
    if is_time_range(time_text):
        raise ValueError("the UTC offset may be the end of a time range")
    hour = int(match["hour"])
    if match["meridiem"]:
        if not 1 <= hour <= 12:
            raise ValueError("invalid hour for a 12-hour clock")
        hour %= 12
        if match["meridiem"] == "p":
            hour += 12
    time_zone = match["offset"] or ("Z" if match["utc"] else "")
    return datetime.fromisoformat(f"{day}T{hour:02}{match['minutes'] or ':00'}{time_zone}")


def extract_json(text: str) -> object:
    """Return the only JSON object or array in `text`. Any text around it must be inert.

    Raises `MalformedJsonError` if an object or array begins but cannot be parsed.
    """
    if text.startswith(("[", "{")):
        value = parse_valid_json(text)
        if value is not None:
            return value
    opening = re.search(_CONTAINER_START, text)
    if not opening:
        return None
    preamble = text[: opening.start()]
    # The preamble must be a sentence. Otherwise the brackets may be part of one item or of one `key: value` line.
    if preamble.strip() and not re.search(r"(?:(?::|\bis|\bare)\s|[.!]\s*\n|`[A-Za-z5]{0,10})\s*+\Z", preamble[-100:]):
        return None
    if re.search(rf"(?m)[\[{{]|^[ \t]*+{_BULLET}|^\w++: \S.*\n", preamble):
        return None
    value, end = parse_json_at(text, opening.start())
    source = text[opening.start() : end]
    comment = re.match(r"[ \t]*+(?:#|//).*", text[end:])
    if comment and not is_inert_comment(comment[0], source):
        return None
    trailer = text[end + comment.end() :] if comment else text[end:]
    if re.search(r"[\[\]{}]", trailer) or re.match(r"""\s*+(?:[-*•,"'(]|\d)""", trailer):
        return None  # a second value, or more items outside the brackets
    return value if is_inert_preamble(preamble, source) and is_inert_trailer(trailer, source) else None


def parse_list_items(text: str, *, is_free_text: bool) -> Sequence[object] | None:
    """Parse a list written as bullets, as lines or with commas. Free-text items may themselves contain commas."""
    lines = [line.rstrip() for line in strip_code_fence(_strip_sign_off(text)).split("\n") if line.strip()]
    if len(lines) == 1 and re.match(r"1[.)] .* 2[.)] ", lines[0]):
        return None
    if len(lines) > 1 and lines[0].endswith(":") and not re.match(_BULLET, lines[0].strip()):
        if not is_inert_preamble(lines[0], ""):
            return None
        del lines[0]
    if not lines:
        return None
    if re.match(_BULLET, lines[0].lstrip()):
        return _parse_bullets(lines)
    if lines[0][0] in "\"'“{[(":
        try:
            values: list[object] = parse_json("[" + "\n".join(lines) + "]")
        except MalformedJsonError:
            return None
        return values if len(values) > 1 else None
    items = [line.strip() for line in lines]
    if len(items) == 1:
        line = items[0]
        if not is_free_text and re.search(r"\d[, ]\d", line) and parse_number(line) is not None:
            return None  # 1,200 could be one number or two
        separator = r"[,;]\s" if re.search(r"[,;]\s", line) else "[,;]"
        items = re.split(separator, line)
        if not is_free_text and len(items) > 1:
            items[-1] = items[-1].removeprefix("and ")
    if is_free_text and not _are_separate_terms(items, on_one_line=len(lines) == 1):
        return None
    if not is_free_text and re.search(r"\d \d", "\n".join(items)):
        return None
    return [UnquotedText(item.strip()) for item in items]


def _are_separate_terms(items: list[str], *, on_one_line: bool) -> bool:
    """Return whether `items` are list entries, and not parts of a sentence or of a name such as `Paris, France`."""
    if len(items) < 2 or (on_one_line and len(items) == 2 and not all(item.islower() for item in items)):
        return False
    prose_pattern = r"(?i)^\s*(?:and|or|but|no|none|not|sorry|i|etc)\b|[,:;!?]|\.$|\band\b|^\s*$|^\W+\s"
    return not any(len(item.split()) > 3 or _is_elision(item) or re.search(prose_pattern, item) for item in items)


def _is_elision(item: str) -> bool:
    """Return whether `item` represents omitted items, as `...` and `and 14 more` do."""
    return item.lstrip("([").startswith(("...", "…")) or bool(re.fullmatch(_ELIDED_ITEMS, item))


def _parse_bullets(lines: list[str]) -> Sequence[object] | None:
    item_lines: list[list[str]] = []
    item_numbers = []
    indents = [len(line) - len(line.lstrip()) for line in lines if re.match(_BULLET, line.lstrip())]
    if len(set(indents)) > 1:
        return None
    for line in lines:
        if bullet := re.match(_BULLET, line.lstrip()):
            item_lines.append([bullet[2]])
            item_numbers.append(bullet[1] and int(bullet[1]))
        elif line[indents[0] : indents[0] + 1].isspace():
            item_lines[-1].append(line.strip())
        else:
            return None
    item_count = len(item_lines)
    is_consecutive = item_numbers in (list(range(item_count)), list(range(1, item_count + 1)))
    if len(set(item_numbers)) > 1 and not is_consecutive:
        return None
    items = [" ".join(parts) for parts in item_lines]
    if any(_is_elision(item) for item in items) or (item_count == 1 and re.match(_NO_ITEMS, items[0])):
        return None
    items = [re.sub(r"\A\*\*([^*]++)\*\*\Z", r"\1", item) for item in items]
    strings = [decode_quoted_string(item) for item in items]
    if all(type(string) is str for string in strings):
        return strings
    return [UnquotedText(item) for item in items]


def parse_key_value_lines(text: str) -> dict[str, object] | None:
    """Parse text that has one `key: value` pair on each line."""
    entries: dict[str, object] = {}
    for line in filter(str.strip, strip_code_fence(text).split("\n")):
        match = re.fullmatch(r"(?:[-*•] )?\**([\w][\w -]{0,60}?)\**:\**[ \t]++(\S.*)", line.rstrip())
        if not match or re.search(r", \w+: ", match[2]):
            return None
        add_entry(entries, match[1], decode_quoted_string(match[2]))
    return entries or None


def decode_quoted_string(text: str) -> str:
    """Decode `text` if it is one quoted string. Otherwise return it marked as unquoted text."""
    try:
        return parse_json(text) if text.startswith(('"', "'")) else UnquotedText(text)
    except MalformedJsonError:
        return UnquotedText(text)
