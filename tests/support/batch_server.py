"""A loopback server with the batch APIs of OpenAI, Anthropic and Gemini.

    with BatchServer(answer) as server:
        lm = server.create_lm("anthropic")

`answer(prompt)` returns the text of a reply, a tool call as (name, JSON), "error" or "expired".
The official SDKs' types validate the requests that it receives and the job objects that it returns. Results are in
reverse order, and a job ends when it is polled for the second time.
"""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from email.parser import BytesParser
from email.policy import HTTP
from itertools import count

from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from google.genai.types import BatchJobDestination, BatchJobSource
from openai.types import Batch
from openai.types.batch_create_params import BatchCreateParams
from pydantic import TypeAdapter
from support.apis import ANTHROPIC, CHAT, GEMINI, RESPONSES
from support.http_stub import HttpStub, StubResponse, make_error_reply
from support.sdk_types import validate_request_body

from declaim import LM

MOCK_APIS = {api.name: api for api in (CHAT, RESPONSES, ANTHROPIC, GEMINI)}
MAX_VALIDATED_ITEMS = 25  # in each job, because validation is slow


@dataclass
class ServerJob:
    id: str
    api: str
    name: str
    size: int
    result_lines: list
    error_lines: list
    created_at: float
    poll_count: int = 0
    is_cancelled: bool = False


def get_prompt(body):
    """Return the JSON of the last turn of a request body."""
    return json.dumps((body.get("messages") or body.get("input") or body["contents"])[-1])


