"""Token counts, request counts and cost."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING


class _LazyPricingSlot:
    """Declares the `_pricing` slot in a base class, so that it is not a dataclass field."""

    __slots__ = ("_pricing",)
    _pricing: Callable[[Usage], float | None]


@dataclass(slots=True)
class Usage(_LazyPricingSlot):
    """Resource usage of one or more requests. Instances are shared: combine them with `+` and do not mutate them.

    Args:
        prompt_tokens: Input tokens, including `cached_tokens` and `cache_write_tokens`.
        completion_tokens: Output tokens, including `reasoning_tokens`.
        cached_tokens: Input tokens read from the provider's prompt cache.
        cache_write_tokens: Input tokens written to the provider's prompt cache.
        reasoning_tokens: Output tokens used for reasoning.
        requests: The number of requests that received a response. A cache hit counts as 0.
        cost: The cost in US dollars, or None if the price of any request is unknown.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def price_later(self, pricing: Callable[[Usage], float | None]) -> None:
        """Defer computing `cost` until it is first read, because the price table is slow to load and often unused.

        Args:
            pricing: Returns the cost of this usage in US dollars, or None if it is unknown.
        """
        self._pricing = pricing
        del self.cost

    if not TYPE_CHECKING:  # type checkers accept any attribute of a class that defines __getattr__

        def __getattr__(self, name: str) -> float | None:
            if name != "cost":
                raise AttributeError(f"'Usage' object has no attribute {name!r}")
            self.cost = self._pricing(self)
            return self.cost

    def __reduce__(self) -> tuple[object, ...]:
        return Usage, astuple(self)

    def __add__(self, other: Usage) -> Usage:
        # An empty usage must not turn a known cost into an unknown one.
        other_is_empty = not (other.requests or other.total_tokens)
        if not (self.requests or self.total_tokens):
            if other_is_empty and self.cost is not None:
                return self
            return other
        if other_is_empty:
            return self
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.requests + other.requests,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )
