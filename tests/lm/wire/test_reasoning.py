"""Reasoning effort, thinking summaries, and the `reasoning` output on models that may refuse to write it."""

import pickle

import pytest
from pydantic import model_validator
from support.apis import ANTHROPIC, CHAT, GEMINI, RESPONSES, send_request
from support.http_stub import make_error_reply

import declaim
from declaim import ChainOfThought, ChatAdapter, Example, InputField, OutputField, Predict, ReAct, Signature

SUMMARIZED = {"type": "adaptive", "display": "summarized"}


def get_output_keys(request):
    return list(request.json["output_config"]["format"]["schema"]["properties"])


def add_numbers(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("claude-sonnet-5-5", {"type": "between_tools"}),
        ("claude-opus-5", {"type": "disabled"}),
        ("claude-opus-4-8", {"type": "disabled"}),
        ("claude-haiku-5-5", {"type": "disabled"}),
        ("claude-opus-5-5", SUMMARIZED),
        ("claude-sonnet-5-6", SUMMARIZED),
        ("claude-fable-5-2", SUMMARIZED),
    ],
)
def test_effort_none_selects_lowest_claude_setting(model, expected, stub):
    stub.replies = [ANTHROPIC.make_reply("Hi.")]
    send_request(ANTHROPIC.create_lm(stub, f"anthropic/{model}"), reasoning_effort="none")
    body = stub.requests[0].json
    assert body["thinking"] == expected
    assert body.get("output_config") == ({"effort": "low"} if expected == SUMMARIZED else None)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gemini-2.5-flash-lite", {"thinkingBudget": 0}),
        ("gemini-2.5-pro", {"thinkingBudget": 1024}),
        ("gemini-3.5-flash-lite", {"thinkingLevel": "MINIMAL"}),
        ("gemini-3.1-pro-preview", {"thinkingLevel": "LOW"}),
        ("gemini-3.8-flash", {"thinkingLevel": "LOW"}),
        ("gemini-4-argon", {"thinkingLevel": "LOW"}),
    ],
)
def test_effort_none_selects_lowest_gemini_setting(model, expected, stub):
    stub.replies = [GEMINI.make_reply("Hi.")]
    send_request(GEMINI.create_lm(stub, f"gemini/{model}"), reasoning_effort="none")
    assert stub.requests[0].json["generationConfig"]["thinkingConfig"].items() >= expected.items()


def test_rejected_summary_is_omitted_from_later_requests(stub):
    rejection = make_error_reply(400, "Your organization must be verified to generate reasoning summaries.")
    stub.replies = [rejection, RESPONSES.make_reply("Hi.")]
    lm = RESPONSES.create_lm(stub, reasoning_effort="high")
    assert lm("Hello.") == lm("Hello.") == ["Hi."]
    assert [request.json["reasoning"].get("summary") for request in stub.requests] == ["auto", None, None]


@pytest.mark.parametrize(
    ("adapter", "text"), [(None, '{"answer": 4}'), (ChatAdapter(), "[[ ## answer ## ]]\n4\n\n[[ ## completed ## ]]")]
)
def test_chain_of_thought_uses_thinking_summary(adapter, text, stub):
    stub.replies = [ANTHROPIC.make_reply("?"), ANTHROPIC.make_reply(text, thinking="Two and two.")]
    demos = [Example(question="1+1?", reasoning="One and one.", answer=2)]
    program = ChainOfThought("question -> answer: int", demos=demos, adapter=adapter, lm=ANTHROPIC.create_lm(stub))
    result = program(question="2+2?")
    assert list(result.items()) == [("reasoning", "Two and two."), ("answer", 4)]
    assert list(program.stream(question="2+2?"))[-1].reasoning == "Two and two."
    for request in stub.requests:
        assert b"reasoning" not in request.body and b"One and one" not in request.body and b"1+1?" in request.body
        assert request.json["thinking"] == SUMMARIZED


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-opus-4-8", "claude-sonnet-5"])
def test_earlier_claude_writes_reasoning_output(model, stub):
    stub.replies = [ANTHROPIC.make_reply('{"reasoning": "Written.", "answer": "4"}')]
    result = ChainOfThought("question -> answer", lm=ANTHROPIC.create_lm(stub, f"anthropic/{model}"))(question="2+2?")
    assert result.reasoning == "Written." and "thinking" not in stub.requests[0].json


@pytest.mark.parametrize("model", ["openrouter/anthropic/claude-opus-5.5", "openai/claude-fable-5-2"])
def test_claude_behind_gateway_uses_thinking_summary(model, stub):
    stub.replies = [CHAT.make_reply('{"answer": "4"}', thinking="Two and two.")]
    assert (
        ChainOfThought("question -> answer", lm=CHAT.create_lm(stub, model))(question="2+2?").reasoning
        == "Two and two."
    )
    assert b"reasoning" not in stub.requests[0].body


def test_model_validator_receives_summary(stub):
    class Sum(Signature):
        question: str = InputField()
        reasoning: str = OutputField()
        answer: int = OutputField()

        @model_validator(mode="after")
        def check_answer(self):
            assert str(self.answer) in self.reasoning
            return self

    stub.replies = [ANTHROPIC.make_reply(f'{{"answer": {answer}}}', thinking="It is 4.") for answer in (5, 4)]
    result = Predict(Sum, lm=ANTHROPIC.create_lm(stub))(question="2+2?")
    assert (result.answer, len(result.metadata.repairs)) == (4, 1)


def test_typed_reasoning_output_is_still_requested(stub):
    stub.replies = [ANTHROPIC.make_reply('{"reasoning": ["a"], "answer": "4"}')]
    program = ChainOfThought("question -> answer", rationale_field_type=list[str], lm=ANTHROPIC.create_lm(stub))
    assert program(question="2+2?").reasoning == ["a"]


def test_tool_loop_uses_thinking_summary_and_stays_picklable(stub):
    stub.replies = [
        ANTHROPIC.make_reply(calls=[("add_numbers", '{"a": 2, "b": 2}')]),
        ANTHROPIC.make_reply('{"answer": "4"}', thinking="The tool returned 4."),
    ]
    program = ChainOfThought("question -> answer", tools=[add_numbers], lm=ANTHROPIC.create_lm(stub))
    assert program(question="2+2?").reasoning == "The tool returned 4."
    assert pickle.loads(pickle.dumps(program))(question="2+2?").reasoning == "The tool returned 4."
    assert all(get_output_keys(item) == ["answer"] and item.json["thinking"] == SUMMARIZED for item in stub.requests)


def test_react_extraction_and_judge_request_no_reasoning_output(stub):
    stub.replies = [
        ANTHROPIC.make_reply(calls=[("add_numbers", '{"a": 2, "b": 2}')]),
        ANTHROPIC.make_reply('{"answer": "4"}', thinking="Extracted."),
        ANTHROPIC.make_reply('{"recall": 1, "precision": 1}'),
    ]
    lm = ANTHROPIC.create_lm(stub)
    result = ReAct("question -> answer", [add_numbers], max_iters=1, lm=lm)(question="2+2?")
    assert result.reasoning == "Extracted."
    assert float(declaim.SemanticF1(lm=lm)(Example(question="2+2?", answer="4"), result)) == 1
    assert list(map(get_output_keys, stub.requests[1:])) == [["answer"], ["recall", "precision"]]
