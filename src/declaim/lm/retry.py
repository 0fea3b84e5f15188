"""The retry loop of one live request: retries( budget -> rate limit -> provider )."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError, LMError, LMRateLimitError, LMTimeoutError, LMTransportError
from declaim.core.messages import Reply, Request
from declaim.lm.accounting import estimate_request_usage, find_list_price, record_usage_and_cost
from declaim.lm.batch.scope import get_batch_sender
from declaim.lm.continuation import PartialReply, complete_partial_reply
from declaim.lm.http.timeouts import GracefulTimeout
from declaim.lm.messages import estimate_prompt_tokens
from declaim.lm.pricing import ListPrice, Price
from declaim.lm.rate_limiter import ADAPTIVE_LIMIT_TTL_SECONDS
from declaim.lm.redaction import redact_error
from declaim.lm.stream_dispatcher import DeltaDispatcher
from declaim.runtime.budget import Budget, check_remaining_budget, current_budgets, get_remaining_seconds
from declaim.runtime.calls import current_call
from declaim.runtime.reservations import Reservation
from declaim.runtime.sync_bridge import call_user_function, run_on_event_loop

if TYPE_CHECKING:
    from declaim.lm.lm import LM

DEFAULT_TIMEOUT = 1800.0
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 120.0  # unless `LM.timeout` is set
MAX_RESENDS = 8
MAX_CONTENTION_RETRIES = 50

_rng = random.SystemRandom()  # independent of the user's seeded generator, and of the parent after a fork
_logger = logging.getLogger("declaim")


async def send_with_retries(lm: LM, request: Request, deadline: float) -> Reply:
    """Send `request` to the provider. An instant provider that succeeds needs no event loop.

    Args:
        lm: The LM whose provider, limits and retry policy apply.
        request: The request, with merged options.
        deadline: The monotonic time at which `LM.timeout` expires, or infinity.
    """
    binding = lm.binding
    active_budgets = current_budgets.get()
    if active_budgets and any(budget.usd is not None for budget in active_budgets) and not get_price(lm, request):
        raise ConfigurationError(
            f"Budget(usd=) cannot be enforced, because the price of {lm.model} is unknown. Pass "
            'LM(..., price=Price(input=, output=)), or for the major providers: pip install "declaim[prices]"'
        )
    is_rate_limited = binding.rate_limiter.recently_rate_limited or lm.requests_per_minute or lm.tokens_per_minute
    if not binding.is_instant or is_rate_limited or request.on_delta:
        result = await _send_part(lm, request, deadline)
        if isinstance(result, PartialReply):
            return await complete_partial_reply(result, request, partial(_send_part, lm, deadline=deadline))
        return result
    reservation = await _reserve_budget(lm, request, active_budgets, deadline) if active_budgets else None
    try:
        reply = binding.provider.chat(request)
    except Exception as error:  # noqa: BLE001 - re-raised unless a retry succeeds
        failure = error
    else:
        return record_usage_and_cost(lm, request, reply)
    finally:
        if reservation:
            reservation.release()
    return await run_on_event_loop(_RetryLoop(lm, request, deadline).run_attempts(failure))


def _send_part(lm: LM, request: Request, deadline: float) -> Awaitable[Reply]:
    if lm.batch and (batch_sender := get_batch_sender(lm)):
        return batch_sender.send_request(lm, request)
    return run_on_event_loop(_RetryLoop(lm, request, deadline).run_attempts())


async def _reserve_budget(lm: LM, request: Request, budgets: Sequence[Budget], deadline: float) -> Reservation:
    """Count `request` against `budgets`, and reserve its estimated usage. Loop-free."""
    started_at = monotonic()
    reservation = Reservation(budgets, partial(estimate_request_usage, lm, request, budgets))
    call = current_call.get()
    is_nested = call is not None and call.is_made_by_provider
    try:
        await reservation.acquire(deadline, can_wait=not is_nested)
    except TimeoutError:
        error = make_timeout_error(lm, started_at)
        error.add_note("The timeout expired while requests in flight had reserved the remaining budget.")
        raise error from None
    return reservation


def get_price(lm: LM, request: Request) -> Price | ListPrice | None:
    """Return the price that applies to `request` on `lm`, or None if it is unknown."""
    if lm.price or lm.binding.is_embedded:
        return lm.price or Price(0, 0)
    list_price = find_list_price(lm, request)
    if list_price and list_price.table_entry:
        return list_price
    return None


def apply_budget_deadline(deadline: float) -> float:
    """Return the earlier of `deadline` and the monotonic time at which an active budget expires."""
    active_budgets = current_budgets.get()
    if not active_budgets:
        return deadline
    return min(deadline, get_remaining_seconds(active_budgets) + monotonic())


def make_timeout_error(lm: LM, started_at: float) -> LMTimeoutError:
    """Return the error for a call that reached its deadline, or raise `BudgetExceeded` if a budget expired."""
    active_budgets = current_budgets.get()
    if get_remaining_seconds(active_budgets) <= 0:
        check_remaining_budget(active_budgets)
    return LMTimeoutError(
        f"{lm.model} returned no complete reply in {monotonic() - started_at:.1f} seconds. "
        "To allow more time, increase LM(timeout=).",
        model=lm.model,
    )


class _RetryLoop:
    failed_attempts = 0
    # Attempts of these two kinds do not count against `num_retries`.
    resend_count = 0
    contention_retries = 0

    def __init__(self, lm: LM, request: Request, deadline: float) -> None:
        now = monotonic()
        self.lm = lm
        self.binding = lm.binding
        self.rate_limiter = lm.binding.rate_limiter
        self.request = request
        self.started_at = now
        self.attempt_started_at = now
        self.contention_checked_at = now
        self.last_rejection_count = self.rate_limiter.rejection_count
        self.hard_deadline = apply_budget_deadline(deadline)
        # Unlike the hard deadline, this one is extended by the time spent in the rate limiter's queue.
        self.default_deadline = inf
        if deadline == inf and not self.binding.is_embedded:
            self.default_deadline = now + DEFAULT_TIMEOUT

    async def run_attempts(self, failure: Exception | None = None) -> Reply:
        """Attempt the request until it succeeds. Requires a running loop. `failure` is from a previous attempt."""
        lm = self.lm
        while True:
            if failure:
                await self._back_off_or_raise(failure)
            estimated_tokens = self._estimate_tokens() if lm.tokens_per_minute else 0
            if self.rate_limiter.recently_rate_limited or lm.requests_per_minute or estimated_tokens:
                await self._wait_for_rate_limit(estimated_tokens)
            reservation = None
            if active_budgets := current_budgets.get():
                queued_at = monotonic()
                reservation = await _reserve_budget(lm, self.request, active_budgets, self.hard_deadline)
                self.default_deadline += monotonic() - queued_at
            used_tokens = 0
            try:
                result = await self._call_provider()
            except Exception as error:  # noqa: BLE001 - `_back_off_or_raise` re-raises it unless it is retryable
                failure = error
            else:
                self.rate_limiter.record_success()
                reply = record_usage_and_cost(lm, self.request, result)
                if estimated_tokens:
                    used_tokens = reply.usage.total_tokens or estimated_tokens
                return reply
            finally:
                if reservation:
                    reservation.release()
                if lm.tokens_per_minute:
                    self.rate_limiter.correct_token_estimate(lm.tokens_per_minute, used_tokens - estimated_tokens)

    def _get_deadline(self) -> float:
        return min(self.default_deadline, self.hard_deadline)

    def _estimate_tokens(self) -> int:
        return estimate_prompt_tokens(self.request) + int(self.request.options.get("max_tokens", 0))

    async def _wait_for_rate_limit(self, token_count: int) -> None:
        check_remaining_budget(current_budgets.get())
        lm = self.lm
        queued_at = monotonic()
        try:
            async with GracefulTimeout(self.hard_deadline - queued_at):
                await self.rate_limiter.wait_for_slot(lm.requests_per_minute, lm.tokens_per_minute, token_count)
        except TimeoutError:
            error = make_timeout_error(lm, self.started_at)
            error.add_note("The timeout expired while the request was queued in the rate limiter.")
            raise error from None
        self.default_deadline += monotonic() - queued_at

    async def _call_provider(self) -> object:
        binding = self.binding
        request = self.request
        self.attempt_started_at = monotonic()
        timeout = self._get_deadline() - self.attempt_started_at
        dispatcher = request.on_delta if isinstance(request.on_delta, DeltaDispatcher) else None
        if dispatcher:
            request = Request(request.prefix, request.messages, request.options, dispatcher.start_attempt())
        elif binding.is_async and not binding.is_built_in:
            # Built-in providers detect stalls themselves, and a synchronous provider's thread cannot be cancelled.
            timeout = min(timeout, binding.endpoint.stall_timeout)
        chat: Callable[[Request], Any] = binding.provider.chat
        try:
            if binding.is_instant:
                return chat(request)
            async with GracefulTimeout(timeout):
                if binding.is_async:
                    return await chat(request)
                return await call_user_function(chat, request)
        finally:
            if dispatcher:
                dispatcher.end_attempt()

    async def _back_off_or_raise(self, failure: Exception) -> None:
        self.failed_attempts += 1
        error = self._convert_error(failure)
        if not isinstance(error, LMError):
            raise error
        if error.usage:  # a model refusal is billed like any other reply
            error.usage = record_usage_and_cost(self.lm, self.request, Reply("", error.usage)).usage
            if call := current_call.get():
                call.add_usage(self.lm.model, error.usage)
        delay = self._compute_retry_delay(error) if error.retryable else inf
        if monotonic() + delay >= self._get_deadline():
            budget_seconds = get_remaining_seconds(current_budgets.get())
            if budget_seconds <= delay < inf:
                await asyncio.sleep(budget_seconds)
                check_remaining_budget(current_budgets.get())
            if self.failed_attempts > 1:
                error.add_note(f"Failed after {self.failed_attempts} attempts.")
            raise error
        check_remaining_budget(current_budgets.get())
        _logger.info("Retrying %s in %.2f s after %r", self.lm.model, delay, error)
        await asyncio.sleep(delay)

    def _convert_error(self, failure: Exception) -> Exception:
        """Map timeouts and connection errors to `LMError`, and redact credentials."""
        model = self.lm.model
        error = failure
        if isinstance(failure, TimeoutError):
            if monotonic() >= self._get_deadline():
                return make_timeout_error(self.lm, self.started_at)
            error = LMTimeoutError(f"{model} stalled for {monotonic() - self.attempt_started_at:.1f} seconds.")
        elif isinstance(failure, ConnectionError):
            error = LMTransportError(f"The connection to {model} failed: {failure!r}")
            error.__cause__ = failure
        if isinstance(error, LMError):
            error.model = error.model or model
        redact_error(error, self.binding.endpoint)
        return error

    def _compute_retry_delay(self, error: LMError) -> float:
        """Return the seconds until the next attempt, or infinity if there is none."""
        if getattr(error, "resend", False) and self.resend_count < MAX_RESENDS:  # the provider has fixed the cause
            self.resend_count += 1
            return 0.0
        retry_after = error.retry_after
        if retry_after is not None and not retry_after <= (self.lm.timeout or MAX_RETRY_AFTER_SECONDS):
            return inf
        if isinstance(error, LMRateLimitError):
            self.rate_limiter.record_rejection(retry_after)
            if self.lm.num_retries and self.contention_retries < MAX_CONTENTION_RETRIES and self._detect_contention():
                self.contention_retries += 1
                return _add_jitter(retry_after, INITIAL_BACKOFF_SECONDS / 4)  # the rate limiter adds the real delay
        failure_count = self.failed_attempts - self.resend_count - self.contention_retries
        if failure_count > self.lm.num_retries:
            return inf
        backoff = INITIAL_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 16)
        return _add_jitter(retry_after, min(backoff, MAX_BACKOFF_SECONDS))

    def _detect_contention(self) -> bool:
        """Return whether a 429 resulted from competing with other callers for an endpoint that is available."""
        limiter = self.rate_limiter
        now = monotonic()
        others_rejected = limiter.rejection_count > self.last_rejection_count + 1
        recently_available = now - limiter.last_success_at < ADAPTIVE_LIMIT_TTL_SECONDS
        others_succeeded = limiter.last_success_at > self.contention_checked_at
        self.contention_checked_at = now
        self.last_rejection_count = limiter.rejection_count
        return (others_rejected and recently_available) or others_succeeded


def _add_jitter(retry_after: float | None, backoff: float) -> float:
    """Return a randomized delay: at least `retry_after` if it is set, and at most `backoff` otherwise."""
    if retry_after is None:
        return backoff * _rng.uniform(0.5, 1)
    return max(retry_after, 0) + min(retry_after, 1) * _rng.uniform(0, 0.05)
