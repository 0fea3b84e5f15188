"""The cache's SQLite file: size-limited, private to the user and shared by processes.

The cache is an optimization, so a disk error logs a warning and never fails a call.
"""

import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

BUSY_TIMEOUT_SECONDS = 5.0
PAGE_BYTES = 4096


class ReplyDatabase:
    """Store rows at `path`, up to `max_bytes`. Not thread-safe: `ReplyStore` holds its lock during every call."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_wal_bytes = min(4_000_000, max_bytes // 8)
        self._max_table_bytes = max_bytes - 3 * self._max_wal_bytes  # the WAL can exceed its limit, and has an index
        self._connection: sqlite3.Connection | None = None
        self._has_warned = False

    def read_row(self, key: str) -> bytes | None:
        """Return the value for `key`, or None if it is missing or corrupt. SQLite itself has no checksums."""
        query = "SELECT value, crc FROM replies WHERE key = ?"
        row = self._run_operation(lambda connection: connection.execute(query, (key,)).fetchone())
        if row is None:
            return None
        value, checksum = row
        if isinstance(value, bytes) and checksum == _compute_checksum(key, value):
            return value
        return None

    def write_row(self, key: str, value: bytes) -> None:
        def insert_row(connection: sqlite3.Connection) -> None:
            with connection:
                row = (key, value, _compute_checksum(key, value))
                connection.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", row)
                while _measure_used_bytes(connection) > self._max_table_bytes:
                    if not _evict_oldest_rows(connection):
                        break

        if len(value) < self._max_table_bytes // 8:
            self._run_operation(insert_row)

    def delete_rows(self) -> None:
        script = "DELETE FROM replies; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"
        self._run_operation(lambda connection: connection.executescript(script))

    def close_connection(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _run_operation[T](self, operation: Callable[[sqlite3.Connection], T]) -> T | None:
        """Return the result of `operation`, or None after a database error. A corrupt file is deleted."""
        try:
            return operation(self._connection or self._open_connection())
        except (sqlite3.Error, OSError) as error:
            self.close_connection()
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                for suffix in ("", "-wal", "-shm"):
                    with suppress(OSError):
                        os.unlink(f"{self._path}{suffix}")
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("declaim").warning(
                    "The reply cache at %s failed (%s). Calls continue, but some replies may not be stored. "
                    "Set DECLAIM_CACHE_DIR to use another directory.",
                    self._path,
                    error,
                )
            return None

    def _open_connection(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.parent.chmod(0o700)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        connection = sqlite3.connect(
            self._path, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False, isolation_level="IMMEDIATE"
        )
        self._connection = connection
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while True:
            try:
                connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    f"PRAGMA journal_size_limit = {self._max_wal_bytes};"
                    f"PRAGMA wal_autocheckpoint = {self._max_wal_bytes // PAGE_BYTES};"
                    "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, value BLOB NOT NULL, crc INT NOT NULL)"
                )
            except sqlite3.OperationalError as error:
                # SQLite ignores the busy timeout when two processes switch a new file to WAL mode concurrently.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            else:
                return connection


def _query_integer(connection: sqlite3.Connection, query: str) -> int:
    return int(connection.execute(query).fetchone()[0] or 0)


def _measure_used_bytes(connection: sqlite3.Connection) -> int:
    page_count = _query_integer(connection, "PRAGMA page_count")
    free_page_count = _query_integer(connection, "PRAGMA freelist_count")
    return (page_count - free_page_count) * _query_integer(connection, "PRAGMA page_size")


def _evict_oldest_rows(connection: sqlite3.Connection) -> int:
    """Delete the oldest 2% of the row ID range, and return the number of rows deleted."""
    first_id = _query_integer(connection, "SELECT min(rowid) FROM replies")
    last_id = _query_integer(connection, "SELECT max(rowid) FROM replies")
    cutoff_id = first_id + (last_id - first_id) // 50
    return connection.execute("DELETE FROM replies WHERE rowid <= ?", (cutoff_id,)).rowcount


def _compute_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
