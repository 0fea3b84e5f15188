"""Token prices, from the user or from the table bundled with `genai-prices`. Nothing is downloaded."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.util import find_spec
from math import inf
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from declaim.core.errors import ConfigurationError
from declaim.core.usage import Usage
from declaim.lm.itemized_usage import UsageItem
from declaim.lm.provider import Endpoint

_PROVIDER_BY_PREFIX = {
    "openai": "openai",
    "azure": "azure",
    "anthropic": "anthropic",
    "gemini": "google",
    "openrouter": "openrouter",
    "bedrock": "aws",
    "vertex_ai": "google",
    "together_ai": "together",
    "fireworks_ai": "fireworks",
    "xai": "x-ai",
    **{name: name for name in ("groq", "deepseek", "mistral", "databricks")},
}
# Loading the table is slow, so it is loaded only for hosts that it is known to cover.
_PROVIDER_BY_HOST = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "google",
    "openrouter.ai": "openrouter",
    "api.cerebras.ai": "cerebras",
    "api.deepseek.com": "deepseek",
    "api.fireworks.ai": "fireworks",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "api.together.xyz": "together",
    "api.x.ai": "x-ai",
}
# These models are proprietary, so a gateway that serves one is assumed to charge its vendor's list price.
_PROVIDER_BY_MODEL_PATTERN = {r"gpt-(?!oss)|chatgpt-|o\d": "openai", "claude-": "anthropic", "gemini-": "google"}
_RATE_FIELDS = (
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "output_reasoning_mtok",
    "requests_kcount",
)


@dataclass(frozen=True, slots=True)
class Price:
    """Define token prices in US dollars per million tokens.

    Args:
        input: The price of prompt tokens.
        output: The price of completion tokens.
        cached_input: The price of prompt-cache reads. Defaults to `input`.
        cache_write: The price of prompt-cache writes. Defaults to `input`.
    """

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        optional_rates = [rate for rate in (self.cached_input, self.cache_write) if rate is not None]
        rates = (self.input, self.output, *optional_rates)
        if not all(isinstance(rate, int | float) and 0 <= rate < inf for rate in rates):
            raise ConfigurationError(f"Prices must be finite numbers >= 0 (dollars per million tokens), got {self!r}.")

    def cost(self, usage: Usage) -> float:
        """Return the cost of a request in dollars.

        Args:
            usage: The request's token counts.
        """
        total = usage.prompt_tokens * self.input + usage.completion_tokens * self.output
        if self.cached_input is not None:
            total += usage.cached_tokens * (self.cached_input - self.input)
        if self.cache_write is not None:
            total += usage.cache_write_tokens * (self.cache_write - self.input)
        return total / 1e6


class _PriceTier(NamedTuple):
    prompt_token_threshold: int  # the tier applies to longer prompts
    price: Price
    reasoning_token_surcharge: float
    long_cache_write_surcharge: float
    request_fee: float


class ListPrice:
    """One model's entry in the price table, loaded on first use. Prices can vary with date, hour and prompt length.

    Args:
        pricing_provider: The provider's ID in the table.
        model: The model name.
        **context: The values that select a price variant, such as `service_tier` and `speed`. None selects nothing.
    """

    def __init__(self, pricing_provider: str, model: str, **context: str | None) -> None:
        self._pricing_provider = pricing_provider
        self._model = model
        self._context = {name: value for name, value in context.items() if value}
        self._cached_tiers: tuple[float, list[_PriceTier]] = (-1, [])  # the minute that they are valid for, and tiers

    @cached_property
    def table_entry(self) -> Any:
        """The `genai-prices` entry, or None if the model is not listed or the `prices` extra is not installed."""
        if find_spec("genai_prices") is None:
            return None
        from genai_prices.data_snapshot import get_snapshot

        try:
            _, entry = get_snapshot().find_provider_model(self._model, None, self._pricing_provider, None)
        except LookupError:
            return None
        rates = entry.get_prices(datetime.now(UTC))
        # An entry with no rates at all means that the model is free.
        has_non_token_pricing = rates.input_mtok is None and any(vars(rates).values())
        return None if has_non_token_pricing else entry

    def compute_cost_if_listed(self, timestamp: float, usage: Usage) -> float | None:
        """Return the cost of `usage` in dollars at `timestamp`, or None if the price is unknown."""
        if self.table_entry is None:
            return None
        return self.cost(usage, timestamp)

    def compute_itemized_cost(self, timestamp: float, items: Sequence[UsageItem]) -> float | None:
        """Return the total cost of `items` in dollars at `timestamp`, or None if the price is unknown."""
        if self.table_entry is None:
            return None
        total = 0.0
        for item in items:
            context = {**self._context, **item.price_context}
            price = get_list_price(self._pricing_provider, item.model or self._model, **context)
            if price.table_entry is None:  # an estimate, since an unknown cost would not be charged to a budget
                price = self
            total += price.cost(item.usage, timestamp, item.long_cache_write_tokens)
        return total

    def cost(self, usage: Usage, timestamp: float | None = None, long_cache_write_tokens: int = 0) -> float:
        """Return the cost of a request in dollars. Mirrors `Price.cost`.

        Args:
            usage: The request's token counts.
            timestamp: The time of the request. Defaults to now.
            long_cache_write_tokens: The part of `usage.cache_write_tokens` that has a one-hour lifetime.
        """
        timestamp = timestamp or time.time()
        minute, tiers = self._cached_tiers
        if minute != timestamp // 60:
            tiers = self._read_tiers(timestamp)
            self._cached_tiers = (timestamp // 60, tiers)
        tier = next(tier for tier in tiers if usage.prompt_tokens > tier.prompt_token_threshold)
        total = tier.price.cost(usage) + tier.request_fee
        total += usage.reasoning_tokens * tier.reasoning_token_surcharge
        return total + long_cache_write_tokens * tier.long_cache_write_surcharge

    def _read_tiers(self, timestamp: float) -> list[_PriceTier]:
        prices = self.table_entry.get_prices(datetime.fromtimestamp(timestamp, UTC), self._context)
        rates = [getattr(prices, name, None) for name in _RATE_FIELDS]
        thresholds = {-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))}
        tiers = []
        for threshold in sorted(thresholds, reverse=True):
            tier_rates = [_get_tier_rate(rate, threshold) for rate in rates]
            prompt, output, cache_read, cache_write, long_cache_write, reasoning, per_thousand_requests = tier_rates
            price = Price(prompt or 0.0, output or 0.0, cache_read, cache_write)
            surcharge = 0.0 if reasoning is None else (reasoning - price.output) / 1e6
            write_surcharge = 0.0
            if long_cache_write is not None:
                write_surcharge = (long_cache_write - (cache_write or price.input)) / 1e6
            request_fee = (per_thousand_requests or 0.0) / 1000
            tiers.append(_PriceTier(threshold, price, surcharge, write_surcharge, request_fee))
        return tiers


def _get_tier_rate(rate: Any, threshold: int) -> float | None:
    if hasattr(rate, "tiers"):
        rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= threshold), rate.base)
    return None if rate is None else float(rate)


def get_pricing_provider(endpoint: Endpoint) -> str | None:
    """Return the ID of the provider whose list prices apply to `endpoint`, or None for a self-hosted model."""
    provider_id = _PROVIDER_BY_PREFIX.get(endpoint.prefix)
    if endpoint.api_base is None or provider_id is None:
        return provider_id
    host = urlsplit(endpoint.api_base).hostname or ""
    if host in _PROVIDER_BY_HOST:
        return _PROVIDER_BY_HOST[host]
    if host.endswith(".openai.azure.com"):
        return "azure"
    if provider_id != "openai":
        return provider_id
    for pattern, vendor in _PROVIDER_BY_MODEL_PATTERN.items():
        if re.match(pattern, endpoint.model):
            return vendor
    return None


get_list_price = cache(ListPrice)
