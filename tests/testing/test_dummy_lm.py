import datetime

import pytest
from pydantic import BaseModel

import declaim
from declaim import ChatAdapter, DummyLM, Example, InputField, JSONAdapter, OutputField, Predict, Signature


class Visit(BaseModel):
    day: datetime.date
    rooms: list[int]


class Book(Signature):
    request: str = InputField()
    visit: Visit = OutputField()
    note: str | None = OutputField()


@pytest.mark.parametrize("adapter", [None, JSONAdapter(), ChatAdapter()])
def test_list_script_answers_in_order_through_adapter(adapter):
    visit = Visit(day=datetime.date(2027, 1, 2), rooms=[1])
    lm = DummyLM([{"visit": visit, "note": None}, {"visit": {"day": "2027-03-04", "rooms": ["2"]}, "note": "late"}])
    book = Predict(Book, lm=lm, adapter=adapter)
    first, second = book(request="one night"), book(request="two nights")
    assert (first.visit, first.note, second.visit.rooms, second.note) == (visit, None, [2], "late")
    assert "two nights" in lm.history[1]["messages"][-1]["content"]


def test_dict_script_prefers_longer_substring_and_ignores_demos():
    lm = DummyLM({"York": {"a": "England"}, "New York": {"a": "USA"}, "a much longer demo": {"a": "wrong"}})
    ask = Predict("q -> a", lm=lm, demos=[Example(q="a much longer demo", a="x")])
    assert [ask(q=q).a for q in ("New York?", "York?", "York?")] == ["USA", "England", "England"]


def test_function_script_receives_messages():
    assert DummyLM(lambda messages: messages[-1]["content"].upper())("hi") == ["HI"]


def test_repair_turn_consumes_next_answer():
    result = Predict("q -> count: int", lm=DummyLM([{"count": "many"}, {"count": 3}]))(q="?")
    assert (result.count, len(result.metadata.repairs)) == (3, 1)


@pytest.mark.parametrize("adapter", [JSONAdapter(), ChatAdapter()])
@pytest.mark.parametrize("answers", [[], {"absent": {"a": "x"}}])
def test_exhausted_script_raises_descriptive_error(answers, adapter):
    with pytest.raises(declaim.AdapterParseError) as raised:
        Predict("q -> a", lm=DummyLM(answers), adapter=adapter)(q="?")
    assert "no answer" in raised.value.raw


def test_each_completion_consumes_one_answer():
    assert DummyLM(["a", "b", "c"])("hi", n=3) == ["a", "b", "c"]


def test_dummy_lm_has_no_native_tools_and_ignores_configured_cache():
    lm = DummyLM(["a", "b"])
    with declaim.context(cache=True):
        assert lm("hi") + lm("hi") == ["a", "b"]
    assert not lm.capabilities.tools


@pytest.mark.parametrize("answers", ["text", [3], {"key": 3}])
def test_invalid_script_is_rejected(answers):
    with pytest.raises(declaim.ConfigurationError, match="DummyLM"):
        DummyLM(answers)
