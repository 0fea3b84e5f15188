"""The table that holds waiting runs and conversations, in SQLite or PostgreSQL.

An entry is append-only text with an expiry time. One owner at a time may write to it. Every operation is one SQL
statement, so it is atomic across processes, and every time is the database's, so the servers' clocks need not agree.
"""

import logging
import os
import sqlite3
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from platformdirs import user_state_path

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DeclaimError
from declaim.core.optional_dependencies import require_extra

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

STORE_VARIABLE = "DECLAIM_STORE"
IN_MEMORY = ":memory:"
DATABASE_TIMEOUT_SECONDS = 10
PURGE_INTERVAL_SECONDS = 60

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS declaim_entries (
        key TEXT PRIMARY KEY, owner TEXT NOT NULL, revision BIGINT NOT NULL,
        locked_until DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL, content TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS declaim_entries_by_expiry ON declaim_entries (expires_at)",
)

type _Row = tuple[Any, ...]


class StoreError(DeclaimError):
    """The store cannot be read or written."""

    kind = "temporary"
    retryable = True


class Entry(NamedTuple):
    """An entry's text, and the number of times that it was appended to."""

    content: str
    revision: int


def make_key(kind: str, secret: str) -> str:
    """Return the key of an entry. It is a hash, so that reading the table does not reveal a usable id."""
    return f"{kind}:{sha256(secret.encode()).hexdigest()}"


class Store(ABC):
    """The operations on entries. They block, and are thread-safe. The first one connects to the database."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_open = False
        self._closed_event = threading.Event()

    @abstractmethod
    def _open_connection(self) -> None: ...

    @abstractmethod
    def _close_connection(self) -> None: ...

    @abstractmethod
    def _run_statement(self, statement: str, parameters: Sequence[object]) -> list[_Row]:
        """Run `statement`, in which `?` is a parameter and `NOW` is the Unix time. Raises `StoreError`."""

    def open(self) -> None:
        """Connect if necessary, and from then on delete expired entries periodically."""
        with self._lock:
            if self._is_open:
                return
            self._open_connection()
            self._is_open = True
            self._closed_event = threading.Event()
            arguments = (weakref.ref(self), self._closed_event)
            threading.Thread(target=_purge_periodically, args=arguments, name="declaim-store", daemon=True).start()
            self.delete_expired()

    def close(self) -> None:
        """Disconnect. A later operation connects again."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._closed_event.set()
                self._close_connection()

    def _execute_statement(self, statement: str, *parameters: object) -> list[_Row]:
        self.open()
        return self._run_statement(statement, parameters)

    def insert_entry(self, key: str, content: str, *, lifetime: float, owner: str = "", lease: float = 0) -> None:
        """Create an entry that expires in `lifetime` seconds, and that `owner` locks for `lease` seconds."""
        statement = "INSERT INTO declaim_entries VALUES (?, ?, 0, NOW + ?, NOW + ?, ?)"
        self._execute_statement(statement, key, owner, lease, lease + lifetime, content)

    def read_entry(self, key: str) -> Entry | None:
        """Return an entry, or None if it does not exist or has expired."""
        rows = self._execute_statement(
            "SELECT content, revision FROM declaim_entries WHERE key = ? AND expires_at > NOW", key
        )
        return Entry(*rows[0]) if rows else None

    def append_entry(self, key: str, content: str, *, lifetime: float, owner: str = "", lease: float = 0) -> bool:
        """Append `content`, and reset the expiry and the lock. Return False unless `owner` owns the entry."""
        statement = """UPDATE declaim_entries
            SET content = content || ?, revision = revision + 1, locked_until = NOW + ?, expires_at = NOW + ?
            WHERE key = ? AND owner = ? AND expires_at > NOW RETURNING 1"""
        return bool(self._execute_statement(statement, content, lease, lease + lifetime, key, owner))

    def acquire_entry(self, key: str, revision: int, *, lifetime: float, owner: str, lease: float) -> bool:
        """Transfer an entry to `owner`. Return False if it is locked, or has changed since `revision`."""
        statement = """UPDATE declaim_entries SET owner = ?, locked_until = NOW + ?, expires_at = NOW + ?
            WHERE key = ? AND revision = ? AND locked_until <= NOW AND expires_at > NOW RETURNING 1"""
        return bool(self._execute_statement(statement, owner, lease, lease + lifetime, key, revision))

    def delete_entry(self, key: str, *, owner: str = "") -> bool:
        """Delete an entry. Return False unless `owner` owned it."""
        return bool(
            self._execute_statement("DELETE FROM declaim_entries WHERE key = ? AND owner = ? RETURNING 1", key, owner)
        )

    def delete_expired(self) -> None:
        """Delete every entry that has expired."""
        self._execute_statement("DELETE FROM declaim_entries WHERE expires_at <= NOW")


