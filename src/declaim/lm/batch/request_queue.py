"""The requests that suspended rows are waiting for, and one round of jobs that answers them."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from math import inf
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, NamedTuple

from declaim.core.errors import BudgetExceeded, LMInvalidRequestError
from declaim.lm.batch.client import BatchClient
from declaim.lm.batch.jobs import JobRunner
from declaim.lm.batch.provider_clients import CLIENT_BY_PREFIX
from declaim.lm.batch.store import BatchStore, Job
from declaim.lm.wire.http_provider import HttpProvider
from declaim.runtime.budget import count_request, current_budgets, get_remaining_seconds
from declaim.runtime.concurrency import cancel_tasks, for_each
from declaim.runtime.progress import open_progress_bar
from declaim.tracing.request_keys import hash_text

if TYPE_CHECKING:
    from declaim.lm.lm import LM

_PROGRESS_INTERVAL_SECONDS = 0.5
_ITEM_OVERHEAD_BYTES = 128  # at least the size of an item's ID and enclosing object


class BatchRequest(NamedTuple):
    """A request to submit.

    Args:
        route: The result of `BatchQueue.register_route`.
        key: A hash of the route and the body.
        owner: Identifies the row and the call that need the result.
        body: The encoded request.
        estimated_tokens: The tokens to expect, for budgets.
        estimated_usd: The cost to expect, for budgets.
    """

    route: str
    key: str
    owner: str
    body: bytes
    estimated_tokens: int
    estimated_usd: float


class _QueuedRequest(NamedTuple):
    request: BatchRequest  # without its body, which is in the spool file
    offset: int
    size: int


class _Route(NamedTuple):
    client: BatchClient
    max_retries: int


class BatchQueue:
    """Collect requests from any thread, then submit them as jobs and wait for the results.

    Args:
        directory: The run directory. With None, an interruption cancels the jobs, since nothing could collect them.
        show_progress: Whether to show a progress bar while jobs are running.
    """

    def __init__(self, directory: Path | None, show_progress: bool) -> None:
        self.budgets = current_budgets.get()
        self._directory = directory
        self._show_progress = show_progress
        self._lock = threading.Lock()
        self._store: BatchStore | None = None
        self._routes: dict[str, _Route] = {}
        self._requests: dict[tuple[str, str], _QueuedRequest] = {}
        self._awaited_job_tokens: set[str] = set()
        self._round_count = 0

    @property
    def is_used(self) -> bool:
        """Whether any row has made a batch request."""
        return self._store is not None

    @property
    def store(self) -> BatchStore:
        """The store, which is opened by the first batch request."""
        with self._lock:
            self._store = self._store or BatchStore(self._directory)
            return self._store

    @cached_property
    def _spool_file(self) -> IO[bytes]:
        return TemporaryFile()

    def register_route(self, lm: LM, provider: HttpProvider, path: str, body_size: int) -> str:
        """Return the name of the requests that can share a job, or raise if a body of `body_size` fits in none."""
        route = hash_text(lm.request_scope + path)
        if route not in self._routes:
            client = CLIENT_BY_PREFIX[lm.binding.endpoint.prefix](provider, path)
            self._routes[route] = _Route(client, lm.num_retries)
        max_bytes = self._routes[route].client.max_bytes
        if body_size + _ITEM_OVERHEAD_BYTES > max_bytes:
            raise LMInvalidRequestError(f"The request has {body_size:,} bytes; a batch holds at most {max_bytes:,}.")
        return route

    def add_request(self, request: BatchRequest) -> None:
        """Queue `request` for the next round."""
        with self._lock:
            offset = self._spool_file.seek(0, os.SEEK_END)
            self._spool_file.write(request.body)
            queued_request = _QueuedRequest(request._replace(body=b""), offset, len(request.body))
            self._requests[request.key, request.owner] = queued_request

    def add_job(self, job_token: str) -> None:
        """Make the next round wait for a job that was submitted earlier."""
        self._awaited_job_tokens.add(job_token)

    def discard_requests(self) -> None:
        """Empty the queue. A row that still needs its request adds it again."""
        self._requests.clear()
        self._awaited_job_tokens.clear()
        self._spool_file.truncate(0)

    async def run_round(self) -> None:
        """Submit the queued requests, and wait until their results are in the store. Requires a running loop."""
        runners = [self._create_runner(self.store.load_job(token)) for token in sorted(self._awaited_job_tokens)]
        seconds = get_remaining_seconds(self.budgets)
        budget_timeout = asyncio.timeout(None if seconds == inf else seconds)
        try:
            async with budget_timeout:
                if await self._find_unacknowledged_jobs(runners):
                    await self._submit_requests(runners)
                    await self._collect_results(runners)
        except BaseException as error:
            if self._directory is None:
                await asyncio.gather(*(runner.abandon_job() for runner in runners))
            if not (isinstance(error, TimeoutError) and budget_timeout.expired()):
                raise
            # A budget has expired. Each row reports that when it runs again.
        finally:
            self.discard_requests()

    def _create_runner(self, job: Job) -> JobRunner:
        return JobRunner(job, self._routes[job.route].client, self.store)

    async def _find_unacknowledged_jobs(self, runners: Sequence[JobRunner]) -> bool:
        """Return whether all jobs exist. Otherwise the rows must run again, to queue the missing job's requests."""
        all_exist = True
        for runner in runners:
            if not (runner.job.job_id or runner.job.is_collected or await runner.find_job()):
                await runner.delete_input_file()
                self.store.delete_job(runner.job)
                all_exist = False
        return all_exist

    async def _submit_requests(self, runners: list[JobRunner]) -> None:
        requests_by_route: dict[str, list[_QueuedRequest]] = defaultdict(list)
        for queued in self._select_within_budget():
            requests_by_route[queued.request.route].append(queued)
        for route, requests in requests_by_route.items():
            client, max_retries = self._routes[route]
            for part in _split_at_limits(requests, client):
                job = Job(f"declaim-{os.urandom(12).hex()}", route, len(part))
                runners.append(self._create_runner(job))
                with TemporaryFile() as items:
                    for index, queued in enumerate(part):
                        self._spool_file.seek(queued.offset)
                        items.write(client.encode_item(job.get_custom_id(index), self._spool_file.read(queued.size)))
                    keys_and_owners = [(queued.request.key, queued.request.owner) for queued in part]
                    await runners[-1].submit_job(items, keys_and_owners, max_retries)

    def _select_within_budget(self) -> Iterator[_QueuedRequest]:
        """Count and yield requests until their estimates cover a budget. The others wait for the next round."""
        limits = [budget.remaining for budget in self.budgets]
        remaining_tokens: float = min((limit.tokens for limit in limits if limit.tokens is not None), default=inf)
        remaining_usd = min((limit.usd for limit in limits if limit.usd is not None), default=inf)
        with suppress(BudgetExceeded):
            for queued in self._requests.values():
                if remaining_tokens <= 0 or remaining_usd <= 0:
                    return
                count_request(self.budgets)
                remaining_tokens -= queued.request.estimated_tokens
                remaining_usd -= queued.request.estimated_usd
                yield queued

    async def _collect_results(self, runners: Sequence[JobRunner]) -> None:
        if not runners:
            return
        self._round_count += 1
        request_count = sum(runner.job.size for runner in runners)
        collection = asyncio.create_task(for_each(JobRunner.collect_results, runners, limit=len(runners)))
        try:
            with open_progress_bar(request_count, f"Batch round {self._round_count}", self._show_progress) as bar:
                bar.set_postfix_str(", ".join(runner.job.job_id or "rejected" for runner in runners))
                shown_count = 0
                while not collection.done():
                    await asyncio.wait([collection], timeout=_PROGRESS_INTERVAL_SECONDS)
                    finished_count = sum(runner.finished_count for runner in runners)
                    bar.update(finished_count - shown_count)
                    shown_count = finished_count
        finally:
            await cancel_tasks([collection])
        collection.result()
        self.store.publish_results(runner.job for runner in runners)

    def close(self) -> None:
        """Close the store and delete the temporary files."""
        if self._store:
            self._spool_file.close()
            self._store.close()


def _split_at_limits(requests: Sequence[_QueuedRequest], client: BatchClient) -> Iterator[list[_QueuedRequest]]:
    part: list[_QueuedRequest] = []
    part_size = 0
    for queued in requests:
        size = queued.size + _ITEM_OVERHEAD_BYTES
        if len(part) == client.max_requests or part_size + size > client.max_bytes:
            yield part
            part = []
            part_size = 0
        part.append(queued)
        part_size += size
    yield part
