"""The part of batch support that every process imports: which LMs use it, and which row a request belongs to."""

import logging
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol
from weakref import WeakSet

from declaim.core.errors import ConfigurationError
from declaim.core.messages import Reply, Request
from declaim.runtime.thread_context import create_scope_variable

if TYPE_CHECKING:
    from declaim.lm.lm import LM

BATCH_PREFIXES = ("openai", "anthropic", "gemini")


class BatchSender(Protocol):
    """One execution of a row, whose requests are collected into provider batches."""

    async def send_request(self, lm: LM, request: Request) -> Reply:
        """Return the reply from a finished batch, or suspend the row."""


current_batch_sender: ContextVar[BatchSender | None] = create_scope_variable("declaim.batch_sender", None)
# While this is empty, rows run without any batch bookkeeping.
batch_lms: WeakSet[LM] = WeakSet()
_lms_that_warned: WeakSet[LM] = WeakSet()


def register_batch_option(lm: LM, batch: object) -> None:
    """Validate the `batch` argument of `lm`, and add `lm` to `batch_lms` if it is set."""
    if not isinstance(batch, bool):
        raise ConfigurationError(f"batch must be True or False, got {batch!r}.")
    if not batch:
        return
    if not (lm.binding.is_built_in and lm.binding.endpoint.prefix in BATCH_PREFIXES):
        raise ConfigurationError(f"batch=True requires an openai/, anthropic/ or gemini/ model, got {lm.model!r}.")
    batch_lms.add(lm)


def get_batch_sender(lm: LM) -> BatchSender | None:
    """Return the current row's sender. Outside a row, warn once that `lm` sends at the standard price."""
    sender = current_batch_sender.get()
    if sender is None and lm not in _lms_that_warned:
        _lms_that_warned.add(lm)
        logging.getLogger("declaim").warning(
            "%s has batch=True, but this request is sent directly, at the standard price. "
            "Only forward_all, Module.batch, Evaluate and `declaim run --data` use batches, and only without Ray.",
            lm.model,
        )
    return sender
