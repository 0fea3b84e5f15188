"""Per-endpoint rate limiting: the user's fixed limits, and an adaptive limit derived from 429 responses.

One `RateLimiter` is shared by all threads and event loops. It holds no asyncio object that outlives a wait.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar
from math import inf
from time import monotonic
from weakref import WeakValueDictionary

from declaim.runtime.thread_context import create_scope_variable

TIMER_SLACK_SECONDS = 0.02  # compensates for late timers, which would otherwise lower the rate
POLL_SECONDS = 0.05
ADAPTIVE_LIMIT_TTL_SECONDS = 65.0  # most servers count requests per minute
INITIAL_RATE = 300.0  # requests per second; an overestimate is corrected quickly, and an underestimate is not
RATE_DECREASE = 0.03  # fraction of the rate, per 429
MIN_RATE_INCREASE = 0.005  # fraction of the rate, per request
MAX_RATE_INCREASE = 0.012
MAX_RATE_TO_THROUGHPUT_RATIO = 1.4
MAX_CONSECUTIVE_DECREASES = 20  # more consecutive 429s indicate an outage, which carries no information on the rate
OUTAGE_REJECTION_COUNT = 6
MAX_OUTAGE_PAUSE_SECONDS = 2.0
INITIAL_BURST_SECONDS = 1.2  # after this, the one-second throughput window excludes the initial burst
BURST_REFILL_SECONDS = 1.5  # without a 429 for this long, the server has accumulated burst capacity
LONG_RETRY_AFTER_SECONDS = 0.5
HOLD_SECONDS = 10.0
HOLD_WARMUP_SECONDS = 2  # the time that the server's window takes to reflect a held rate
HOLD_THROUGHPUT_FRACTION = 0.99
MIN_HOLD_THROUGHPUT = 30
MAX_REJECTIONS_DURING_HOLD = 5  # more show that the held rate is not the server's limit

# The fraction of each LM's fixed limits that this process may use, when several processes share the work.
rate_limit_fraction: ContextVar[float] = create_scope_variable("declaim.rate_limit_fraction", 1.0)

_lock = threading.Lock()
_limiters_by_endpoint: dict[Hashable, RateLimiter] = {}
_limiters_by_provider_id: WeakValueDictionary[int, RateLimiter] = WeakValueDictionary()


def _reset_lock_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)


def get_endpoint_rate_limiter(key: Hashable) -> RateLimiter:
    """Return the process-wide rate limiter of the endpoint that `key` identifies."""
    return _limiters_by_endpoint.setdefault(key, RateLimiter())


def get_provider_rate_limiter(provider: object) -> RateLimiter:
    """Return the rate limiter of a provider instance. The caller must keep `provider` alive as long as the limiter."""
    with _lock:
        return _limiters_by_provider_id.setdefault(id(provider), RateLimiter())


class _SlotSchedule:
    """Spaces requests evenly by assigning them consecutive time slots."""

    next_slot_at = -inf

    async def reserve_slot(self, seconds: float) -> None:
        """Reserve the next slot of length `seconds`, and sleep until it starts."""
        with _lock:
            now = monotonic()
            start = now
            if self.next_slot_at > now - 1:
                start = max(self.next_slot_at, now - TIMER_SLACK_SECONDS)
            self.next_slot_at = start + seconds
        try:
            if start > now:
                await asyncio.sleep(start - now)
        except asyncio.CancelledError:
            self.shift_next_slot(-seconds)
            raise

    def shift_next_slot(self, seconds: float) -> None:
        with _lock:
            self.next_slot_at += seconds


class RateLimiter:
    """Limit the combined request rate of one endpoint's callers.

    After the first 429, each request increases the shared rate slightly and each 429 decreases it by more. The rate
    converges just above the server's limit, and recovers from sporadic 429s that are unrelated to it. If 429s carry a
    long Retry-After, the rate is held for `HOLD_SECONDS` at the throughput measured in the last second.
    """

    def __init__(self) -> None:
        self.recently_rate_limited = False  # while False, a caller without fixed limits can skip `wait_for_slot`
        self.last_success_at = -inf
        self.rejection_count = 0
        self._last_rejection_at = -inf
        self._consecutive_rejections = 0
        self._blocked_until = -inf  # by the Retry-After of the first 429
        self._paused_until = -inf  # by an outage
        self._rate = INITIAL_RATE
        self._hold_allowed_at = -inf
        self._hold_until = -inf
        self._rejections_during_hold = 0
        self._send_times: deque[float] = deque()  # of the last second's requests, excluding rejected ones
        self._adaptive_schedule = _SlotSchedule()
        self._fixed_schedules: dict[tuple[str, float], _SlotSchedule] = {}
        self._queue_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    async def wait_for_slot(
        self, requests_per_minute: float | None, tokens_per_minute: float | None, token_count: int
    ) -> None:
        """Wait until a request of `token_count` estimated tokens may be sent under the fixed and adaptive limits."""
        # Only the head of each loop's queue holds a reservation, so rate changes and cancellations apply immediately.
        with _lock:
            queue_lock = self._queue_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with queue_lock:
            while (delay := max(self._blocked_until, self._paused_until) - monotonic()) > 0:
                await asyncio.sleep(min(delay, POLL_SECONDS))
            window_seconds = 60 / rate_limit_fraction.get()
            if tokens_per_minute:
                schedule = self._get_schedule("tokens", tokens_per_minute)
                await schedule.reserve_slot(window_seconds * token_count / tokens_per_minute)
            if requests_per_minute:
                schedule = self._get_schedule("requests", requests_per_minute)
                await schedule.reserve_slot(window_seconds / requests_per_minute)
            if self.recently_rate_limited:
                await self._adaptive_schedule.reserve_slot(1 / self._rate)
                self._increase_rate(monotonic())

    def _get_schedule(self, unit: str, limit_per_minute: float) -> _SlotSchedule:
        return self._fixed_schedules.setdefault((unit, limit_per_minute), _SlotSchedule())

    def correct_token_estimate(self, tokens_per_minute: float, excess_tokens: int) -> None:
        """Adjust the schedule by `excess_tokens`, a request's actual token count minus its estimate."""
        schedule = self._get_schedule("tokens", tokens_per_minute)
        schedule.shift_next_slot(60 / rate_limit_fraction.get() * excess_tokens / tokens_per_minute)

    def record_success(self) -> None:
        """Record a successful response, which ends an outage pause."""
        self.last_success_at = monotonic()
        self._consecutive_rejections = 0
        self._paused_until = -inf

    def record_rejection(self, retry_after: float | None) -> None:
        """Record a 429 response, with its Retry-After in seconds."""
        with _lock:
            now = monotonic()
            if self._send_times:
                self._send_times.pop()
            if now - self._last_rejection_at > ADAPTIVE_LIMIT_TTL_SECONDS:
                # There is no rate estimate yet, so Retry-After applies to every caller.
                self._rate = INITIAL_RATE
                self._consecutive_rejections = 0
                self._blocked_until = now + (retry_after or 0)
                self._hold_allowed_at = self._blocked_until + INITIAL_BURST_SECONDS
            elif self._consecutive_rejections < MAX_CONSECUTIVE_DECREASES and now > self._blocked_until:
                self._decrease_rate(now, has_long_retry_after=(retry_after or 0) > LONG_RETRY_AFTER_SECONDS)
            self.recently_rate_limited = True
            self._last_rejection_at = now
            self.rejection_count += 1
            self._consecutive_rejections += 1
            if self._consecutive_rejections >= OUTAGE_REJECTION_COUNT:
                self._paused_until = now + self._compute_outage_pause(now, retry_after)

    def _compute_outage_pause(self, now: float, retry_after: float | None) -> float:
        """Return a delay that grows with the duration of the outage."""
        outage_seconds = now - self.last_success_at
        if retry_after and outage_seconds > 1:
            return retry_after
        return min(outage_seconds / 4, retry_after or MAX_OUTAGE_PAUSE_SECONDS)

    def _decrease_rate(self, now: float, *, has_long_retry_after: bool) -> None:
        throughput = self._measure_throughput(now)
        if now - self._last_rejection_at > BURST_REFILL_SECONDS:  # this second's throughput overstates the limit
            self._hold_allowed_at = max(self._hold_allowed_at, now + 1)
        if now < self._hold_until:
            if now > self._hold_until - HOLD_SECONDS + HOLD_WARMUP_SECONDS:
                self._rejections_during_hold += 1
            if self._rejections_during_hold > MAX_REJECTIONS_DURING_HOLD:
                self._hold_until = -inf
        elif has_long_retry_after and now > self._hold_allowed_at and throughput >= MIN_HOLD_THROUGHPUT:
            self._rate = throughput * HOLD_THROUGHPUT_FRACTION
            self._rejections_during_hold = 0
            self._hold_until = now + HOLD_SECONDS
            self._hold_allowed_at = self._hold_until
        else:
            self._rate = max(self._rate * (1 - RATE_DECREASE), min(self._rate, throughput), 1)

    def _increase_rate(self, now: float) -> None:
        with _lock:
            self.recently_rate_limited = now - self._last_rejection_at < ADAPTIVE_LIMIT_TTL_SECONDS
            self._send_times.append(now)
            max_rate = max(INITIAL_RATE, MAX_RATE_TO_THROUGHPUT_RATIO * self._measure_throughput(now))
            if self._rate < max_rate and now > self._hold_until:
                self._rate *= 1 + min(max(1 / self._rate, MIN_RATE_INCREASE), MAX_RATE_INCREASE)

    def _measure_throughput(self, now: float) -> int:
        """Return the number of requests in the last second that were not rejected."""
        while self._send_times and self._send_times[0] < now - 1:
            self._send_times.popleft()
        return len(self._send_times)
