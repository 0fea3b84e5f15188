"""The messages between the driver and a worker. Each message is sent with the id of its row attempt."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from declaim.core.messages import Delta
from declaim.core.usage import Usage
from declaim.runtime.budget import Budget

# From the driver.


class SerializedProgram(NamedTuple):
    """A pickled program with its settings, sent once to each worker. `live_ids` lists the programs still in use."""

    id: int
    data: bytes
    import_path: list[str]
    working_directory: str
    live_ids: frozenset[int] = frozenset()


class DriverScopes(NamedTuple):
    """The scopes that are active on the driver for one row."""

    has_observers: bool
    has_stream_observers: bool
    has_interceptors: bool
    has_approver: bool
    has_budget: bool
    has_usd_budget: bool
    remaining_seconds: float
    rate_limit_share: float


class StartRow(NamedTuple):
    program_id: int
    arguments: bytes
    scopes: DriverScopes


class QueryResponse(NamedTuple):
    query_id: int
    data: bytes  # A pickled (value, error) pair.


class CancelRow(NamedTuple): ...


type DriverMessage = SerializedProgram | StartRow | QueryResponse | CancelRow

# From a worker. These are pickled with the row's `SharedObjectRegistry`.


class CallStarted(NamedTuple):
    call_id: str
    parent_id: str | None
    previous_id: str | None  # The call that last started or ended on the same task or thread.
    kind: Literal["module", "lm", "tool"]
    owner: object
    inputs: object
    args: tuple[object, ...]
    is_traced: bool


class DeltaReceived(NamedTuple):
    call_id: str
    delta: Delta


class CallEnded(NamedTuple):
    call_id: str
    output: object
    error: BaseException | None
    usage: Mapping[str, Usage]


class BudgetCharged(NamedTuple):
    tokens: int
    usd: float | None
    program_budgets: list[Budget]  # The program's own budgets that were active for the request.


type QueryTopic = Literal["reserve_request", "recorded_result", "approval"]


class DriverQuery(NamedTuple):
    """A request to reserve an LM request from the budgets, look up a call's recorded result, or approve a tool call."""

    id: int
    topic: QueryTopic
    payload: Any


class RowFinished(NamedTuple):
    value: object
    error: BaseException | None


type WorkerMessage = CallStarted | DeltaReceived | CallEnded | BudgetCharged | DriverQuery | RowFinished

# The id of an attempt, a pickled `WorkerMessage`, and whether it is the attempt's last message.
type WorkerReport = tuple[int, bytes, bool]
