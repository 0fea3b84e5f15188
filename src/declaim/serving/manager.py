"""Start runs, and route each decision to its run: one that waits in this process, or else one in the store."""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from pydantic import JsonValue

from declaim.core.errors import InputError
from declaim.serving import run_entry
from declaim.serving.errors import HttpError
from declaim.serving.journal import merge_records
from declaim.serving.openapi import CONVERSATION_KEY
from declaim.serving.run_entry import Record, RunEntry, parse_records
from declaim.serving.runs import Resumption, ServedRun, Service, dump_decision
from declaim.tools.approval import Decision

FORMAT_VERSION = 1
_POLL_SECONDS = 0.05


async def start_run(service: Service, body: dict[str, JsonValue], is_streaming: bool, request_id: str) -> ServedRun:
    """Start a run with the inputs in a request's `body`. Raises `HttpError`."""
    turn = None
    if service.conversations and CONVERSATION_KEY in body:
        turn = await service.conversations.start_turn(body)
    header = {
        "version": FORMAT_VERSION,
        "program_hash": service.program_hash,
        "body": body,
        "is_streaming": is_streaming,
        "turn": turn,
    }
    entry = RunEntry(service.store, service.approval_timeout)
    entry.unwritten.append(header)
    return ServedRun(service, entry, header, is_streaming, request_id)


async def resume_run(service: Service, body: Mapping[str, JsonValue], is_streaming: bool, request_id: str) -> ServedRun:
    """Deliver the decision in the `body` of a `/resume` request, and return its run. Raises `HttpError`."""
    approval_id, decision = _parse_decision(body)
    run = service.waiting_runs.pop(approval_id, None)
    if run and await run.deliver_decision(decision, is_streaming, request_id):
        return run
    secret, _, nonce = approval_id.partition(".")
    entry = RunEntry(service.store, service.approval_timeout, secret)
    deadline = monotonic() + run_entry.LEASE_SECONDS + 1  # by then, a process that was killed has lost its lease
    while stored := await entry.read_stored():
        header, *records = parse_records(stored)
        if header["version"] != FORMAT_VERSION:
            raise HttpError(409, "ProgramChanged", "Another version of declaim stored this run.")
        records = merge_records(records)
        if not _accepts_decision(records, nonce, decision):
            break
        _check_program(service, header)
        if await entry.acquire_ownership(stored.revision):
            resumption = Resumption(records, nonce, decision)
            try:
                return ServedRun(service, entry, header, is_streaming or header["is_streaming"], request_id, resumption)
            except BaseException:
                await entry.release_lease()
                raise
        if monotonic() > deadline:
            raise HttpError(409, "InProgress", "Another request is continuing this run.", headers={"Retry-After": "1"})
        await asyncio.sleep(_POLL_SECONDS)
    raise HttpError(404, "NotFound", "No pending approval has that id. It was already decided, or it expired.")


def _parse_decision(body: Mapping[str, Any]) -> tuple[str, Decision]:
    approval_id = body.get("id")
    is_approved = body.get("approved")
    if not isinstance(approval_id, str) or not isinstance(is_approved, bool):
        raise HttpError(422, "InputError", 'Send the approval\'s "id", and "approved" as true or false.')
    if body.keys() - {"id", "approved", "reason", "arguments"}:
        raise HttpError(422, "InputError", 'A decision has only "id", "approved", "reason" and "arguments".')
    try:
        return approval_id, Decision(is_approved, reason=body.get("reason"), arguments=body.get("arguments"))
    except InputError as error:
        raise HttpError(422, "InputError", str(error)) from None


def _accepts_decision(records: list[Record], nonce: str, decision: Decision) -> bool:
    """Return whether an approval is undecided, or `decision` repeats a request whose response was never sent."""
    approvals = [record for record in records if record["kind"] == "approval"]
    for record in reversed(approvals):
        if record["nonce"] == nonce:
            return record.get("decision") in (None, dump_decision(decision))
        if record.get("is_delivered"):
            break
    return False


def _check_program(service: Service, header: Record) -> None:
    if header["program_hash"] != service.program_hash:
        message = (
            f"The program has changed: this run was started by {header['program_hash'][:12]}, and this server has "
            f"{service.program_hash[:12]}. Send the request again to /run, or resume it on the earlier program."
        )
        raise HttpError(409, "ProgramChanged", message)
    if header["turn"] and not service.conversations:
        raise HttpError(409, "ProgramChanged", "This run is part of a conversation, and this server has none enabled.")
