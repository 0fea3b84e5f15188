"""The HTTP side of a run: read the request body, and send the run's events as JSON or server-sent events."""

import asyncio
from collections.abc import Callable, Mapping

from pydantic import JsonValue
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from declaim.serving.auth import RequestAuthorizer
from declaim.serving.errors import HttpError, report_run_failure
from declaim.serving.manager import resume_run, start_run
from declaim.serving.monitoring import RequestReport, get_request_report
from declaim.serving.openapi import encode_json
from declaim.serving.run_entry import RunTakenOverError
from declaim.serving.runs import RunEvent, ServedRun, Service
from declaim.serving.store import StoreError

CLIENT_TIMEOUT_SECONDS = 60  # for a client to send its request body, or to read the next response chunk
KEEP_ALIVE_SECONDS = 15
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def create_json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Create a response that holds `body` as JSON."""
    return Response(encode_json(body), status, headers, "application/json")


def create_error_response(error: HttpError) -> Response:
    """Create the response that `error` describes."""
    return create_json_response(error.body, error.status, error.headers)


class RunEndpoint:
    """The ASGI handler of `/run`, `/stream` and `/resume`."""

    def __init__(
        self, authorizer: RequestAuthorizer, service: Service, max_body_bytes: int, max_concurrency: int
    ) -> None:
        self._authorizer = authorizer
        self._service = service
        self._max_body_bytes = max_body_bytes
        self._available_slots = max_concurrency

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        report = get_request_report(scope)
        try:
            self._authorizer.check_host_and_origin(request)
            self._authorizer.check_token(request)
            if not self._available_slots:
                raise HttpError(429, "Busy", "Too many runs are in progress.", headers={"Retry-After": "1"})
            self._available_slots -= 1
            try:
                run = await self._start_or_resume_run(request, await self._read_body(request), report.request_id)
                await _send_response(run, request, _add_send_timeout(send), report)
            finally:
                self._available_slots += 1
        except HttpError as error:
            await create_error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return

    async def _start_or_resume_run(self, request: Request, body: dict[str, JsonValue], request_id: str) -> ServedRun:
        route = request.scope["path"].rpartition("/")[2]
        is_streaming = route == "stream" or request.headers.get("accept", "").startswith("text/event-stream")
        try:
            if route == "resume":
                return await resume_run(self._service, body, is_streaming, request_id)
            return await start_run(self._service, body, is_streaming, request_id)
        except (StoreError, RunTakenOverError) as error:
            raise report_run_failure(error, request_id) from None

    async def _read_body(self, request: Request) -> dict[str, JsonValue]:
        # A cross-origin page cannot send this content type without a CORS preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(415, "NotJSON", "Send the header 'Content-Type: application/json'.")
        self._check_body_size(int(request.headers.get("content-length", 0)))
        content = bytearray()
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self._check_body_size(len(content))
            body = from_json(content.decode("utf-8-sig"), allow_inf_nan=False)
        except TimeoutError:
            message = f"The body was not received within {CLIENT_TIMEOUT_SECONDS} seconds."
            raise HttpError(408, "TooSlow", message) from None
        except ValueError as error:
            raise HttpError(422, "InputError", f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            raise HttpError(422, "InputError", "The body must be a JSON object with a member for every input.")
        return body

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(413, "TooLarge", f"The body is larger than {self._max_body_bytes} bytes.")


async def _send_response(run: ServedRun, request: Request, send: Send, report: RequestReport) -> None:
    """Send the run's events until it ends or requests an approval. An earlier disconnect cancels the run."""
    disconnect_task = asyncio.create_task(_wait_for_disconnect(request.receive, run.task.cancel))
    sent_status = None
    try:
        if run.is_streaming:
            *events, final_event = await _stream_events(run, send)
        else:
            final_event = await run.events.get()
        is_connected = disconnect_task.cancel()  # first, because ASGI reports a completed response as a disconnect
        report.status = final_event.status
        report.usage = run.usage_tracker.collect_usage()
        if run.is_streaming:
            # The headers were sent before the usage was known. A comment cannot be mistaken for a run's event.
            usage_comment = b": usage %s\n\n" % encode_json(report.get_usage_totals())
            chunk = _encode_events(events) + usage_comment + _encode_events([final_event])
            await send({"type": "http.response.body", "body": chunk})
        else:
            response = Response(final_event.data, final_event.status, None, "application/json")
            await response(request.scope, request.receive, send)
        if is_connected:
            sent_status = final_event.status
    except BaseException:
        disconnect_task.cancel()
        run.task.cancel()
        raise
    finally:
        await run.end_response(sent_status)


def _add_send_timeout(send: Send) -> Send:
    """Treat a client that stops reading as disconnected, so that it cannot hold a concurrency slot indefinitely."""

    async def send_with_timeout(message: Message) -> None:
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    return send_with_timeout


async def _wait_for_disconnect(receive: Receive, on_disconnect: Callable[[], object]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    on_disconnect()


async def _stream_events(run: ServedRun, send: Send) -> list[RunEvent]:
    """Send the run's events as server-sent events, and return those of the final chunk without sending them."""
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                events = [await run.events.get()]
            while not (events[-1].status or run.events.empty()):
                events.append(run.events.get_nowait())
        except TimeoutError:
            events = []
        if events and events[-1].status:
            return events
        await send({"type": "http.response.body", "body": _encode_events(events) or b":\n\n", "more_body": True})


def _encode_events(events: list[RunEvent]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (event.name.encode(), event.data) for event in events)
