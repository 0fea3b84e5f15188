"""Billed tokens that are outside the top-level counts or have their own rates, and cache breakpoints."""

import pickle

import genai_prices
import pytest
from support.apis import ANTHROPIC, CHAT, RESPONSES, send_request
from support.http_stub import make_chat_reply, make_error_reply, make_sse_response

import declaim
from declaim import Predict

CLAUDE = "claude-opus-5-5"
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


def compute_reference_cost(model, provider_id="anthropic", price_context=None, **token_counts):
    usage = genai_prices.Usage(**token_counts)
    price = genai_prices.calc_price(usage, model, provider_id=provider_id, price_context=price_context)
    return pytest.approx(float(price.total_price))


def get_claude_usage(stub, usage, **options):
    stub.replies = [{"content": [], "stop_reason": "end_turn", "usage": usage}]
    return send_request(ANTHROPIC.create_lm(stub, f"anthropic/{CLAUDE}", **options)).usage


@pytest.mark.parametrize("speed", ["standard", "fast"])
def test_one_hour_cache_writes_and_reported_speed_are_priced(speed, stub):
    writes = {"cache_creation_input_tokens": 500, "cache_creation": {"ephemeral_1h_input_tokens": 300}}
    with declaim.Budget(usd=1):
        usage = get_claude_usage(stub, {**TOKENS, **writes, "speed": speed}, speed="fast")
    counts = {"input_tokens": 1500, "output_tokens": 100, "cache_write_tokens": 500, "cache_write_1h_tokens": 300}
    assert usage.cost == compute_reference_cost(CLAUDE, price_context={"speed": speed}, **counts)
    assert pickle.loads(pickle.dumps(usage)) == usage


def test_streamed_iterations_are_priced_at_their_own_model(stub):
    iterations = [{"type": "advisor_message", "model": "claude-fable-5-2", **TOKENS}, {"type": "message", **TOKENS}]
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"iterations": iterations}}
    start = {"type": "message_start", "message": {"usage": TOKENS}}
    stub.replies = [make_sse_response([start, ending, {"type": "message_stop"}])]
    usage = send_request(ANTHROPIC.create_lm(stub, f"anthropic/{CLAUDE}"), streamed=True).usage
    expected = sum(compute_reference_cost(model, **TOKENS).expected for model in (CLAUDE, "claude-fable-5-2"))
    assert (usage.total_tokens, usage.requests, usage.cost) == (2200, 1, pytest.approx(expected))


def test_reasoning_tokens_outside_completion_tokens_are_counted(stub):
    stub.replies = [
        {**make_chat_reply("Hi."), "usage": {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}}
    ]
    usage = send_request(CHAT.create_lm(stub, "openai/gemini-3.8-flash")).usage
    assert (usage.completion_tokens, usage.reasoning_tokens) == (74, 62)


def test_reported_service_tier_is_priced(stub):
    stub.replies = [{**make_chat_reply("Hi.", prompt_tokens=1000, completion_tokens=100), "service_tier": "priority"}]
    cost = send_request(CHAT.create_lm(stub, "openai/gpt-5.4")).usage.cost
    assert cost == compute_reference_cost("gpt-5.4", "openai", {"service_tier": "priority"}, **TOKENS)
    assert cost != compute_reference_cost("gpt-5.4", "openai", **TOKENS)


@pytest.mark.parametrize(
    ("api", "model", "options", "expected"),
    [
        (CHAT, "azure/gpt-6-luna", {}, [b"prompt_cache_breakpoint"]),
        (RESPONSES, "azure/gpt-6-luna", {}, [b"prompt_cache_breakpoint"]),
        (CHAT, "azure/gpt-6-luna", {"api_version": "2024-10"}, []),
        (CHAT, "openrouter/openai/gpt-6-luna", {}, [b"cache_control"]),
        (CHAT, "openrouter/~anthropic/claude-sonnet-latest", {}, [b"cache_control"]),
        (CHAT, "openrouter/openai/gpt-5.4", {}, []),
    ],
)
def test_cache_breakpoint_matches_host_and_model(api, model, options, expected, stub):
    stub.replies = [api.make_reply('{"answer": "4"}')]
    Predict("question -> answer", lm=api.create_lm(stub, model, **options))(question="2+2?")
    assert [
        name for name in (b"prompt_cache_breakpoint", b"cache_control") if name in stub.requests[0].body
    ] == expected


@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=lambda api: api.name)
def test_rejected_cache_breakpoint_is_omitted(api, stub):
    stub.replies = [
        make_error_reply(400, "Unknown parameter: 'prompt_cache_breakpoint'."),
        api.make_reply('{"answer": "4"}'),
    ]
    assert Predict("question -> answer", lm=api.create_lm(stub, "azure/gpt-6-luna"))(question="2+2?").answer == "4"
    assert [b"prompt_cache_breakpoint" in request.body for request in stub.requests] == [True, False]
