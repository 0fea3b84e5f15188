"""Errors at a position in a program document."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from declaim.core.errors import DeclaimError

type DocumentPath = tuple[str | int, ...]


class DocumentError(Exception):
    """An error at `path` in a document. `DocumentSource.locate_errors` adds the line number."""

    def __init__(self, path: DocumentPath, message: str) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def report_errors_at(*path: str | int) -> Iterator[None]:
    """Convert a `DeclaimError` raised in the block to a `DocumentError` at `path`."""
    try:
        yield
    except DeclaimError as error:
        raise DocumentError(path, str(error)) from None


def format_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the message for a `name` that is not in `valid_names`, with the closest match or all valid names."""
    names = [str(valid_name) for valid_name in valid_names]
    message = f"there is no {kind} {name[:80]!r}."
    if matches := get_close_matches(name[:80], names[:1000], n=1):
        return f"{message} Did you mean {matches[0]!r}?"
    if names:
        return f"{message} Use one of: {', '.join(names)[:300]}."
    return message