def _purge_periodically(reference: weakref.ref[Store], closed_event: threading.Event) -> None:
    while not closed_event.wait(PURGE_INTERVAL_SECONDS):
        store = reference()
        if store is None:
            return
        try:
            store.delete_expired()
        except StoreError as error:
            logging.getLogger("declaim").warning("Expired entries were not deleted: %s", error)
        del store


class SqliteStore(Store):
    """A store in a file that only its owner can read, for the processes of one machine."""

    def __init__(self, path: StrPath) -> None:
        super().__init__()
        self.path = IN_MEMORY if path == IN_MEMORY else Path(path).expanduser().absolute()

    def _open_connection(self) -> None:
        try:
            if isinstance(self.path, Path) and not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)
            self._connection = sqlite3.connect(
                self.path, timeout=DATABASE_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise self._create_error(error) from error
        self._close_once = weakref.finalize(self, self._connection.close)
        # With the default rollback journal, unlike a write-ahead log, no copy of a deleted entry remains in a file.
        for statement in ("PRAGMA secure_delete = ON", *_SCHEMA):
            self._run_statement(statement, ())

    def _close_connection(self) -> None:
        self._close_once()

    def _run_statement(self, statement: str, parameters: Sequence[object]) -> list[_Row]:
        statement = statement.replace("NOW", "((julianday('now') - 2440587.5) * 86400)")
        try:
            with self._lock:
                return self._connection.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._create_error(error) from error

    def _create_error(self, error: Exception) -> StoreError:
        return StoreError(f"Cannot use the store {self.path}: {error}. Set {STORE_VARIABLE} to a writable file.")


class PostgresStore(Store):
    """A store in a PostgreSQL database, for several machines."""

    def __init__(self, url: str) -> None:
        super().__init__()
        with require_extra("postgres", "A PostgreSQL store"):
            import psycopg
            import psycopg_pool
        self._psycopg = psycopg
        self._pool_class = psycopg_pool.ConnectionPool
        self._url = url
        try:
            psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # its message quotes the URL, which may contain a password
            raise ConfigurationError("store is not a valid PostgreSQL URL. Percent-encode its password.") from None

    def _open_connection(self) -> None:
        try:
            with self._psycopg.connect(self._url, connect_timeout=DATABASE_TIMEOUT_SECONDS) as connection:
                # Concurrent CREATE TABLE IF NOT EXISTS statements can fail, and they require the CREATE privilege.
                connection.execute("SELECT pg_advisory_xact_lock(hashtext('declaim_entries'))")
                if connection.execute("SELECT to_regclass('declaim_entries')").fetchone() == (None,):
                    for statement in _SCHEMA:
                        connection.execute(statement)
        except self._psycopg.Error as error:
            raise StoreError(f"Cannot use the PostgreSQL store: {error}") from error
        self._pool: ConnectionPool = self._pool_class(
            self._url,
            kwargs={"autocommit": True},
            min_size=1,
            max_size=8,
            timeout=DATABASE_TIMEOUT_SECONDS,
            check=self._pool_class.check_connection,
            open=True,
        )
        self._close_once = weakref.finalize(self, self._pool.close)

    def _close_connection(self) -> None:
        self._close_once()

    def _run_statement(self, statement: str, parameters: Sequence[object]) -> list[_Row]:
        statement = statement.replace("?", "%s").replace("NOW", "date_part('epoch', now())")
        try:
            with self._pool.connection() as connection:
                cursor = connection.execute(statement, parameters)
                return cursor.fetchall() if cursor.description else []
        except self._psycopg.Error as error:
            raise StoreError(f"Cannot use the PostgreSQL store: {error}") from error


def get_default_path() -> Path:
    """Return the SQLite file in the user's state directory."""
    return user_state_path("declaim", appauthor=False) / "server.sqlite3"


def create_store(location: StrPath | None) -> Store:
    """Create the store at a path or PostgreSQL URL, without connecting. None selects the default location."""
    if location is None:
        location = os.environ.get(STORE_VARIABLE) or get_default_path()
    if not isinstance(location, str | os.PathLike) or not location:
        raise ConfigurationError(f"store must be a file path or a postgresql:// URL, got {location!r}.")
    scheme, separator, _ = os.fspath(location).partition("://")
    if not separator:
        return SqliteStore(location)
    if scheme in ("postgresql", "postgres"):
        return PostgresStore(os.fspath(location))
    raise ConfigurationError(f"store must be a file path or a postgresql:// URL, got a {scheme}:// URL.")
