"""RLM, with scripted models and real worker processes."""

import asyncio
import json

import pytest
from support.agents import configure_script, get_last_message, make_call

import declaim
from declaim import RLM, Reply, Tool, Usage

TASK = "context, query -> answer: int"
INPUTS = {"context": "a b c", "query": "How many words?"}


class UppercaseProvider:
    def __init__(self):
        self.prompts = []

    def capabilities(self):
        return declaim.Capabilities(media=frozenset({"image"}), instant=True)

    def chat(self, request):
        self.prompts.append(request.messages[-1]["content"])
        return Reply(str(self.prompts[-1]).upper(), Usage(1, 1))


@pytest.fixture
def provider():
    return UppercaseProvider()


@pytest.fixture
def sub_lm(provider):
    return declaim.LM("sub", provider=provider)


def configure_scripts(*items, call_format="native"):
    steps = [make_call("run_python", code=item) if isinstance(item, str) else item for item in items]
    return configure_script(call_format, *steps)


def get_outputs(result):
    return [entry["output"] for entry in result.trajectory]


def test_five_megabyte_input_never_enters_a_prompt(call_format, provider, sub_lm):
    context = "filler line\n" * 210_000 + "the code is 4711\n" + "filler line\n" * 210_000
    script = configure_scripts(
        "print(context)",
        "llm_query(context)",
        "index = context.index('the code')\nline = llm_query(context[index : index + 16])",
        "SUBMIT(answer=int(line.split()[-1]))",
        call_format=call_format,
    )
    result = RLM(TASK, sub_lm=sub_lm)(context=context, query="What is the code?")
    assert result.answer == 4711 and result.final_reasoning == "Thinking." and not result.metadata.exhausted
    assert len(context) > 5_000_000 and max(len(str(request.chat)) for request in script.requests) < 20_000
    assert provider.prompts == ["the code is 4711"] and set(result.get_lm_usage()) == {"scripted", "sub"}
    assert list(result.trajectory[0]) == ["reasoning", "code", "output"]


@pytest.mark.parametrize("call", ["SUBMIT(3)", "SUBMIT({'answer': 3})", "SUBMIT(answer='3')"])
def test_invalid_submit_is_reported_and_valid_submit_ends_the_script(call):
    configure_scripts("SUBMIT(answer=3.7)", "SUBMIT(other=3)", f"{call}\n1 / 0")
    result = RLM(TASK)(**INPUTS)
    rejected, misnamed, _ = get_outputs(result)
    assert result.answer == 3 and "SUBMIT was rejected: answer" in rejected and "SUBMIT takes (answer)" in misnamed


@pytest.mark.parametrize("code", ["while True: pass", "items = []\nwhile True: items.append('x' * 10**6)"])
def test_script_over_a_limit_is_rolled_back(code, provider, sub_lm):
    configure_scripts("text = llm_query('ab')", f"text = ''\n{code}", "SUBMIT(len(text))")
    result = RLM(TASK, sub_lm=sub_lm, timeout=1, memory_mb=16)(**INPUTS)
    assert result.answer == 2 and "as they were before" in get_outputs(result)[1] and provider.prompts == ["ab"]


def test_exception_keeps_earlier_assignments():
    configure_scripts("count = 3\ndef recurse(): recurse()\nrecurse()", "SUBMIT(count)")
    result = RLM(TASK)(**INPUTS)
    assert result.answer == 3 and "RecursionError" in get_outputs(result)[0]


def test_resume_restores_variables_and_the_query_count(provider, sub_lm):
    payments = []
    pay = Tool(lambda text: payments.append(text), "pay", needs_approval=True)
    configure_scripts(
        "words = llm_query_batched(context.split())",
        "words.append(llm_query('d'))\npay(''.join(words))\nllm_query('e')",
        "pay('again')\nSUBMIT(len(words))",
    )
    agent = RLM(TASK, max_llm_calls=4, tools=[pay], sub_lm=sub_lm)

    def resume_agent(suspended):
        return agent.deepcopy().resume(json.dumps(suspended.suspension), approvals={suspended.pending[0]["id"]: True})

    with pytest.raises(declaim.Suspended) as first:
        agent(**INPUTS)
    with pytest.raises(declaim.Suspended) as second:
        resume_agent(first.value)
    result = resume_agent(second.value)
    assert result.answer == 4 and payments == ["ABCD", "again"] and sorted(provider.prompts) == list("abcd")
    assert "0 of max_llm_calls=4 remain" in get_outputs(result)[1]


def test_replay_makes_no_call_and_detects_a_changed_input(provider, sub_lm, tmp_path):
    configure_scripts("text = llm_query('ab')", "SUBMIT(len(text) + context.count('x'))")
    agent = RLM(TASK, sub_lm=sub_lm)
    with declaim.capture() as trace:
        agent(context="." * 2000 + "x" + "." * 2000, query="?")
    trace.save(tmp_path / "trace.jsonl")
    trace = declaim.Trace.load(tmp_path / "trace.jsonl")
    with declaim.replay(trace):
        assert agent(context="." * 2000 + "x" + "." * 2000, query="?").answer == 3
    with pytest.raises(declaim.ReplayError), declaim.replay(trace):
        agent(context="." * 4001, query="?")
    assert provider.prompts == ["ab"]


