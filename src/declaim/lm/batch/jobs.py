"""The life cycle of one job: create it at most once, wait for it, and store its results."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from typing import IO

from declaim.core.errors import LMError, LMRateLimitError, LMServerError
from declaim.lm.batch.client import BatchClient, JobStatus, report_malformed_response
from declaim.lm.batch.store import BatchResult, BatchStore, Job

INITIAL_POLL_SECONDS = 0.1
MAX_POLL_SECONDS = 60.0
# The time after which a job whose creation was not acknowledged is assumed to be listed if it exists.
LISTING_DELAY_SECONDS = 15.0
# With the maximum delay, about an hour: a network outage must not abandon a job that has been paid for.
MAX_READ_RETRIES = 75
_CLEANUP_TIMEOUT_SECONDS = 5.0

_logger = logging.getLogger("declaim")


class JobRunner:
    """Drive one job through a provider's batch API.

    Args:
        job: The job, which this object mutates.
        client: The provider's batch API.
        store: Receives each change of the job, and its results.
    """

    def __init__(self, job: Job, client: BatchClient, store: BatchStore) -> None:
        self.job = job
        self.finished_count = 0
        self._client = client
        self._store = store

    async def submit_job(self, items: IO[bytes], keys_and_owners: Sequence[tuple[str, str]], max_retries: int) -> None:
        """Create the job. If the provider rejects it, that error becomes the result of each request."""
        job = self.job
        try:
            job.file_id = await _call_with_retries(partial(self._client.upload_items, job, items), max_retries)
        except LMError as error:
            self._store.add_job(job, keys_and_owners)
            self._store.finish_job(job, error)
            return
        job.created_at = time.time()
        self._store.add_job(job, keys_and_owners)
        for attempt in count():
            failure = await self._attempt_creation(items)
            if failure is None:
                return
            if not failure.retryable or attempt == max_retries:
                self._store.finish_job(job, failure)
                return
            await asyncio.sleep(_compute_delay(attempt, failure))

    async def _attempt_creation(self, items: IO[bytes]) -> LMError | None:
        """Try to create the job once, and return the error if it does not exist afterwards."""
        job = self.job
        try:
            with report_malformed_response():
                job.job_id = await self._client.create_job(job, items)
        except LMError as error:
            may_exist = error.retryable and not isinstance(error, LMRateLimitError)
            return None if may_exist and await self.find_job() else error
        self._store.update_job(job)
        _logger.info("Submitted the batch %s with %d requests.", job.job_id, job.size)
        return None

    async def find_job(self) -> bool:
        """Look for a job whose creation was not acknowledged, and return whether the provider has it."""
        job = self.job
        deadline = time.monotonic() + LISTING_DELAY_SECONDS
        foreign_job_ids: set[str] = set()
        for attempt in count():
            is_last_attempt = time.monotonic() >= deadline
            for job_id in await _call_with_retries(partial(self._client.find_jobs, job), MAX_READ_RETRIES):
                if job_id in foreign_job_ids:
                    continue
                # A job without a name can be identified only by the request IDs in its results.
                if self._client.has_job_names or await self._save_results(await self._wait_for_end(job_id)):
                    job.job_id = job_id
                    self._store.update_job(job)
                    return True
                foreign_job_ids.add(job_id)
            if is_last_attempt:
                break
            await asyncio.sleep(_compute_delay(attempt))
        return False

    async def collect_results(self) -> None:
        """Wait for the job to end, store a result for each of its requests, and delete its input file."""
        job = self.job
        if job.job_id and not job.is_collected:
            try:
                status = await self._wait_for_end(job.job_id)
                await self._save_results(status)
            except LMError as error:
                if error.status != 404:
                    raise
                status = JobStatus(True, error=LMServerError(f"The batch {job.job_id} or its results no longer exist."))
            self._store.finish_job(job, status.error or LMServerError(f"The batch {job.job_id} returned no result."))
        self.finished_count = job.size
        await self.delete_input_file()

    async def _wait_for_end(self, job_id: str) -> JobStatus:
        attempt = 0
        while True:
            status = await _call_with_retries(partial(self._client.fetch_status, job_id), MAX_READ_RETRIES)
            if status.has_ended:
                return status
            self.finished_count = status.finished_count
            await asyncio.sleep(_compute_delay(attempt))
            attempt += 1

    async def _save_results(self, status: JobStatus) -> bool:
        """Download the results of an ended job, and return whether any belongs to this job."""
        saved_count = 0

        def save_results(results: list[tuple[str, BatchResult]]) -> None:
            nonlocal saved_count
            saved_count += self._store.save_results(self.job, results)

        for url in status.result_urls:
            await _call_with_retries(partial(self._client.download_results, url, save_results), MAX_READ_RETRIES)
        return saved_count > 0

    async def abandon_job(self) -> None:
        """Try to cancel the job if it is running, and to delete its input file. A failure is logged."""
        job_id = self.job.job_id
        if job_id and not self.job.is_collected:
            await _attempt_cleanup(partial(self._client.cancel_job, job_id), f"cancel the batch {job_id}")
        await self.delete_input_file()

    async def delete_input_file(self) -> None:
        """Try to delete the uploaded requests from the provider. A failure is logged."""
        file_id = self.job.file_id
        if file_id:
            await _attempt_cleanup(partial(self._client.delete_file, file_id), f"delete the uploaded file {file_id}")
            self.job.file_id = ""


async def _attempt_cleanup(operation: Callable[[], Awaitable[None]], description: str) -> None:
    try:
        async with asyncio.timeout(_CLEANUP_TIMEOUT_SECONDS):
            await _call_with_retries(operation, 1)
    except (LMError, TimeoutError) as error:
        if getattr(error, "status", None) != 404:  # an earlier attempt succeeded
            _logger.warning("Could not %s: %r", description, error)


async def _call_with_retries[T](operation: Callable[[], Awaitable[T]], max_retries: int) -> T:
    """Await an operation that is safe to repeat, and retry it after temporary errors."""
    attempt = 0
    while True:
        try:
            with report_malformed_response():
                return await operation()
        except LMError as error:
            if not error.retryable or attempt >= max_retries:
                raise
            _logger.info("Retrying a batch operation after %r", error)
            await asyncio.sleep(_compute_delay(attempt, error))
        attempt += 1


def _compute_delay(attempt: int, error: LMError | None = None) -> float:
    backoff = INITIAL_POLL_SECONDS * 1.5 ** min(attempt, 30)
    retry_after = error.retry_after if error else None
    return min(max(backoff, retry_after or 0.0), MAX_POLL_SECONDS)
