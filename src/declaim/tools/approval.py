"""Approval of tool calls before they run."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

from declaim.core.errors import ConfigurationError, InputError
from declaim.runtime.sync_bridge import call_user_function
from declaim.runtime.thread_context import create_scope_variable, use_context_value


class PendingCall(TypedDict):
    """A tool call that waits for the caller to approve it or to supply its result.

    Attributes:
        id: The call's id. It ends in a hash of `name` and `arguments`, so an answer applies to this call only.
        name: The tool's name.
        arguments: The validated arguments, as JSON data.
        needs: The kind of answer that the call requires.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    needs: Literal["approval", "result"]


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer to a call that needs approval. True and False are short for `Decision(True)` and `Decision(False)`.

    Args:
        approved: Whether the call runs.
        reason: The reason for a denial or for changed arguments, which is sent to the model.
        arguments: Replaces all arguments of an approved call. They are validated, and reported to the model.
    """

    approved: bool
    _: KW_ONLY
    reason: str | None = None
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.approved, bool):
            raise InputError(f"approved must be True or False, got {self.approved!r}.")
        if not isinstance(self.reason, str | None):
            raise InputError(f"reason must be a str, got {self.reason!r}.")
        if not isinstance(self.arguments, Mapping | None):
            raise InputError(f"arguments must be a mapping from names to values, got {self.arguments!r}.")
        if self.arguments is not None and not self.approved:
            raise InputError("A denied call does not run, so it takes no arguments. Pass approved=True, or a reason.")

    def __bool__(self) -> bool:
        return self.approved


type Approval = bool | Decision
type Approver = Callable[[PendingCall], Approval | Awaitable[Approval]]
type _ArgumentValidator = Callable[[dict[str, Any]], object]

current_approver: ContextVar[Approver | None] = create_scope_variable("declaim.approver", None)
_current_validator: ContextVar[_ArgumentValidator] = ContextVar("declaim.argument_validator")


@dataclass(frozen=True)
class StrictApprover:
    """The approver of an optimizer's search, under which a tool that declares itself destructive needs approval too.

    Args:
        decide: The user's approver. With None, every call is declined.
    """

    decide: Approver | None

    async def __call__(self, call: PendingCall) -> Approval:
        if self.decide is None:
            return False
        decision: Approval = await call_user_function(self.decide, call)
        return decision


def make_pending_id(call_id: str, name: str, arguments: object) -> str:
    """Return `call_id` followed by a hash of the tool's name and arguments."""
    normalized = json.loads(json.dumps(arguments), parse_float=_normalize_float)
    digest = hashlib.sha256(make_call_key(name, normalized).encode()).hexdigest()
    return f"{call_id}-{digest[:24]}"


def _normalize_float(text: str) -> int | float:
    # JavaScript and some databases write 1.0 as 1, which must not change the hash.
    number = float(text)
    return int(number) if number.is_integer() else number


def get_call_id(pending_id: str) -> str:
    """Return the call id that `pending_id` was made from."""
    return pending_id.rpartition("-")[0]


def make_call_key(name: str, arguments: object) -> str:
    """Return a key that is equal for calls with the same tool name and arguments."""
    return json.dumps([name, arguments], sort_keys=True)


def approving(decide: Approver) -> AbstractContextManager[None]:
    """Return a context manager in which a callback approves tool calls, instead of the agent suspending.

    Args:
        decide: A sync or async function that receives each `PendingCall` that needs approval, and returns True,
            False or a `Decision`. In nested blocks, the innermost function applies.
    """
    return use_context_value(current_approver, decide)


async def request_approval(call: PendingCall, validate_arguments: _ArgumentValidator = dict) -> Decision | None:
    """Return the decision of the current approver, or None if there is no approver.

    Args:
        call: The call to decide.
        validate_arguments: The tool's validator, which the approver can apply with `validate_edited_arguments`.
            The default accepts anything, for a tool that is in another process.
    """
    approver = current_approver.get()
    if approver is None:
        return None
    with use_context_value(_current_validator, validate_arguments):
        decision: object = await call_user_function(approver, deepcopy(call))
    if not isinstance(decision, bool | Decision):  # The string "no" is truthy.
        raise ConfigurationError(
            f"The function passed to approving() must return True or False, or a Decision, got {decision!r}."
        )
    return ensure_decision(decision)


def validate_edited_arguments(decision: Decision) -> None:
    """Raise `InputError` if the tool would reject the arguments of `decision`. Only an approver may call this."""
    if decision.arguments is not None:
        _current_validator.get()(dict(decision.arguments))


def ensure_decision(approval: Approval) -> Decision:
    """Return `approval` as a `Decision`."""
    return approval if isinstance(approval, Decision) else Decision(approval)
