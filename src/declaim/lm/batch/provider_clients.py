"""The batch APIs of OpenAI, Anthropic and Gemini."""

import re
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import IO, override
from urllib.parse import quote, urlsplit

from pydantic_core import to_json

from declaim.core.errors import LMError, LMServerError, LMTimeoutError
from declaim.core.messages import JsonObject
from declaim.lm.batch.client import CLOCK_SKEW_SECONDS, BatchClient, JobStatus, wrap_items
from declaim.lm.batch.store import BatchResult, Job
from declaim.lm.wire.error_mapping import map_error_payload

# Gemini reports a failed request with a gRPC status code.
_HTTP_STATUS_BY_GRPC_CODE = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}


def _make_unprocessed_error(state: str) -> LMError:
    if "expired" in state.lower():
        return LMTimeoutError("The batch expired before this request was processed.")
    return LMServerError("The batch was cancelled before this request was processed.")


async def _iterate_pages(client: BatchClient, url: str, cursor_name: str) -> AsyncGenerator[list[JsonObject]]:
    """Yield the pages of OpenAI's or Anthropic's list of jobs, newest first."""
    page = await client.fetch_json("GET", f"{url}?limit=100")
    yield page["data"]
    while page.get("has_more"):
        page = await client.fetch_json("GET", f"{url}?limit=100&{cursor_name}={quote(page['data'][-1]['id'])}")
        yield page["data"]


class OpenAIBatchClient(BatchClient):
    """The client for `/files` and `/batches`."""

    max_requests = 50_000
    max_bytes = 200_000_000

    @override
    def encode_item(self, custom_id: str, body: bytes) -> bytes:
        fields = (custom_id.encode(), self._path.encode(), body)
        return b'{"custom_id":"%s","method":"POST","url":"/v1%s","body":%s}\n' % fields

    @override
    async def upload_items(self, job: Job, items: IO[bytes]) -> str:
        # The items cannot contain a delimiter line, because JSON escapes carriage returns.
        delimiter = f"--{job.token}\r\nContent-Disposition: form-data; name="
        head = f'{delimiter}"purpose"\r\n\r\nbatch\r\n{delimiter}"file"; filename="{job.token}.jsonl"\r\n'
        head += "Content-Type: application/jsonl\r\n\r\n"
        headers = {"Content-Type": f"multipart/form-data; boundary={job.token}"}
        with wrap_items(head.encode(), items, f"\r\n--{job.token}--\r\n".encode()) as form:
            file = await self.fetch_json("POST", f"{self._base_url}/files", form, headers)
        return str(file["id"])

    @override
    async def delete_file(self, file_id: str) -> None:
        await self.fetch_json("DELETE", f"{self._base_url}/files/{quote(file_id)}")

    @override
    async def create_job(self, job: Job, items: IO[bytes]) -> str:
        body = {
            "input_file_id": job.file_id,
            "endpoint": f"/v1{self._path}",
            "completion_window": "24h",
            "metadata": {"declaim_job": job.token},
        }
        batch = await self.fetch_json("POST", f"{self._base_url}/batches", body)
        return str(batch["id"])

    @override
    async def find_jobs(self, job: Job) -> list[str]:
        async for batches in _iterate_pages(self, f"{self._base_url}/batches", "after"):
            for batch in batches:
                if (batch.get("metadata") or {}).get("declaim_job") == job.token:
                    return [batch["id"]]
                if batch["created_at"] < job.created_at - CLOCK_SKEW_SECONDS:
                    return []
        return []

    @override
    async def fetch_status(self, job_id: str) -> JobStatus:
        batch = await self.fetch_json("GET", f"{self._base_url}/batches/{quote(job_id)}")
        state = batch["status"]
        if state not in ("completed", "failed", "expired", "cancelled"):
            counts = batch.get("request_counts") or {}
            return JobStatus(False, counts.get("completed", 0) + counts.get("failed", 0))
        file_ids = filter(None, (batch.get("output_file_id"), batch.get("error_file_id")))
        urls = tuple(f"{self._base_url}/files/{quote(file_id)}/content" for file_id in file_ids)
        if state == "failed":
            causes = (batch.get("errors") or {}).get("data") or ["The batch failed."]
            return JobStatus(True, result_urls=urls, error=map_error_payload(causes[0]))
        return JobStatus(True, result_urls=urls, error=None if state == "completed" else _make_unprocessed_error(state))

    @override
    async def cancel_job(self, job_id: str) -> None:
        await self.fetch_json("POST", f"{self._base_url}/batches/{quote(job_id)}/cancel")

    @override
    def decode_result(self, line: JsonObject) -> tuple[str, BatchResult]:
        custom_id = line["custom_id"]
        if error := line.get("error"):
            if error.get("code") in ("batch_expired", "batch_cancelled"):
                return custom_id, _make_unprocessed_error(error["code"])
            return custom_id, map_error_payload(error)
        response = line["response"]
        if response["status_code"] != 200:
            return custom_id, map_error_payload(response["body"], response["status_code"])
        return custom_id, to_json(response["body"])


