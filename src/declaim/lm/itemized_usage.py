"""Usage whose parts are billed at different rates. It exists only between a codec and the cost calculation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from declaim.core.usage import Usage


class UsageItem(NamedTuple):
    """The tokens of a request that are billed at one set of rates.

    Args:
        usage: The token counts.
        model: The model that consumed the tokens, or None for the requested model.
        price_context: The values that the response reports for the price variant, such as `speed`.
        long_cache_write_tokens: The part of `usage.cache_write_tokens` that has a one-hour lifetime.
    """

    usage: Usage
    model: str | None
    price_context: Mapping[str, str]
    long_cache_write_tokens: int = 0


class ItemizedUsage(Usage):
    """The total usage of one request, and the items that it is the sum of.

    Args:
        items: The separately priced parts.
    """

    __slots__ = ("items",)

    def __init__(self, items: Sequence[UsageItem]) -> None:
        total = sum((item.usage for item in items), Usage())
        super().__init__(
            total.prompt_tokens,
            total.completion_tokens,
            total.cached_tokens,
            total.cache_write_tokens,
            total.reasoning_tokens,
            1,
            total.cost,
        )
        self.items = items


def apply_service_tier(usage: Usage, service_tier: str | None) -> Usage:
    """Return `usage`, to be priced at the tier that served it. An account's default tier is not in the request.

    Args:
        usage: The request's usage.
        service_tier: The tier that the response reports.
    """
    if service_tier in (None, "default", "auto"):
        return usage
    return ItemizedUsage([UsageItem(usage, None, {"service_tier": str(service_tier)})])
