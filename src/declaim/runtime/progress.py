"""Progress bars on stderr, displayed only in a terminal or a notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class ProgressBar(Protocol):
    """The subset of tqdm's interface that the library uses."""

    def update(self, count: int = 1, /) -> Any: ...

    def set_postfix_str(self, text: str, /, refresh: bool = True) -> object: ...


class _NullProgressBar:
    def update(self, count: int = 1, /) -> None: ...

    def set_postfix_str(self, text: str, /, refresh: bool = True) -> None: ...


@contextmanager
def open_progress_bar(total: int | None, description: str, enabled: bool = True) -> Iterator[ProgressBar]:
    """Yield a tqdm bar in a terminal or a notebook, and a bar that prints nothing otherwise.

    Args:
        total: The expected number of items, or None if it is unknown.
        description: The label of the bar.
        enabled: If False, nothing is printed.
    """
    if not (enabled and _is_stderr_interactive()):
        yield _NullProgressBar()
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=description, file=sys.stderr, dynamic_ncols=True, leave=None) as bar:
        yield bar


def _is_stderr_interactive() -> bool:
    if not sys.stderr:
        return False
    return sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__