class AnthropicBatchClient(BatchClient):
    """The client for `/messages/batches`."""

    max_requests = 100_000
    max_bytes = 256_000_000 - 100  # without the enclosing object
    has_job_names = False

    @override
    def encode_item(self, custom_id: str, body: bytes) -> bytes:
        return b'{"custom_id":"%s","params":%s},' % (custom_id.encode(), body)

    @override
    async def upload_items(self, job: Job, items: IO[bytes]) -> str:
        return ""

    @override
    async def delete_file(self, file_id: str) -> None:
        raise AssertionError("The requests are in the body of the job, so no file exists.")

    @override
    async def create_job(self, job: Job, items: IO[bytes]) -> str:
        with wrap_items(b'{"requests":[', items, b"]}", trailing_bytes=1) as body:
            batch = await self.fetch_json("POST", f"{self._base_url}/messages/batches", body)
        return str(batch["id"])

    @override
    async def find_jobs(self, job: Job) -> list[str]:
        job_ids: list[str] = []
        async for batches in _iterate_pages(self, f"{self._base_url}/messages/batches", "after_id"):
            for batch in batches:
                if datetime.fromisoformat(batch["created_at"]).timestamp() < job.created_at - CLOCK_SKEW_SECONDS:
                    return job_ids
                if sum(batch["request_counts"].values()) == job.size:
                    job_ids.append(batch["id"])
        return job_ids

    @override
    async def fetch_status(self, job_id: str) -> JobStatus:
        url = f"{self._base_url}/messages/batches/{quote(job_id)}"
        batch = await self.fetch_json("GET", url)
        # Not the response's `results_url`: the key is sent only to the LM's own server.
        return JobStatus(batch["processing_status"] == "ended", result_urls=(f"{url}/results",))

    @override
    async def cancel_job(self, job_id: str) -> None:
        await self.fetch_json("POST", f"{self._base_url}/messages/batches/{quote(job_id)}/cancel")

    @override
    def decode_result(self, line: JsonObject) -> tuple[str, BatchResult]:
        custom_id = line["custom_id"]
        result = line["result"]
        if result["type"] == "succeeded":
            return custom_id, to_json(result["message"])
        if result["type"] == "errored":
            return custom_id, map_error_payload(result["error"])
        return custom_id, _make_unprocessed_error(result["type"])


