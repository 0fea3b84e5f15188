import pickle
from typing import Literal

import pytest
from pydantic import BaseModel

import declaim
from declaim import AdapterParseError, Code, DummyLM, InputError, Predict, Reasoning, Tool, ToolCalls, XMLAdapter

IMAGE_URI = "data:image/png;base64,iVBORw0KGgo="


class Point(BaseModel):
    x: int


class Chart(declaim.Type):
    title: str

    def format(self):
        image = {"type": "image_url", "image_url": {"url": IMAGE_URI}}
        return [{"type": "text", "text": self.title.upper()}, image, image]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(3, "3"), (True, "true"), (None, "null"), ({"é": [1.5]}, '{"é": [1.5]}'), ([Point(x=1)], '[{"x": 1}]')],
)
def test_untyped_input_takes_json_data(value, expected):
    assert Predict("data -> answer").build_chat(data=value).inputs == {"data": expected}


@pytest.mark.parametrize(
    "value", [object(), b"bytes", float("nan"), [declaim.Image(IMAGE_URI)], declaim.History(messages=[])]
)
def test_untyped_input_rejects_other_values(value):
    with pytest.raises(InputError, match="data: an input without a declared type"):
        Predict("data -> answer").build_chat(data=value)


@pytest.mark.parametrize("adapter", [declaim.JSONAdapter(), declaim.ChatAdapter(), XMLAdapter()])
def test_code_and_reasoning_outputs(adapter):
    lm = DummyLM(
        [{"why": "Count.", "query": "Try:\n```sql\nSELECT 0\n```"}, {"why": "Count.", "query": "```sql\nSELECT 1\n```"}]
    )
    predictor = Predict("task -> why: Reasoning, query: declaim.Code['sql']", lm=lm, adapter=adapter)
    result = predictor(task="count")
    assert (result.query.code, result.query.language, result.why.content) == ("SELECT 1", "sql", "Count.")
    assert "sql source code" in lm.history[0]["messages"][0]["content"]
    predictor.demos = [{"task": "count", **result}]
    restored = pickle.loads(pickle.dumps(predictor)).load_state(predictor.dump_state())
    assert restored.demos[0]["query"] == "SELECT 1"


def test_code_and_reasoning_are_valid_str_inputs():
    chat = Predict("a: str, b, c: Code -> d").build_chat(a=Reasoning(content="x"), b=Code(code="y"), c="z")
    assert chat[-1]["content"] == "a: x\nb: y\nc: z"


def test_custom_type_formats_only_as_an_input():
    parts = Predict("chart: Chart -> answer").build_chat(chart=Chart(title="sales"))[-1]["content"]
    assert "SALES" in parts[0]["text"]
    assert [part["type"] for part in parts].count("image") == 2
    assert Chart(title="sales").model_dump() == {"title": "sales"}


def test_tool_calls_execute_with_validated_arguments():
    def add(a: int, b: int):
        """Add two integers."""
        return a + b

    lm = DummyLM([{"calls": {"tool_calls": [{"name": "add", "args": {"a": 1, "b": 2}}]}}])
    result = Predict("question, tools: list[Tool] -> calls: ToolCalls", lm=lm)(question="1 + 2?", tools=[Tool(add)])
    assert "Add two integers." in lm.history[0]["messages"][-1]["content"]
    assert result.calls.tool_calls[0].execute([add]) == 3
    with pytest.raises(InputError, match="the tools are: add"):
        ToolCalls.ToolCall(name="subtract", args={}).execute({"add": add})


@pytest.mark.parametrize("text", ["a < b && c", "</answer><count>9</count>", "&amp;", " x\n", "[[ ## count ## ]]"])
def test_xml_round_trip_keeps_text(text):
    signature = declaim.Signature("question -> answer, count: list[int]")
    reply = XMLAdapter().output_text(signature, {"answer": text, "count": [1]})
    result = Predict(signature, adapter=XMLAdapter(), lm=DummyLM([reply]))(question=text)
    assert (result.answer, result.count) == (text, [1])


@pytest.mark.parametrize(
    "reply",
    [
        "<names>[]</names><names>[]</names>",
        '<names>["a"]</names> No, that is wrong.',
        "<names><item>a</item></names>",
        '<names>["a"]',
    ],
)
def test_xml_rejects_ambiguous_replies(reply):
    with pytest.raises(AdapterParseError):
        Predict("text -> names: list[str]", adapter=XMLAdapter(), lm=DummyLM([reply]), max_repairs=0)(text="a")


def test_two_step_adapter_extracts_with_the_second_model():
    extractor = DummyLM({"It has eight legs.": {"legs": 8}}, model="extractor")
    adapter = declaim.TwoStepAdapter(extractor)
    result = Predict("animal -> legs: int", adapter=adapter, lm=DummyLM(["It has eight legs."]))(animal="spider")
    assert result.legs == 8
    assert set(result.get_lm_usage()) == {"dummy", "extractor"}


def test_own_type_named_code_takes_precedence_in_string_signature():
    assert (
        declaim.Signature("text -> code: list[Code]", custom_types={"Code": int}).fields["code"].annotation == list[int]
    )
    Reasoning = Literal["deductive", "inductive"]  # noqa: N806 - a type alias
    assert declaim.Signature("text -> kind: Reasoning").fields["kind"].annotation == Reasoning