class BatchServer(HttpStub):
    """Records `jobs`, uploaded `files`, and in `billed` the number of times that each request was part of a job.

    `on_event(name)` is called after each "upload", "create", "poll", "download" and "delete", and before each
    creation ("before_create"). A `StubResponse` that it returns replaces the normal one.
    """

    def __init__(self, answer, *, polls_per_job=2):
        super().__init__(self._handle_request)
        self.answer = answer
        self.polls_per_job = polls_per_job
        self.jobs = []
        self.billed = Counter()
        self.direct_count = 0
        self.on_event = lambda name: None
        self.files = {}
        self._file_numbers = count()

    @property
    def job_sizes(self):
        return [job.size for job in self.jobs]

    def create_lm(self, api="chat", **options):
        mock_api = MOCK_APIS[api]
        options = {"batch": True, "api_key": "dummy-key", **options}
        if api in ("chat", "responses"):
            return LM(mock_api.model, api_base=f"{self.url}/v1", model_type=api, **options)
        return LM(mock_api.model, api_base=self.url, **options)

    def _handle_request(self, request):
        self.requests.clear()  # the bodies can be large
        assert any("dummy-key" in value for value in request.headers.values())
        routes = [
            ("POST /v1/files$", "upload", self._upload_openai_file),
            ("POST /upload/v1beta/files$", "", self._start_gemini_upload),
            (r"POST /upload/v1beta/files\?upload_id=1$", "upload", self._upload_gemini_file),
            ("POST /v1/batches$", "create", self._create_openai_job),
            ("POST /v1/messages/batches$", "create", self._create_anthropic_job),
            ("POST /v1beta/models/[^/]+:batchGenerateContent$", "create", self._create_gemini_job),
            (r"GET /v1(?:beta|/messages)?/batches\?", "", self._list_jobs),
            (r"GET /v1(?:beta|/messages)?/batches/job(\d+)$", "poll", self._poll_job),
            (r"POST /v1(?:beta|/messages)?/batches/job(\d+)[/:]cancel$", "", self._cancel_job),
            (r"GET /v1/files/(results|errors)(\d+)/content$", "download", self._download_file),
            (r"GET /v1/messages/batches/(job)(\d+)/results$", "download", self._download_file),
            (r"GET /download/v1beta/files/(results)(\d+):download\?alt=media$", "download", self._download_file),
            (r"DELETE /v1/files/(file-\d+)$", "delete", self._delete_file),
            (r"DELETE /v1beta/(files/input-\d+)$", "delete", self._delete_file),
            ("POST /v1/chat/completions$", "", self._answer_directly),
        ]
        for pattern, event, handler in routes:
            if match := re.match(pattern, f"{request.method} {request.path}"):
                if event == "create" and (override := self.on_event("before_create")):
                    return override
                response = handler(request, *match.groups())
                return self.on_event(event) or response
        raise AssertionError(f"Unexpected request: {request.method} {request.path}")

    def _answer_directly(self, request):
        self.direct_count += 1
        return self.answer(get_prompt(request.json))

    def _upload_openai_file(self, request):
        header = f"Content-Type: {request.headers['content-type']}\r\n\r\n".encode()
        form = BytesParser(policy=HTTP).parsebytes(header + request.body)
        parts = {part.get_param("name", header="content-disposition"): part for part in form.iter_parts()}
        assert parts["purpose"].get_payload() == "batch"
        return {"id": self._add_file("file", parts["file"].get_payload(decode=True))}

    def _start_gemini_upload(self, request):
        assert request.headers["x-goog-upload-command"] == "start"
        return StubResponse(headers={"x-goog-upload-url": f"{self.url}/upload/v1beta/files?upload_id=1"})

    def _upload_gemini_file(self, request):
        assert request.headers["x-goog-upload-command"] == "upload, finalize"
        return {"file": {"name": self._add_file("files/input", request.body)}}

    def _add_file(self, prefix, content):
        file_id = f"{prefix}-{next(self._file_numbers)}"
        self.files[file_id] = content
        return file_id

    def _delete_file(self, request, file_id):
        return {} if self.files.pop(file_id, None) else make_error_reply(404, "No such file.")

    def _read_file(self, file_id):
        return [json.loads(line) for line in self.files[file_id].splitlines()]

    def _create_openai_job(self, request):
        parameters = TypeAdapter(BatchCreateParams).validate_python(request.json)
        lines = self._read_file(parameters["input_file_id"])
        assert {(line["method"], line["url"]) for line in lines} == {("POST", parameters["endpoint"])}
        assert len(lines) <= 50_000
        api = "responses" if parameters["endpoint"] == "/v1/responses" else "chat"
        return self._add_job(api, parameters["metadata"], [(line["custom_id"], line["body"]) for line in lines])

    def _create_anthropic_job(self, request):
        return self._add_job(
            "anthropic", "", [(item["custom_id"], item["params"]) for item in request.json["requests"]]
        )

    def _create_gemini_job(self, request):
        batch = request.json["batch"]
        lines = self._read_file(BatchJobSource.model_validate(batch["inputConfig"]).file_name)
        return self._add_job("gemini", batch["displayName"], [(line["key"], line["request"]) for line in lines])

    def _add_job(self, api, name, items):
        assert len(dict(items)) == len(items)
        job = ServerJob(f"job{len(self.jobs)}", api, name, len(items), [], [], time.time())
        for index, (custom_id, body) in enumerate(reversed(items)):
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", custom_id)
            assert "stream" not in body
            prompt = get_prompt(body)
            self.billed[prompt] += 1
            text = self.answer(prompt)
            line = _build_result(api, custom_id, text)
            if index < MAX_VALIDATED_ITEMS:
                validate_request_body(api, body)
                if api == "anthropic":
                    MessageBatchIndividualResponse.model_validate(line)
            is_in_error_file = api in ("chat", "responses") and text in ("error", "expired")
            (job.error_lines if is_in_error_file else job.result_lines).append(json.dumps(line))
        self.jobs.append(job)
        return self._describe_job(job)

    def _list_jobs(self, request):
        jobs = [self._describe_job(job) for job in reversed(self.jobs)]
        return {"operations": jobs} if "v1beta" in request.path else {"data": jobs, "has_more": False}

    def _poll_job(self, request, index):
        job = self.jobs[int(index)]
        job.poll_count += 1
        return self._describe_job(job)

    def _cancel_job(self, request, index):
        self.jobs[int(index)].is_cancelled = True
        return self._describe_job(self.jobs[int(index)])

    def _download_file(self, request, kind, index):
        job = self.jobs[int(index)]
        assert job.poll_count >= self.polls_per_job
        return StubResponse("\n".join(job.error_lines if kind == "errors" else job.result_lines))

    def _describe_job(self, job):
        has_ended = job.poll_count >= self.polls_per_job
        index = job.id.removeprefix("job")
        if job.api == "gemini":
            metadata = {"displayName": job.name, "state": "BATCH_STATE_RUNNING"}
            if has_ended:
                file_name = BatchJobDestination(file_name=f"files/results{index}").file_name
                metadata |= {"state": "BATCH_STATE_SUCCEEDED", "output": {"responsesFile": file_name}}
            return {"name": f"batches/{job.id}", "metadata": metadata}
        if job.api == "anthropic":
            created_at = datetime.fromtimestamp(job.created_at, UTC)
            counts = dict.fromkeys(("canceled", "errored", "expired", "processing", "succeeded"), 0)
            return MessageBatch(
                id=job.id,
                type="message_batch",
                created_at=created_at,
                expires_at=created_at,
                processing_status="ended" if has_ended else "in_progress",
                request_counts=counts | {"succeeded" if has_ended else "processing": job.size},
            ).model_dump(mode="json")
        return Batch(
            id=job.id,
            object="batch",
            completion_window="24h",
            created_at=int(job.created_at),
            endpoint="/v1/chat/completions",
            input_file_id="file",
            metadata=job.name,
            status="completed" if has_ended else "in_progress",
            output_file_id=f"results{index}" if has_ended and job.result_lines else None,
            error_file_id=f"errors{index}" if has_ended and job.error_lines else None,
        ).model_dump(mode="json")


def _build_result(api, custom_id, text):
    calls = [text] if isinstance(text, tuple) else []
    body, _ = MOCK_APIS[api].build_response("" if calls else text, "", calls, "stop")
    error = {"type": "invalid_request_error", "message": "The item is invalid."}
    if api == "gemini":
        if text in ("error", "expired"):
            return {"key": custom_id, "error": {"code": 3 if text == "error" else 4, "message": error["message"]}}
        return {"key": custom_id, "response": body}
    if api == "anthropic":
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude", **body}
        results = {
            "error": {"type": "errored", "error": {"type": "error", "error": error}},
            "expired": {"type": "expired"},
        }
        return {"custom_id": custom_id, "result": results.get(text, {"type": "succeeded", "message": message})}
    if text == "expired":
        return {"custom_id": custom_id, "response": None, "error": {"code": "batch_expired", "message": "Expired."}}
    response = {"status_code": 400, "body": {"error": error}} if text == "error" else {"status_code": 200, "body": body}
    return {"custom_id": custom_id, "response": response, "error": None}
