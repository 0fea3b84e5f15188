"""Runs in progress. A run outlives its request only while it waits for an approval.

A waiting run is in the store, and for a limited time also in memory, where it continues without a replay.
"""

import asyncio
import logging
import secrets
from collections.abc import Collection
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from declaim.core.errors import ConfigurationError, InputError
from declaim.modules import streaming as events
from declaim.modules.module import Module, invoke_module
from declaim.runtime.calls import use_interceptor, use_observer
from declaim.serving.conversations import Conversations, TurnRecorder
from declaim.serving.errors import HttpError, create_input_error, report_run_failure
from declaim.serving.input_validation import InputErrorTracker, MediaUrlInterceptor
from declaim.serving.journal import RunJournal
from declaim.serving.monitoring import RunUsageTracker, record_trace
from declaim.serving.openapi import CONVERSATION_KEY, ServiceSchema, encode_json
from declaim.serving.run_entry import Record, RunEntry, RunTakenOverError
from declaim.serving.store import Store, StoreError
from declaim.tools.approval import Decision, PendingCall, approving, validate_edited_arguments
from declaim.tracing.snapshot import snapshot_value

MAX_SECONDS_IN_MEMORY = 15 * 60
MAX_RUNS_IN_MEMORY = 1000


@dataclass(slots=True)
class Service:
    """The state that all runs of one app share. Most fields are arguments of `create_app`."""

    module: Module
    schema: ServiceSchema
    program_hash: str
    streamed: Collection[str]
    media_urls: bool
    store: Store
    approval_timeout: float
    conversations: Conversations | None
    trace_directory: Path | None
    waiting_runs: dict[str, ServedRun] = field(default_factory=dict)  # by approval id


class RunEvent(NamedTuple):
    """One message for the client. The first event with a nonzero `status` ends the response."""

    name: str
    data: bytes
    status: int


class Resumption(NamedTuple):
    """The records of a stored run, and the decision for the approval that has `nonce`."""

    records: list[Record]
    nonce: str
    decision: Decision


def dump_decision(decision: Decision) -> Record:
    """Return the keyword arguments that recreate `decision`."""
    return {"approved": decision.approved, "reason": decision.reason, "arguments": decision.arguments}


