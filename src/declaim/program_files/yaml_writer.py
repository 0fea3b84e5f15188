"""The canonical YAML text and the content hash of a document."""

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import yaml

from declaim.core.errors import DataError

_MAX_INLINE_LIST_LENGTH = 80
# Quoted, so that YAML 1.1 and 1.2 parsers both read a str. PyYAML quotes only what 1.1 would convert.
_AMBIGUOUS_SCALAR = re.compile(r"[-+]?(\.?[0-9][0-9_.]*([eE][-+]?[0-9]+)?|0o[0-7]+)|[yYnN]")
_WORD_SEQUENCE = re.compile(r"\w(?:[\w ]*\w)?")
_NON_LF_LINE_BREAK = re.compile("[\r\x85\u2028\u2029]")


# Uses the pure-Python emitter, because the C emitter's escaping differs between versions.
class _CanonicalDumper(yaml.SafeDumper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._analyses: dict[str, Any] = {}

    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    # The next three overrides are faster than PyYAML's methods, which process one character at a time.
    def analyze_scalar(self, scalar: str) -> Any:
        cache_key = _WORD_SEQUENCE.sub("w", scalar)  # word characters do not affect quoting
        if cache_key not in self._analyses:
            self._analyses[cache_key] = super().analyze_scalar(cache_key)
        analysis = self._analyses[cache_key]
        analysis.scalar = scalar  # safe to mutate: the emitter uses one analysis at a time
        return analysis

    def write_plain(self, text: str, split: bool = True) -> None:
        self.write_indicator(text, True)

    def write_single_quoted(self, text: str, split: bool = True) -> None:
        self.write_indicator("'" + text.replace("'", "''") + "'", True)


def _represent_str(dumper: _CanonicalDumper, text: str) -> yaml.Node:
    text.encode()  # raises on a lone surrogate, which YAML cannot represent
    style = None
    if _AMBIGUOUS_SCALAR.fullmatch(text):
        style = "'"
    elif _NON_LF_LINE_BREAK.search(text):
        style = '"'
    elif "\n" in text:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _represent_list(dumper: _CanonicalDumper, items: list[object]) -> yaml.Node:
    is_flat = all(isinstance(item, str | int | float) and "\n" not in str(item) for item in items)
    is_inline = is_flat and sum(len(str(item)) + 2 for item in items) <= _MAX_INLINE_LIST_LENGTH
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_inline)


_CanonicalDumper.add_representer(str, _represent_str)
_CanonicalDumper.add_representer(list, _represent_list)


def format_canonical_text(data: Mapping[str, object]) -> str:
    """Format `data` as YAML. Lines are never folded, so editing one value changes one line of a diff."""
    try:
        text = yaml.dump(dict(data), Dumper=_CanonicalDumper, sort_keys=False, allow_unicode=True, width=2**30)
    except UnicodeEncodeError as error:
        raise DataError(
            f"YAML cannot represent the string {error.object[:80]!a}, which is not valid Unicode."
        ) from None
    # Add a blank line before each section, unless a `|+` block scalar could absorb it.
    if not re.search(r"\|\d?\+$", text, re.MULTILINE):
        text = re.sub(r"\n(?=(types|signatures|models|tools|inputs|outputs|steps|lineage):)", "\n\n", text)
    return text


def compute_content_hash(data: Mapping[str, object]) -> str:
    """Return the SHA-256 of `data` encoded as compact JSON."""
    return sha256(json.dumps(data, separators=(",", ":")).encode()).hexdigest()
