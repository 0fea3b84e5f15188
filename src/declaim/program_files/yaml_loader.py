"""Load YAML as plain data with line numbers. Only parser events are used, so no tag can construct an object."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from declaim.core.atomic_write import StrPath
from declaim.core.errors import DataError
from declaim.core.optional_dependencies import require_extra
from declaim.program_files.errors import DocumentError, DocumentPath
from declaim.program_files.scalars import UnquotedScalar

with require_extra("cli", "A program file"):
    import yaml

MAX_FILE_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_ALIAS_EXPANSION = 1_000_000  # characters that aliases may add to a file
_NODE_SIZE = 10  # characters counted for each node, in addition to its text

_SYNTAX_HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the no-break space on or before this line with a regular space.",
    "```": "Remove the Markdown fence.",
}
_DEFAULT_SYNTAX_HINT = "Check the indentation, and quote any string that contains ': ', brackets or commas."


class _DictWithLines(dict[str, object]):
    __slots__ = ("lines",)
    lines: dict[str | int, int]


class _ListWithLines(list[object]):
    __slots__ = ("lines",)
    lines: dict[str | int, int]


@dataclass(frozen=True)
class DocumentSource:
    """A document's data, and its name in error messages."""

    name: str
    data: object

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Convert a `DocumentError` raised in the block to a `DataError` with the name, line and path."""
        try:
            yield
        except DocumentError as error:
            raise DataError(f"{self._format_location(error.path)}: {error}") from None

    def _format_location(self, path: DocumentPath) -> str:
        """Format the line and the path, skipping keys that are not in the document."""
        value: Any = self.data
        line: int | None = 1
        formatted_path = ""
        for key in path:
            if _contains_key(value, key):
                line = getattr(value, "lines", {}).get(key)
                value = value[key]
                formatted_path += f"[{key}]" if isinstance(key, int) else f".{key[:80]}"
        location = f"{self.name}, line {line}" if line else self.name
        return f"{location}: {formatted_path[1:]}" if formatted_path[1:] else location


def _contains_key(value: object, key: str | int) -> bool:
    if isinstance(value, list):
        return key in range(len(value))
    return isinstance(value, dict) and key in value


def load_yaml_file(path: StrPath) -> DocumentSource:
    """Read and parse the file at `path`. Raises `DataError`."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from error
    return parse_yaml(content, str(path))


