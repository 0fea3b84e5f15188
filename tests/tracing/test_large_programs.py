import pytest

import declaim
from declaim import DataError, DummyLM, FieldText, Module, Predict, ReAct, Trace, capture, replay


def look_up(page: int) -> str:
    """Read a page."""
    return f"Contents of page {page}."


def test_agent_trace_file_stores_each_message_once(tmp_path):
    calls = [*(("look_up", {"page": page}) for page in range(12)), ("finish", {"answer": "none"})]
    lm = DummyLM(
        [{"next_thought": "", "next_tool_name": name, "next_tool_args": arguments} for name, arguments in calls]
    )
    agent, path = ReAct("question -> answer", [look_up], lm=lm), tmp_path / "run.jsonl"
    with capture(path) as trace:
        agent(question="Which page?")

    sent = [entry["messages"] for entry in lm.history]
    assert [exchange.request.chat for exchange in trace.exchanges] == sent
    assert [exchange.request.chat for exchange in Trace.load(path).exchanges] == sent
    text = path.read_text()
    assert text.count("Contents of page 0.") == text.count("Contents of page 11.")
    with replay(path):
        assert agent(question="Which page?").answer == "none"

    path.write_text(text.replace('"prefix":0,', '"prefix":0,"continues":true,', 1))
    with pytest.raises(DataError, match="first exchange continues"):
        Trace.load(path)


class Shelf(Module):
    def __init__(self, items):
        self.items = items
        self.front = Predict("question -> answer")

    def forward(self, question):
        return self.items[-1](question=self.front(question=question).answer)


@pytest.mark.parametrize("first", [{"text": "a document"}, Predict("question -> answer")])
def test_predictor_deep_in_long_list_keeps_its_path(first):
    shelf = Shelf([first, *({"text": str(n)} for n in range(299)), Predict("question -> answer")])
    with declaim.context(lm=DummyLM(lambda _: {"answer": "here"})), capture() as trace:
        events = list(shelf.stream(question="Where?"))

    assert [span.name for span in trace.spans] == ["Shelf", "front", "items[300]"]
    assert {event.predictor for event in events if isinstance(event, FieldText)} == {"front", "items[300]"}

    lm = DummyLM(lambda messages: {"answer": "overridden" if "Be brief." in messages[0]["content"] else "default"})
    with declaim.context(lm=lm), declaim.with_params(shelf, {"items[300]": {"instruction": "Be brief."}}):
        assert shelf(question="Where?").answer == "overridden"