def test_live_script_after_replayed_scripts_has_their_variables(provider, sub_lm):
    script = configure_scripts("text = llm_query('ab')", {"answer": 0})
    with declaim.capture() as trace:
        RLM(TASK, max_iters=1, sub_lm=sub_lm)(**INPUTS)
    script.items.append(make_call("run_python", code="SUBMIT(len(text))"))
    with declaim.replay(trace, mode="until_divergence"):
        assert RLM(TASK, sub_lm=sub_lm)(**INPUTS).answer == 2
    assert provider.prompts == ["ab"]


def test_budget_stops_queries_even_if_the_script_catches_errors(provider, sub_lm):
    configure_scripts("while True:\n    try: llm_query('a')\n    except Exception: pass")
    with pytest.raises(declaim.BudgetExceeded), declaim.Budget(lm_calls=3):
        RLM(TASK, sub_lm=sub_lm)(**INPUTS)
    assert len(provider.prompts) == 2


def test_budget_seconds_end_an_endless_script():
    configure_scripts("while True: pass")
    with pytest.raises(declaim.BudgetExceeded), declaim.Budget(seconds=0.5):
        RLM(TASK, timeout=3600)(**INPUTS)


async def test_cancellation_ends_an_endless_script():
    configure_scripts("while True: pass")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(RLM(TASK, timeout=3600).acall(**INPUTS), 0.5)


def test_step_limit_asks_once_for_the_answer(call_format):
    script = configure_scripts("1", {"answer": 3}, "1", "2", call_format=call_format)
    result = RLM(TASK, max_iters=1)(**INPUTS)
    assert result.answer == 3 and result.metadata.exhausted and "cannot run more" in get_last_message(script)
    with pytest.raises(declaim.StepLimitError):
        RLM(TASK, max_iters=1)(**INPUTS)


def test_history_continues_without_the_earlier_inputs(call_format):
    script = configure_scripts("print('SEEN')\nSUBMIT(1)", "SUBMIT(2)", call_format=call_format)
    agent = RLM(TASK)
    first = agent(context="x" * 100_000, query="first query")
    second = agent(**INPUTS, history=first.history)
    sent = str(script.requests[-1].messages)
    assert "SEEN" in sent and "first query" in sent and len(sent) < 5000 and len(second.history.messages) == 2


def test_only_the_first_script_of_a_reply_runs():
    calls = [make_call("run_python", code=f"count = {count}") for count in (1, 2)]
    configure_scripts(calls, "SUBMIT(count)")
    assert RLM(TASK)(**INPUTS).answer == 1


def test_image_input_can_be_queried(provider, sub_lm):
    image = declaim.Image(b"\x89PNG\r\n\x1a\n")
    configure_scripts("llm_query(['Describe.', photo])\nSUBMIT(1)")
    RLM("photo: Image -> answer: int", sub_lm=sub_lm)(photo=image)
    assert provider.prompts == [[{"type": "text", "text": "Describe."}, image.as_part()]]


def test_input_over_the_memory_limit_is_rejected():
    configure_scripts("1")
    with pytest.raises(declaim.ConfigurationError, match="memory_mb"):
        RLM(TASK, memory_mb=1)(context="x" * 3_000_000, query="?")


def test_stream_yields_the_submitted_outputs():
    configure_scripts("SUBMIT(3)")
    *events, result = RLM(TASK).stream(**INPUTS)
    assert [event.text for event in events if isinstance(event, declaim.FieldText)] == ["3"] and result.answer == 3


def test_bootstrapped_program_saves_and_loads(tmp_path):
    script = configure_scripts("SUBMIT(len(context.split()))", "SUBMIT(2)", "SUBMIT(2)")
    trainset = [declaim.Example(**INPUTS, answer=3).with_inputs(*INPUTS)]
    optimized = declaim.BootstrapFewShot(metric=lambda row, out, trace=None: True).compile(RLM(TASK), trainset=trainset)
    optimized.save(tmp_path / "state.json")
    optimized.save(tmp_path / "program", save_program=True)
    for agent in [RLM(TASK).load(tmp_path / "state.json"), declaim.load(tmp_path / "program", allow_pickle=True)]:
        assert agent(context="a b", query="?").answer == 2 and "context.split()" in str(script.requests[-1].chat)


@pytest.mark.parametrize("signature", ["llm_query -> answer", "text -> trajectory", "history -> answer"])
def test_reserved_field_name_is_rejected(signature):
    with pytest.raises(declaim.SignatureError, match="Rename"):
        RLM(signature)
