"""Atomic file replacement: a crash never leaves a partially written file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

type StrPath = str | os.PathLike[str]


@contextmanager
def replace_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block exits without an exception."""
    if Path(path).exists() and not Path(path).is_file():  # pipes and devices (/dev/stdout) must not be replaced
        yield Path(path)
        return
    target = Path(path).resolve()  # replace the target of a symbolic link, not the link
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
    try:
        temporary_path.touch()
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: StrPath, data: bytes) -> None:
    """Replace the contents of `path` with `data` atomically, creating parent directories as needed."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
