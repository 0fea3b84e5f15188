"""The submitted batch jobs of a run directory and their results, in SQLite.

A job is recorded before it is created, so that a later process can look for it instead of creating it again. A request
is deleted once its row has received the result, which the run directory's reply log then holds.
"""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from declaim.core import errors
from declaim.core.errors import ConfigurationError, DataError, LMError

FILE_NAME = "batches.sqlite3"
VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS jobs (token PRIMARY KEY, route, size, created_at, job_id, is_collected, file_id);
CREATE TABLE IF NOT EXISTS requests (custom_id PRIMARY KEY, job, key, owner, is_claimed, response, error);
CREATE INDEX IF NOT EXISTS by_owner ON requests (key, owner);
CREATE INDEX IF NOT EXISTS by_claim ON requests (key, is_claimed);
CREATE INDEX IF NOT EXISTS by_job ON requests (job);
PRAGMA user_version = {VERSION};
"""

type BatchResult = bytes | LMError


@dataclass(slots=True)
class Job:
    """One provider batch.

    Args:
        token: A random name, chosen before the job is created. It starts each request's ID.
        route: A hash of the server, the model and the API.
        size: The number of requests.
        created_at: The Unix time of the first attempt to create the job.
        job_id: The provider's ID of the job, or None if its creation has not been acknowledged.
        is_collected: Whether every request has its result.
        file_id: The provider's ID of the uploaded input file, or an empty string if there is none.
    """

    token: str
    route: str
    size: int
    created_at: float = 0.0
    job_id: str | None = None
    is_collected: bool = False
    file_id: str = ""

    def get_custom_id(self, index: int) -> str:
        """Return the ID of the job's request at `index`."""
        return f"{self.token}-{index}"


class StoredRequest(NamedTuple):
    """A submitted request. Its `result` is None until all jobs of its round have ended."""

    custom_id: str
    job_token: str
    result: BatchResult | None


class BatchStore:
    """Store jobs and results. Methods may be called from any thread.

    Args:
        directory: The run directory, or None for a temporary database.
    """

    def __init__(self, directory: Path | None) -> None:
        self._path = directory / FILE_NAME if directory else None
        self._lock = threading.Lock()
        self._database = sqlite3.connect(self._path or "", timeout=0, check_same_thread=False)
        try:
            self._initialize_database()
        except BaseException:
            self._database.close()
            raise

    def _initialize_database(self) -> None:
        with self._open_transaction() as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # two runs would submit the same requests
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise DataError(f"{self._path} has format version {version}. Upgrade declaim to collect its batches.")
            database.executescript(_SCHEMA)
            database.execute("UPDATE requests SET is_claimed = 0")
            # A failed request was not billed, so a new run sends it again.
            database.execute("DELETE FROM requests WHERE error NOT NULL AND job NOT IN (SELECT token FROM jobs)")

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            cause = "another run is using it" if "locked" in str(error) else str(error)
            raise ConfigurationError(
                f"Cannot store batch jobs in {self._path or 'a temporary file'}: {cause}."
            ) from None

    def claim_request(self, key: str, owner: str) -> StoredRequest | None:
        """Return the request of `owner` with `key`, or else an equal one of an earlier run that is unclaimed."""
        query = """
            SELECT custom_id, job, response, error, is_claimed, job IN (SELECT token FROM jobs)
            FROM requests WHERE key = ? AND
        """
        with self._open_transaction() as database:
            row = database.execute(f"{query} owner = ? LIMIT 1", (key, owner)).fetchone()
            row = row or database.execute(f"{query} is_claimed = 0 LIMIT 1", (key,)).fetchone()
            if row is None:
                return None
            custom_id, job_token, response, error, is_claimed, is_pending = row
            if not is_claimed:
                claim = "UPDATE requests SET owner = ?, is_claimed = 1 WHERE custom_id = ?"
                database.execute(claim, (owner, custom_id))
        if is_pending:
            return StoredRequest(custom_id, job_token, None)
        return StoredRequest(custom_id, job_token, _decode_error(error) if error else response)

    def delete_requests(self, custom_ids: Iterable[str]) -> None:
        """Delete requests whose results have been delivered."""
        with self._open_transaction() as database:
            database.executemany("DELETE FROM requests WHERE custom_id = ?", zip(custom_ids))

    def add_job(self, job: Job, keys_and_owners: Iterable[tuple[str, str]]) -> None:
        """Record `job` and its requests, and flush them to the disk."""
        rows = ((job.get_custom_id(index), job.token, *request) for index, request in enumerate(keys_and_owners))
        with self._open_transaction() as database:
            database.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, 1, NULL, NULL)", rows)
            _write_job(database, job)
        with self._open_transaction() as database:
            database.execute("PRAGMA wal_checkpoint")

    def update_job(self, job: Job) -> None:
        """Record the current state of `job`."""
        with self._open_transaction() as database:
            _write_job(database, job)

    def load_job(self, token: str) -> Job:
        """Return the job named `token`."""
        with self._open_transaction() as database:
            return Job(*database.execute("SELECT * FROM jobs WHERE token = ?", (token,)).fetchone())

    def delete_job(self, job: Job) -> None:
        """Delete a job that the provider never created, with its requests."""
        with self._open_transaction() as database:
            database.execute("DELETE FROM requests WHERE job = ?", (job.token,))
            database.execute("DELETE FROM jobs WHERE token = ?", (job.token,))

    def save_results(self, job: Job, results: Iterable[tuple[str, BatchResult]]) -> int:
        """Store `results` by request ID, and return the number that belong to `job`."""
        rows = [
            (None, _encode_error(result), custom_id) if isinstance(result, LMError) else (result, None, custom_id)
            for custom_id, result in results
            if custom_id.startswith(job.token)
        ]
        with self._open_transaction() as database:
            database.executemany("UPDATE requests SET response = ?, error = ? WHERE custom_id = ?", rows)
        return len(rows)

    def finish_job(self, job: Job, missing_result: LMError) -> None:
        """Mark `job` as collected. Each of its requests without a result gets the error `missing_result`."""
        job.is_collected = True
        with self._open_transaction() as database:
            query = "UPDATE requests SET error = ? WHERE job = ? AND response IS NULL AND error IS NULL"
            database.execute(query, (_encode_error(missing_result), job.token))
            _write_job(database, job)

    def publish_results(self, jobs: Iterable[Job]) -> None:
        """Make the results of `jobs` visible atomically, so that after a kill all rows are still at the same step."""
        with self._open_transaction() as database:
            database.executemany("DELETE FROM jobs WHERE token = ?", [(job.token,) for job in jobs])

    def close(self) -> None:
        """Close the database, and delete it if no request is left."""
        with self._lock:
            is_empty = self._database.execute("SELECT 1 FROM requests LIMIT 1").fetchone() is None
            self._database.close()
        if self._path and is_empty:
            self._path.unlink(missing_ok=True)


def _write_job(database: sqlite3.Connection, job: Job) -> None:
    database.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(job))


def _encode_error(error: LMError) -> str:
    return json.dumps([type(error).__name__, str(error).removeprefix(f"{error.model}: "), error.status])


def _decode_error(text: str) -> LMError:
    class_name, message, status = json.loads(text)
    error_class: type[LMError] = getattr(errors, class_name, LMError)
    return error_class(message, status=status)
