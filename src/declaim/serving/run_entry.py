"""A run's entry in the store, as JSON Lines, and the lease that lets one process at a time continue the run."""

import asyncio
import secrets
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from declaim.core.errors import DeclaimError
from declaim.runtime.sync_bridge import run_in_thread
from declaim.serving.store import Entry, Store, StoreError, make_key
from declaim.tracing.snapshot import encode_json_line

LEASE_SECONDS = 5.0  # the delay before another process can continue the run of one that was killed

type Record = dict[str, Any]


class RunTakenOverError(DeclaimError):
    """The run's entry has expired, or another process owns it."""


def parse_records(entry: Entry) -> list[Record]:
    """Return the records of `entry`, in the order of writing."""
    return [from_json(line) for line in entry.content.split("\n") if line]


class RunEntry:
    """Buffers a run's records, and writes them once the run has requested an approval.

    A write fails unless this object is the entry's owner. A process that lost its lease therefore starts no tool.

    Args:
        store: The store.
        lifetime: The seconds after its last write at which the entry expires.
        secret: The secret of an existing entry, or None for a new run.
    """

    def __init__(self, store: Store, lifetime: float, secret: str | None = None) -> None:
        self.secret = secret or ""
        self.is_durable = secret is not None  # whether `flush_records` writes
        self.unwritten: deque[Record] = deque()
        self._store = store
        self._lifetime = lifetime
        self._owner = ""
        self._write_lock = threading.Lock()
        self._renewal_task: asyncio.Task[None] | None = None

    @property
    def _key(self) -> str:
        return make_key("run", self.secret)

    async def read_stored(self) -> Entry | None:
        """Return the stored entry, if it exists."""
        return await run_in_thread(lambda: self._store.read_entry(self._key))

    async def acquire_ownership(self, revision: int) -> bool:
        """Become the owner and take the lease. Return False if the entry is locked or is no longer at `revision`."""
        owner = secrets.token_hex(16)
        is_acquired = await run_in_thread(
            lambda: self._store.acquire_entry(
                self._key, revision, lifetime=self._lifetime, owner=owner, lease=LEASE_SECONDS
            )
        )
        if is_acquired:
            self._owner = owner
            self._start_renewal()
        return is_acquired

    async def take_lease(self) -> None:
        """Write the buffered records and take the lease, creating the entry if necessary."""
        self.secret = self.secret or secrets.token_urlsafe(24)
        self.is_durable = True
        self._start_renewal()
        try:
            await self.flush_records()
        except BaseException:
            self._stop_renewal()
            raise

    async def release_lease(self, record: Record | None = None) -> None:
        """Release the lease. Only `record` is written: the calls since the last flush can be made again."""
        self._stop_renewal()
        if self._owner:
            await run_in_thread(lambda: self._append_record(record))

    async def flush_records(self) -> None:
        """Write the buffered records, if the entry is durable. Loop-free."""
        if self.is_durable:
            await run_in_thread(self._write_buffer)

    async def delete_stored(self) -> None:
        """Delete the entry, if this object owns it."""
        self._stop_renewal()
        if self._owner:
            await run_in_thread(lambda: self._store.delete_entry(self._key, owner=self._owner))

    def _write_buffer(self) -> None:
        with self._write_lock:
            records = list(self.unwritten.copy())
            content = "".join(map(_encode_record, records))
            if self._owner:
                self._append_content(content)
            else:
                owner = secrets.token_hex(16)
                self._store.insert_entry(self._key, content, lifetime=self._lifetime, owner=owner, lease=LEASE_SECONDS)
                self._owner = owner
            for _ in records:
                self.unwritten.popleft()

    def _append_record(self, record: Record | None) -> None:
        with self._write_lock:
            self._append_content(_encode_record(record) if record else "")

    def _append_content(self, content: str) -> None:
        lease = LEASE_SECONDS if self._renewal_task else 0
        if not self._store.append_entry(self._key, content, lifetime=self._lifetime, owner=self._owner, lease=lease):
            raise RunTakenOverError("The run expired, or another process has continued it.")

    def _start_renewal(self) -> None:
        self._renewal_task = self._renewal_task or asyncio.create_task(self._renew_lease())

    def _stop_renewal(self) -> None:
        if self._renewal_task:
            self._renewal_task.cancel()
            self._renewal_task = None

    async def _renew_lease(self) -> None:
        with suppress(RunTakenOverError):
            while True:
                await asyncio.sleep(LEASE_SECONDS / 4)
                with suppress(StoreError):  # the next flush reports it
                    await run_in_thread(lambda: self._append_record(None))


def _encode_record(record: Record) -> str:
    return encode_json_line(record).decode() + "\n"
