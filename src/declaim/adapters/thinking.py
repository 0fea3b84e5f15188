"""Separates the reasoning blocks at the start of a reply from its answer."""

import re
from contextlib import suppress

from declaim.adapters.markers import MARKER_PATTERN
from declaim.signatures.coercion.lenient_json import MalformedJsonError, parse_json_at
from declaim.signatures.validator import FieldSetValidator

THINKING_TAGS = (
    *("think", "thinking", "thought", "thoughts", "reasoning", "scratchpad", "analysis", "reflection"),
    *("plan", "draft", "inner_monologue", "seed:think"),
)
# The opening and closing patterns of blocks that are not XML elements. They must start the reply.
_BLOCK_DELIMITERS = (
    (r"\[(?:think|thinking|thought)\]", r"\[/(?:think|thinking|thought)\]"),
    ("◁think▷", "◁/think▷"),
    (r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>", r"<\|channel\|>final[^\n]{0,40}?<\|message\|>"),
    (r"<\|channel>thought", r"<channel\|>"),
    (r"<\|(?:begin_of_thought|start_thinking)\|>", r"<\|(?:end_of_thought|end_thinking)\|>"),
    (r"```(?:think|thinking|thought|reasoning)\n", r"\n```(?!\w)"),
    (r"Thinking\.\.\.\n", r"\.\.\.done thinking\."),
)
_DELIMITER_OPENING = re.compile(rf"\s*+(?:{'|'.join(f'({opening})' for opening, _ in _BLOCK_DELIMITERS)})", re.I)
_TAG_OPENING = re.compile(rf"""[^\[{{]*?(?<![`"'])<({"|".join(THINKING_TAGS)})>""", re.I)


def split_thinking(record: FieldSetValidator, text: str) -> tuple[str, str] | None:
    """Split `text` into its leading reasoning blocks and the remainder. Return None if a block is not closed."""
    blocks = []
    position = 0
    while opening := _match_opening(record, text, position):
        start, closing_pattern = opening
        closing = re.compile(closing_pattern, re.I).search(text, start)
        if not closing:
            return None
        blocks.append(text[start : closing.start()].removesuffix("<|end|><|start|>assistant").strip())
        position = closing.end()
    # Some chat templates put the opening tag in the prompt, so the reply contains only the closing tag.
    if not position and "<" in text:
        closing = re.search(r"(?i)</think(?:ing)?>", text)
        if closing and not _is_inside_value(text, closing.start()):
            thinking = re.sub(r"(?i)<think(?:ing)?>", "", text[: closing.start()])
            return thinking.strip(), text[closing.end() :]
    return "\n\n".join(blocks), text[position:]


def _match_opening(record: FieldSetValidator, text: str, position: int) -> tuple[int, str] | None:
    """Return the start index of the content of the next block, and the pattern that closes it."""
    if delimiter := _DELIMITER_OPENING.match(text, position):
        assert delimiter.lastindex
        return delimiter.end(), _BLOCK_DELIMITERS[delimiter.lastindex - 1][1]
    # Tags are recognized only before the answer. After it begins, they are part of a value.
    tag = _TAG_OPENING.match(text, position) if "<" in text else None
    if tag and (tag[1].lower() == "think" or not record.coercer.find_member(tag[1])):
        return tag.end(), f"</{tag[1]}>"
    return None


def _is_inside_value(text: str, position: int) -> bool:
    """Return whether the closing tag at `position` is part of a field's value."""
    marker = MARKER_PATTERN.search(text, 0, position)
    brace = text.find("{", 0, position)
    if brace >= 0 and (not marker or brace < marker.start()):
        with suppress(MalformedJsonError):
            return parse_json_at(text, brace)[1] > position
    if not marker or text.find(marker[0], position) >= 0:
        return False
    if (
        text[position - 1] == "\n"
        and "<think" not in text[marker.end() : position]
        and not MARKER_PATTERN.search(text, position)
    ):
        return False
    if not text[: marker.start()].strip("`*\n \t\r") or "<think" in text[marker.end() : position]:
        return True
    return bool(MARKER_PATTERN.search(text, position)) and text[position - 1] in " `"