class GeminiBatchClient(BatchClient):
    """The client for `batchGenerateContent` and the Files API."""

    max_requests = 1_000_000  # only the file size is limited
    max_bytes = 2_000_000_000

    @override
    def encode_item(self, custom_id: str, body: bytes) -> bytes:
        return b'{"key":"%s","request":%s}\n' % (custom_id.encode(), body)

    def _get_media_url(self, operation: str, path: str) -> str:
        """Return the URL of a file operation, whose name precedes the API version."""
        return re.sub(r"(/v\d\w*)?$", rf"/{operation}\1", self._base_url, count=1) + path

    @override
    async def upload_items(self, job: Job, items: IO[bytes]) -> str:
        url = self._get_media_url("upload", "/files")
        start_headers = {
            "X-Goog-Upload-Protocol": "resumable",
            "X-Goog-Upload-Command": "start",
            "X-Goog-Upload-Header-Content-Length": str(items.seek(0, 2)),
            "X-Goog-Upload-Header-Content-Type": "application/jsonl",
        }
        metadata = to_json({"file": {"displayName": job.token}})
        response_headers = await self._provider.transfer_data("POST", url, lambda _: None, metadata, start_headers)
        # Only the query identifies the upload. The key is sent only to the LM's own server.
        query = urlsplit(response_headers["X-Goog-Upload-URL"]).query
        headers = {"X-Goog-Upload-Command": "upload, finalize", "X-Goog-Upload-Offset": "0"}
        response = await self.fetch_json("POST", f"{url}?{query}", items, headers)
        return str(response["file"]["name"])

    @override
    async def delete_file(self, file_id: str) -> None:
        await self.fetch_json("DELETE", f"{self._base_url}/{quote(file_id)}")

    @override
    async def create_job(self, job: Job, items: IO[bytes]) -> str:
        url = self._base_url + self._path.replace(":generateContent", ":batchGenerateContent")
        body = {"batch": {"displayName": job.token, "inputConfig": {"fileName": job.file_id}}}
        operation = await self.fetch_json("POST", url, body)
        return str(operation["name"])

    @override
    async def find_jobs(self, job: Job) -> list[str]:
        cursor = ""
        while True:
            page = await self.fetch_json("GET", f"{self._base_url}/batches?pageSize=100{cursor}")
            for operation in page.get("operations", ()):
                if operation["metadata"].get("displayName") == job.token:
                    return [operation["name"]]
            if not page.get("nextPageToken"):
                return []
            cursor = f"&pageToken={quote(page['nextPageToken'], safe='')}"

    @override
    async def fetch_status(self, job_id: str) -> JobStatus:
        operation = await self.fetch_json("GET", f"{self._base_url}/{quote(job_id)}")
        batch = operation["metadata"]
        state = batch["state"].rpartition("_")[2]
        if state not in ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED"):
            counts = batch.get("batchStats", {})
            finished_count = int(counts.get("successfulRequestCount", 0)) + int(counts.get("failedRequestCount", 0))
            return JobStatus(False, finished_count)
        file_name = (batch.get("output") or operation.get("response") or {}).get("responsesFile")
        urls = (self._get_media_url("download", f"/{quote(file_name)}:download?alt=media"),) if file_name else ()
        if state == "FAILED":
            error = _map_grpc_status(operation.get("error") or {"message": "The batch failed."})
            return JobStatus(True, result_urls=urls, error=error)
        return JobStatus(True, result_urls=urls, error=None if state == "SUCCEEDED" else _make_unprocessed_error(state))

    @override
    async def cancel_job(self, job_id: str) -> None:
        await self.fetch_json("POST", f"{self._base_url}/{quote(job_id)}:cancel")

    @override
    def decode_result(self, line: JsonObject) -> tuple[str, BatchResult]:
        if "response" in line:
            return line["key"], to_json(line["response"])
        return line["key"], _map_grpc_status(line.get("error") or line["status"])


def _map_grpc_status(status: JsonObject) -> LMError:
    code = status.get("code", 0)
    return map_error_payload(status, code if code >= 400 else _HTTP_STATUS_BY_GRPC_CODE.get(code, 500))


CLIENT_BY_PREFIX: dict[str, type[BatchClient]] = {
    "openai": OpenAIBatchClient,
    "anthropic": AnthropicBatchClient,
    "gemini": GeminiBatchClient,
}