def parse_yaml(content: str | bytes, name: str) -> DocumentSource:
    """Parse `content`. Raises `DataError` with `name` and the line number."""
    if len(content) > MAX_FILE_BYTES:
        raise DataError(f"{name} is larger than {MAX_FILE_BYTES // 2**20} MiB, the maximum size of a program file.")
    if isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    builder = _YamlTreeBuilder(name, _find_number_signs(content))
    try:
        events = yaml.parse(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return DocumentSource(name, builder.build_document(events))
    except yaml.MarkedYAMLError as error:
        raise DataError(f"{name}, {_describe_syntax_error(error, content)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise DataError(f"{name}, line {line}: this is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _describe_syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    context = ""
    if error.context_mark and error.context_mark.line + 1 < line:
        context = f" {error.context} that starts at line {error.context_mark.line + 1}"
    excerpt = b"".join(content.split(b"\n")[max(line - 2, 0) : line]).decode(errors="replace")
    hint = next((hint for substring, hint in _SYNTAX_HINTS.items() if substring in excerpt), _DEFAULT_SYNTAX_HINT)
    return f"line {line}: not valid YAML: {error.problem}{context}. {hint}"


def _find_number_signs(content: bytes) -> set[tuple[int, int]]:
    """Return the line and column of each " #" before a digit. In `order #42`, YAML drops the number as a comment."""
    if not re.search(rb" #\d", content):
        return set()
    lines = content.decode("utf-8-sig", errors="replace").split("\n")
    return {(index, match.start()) for index, line in enumerate(lines) for match in re.finditer(r" #\d", line)}


@dataclass(slots=True)
class _OpenCollection:
    """A mapping or sequence whose end event has not been read yet."""

    value: _DictWithLines | _ListWithLines
    anchor: str | None
    size_at_start: int
    height: int = 1
    pending_key: str | None = None


class _AnchoredValue(NamedTuple):
    value: object
    size: int
    height: int


class _YamlTreeBuilder:
    """Builds data from parser events, and enforces the depth and alias limits."""

    def __init__(self, name: str, number_signs: set[tuple[int, int]]) -> None:
        self._name = name
        self._number_signs = number_signs
        self._stack: list[_OpenCollection] = []
        self._anchors: dict[str, _AnchoredValue] = {}
        self._expanded_size = 0
        self._aliased_size = 0

    def build_document(self, events: Iterable[Any]) -> object:
        documents = _ListWithLines()
        self._open_collection(documents, None)
        for event in events:
            event_type = type(event)
            line = event.start_mark.line + 1
            if getattr(event, "tag", None):
                raise self._create_error(line, f"the tag {event.tag[:80]!r} is not allowed. Quote the string")
            if event_type is yaml.ScalarEvent:
                self._add_scalar(event, line)
            elif event_type in (yaml.MappingStartEvent, yaml.SequenceStartEvent):
                collection = _DictWithLines() if event_type is yaml.MappingStartEvent else _ListWithLines()
                self._add_value(collection, line, height=1)
                self._open_collection(collection, event.anchor)
            elif event_type in (yaml.MappingEndEvent, yaml.SequenceEndEvent):
                self._close_collection()
            elif event_type is yaml.AliasEvent:
                self._expand_alias(event.anchor, line)
        indices = [index for index, document in enumerate(documents) if document is not None]
        if len(indices) > 1:
            line = documents.lines[indices[1]]
            raise self._create_error(line, "a second YAML document starts here. A file may contain only one")
        return documents[indices[0]] if indices else None

    def _add_scalar(self, event: Any, line: int) -> None:
        value = event.value
        if not event.style:
            value = UnquotedScalar(value) if value else None
            if self._number_signs and (event.end_mark.line, event.end_mark.column) in self._number_signs:
                raise self._create_error(event.end_mark.line + 1, "' #' starts a comment here. Quote the string")
        size = len(event.value) + _NODE_SIZE
        self._expanded_size += size
        self._add_value(value, line)
        if event.anchor:
            self._anchors[event.anchor] = _AnchoredValue(value, size, height=0)

    def _open_collection(self, collection: _DictWithLines | _ListWithLines, anchor: str | None) -> None:
        collection.lines = {}
        self._stack.append(_OpenCollection(collection, anchor, self._expanded_size))
        self._expanded_size += _NODE_SIZE

    def _close_collection(self) -> None:
        closed = self._stack.pop()
        self._stack[-1].height = max(self._stack[-1].height, closed.height + 1)
        if closed.anchor:
            size = self._expanded_size - closed.size_at_start
            self._anchors[closed.anchor] = _AnchoredValue(closed.value, size, closed.height)

    def _expand_alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            raise self._create_error(line, f"*{anchor[:80]} is an undefined or recursive alias. Quote a string")
        value, size, height = self._anchors[anchor]
        self._expanded_size += size
        self._aliased_size += size
        if self._aliased_size > MAX_ALIAS_EXPANSION:
            raise self._create_error(line, f"aliases add more than {MAX_ALIAS_EXPANSION:,} characters to the file")
        self._add_value(value, line, height)
        self._stack[-1].height = max(self._stack[-1].height, height + 1)

    def _add_value(self, value: object, line: int, height: int = 0) -> None:
        """Add a sequence item, a mapping key or a mapping value to the innermost open collection."""
        if len(self._stack) + height > MAX_DEPTH + 1:
            raise self._create_error(line, f"values nest more than {MAX_DEPTH} levels deep")
        parent = self._stack[-1]
        collection = parent.value
        if isinstance(collection, _ListWithLines):
            collection.lines[len(collection)] = line
            collection.append(value)
        elif parent.pending_key is not None:
            collection[parent.pending_key] = value
            parent.pending_key = None
        elif not isinstance(value, str):
            raise self._create_error(line, "a key must be a string. Quote a value that starts with '{' or '['")
        elif value in collection:
            raise self._create_error(line, f"duplicate key {value[:80]!r}, first at line {collection.lines[value]}")
        elif value == "<<" and type(value) is UnquotedScalar:
            raise self._create_error(line, "merge keys are not supported. List the keys explicitly")
        else:
            parent.pending_key = str(value)
            collection.lines[parent.pending_key] = line

    def _create_error(self, line: int, message: str) -> DataError:
        return DataError(f"{self._name}, line {line}: {message}.")
