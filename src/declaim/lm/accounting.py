"""The cost of a reply, and charging it to the active budgets."""

from collections.abc import Sequence
from functools import partial
from time import time
from typing import TYPE_CHECKING

from declaim.core.errors import ConfigurationError
from declaim.core.messages import Reply, Request
from declaim.core.usage import Usage
from declaim.lm.itemized_usage import ItemizedUsage
from declaim.lm.messages import estimate_completion_tokens, estimate_prompt_tokens
from declaim.lm.pricing import ListPrice, get_list_price
from declaim.runtime.budget import Budget, current_budgets

if TYPE_CHECKING:
    from declaim.lm.lm import LM

# Reserved for a reply without `max_tokens`, until the budget has seen a reply from that model.
INITIAL_COMPLETION_TOKENS = 16_384
# Added to the options of a batched request for pricing only. Every batch API charges half of the standard price.
BATCH_PRICING = {"processing": "batch"}


def find_list_price(lm: LM, request: Request) -> ListPrice | None:
    """Return the list price for `request` without loading the table, or None if no provider's list applies."""
    binding = lm.binding
    if not binding.pricing_provider:
        return None
    options = request.options
    return get_list_price(
        binding.pricing_provider,
        binding.endpoint.model,
        service_tier=options.get("service_tier"),
        speed=options.get("speed"),
        processing=options.get("processing"),
    )


def record_usage_and_cost(lm: LM, request: Request, reply: object) -> Reply:
    """Validate a provider's return value, set its model and cost, and charge it to the active budgets."""
    if not isinstance(reply, Reply):
        raise ConfigurationError(
            f"The provider of {lm.model} returned a {type(reply).__name__}. chat must return Reply(text, Usage(...))."
        )
    reply.model = lm.model
    if not reply.usage.requests or lm.price or lm.binding.pricing_provider or type(reply.usage) is not Usage:
        reply.usage = _add_cost(lm, request, reply.usage)
    if current_budgets.get():
        _charge_budgets(lm, request, reply)
    return reply


def _add_cost(lm: LM, request: Request, usage: Usage) -> Usage:
    """Return a copy of `usage` with a cost: from `lm.price`, else as the provider reported, else the list price."""
    priced_usage = Usage(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cached_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        usage.requests or 1,
        usage.cost,
    )
    if usage.prompt_tokens or usage.completion_tokens:
        if lm.price:
            is_batched = request.options.get("processing") == "batch"
            priced_usage.cost = lm.price.cost(usage) / (2 if is_batched else 1)
        elif priced_usage.cost is None:
            list_price = find_list_price(lm, request)
            if list_price and isinstance(usage, ItemizedUsage):
                items = usage.items
                timestamp = time()
                priced_usage.price_later(lambda _: list_price.compute_itemized_cost(timestamp, items))
            elif list_price:
                priced_usage.price_later(partial(list_price.compute_cost_if_listed, time()))
    return priced_usage


def _charge_budgets(lm: LM, request: Request, reply: Reply) -> None:
    usage = reply.usage
    if not usage.total_tokens:  # a server that reports no usage must not bypass the budget
        estimate = Usage(estimate_prompt_tokens(request), estimate_completion_tokens(reply), cost=usage.cost)
        usage = _add_cost(lm, request, estimate)
    for budget in set(current_budgets.get()):
        budget.charge(tokens=usage.total_tokens, usd=usage.cost)
    record_reply_size(lm, request, usage, current_budgets.get())


def record_reply_size(lm: LM, request: Request, usage: Usage, budgets: Sequence[Budget]) -> None:
    """Record the `usage` of `request`, from which `estimate_request_usage` estimates later requests."""
    for budget in budgets:
        if budget.limits_usage:
            max_extra_tokens = budget.in_flight.max_extra_tokens
            extra_tokens = usage.total_tokens - estimate_prompt_tokens(request)
            max_extra_tokens[lm.model] = max(max_extra_tokens.get(lm.model, 0), extra_tokens)


def estimate_request_usage(lm: LM, request: Request, budgets: Sequence[Budget]) -> tuple[int, float]:
    """Estimate the tokens and the cost in US dollars of `request`, from its size and the replies in `budgets`."""
    tables = [budget.in_flight.max_extra_tokens for budget in budgets]
    observed_tokens = [table[lm.model] for table in tables if lm.model in table]
    max_tokens = int(request.options.get("max_tokens") or 0)
    if not max_tokens and not observed_tokens:
        max_tokens = INITIAL_COMPLETION_TOKENS
    completion_tokens = max([max_tokens * int(request.options.get("n") or 1), *observed_tokens])
    usage = Usage(estimate_prompt_tokens(request), completion_tokens)
    if all(budget.usd is None for budget in budgets):
        return usage.total_tokens, 0.0
    return usage.total_tokens, _add_cost(lm, request, usage).cost or 0.0
