"""Diffs between an unrecorded call and the most similar recorded one."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from zlib import crc32

from declaim.core.messages import Message, Prefix, Request
from declaim.core.terminal_escape import escape_control_characters
from declaim.tracing.snapshot import encode_json_line, snapshot_value
from declaim.tracing.trace import LMCallRecord, ToolRun

CONTEXT_LINES = 2
MAX_LINES_SHOWN = 60
MAX_LINES_COMPARED = 500  # from the first difference on; difflib is quadratic at worst

# Long lines are split at sentence boundaries where possible, so that one changed word does not shift later segments.
_SEGMENT_PATTERN = re.compile(r".{1,160}$|.{1,160}?[.,;!?] |.{1,160}")


def explain_request_mismatch(endpoint: str, request: Request, recorded: Sequence[LMCallRecord]) -> str:
    """Describe how `request` differs from the most similar exchange in `recorded`. Ties go to the first."""
    if not recorded:
        return f"A request was made to {endpoint}, but the recording contains no requests."
    prefix_words = _extract_prefix_words(request.prefix)
    message_words = _extract_words(request.messages)

    def compute_similarity(exchange: LMCallRecord) -> float:
        prefix_similarity = _compute_jaccard_index(prefix_words, _extract_prefix_words(exchange.request.prefix))
        message_similarity = _compute_jaccard_index(message_words, _extract_words(exchange.request.messages))
        return prefix_similarity + message_similarity

    nearest = max(recorded, key=compute_similarity)
    diff = _format_diff(
        _format_request_lines(nearest.endpoint, nearest.request), _format_request_lines(endpoint, request)
    )
    return f"This request is not in the recording. Diff against the nearest one:\n{diff}"


def explain_tool_mismatch(name: str, arguments: object, recorded: Sequence[ToolRun]) -> str:
    """Describe how `arguments` differ from those of the most similar run of tool `name` in `recorded`."""
    runs = [run for run in recorded if run.name == name]
    if not runs:
        return f"The tool {name} was called, but the recording contains no run of it."
    words = _extract_words(arguments)
    nearest = max(runs, key=lambda run: _compute_jaccard_index(words, _extract_words(run.arguments)))
    diff = _format_diff(_format_json_lines(nearest.arguments), _format_json_lines(arguments))
    return f"The tool {name} was called with arguments that are not in the recording. Diff against the nearest:\n{diff}"


def _extract_words(value: object) -> set[bytes]:
    return set(re.findall(rb"[\w\x80-\xff]+", encode_json_line(snapshot_value(value))))


def _extract_prefix_words(prefix: Prefix) -> set[bytes]:
    return prefix.get_or_compute("words", lambda prefix: _extract_words([prefix.messages, prefix.tools]))


def _compute_jaccard_index(first: set[bytes], second: set[bytes]) -> float:
    union = first | second
    return len(first & second) / len(union) if union else 1.0


def _format_json_lines(value: object) -> list[str]:
    return json.dumps(
        json.loads(encode_json_line(snapshot_value(value))), indent=1, ensure_ascii=False, sort_keys=True
    ).split("\n")


def _format_request_lines(endpoint: str, request: Request) -> Iterator[str]:
    yield f"[model] {endpoint}"
    for name, value in sorted(request.options.items()):
        yield f"[option] {name} = {encode_json_line(value).decode()}"
    for message in request.chat:
        yield from _format_message_lines(message)
    for name, value in (("tools", request.prefix.tools), ("schema", request.prefix.schema)):
        if value:
            yield f"[{name}]"
            yield from _format_json_lines(value)


def _format_message_lines(message: Message) -> Iterator[str]:
    yield f"[{message['role']}]"
    content = message["content"]
    if isinstance(content, str):
        yield from content.split("\n")
    else:
        for part in content:
            if part["type"] == "text":
                yield from part["text"].split("\n")
            else:
                yield f"<{part['type']}, checksum {crc32(encode_json_line(part)):08x}>"
    for name, value in message.items():
        if name not in ("role", "content"):
            yield f"{name} = {encode_json_line(value).decode()}"


def _split_segments(lines: Iterable[str]) -> list[str]:
    segments = []
    for line in lines:
        segments.extend(_SEGMENT_PATTERN.findall(line) or [""])
    return segments


def _format_diff(recorded_lines: Iterable[str], current_lines: Iterable[str]) -> str:
    old = _split_segments(recorded_lines)
    new = _split_segments(current_lines)
    if old == new:
        return "The text is identical, but is split into different content parts."
    skipped_head = max(_count_common_prefix(old, new) - CONTEXT_LINES, 0)
    old = old[skipped_head:]
    new = new[skipped_head:]
    skipped_tail = max(_count_common_prefix(old[::-1], new[::-1]) - CONTEXT_LINES, 0)
    old = old[: len(old) - skipped_tail]
    new = new[: len(new) - skipped_tail]
    changes = difflib.unified_diff(old[:MAX_LINES_COMPARED], new[:MAX_LINES_COMPARED], n=CONTEXT_LINES, lineterm="")
    lines = ["..." if line.startswith("@@") else escape_control_characters(line) for line in islice(changes, 3, None)]
    is_truncated = max(len(old), len(new)) > MAX_LINES_COMPARED
    if is_truncated and "..." in lines:  # the last hunk may be an artifact of the truncation
        del lines[len(lines) - 1 - lines[::-1].index("...") :]
    if is_truncated or len(lines) > MAX_LINES_SHOWN:
        lines[MAX_LINES_SHOWN:] = ["... and more"]
    return "\n".join(["--- recorded", "+++ now", *lines])


def _count_common_prefix(old: Sequence[str], new: Sequence[str]) -> int:
    for index, (old_segment, new_segment) in enumerate(zip(old, new, strict=False)):
        if old_segment != new_segment:
            return index
    return min(len(old), len(new))