class ServedRun:
    """One call of the served module, running as a task that publishes to `events`.

    Args:
        service: The app's shared state.
        entry: The run's entry in the store.
        header: The entry's first record, which has the request body. Invalid inputs raise `HttpError`.
        is_streaming: Whether to publish intermediate events too.
        request_id: The id of the request that receives the events.
        resumption: The state to replay, if another process started the run.
    """

    def __init__(
        self,
        service: Service,
        entry: RunEntry,
        header: Record,
        is_streaming: bool,
        request_id: str,
        resumption: Resumption | None = None,
    ) -> None:
        arguments = service.schema.parse_arguments(snapshot_value(header["body"]))  # the module may mutate them
        self.is_streaming = is_streaming
        self.usage_tracker = RunUsageTracker()
        self.events: asyncio.Queue[RunEvent] = asyncio.Queue()
        self._service = service
        self._entry = entry
        self._header = header
        self._request_id = request_id
        self._resumption = resumption  # None once the replay has reached the approval
        self._journal = RunJournal(entry, resumption.records if resumption else [])
        self._turn_recorder = TurnRecorder(header["body"]) if header["turn"] else None
        self._approval_lock = asyncio.Lock()  # parallel tool calls request approval one at a time
        self._response_ended = asyncio.Event()
        self._pending_decision: asyncio.Future[Decision] | None = None
        self._pending_index = 0
        self._is_finished = False  # whether the run has a final outcome, which a retry would not change
        self.task = asyncio.create_task(self._run_module(arguments))

    async def deliver_decision(self, decision: Decision, is_streaming: bool, request_id: str) -> bool:
        """Continue the waiting run. Return False if the store has a newer state of it, or none."""
        if self.task.get_loop() is not asyncio.get_running_loop():
            return False
        await self._response_ended.wait()
        try:
            await self._entry.take_lease()
        except BaseException as error:
            self.task.cancel()
            if isinstance(error, RunTakenOverError):
                return False
            raise
        if self._pending_decision is None or self._pending_decision.done():
            await self._entry.release_lease()
            return False
        self.is_streaming = is_streaming or self._header["is_streaming"]
        self._request_id = request_id
        self._response_ended.clear()
        self._pending_decision.set_result(decision)
        return True

    async def end_response(self, sent_status: int | None) -> None:
        """Update the store after a response, whose status is None if it was not sent.

        The order matters: if the process is killed before it sends the response, the client can repeat its request.
        """
        try:
            if sent_status and self._is_finished:
                await self._entry.delete_stored()
            elif sent_status == 202:
                await self._entry.release_lease({"index": self._pending_index, "is_delivered": True})
            else:
                await self._entry.release_lease()
        except RunTakenOverError:
            self.task.cancel()
        except StoreError as error:  # the lease and the entry expire by themselves
            logging.getLogger("declaim").error("Request %s could not update the store: %s", self._request_id, error)
        finally:
            self._response_ended.set()

    def _publish_event(self, name: str, data: object, status: int = 0) -> None:
        self.events.put_nowait(RunEvent(name, encode_json(data), status))

    def _publish_error(self, error: HttpError) -> None:
        self._publish_event("error", error.body, error.status)

    async def _run_module(self, arguments: dict[str, object]) -> None:
        service = self._service
        error_tracker = InputErrorTracker(arguments)
        url_interceptor = MediaUrlInterceptor({} if service.media_urls else self._header["body"])
        try:
            with (
                record_trace(service.trace_directory, self._request_id) if service.trace_directory else nullcontext(),
                approving(self._request_approval),
                use_observer(error_tracker),
                use_observer(self.usage_tracker),
                use_observer(self._turn_recorder) if self._turn_recorder else nullcontext(),
                use_interceptor(self._journal),
                use_interceptor(url_interceptor) if url_interceptor.field_by_url else nullcontext(),
            ):
                if self.is_streaming:
                    result = await self._stream_module(arguments)
                else:
                    result = await invoke_module(service.module, (), arguments)
            self._journal.check_complete()
            await self._publish_result(result)
            self._is_finished = True
        except Exception as error:  # noqa: BLE001 - any failure of a run becomes its error response
            self._publish_failure(error, error_tracker)
        except asyncio.CancelledError:
            self._publish_error(HttpError(503, "Cancelled", "The run was cancelled."))
            raise
        if self._is_finished and self._response_ended.is_set():  # the program stopped waiting, as after a timeout
            await self.end_response(200)

    async def _publish_result(self, result: object) -> None:
        outputs = self._service.schema.format_result(result)
        turn = self._header["turn"]
        if self._turn_recorder and self._service.conversations:
            encode_json(outputs)  # a turn whose response fails must not be stored
            # What a predictor received takes precedence, because `forward` may have redacted the body's value.
            fields = {**self._header["body"], **self._turn_recorder.fields, **outputs}
            await self._service.conversations.finish_turn(turn, fields, result)
            outputs[CONVERSATION_KEY] = turn["conversation_id"]
        self._publish_event("result", outputs, 200)

    def _publish_failure(self, error: Exception, error_tracker: InputErrorTracker) -> None:
        if self._journal.divergence:
            self._publish_error(HttpError(409, "RunDiverged", str(self._journal.divergence)))
            return
        is_temporary = getattr(error, "retryable", False) or isinstance(error, RunTakenOverError)
        self._is_finished = not is_temporary and self._resumption is None
        failures = error_tracker.get_client_failures(error)
        self._publish_error(create_input_error(failures) if failures else report_run_failure(error, self._request_id))

    async def _stream_module(self, arguments: dict[str, object]) -> object:
        """Publish the module's stream events, and return its result, which is the stream's last item."""
        module: Any = self._service.module
        async with aclosing(module.astream(**arguments)) as stream:
            async for item in stream:
                if isinstance(item, events.StreamEvent) and self._resumption is None:
                    self._publish_stream_event(item)
        return item

    def _publish_stream_event(self, event: events.StreamEvent) -> None:
        """Publish the public part of `event`. Model thinking, tool arguments and tool results are never sent."""
        if event.predictor not in self._service.streamed:
            return
        source = {"predictor": event.predictor}
        match event:
            case events.FieldText():
                self._publish_event("text", {**source, "field": event.field, "text": event.text})
            case events.PartialOutput():
                self._publish_event("partial", {**source, "values": event.values})
            case events.Restart():
                self._publish_event("restart", source)
            case events.ToolStarted():
                self._publish_event("tool", {**source, "name": event.name})

    async def _request_approval(self, call: PendingCall) -> Decision:
        if asyncio.get_running_loop() is not self.task.get_loop():
            raise ConfigurationError("A served async forward must `await agent.acall(...)` to ask for approval.")
        record = await self._journal.get_approval_record(call)
        decision = None
        if self._resumption and record.get("nonce") == self._resumption.nonce:
            decision = self._resumption.decision
            self._resumption = None
            if self.is_streaming:  # the client received the events before the approval in an earlier response
                events.discard_buffered_events()
        if "decision" in record:
            return Decision(**record["decision"])
        if decision is None:
            await self._journal.wait_for_replay()
        async with self._approval_lock:
            if decision is None:
                decision = await self._ask_client(call, record)
            while error := _find_argument_error(decision):
                decision = await self._wait_for_decision(record, "error", error.body, error.status)
        update = {"index": record["index"], "decision": dump_decision(decision), "is_delivered": True}
        self._entry.unwritten.append(update)
        return decision

    async def _ask_client(self, call: PendingCall, record: Record) -> Decision:
        if "nonce" not in record:
            record["nonce"] = secrets.token_urlsafe(12)
            self._entry.unwritten.append(record)
        await self._entry.take_lease()
        approval = {"id": self._get_approval_id(record), "tool": call["name"], "arguments": call["arguments"]}
        return await self._wait_for_decision(record, "approval", {"approval": approval}, 202)

    def _get_approval_id(self, record: Record) -> str:
        return f"{self._entry.secret}.{record['nonce']}"

    async def _wait_for_decision(self, record: Record, event_name: str, data: object, status: int) -> Decision:
        """End the current response with an event, and wait in memory. Cancelling this leaves the run in the store."""
        waiting_runs = self._service.waiting_runs
        if len(waiting_runs) >= MAX_RUNS_IN_MEMORY:
            waiting_runs.pop(next(iter(waiting_runs))).task.cancel()
        approval_id = self._get_approval_id(record)
        waiting_runs[approval_id] = self
        self._pending_index = record["index"]
        self._pending_decision = asyncio.Future()
        timeout = min(MAX_SECONDS_IN_MEMORY, self._service.approval_timeout)
        timer = self.task.get_loop().call_later(timeout, self.task.cancel)
        self._publish_event(event_name, data, status)
        try:
            return await self._pending_decision
        finally:
            timer.cancel()
            if waiting_runs.get(approval_id) is self:
                del waiting_runs[approval_id]


def _find_argument_error(decision: Decision) -> HttpError | None:
    try:
        validate_edited_arguments(decision)
    except InputError as error:
        return create_input_error(error.failures, str(error))
    return None
