"""Cache storage: an in-memory LRU over the SQLite file."""

import os
import threading
from collections import OrderedDict
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

from declaim.core.errors import ConfigurationError
from declaim.core.validation import require_int
from declaim.runtime.settings import configure, get_setting

FILE_NAME = "replies-v1.sqlite3"  # each format has its own file, so that versions can run concurrently
MAX_MEMORY_BYTES = 16_000_000
ENTRY_OVERHEAD_BYTES = 200
DEFAULT_DISK_MEGABYTES = 1000


def get_cache_directory() -> Path:
    """Return `DECLAIM_CACHE_DIR` if it is set, and the user's platform cache directory otherwise."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("DECLAIM_CACHE_DIR") or user_cache_path("declaim", appauthor=False)).expanduser()


class StorageOptions(NamedTuple):
    """The arguments of `configure_cache`. None selects the default."""

    use_disk: bool = True
    use_memory: bool = True
    directory: Path | None = None
    max_disk_bytes: int | None = None
    max_memory_entries: int | None = None


def configure_cache(
    enable_disk_cache: bool = True,
    enable_memory_cache: bool = True,
    disk_cache_dir: str | os.PathLike[str] | None = None,
    disk_size_limit_bytes: int | None = None,
    memory_max_entries: int | None = None,
) -> None:
    """Choose where replies are cached, and set `configure(cache=)` to whether either store is enabled.

    Args:
        enable_disk_cache: Whether replies are read from and written to disk.
        enable_memory_cache: Whether recent replies are kept in memory.
        disk_cache_dir: Replaces `DECLAIM_CACHE_DIR` for replies.
        disk_size_limit_bytes: Replaces `DECLAIM_CACHE_MB`.
        memory_max_entries: The maximum number of replies in memory, in addition to the limit of 16 MB.
    """
    for name, limit in {
        "disk_size_limit_bytes": disk_size_limit_bytes,
        "memory_max_entries": memory_max_entries,
    }.items():
        if limit is not None:
            require_int(name, limit)
    directory = None if disk_cache_dir is None else Path(disk_cache_dir).expanduser().absolute()
    options = StorageOptions(
        enable_disk_cache, enable_memory_cache, directory, disk_size_limit_bytes, memory_max_entries
    )
    configure(cache=bool(enable_disk_cache or enable_memory_cache), cache_storage=options)


def get_reply_store() -> ReplyStore:
    """Return the store for the current `DECLAIM_CACHE_DIR` and options of `configure_cache`."""
    return _open_reply_store(os.environ.get("DECLAIM_CACHE_DIR"), get_setting("cache_storage"))


@cache
def _open_reply_store(_directory_override: str | None, options: StorageOptions | None) -> ReplyStore:
    megabytes = os.environ.get("DECLAIM_CACHE_MB") or str(DEFAULT_DISK_MEGABYTES)
    if not megabytes.strip().isdecimal() or not int(megabytes):
        raise ConfigurationError(f"DECLAIM_CACHE_MB must be an integer >= 1, got {megabytes!r}.")
    options = options or StorageOptions()
    return ReplyStore(options.max_disk_bytes or int(megabytes) * 1_000_000, options)


class ReplyStore:
    """Store encoded replies by key, in memory and in a file of at most `max_disk_bytes`. Thread-safe."""

    def __init__(self, max_disk_bytes: int, options: StorageOptions) -> None:
        from declaim.lm.cache.database import ReplyDatabase  # deferred, so that sqlite3 loads only with caching on

        directory = options.directory or get_cache_directory().absolute()
        self._use_disk = options.use_disk
        self._max_memory_entries = (options.max_memory_entries or inf) if options.use_memory else 0
        self._database = ReplyDatabase(directory / "replies" / FILE_NAME, max_disk_bytes)
        self._memory: OrderedDict[str, bytes] = OrderedDict()
        self._memory_bytes = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            release = self._lock.release
            os.register_at_fork(before=self._prepare_for_fork, after_in_parent=release, after_in_child=release)

    def get_entry(self, key: str) -> bytes | None:
        """Return the value stored under `key`, or None."""
        with self._lock:
            value = self._memory.get(key)
            if value is not None:
                self._memory.move_to_end(key)
                return value
            value = self._database.read_row(key) if self._use_disk else None
            if value is not None:
                self._store_in_memory(key, value)
            return value

    def put_entry(self, key: str, value: bytes) -> None:
        """Store `value` under `key`."""
        with self._lock:
            if self._memory.get(key) != value:
                self._store_in_memory(key, value)
                if self._use_disk:
                    self._database.write_row(key, value)

    def clear_entries(self) -> None:
        """Delete all entries from memory and disk."""
        with self._lock:
            self._memory.clear()
            self._memory_bytes = 0
            if self._use_disk:
                self._database.delete_rows()

    def _store_in_memory(self, key: str, value: bytes) -> None:
        previous_value = self._memory.pop(key, None)
        if previous_value is not None:
            self._memory_bytes -= len(previous_value) + ENTRY_OVERHEAD_BYTES
        self._memory[key] = value
        self._memory_bytes += len(value) + ENTRY_OVERHEAD_BYTES
        while self._memory_bytes > MAX_MEMORY_BYTES or len(self._memory) > self._max_memory_entries:
            _, evicted_value = self._memory.popitem(last=False)
            self._memory_bytes -= len(evicted_value) + ENTRY_OVERHEAD_BYTES

    def _prepare_for_fork(self) -> None:
        # A SQLite connection must not be used across a fork. Parent and child reconnect on their next access.
        self._lock.acquire()
        self._database.close_connection()
