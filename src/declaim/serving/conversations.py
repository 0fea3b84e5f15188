"""Conversations by id: the server stores the turns, and fills the module's `History` input."""

import secrets
from collections.abc import Mapping
from typing import get_args

from pydantic import JsonValue

from declaim.core.errors import ConfigurationError
from declaim.core.example import Example
from declaim.core.media import History
from declaim.core.serialization import to_json_value
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module
from declaim.runtime.calls import Call, Observer
from declaim.runtime.sync_bridge import run_in_thread
from declaim.serving.errors import HttpError
from declaim.serving.openapi import CONFIDENCE_KEY, CONVERSATION_KEY
from declaim.serving.run_entry import Record, parse_records
from declaim.serving.store import Store, make_key
from declaim.tracing.snapshot import encode_json_line


def _create_not_found_error() -> HttpError:
    return HttpError(404, "NotFound", "No conversation has that id. It was deleted, or it expired.")


class TurnRecorder(Observer):
    """Records a turn under the field names of the predictors that receive the history, which `forward` may change.

    Args:
        body: The request body. An input is recorded if it has the name or the value of one of its fields, so that
            what `forward` adds, such as passages, is left out. If a text of the body matches none, all are recorded.
    """

    def __init__(self, body: Mapping[str, JsonValue]) -> None:
        self.fields: dict[str, object] = {}
        self._client_texts = {name: value for name, value in body.items() if isinstance(value, str)}

    def call_ended(self, call: Call) -> None:
        if not (getattr(call.owner, "is_predictor", False) and isinstance(call.output, Example)):
            return
        inputs = call.get_named_inputs()
        if any(isinstance(value, History) for value in inputs.values()):
            texts = {name: value for name, value in inputs.items() if isinstance(value, str)}
            client_texts = self._client_texts
            is_complete = all(name in texts or value in texts.values() for name, value in client_texts.items())
            for name, value in texts.items():
                if not is_complete or name in client_texts or value in client_texts.values():
                    self.fields[name] = value
            self.fields.update(vars(call.output))


class Conversations:
    """The conversations of one app.

    Args:
        module: The served module, which must have one `History` input.
        store: The store.
        lifetime: The seconds after its last turn at which a conversation expires.
    """

    def __init__(self, module: Module, store: Store, lifetime: float) -> None:
        inputs = get_module_interface(module).inputs
        names = [name for name, field in inputs.items() if History in (field.annotation, *get_args(field.annotation))]
        if len(names) != 1:
            raise ConfigurationError(f"conversations requires one input of type History, but there are {len(names)}.")
        self.history_name = names[0]
        self._store = store
        self._lifetime = lifetime

    async def start_turn(self, body: dict[str, JsonValue]) -> Record:
        """Replace the conversation id in a request's `body` with the history, and return a record of the new turn."""
        conversation_id = body.pop(CONVERSATION_KEY)
        if self.history_name in body:
            raise HttpError(422, "InputError", f"Send either {CONVERSATION_KEY} or {self.history_name}, not both.")
        is_first = conversation_id is True
        turns = {}
        if is_first:
            conversation_id = secrets.token_urlsafe(24)
        elif isinstance(conversation_id, str):
            key = make_key("conversation", conversation_id)
            # The empty append renews the entry, which must not expire during this turn.
            await run_in_thread(lambda: self._store.append_entry(key, "", lifetime=self._lifetime))
            entry = await run_in_thread(lambda: self._store.read_entry(key))
            if entry is None:
                raise _create_not_found_error()
            # A run that is retried after a crash writes its turn again, under the same id.
            turns = {record["id"]: record["turn"] for record in parse_records(entry)}
        else:
            raise HttpError(422, "InputError", f"{CONVERSATION_KEY} must be true, or the id of a conversation.")
        body[self.history_name] = {"messages": list(turns.values())}
        return {"conversation_id": conversation_id, "id": secrets.token_hex(8), "is_first": is_first}

    async def finish_turn(self, turn: Record, fields: dict[str, object], result: object) -> None:
        """Append a turn with the inputs and outputs in `fields`, and the tool calls of `result`."""
        if isinstance(result, Example) and "trajectory" in result:
            fields["trajectory"] = result["trajectory"]
        for name in (self.history_name, CONFIDENCE_KEY):
            fields.pop(name, None)
        record = {"id": turn["id"], "turn": to_json_value(fields, on_unknown=str, on_error=str)}
        content = encode_json_line(record).decode() + "\n"
        key = make_key("conversation", turn["conversation_id"])

        def write_turn() -> None:
            # A conversation that was deleted during a later turn stays deleted.
            if not self._store.append_entry(key, content, lifetime=self._lifetime) and turn["is_first"]:
                self._store.insert_entry(key, content, lifetime=self._lifetime)

        await run_in_thread(write_turn)

    async def delete_conversation(self, conversation_id: str) -> None:
        """Delete a conversation. Raises `HttpError` if it does not exist."""
        if not await run_in_thread(lambda: self._store.delete_entry(make_key("conversation", conversation_id))):
            raise _create_not_found_error()
