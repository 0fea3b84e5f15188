"""The operations that the batch APIs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, ClassVar, NamedTuple

from pydantic_core import from_json, to_json

from declaim.core.errors import DeclaimError, LMError, LMServerError
from declaim.core.messages import JsonObject
from declaim.lm.batch.store import BatchResult, Job
from declaim.lm.http.json_lines import JsonLinesParser
from declaim.lm.wire.http_provider import MALFORMED_BODY_ERRORS, HttpProvider

CLOCK_SKEW_SECONDS = 900  # between this machine and the provider


class JobStatus(NamedTuple):
    """The state of a job at the provider.

    Args:
        has_ended: Whether the job is in a terminal state.
        finished_count: The number of requests that have a result, if the provider reports it.
        result_urls: The JSONL files with the results.
        error: The cause, if the job as a whole failed, expired or was cancelled.
    """

    has_ended: bool
    finished_count: int = 0
    result_urls: tuple[str, ...] = ()
    error: LMError | None = None


class BatchClient(ABC):
    """Call one provider's batch API. Each method makes one attempt.

    Args:
        provider: Sends HTTP requests with the LM's credentials.
        path: The path to which the batched requests would be sent individually.
    """

    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    has_job_names: ClassVar[bool] = True  # whether `find_jobs` can identify a job with certainty

    def __init__(self, provider: HttpProvider, path: str) -> None:
        self._provider = provider
        self._base_url = provider.base_url
        self._path = path

    @abstractmethod
    def encode_item(self, custom_id: str, body: bytes) -> bytes:
        """Return one request of a batch, with its separator."""

    @abstractmethod
    async def upload_items(self, job: Job, items: IO[bytes]) -> str:
        """Upload the concatenated items if the API reads them from a file, and return its ID. This is not billed."""

    @abstractmethod
    async def delete_file(self, file_id: str) -> None:
        """Delete a file that `upload_items` created."""

    @abstractmethod
    async def create_job(self, job: Job, items: IO[bytes]) -> str:
        """Start the job and return its ID. This is not idempotent."""

    @abstractmethod
    async def find_jobs(self, job: Job) -> list[str]:
        """Return the IDs of the provider's jobs that may be `job`, whose creation was not acknowledged."""

    @abstractmethod
    async def fetch_status(self, job_id: str) -> JobStatus:
        """Return the state of a job."""

    @abstractmethod
    async def cancel_job(self, job_id: str) -> None:
        """Ask the provider to stop a job."""

    @abstractmethod
    def decode_result(self, line: JsonObject) -> tuple[str, BatchResult]:
        """Return the request ID and the response body or error in one line of a result file."""

    async def download_results(self, url: str, on_results: Callable[[list[tuple[str, BatchResult]]], None]) -> None:
        """Pass the lines of a result file to `on_results` as they arrive. A malformed line gives no result."""
        parser = JsonLinesParser()

        def decode_lines(lines: Iterable[bytes]) -> None:
            results = []
            for line in lines:
                with suppress(*MALFORMED_BODY_ERRORS):
                    custom_id, result = self.decode_result(from_json(line))
                    results.append((str(custom_id), result))
            on_results(results)

        await self._provider.transfer_data("GET", url, lambda chunk: decode_lines(parser.feed_chunk(chunk)))
        decode_lines(parser.feed_eof())

    async def fetch_json(
        self, method: str, url: str, body: JsonObject | IO[bytes] | None = None, headers: Mapping[str, str] = {}
    ) -> JsonObject:
        """Send one request and return its parsed response."""
        chunks: list[bytes] = []
        data = to_json(body) if isinstance(body, dict) else body
        await self._provider.transfer_data(method, url, chunks.append, data, headers)
        response: JsonObject = from_json(b"".join(chunks) or b"{}")
        return response


@contextmanager
def wrap_items(head: bytes, items: IO[bytes], tail: bytes, *, trailing_bytes: int = 0) -> Iterator[IO[bytes]]:
    """Yield a temporary file with `head`, then `items` without its last `trailing_bytes`, then `tail`."""
    with TemporaryFile() as file:
        file.write(head)
        items.seek(0)
        while block := items.read(2**20):
            file.write(block)
        file.truncate(file.seek(-trailing_bytes, 1))
        file.write(tail)
        yield file


@contextmanager
def report_malformed_response() -> Iterator[None]:
    """Convert the exception for a response with an unexpected structure to an `LMServerError`."""
    try:
        yield
    except MALFORMED_BODY_ERRORS as error:
        if isinstance(error, DeclaimError):
            raise
        raise LMServerError(f"The batch API's response has an unexpected structure ({error!r}).") from None
