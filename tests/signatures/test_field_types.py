"""Aliases, subclass instances, paths, iterables and described labels as field types."""

import dataclasses
import json
from collections.abc import Iterable
from ipaddress import IPv4Address
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import declaim
from declaim import DummyLM, History, InputField, OutputField, Predict, Signature, SignatureError

type Text = str
type Conversation = History
type Pair[T] = tuple[T, T]
type Names = list[Text]
type Tree = list[Tree] | int
type Count = Annotated[int, OutputField(ge=0)]


class Event(BaseModel):
    name: str


class RefundEvent(Event):
    amount: int


@dataclasses.dataclass
class Point:
    x: int


@dataclasses.dataclass
class LabelledPoint(Point):
    label: str


def make_predictor(input_type=str, output_type=str, **options):
    return Predict(Signature({"source": (input_type, InputField()), "result": (output_type, OutputField())}), **options)


@pytest.mark.parametrize(
    ("alias", "expected", "value"),
    [
        (Text, str, "a"),
        (Pair[Text], tuple[str, str], ("a", "b")),
        (dict[Text, Names] | None, dict[str, list[str]] | None, {"a": ["b"]}),
    ],
)
def test_alias_behaves_as_its_value(alias, expected, value):
    predictor = make_predictor(alias, alias)
    assert predictor.signature.output_fields["result"].annotation == expected
    assert predictor.build_chat(source=value) == make_predictor(expected, expected).build_chat(source=value)


def test_history_alias_becomes_turns_and_is_input_only():
    chat = make_predictor(Conversation).build_chat(source=History(messages=[{"result": "b"}]))
    assert [turn["role"] for turn in chat] == ["system", "assistant", "user"]
    with pytest.raises(SignatureError, match="input-only"):
        make_predictor(output_type=Conversation)


def test_alias_can_declare_field():
    class CountWords(Signature):
        text: Text = InputField()
        count: Count

    assert CountWords.output_fields["count"].constraints == {"ge": 0}


def test_recursive_alias_is_validated():
    predictor = make_predictor(output_type=Tree, lm=DummyLM(['{"result": [1, ["2"]]}']))
    assert predictor(source="a").result == [1, [2]]


def test_state_with_alias_name_as_type_loads(tmp_path):
    path = tmp_path / "state.json"
    make_predictor(output_type=Names, demos=[{"source": "a", "result": ["b"]}]).save(path)
    assert '"list[str]"' in path.read_text()
    path.write_text(path.read_text().replace('"list[str]"', '"Names"'))  # as version 0.1.0 wrote it
    predictor = make_predictor(output_type=Names)
    predictor.load(path)
    assert predictor.demos[0]["result"] == ["b"]


@pytest.mark.parametrize("adapter", [declaim.JSONAdapter(), declaim.ChatAdapter()])
@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Event, RefundEvent(name="a", amount=4821), '"amount":4821'),
        (list[Event] | None, [RefundEvent(name="a", amount=4821)], '"amount":4821'),
        (Point, LabelledPoint(1, "origin"), '"label":"origin"'),
        (Path, Path("main.py"), "main.py"),
        (Path, "main.py", "main.py"),
        (list[PurePosixPath], [PurePosixPath("src/main.py")], "src/main.py"),
        (IPv4Address, IPv4Address("127.0.0.1"), "127.0.0.1"),
        (Iterable[int], range(3), "[0,1,2]"),
    ],
)
def test_input_value_reaches_prompt(annotation, value, expected, adapter):
    assert expected in make_predictor(annotation, adapter=adapter).build_chat(source=value)[-1]["content"]


def test_iterable_output_is_validated_list():
    lm = DummyLM([json.dumps({"result": items}) for items in ([1999, "unknown"], [1999, 2004])])
    assert make_predictor(output_type=Iterable[int], lm=lm)(source="a").result == [1999, 2004]


def test_label_descriptions_stay_beside_labels_in_program_file(tmp_path):
    tier = Literal["A"] | Annotated[Literal["no"], Field(description="Outage")] | Literal["007"]
    predictor = make_predictor(output_type=list[tier | None])
    chat = predictor.build_chat(source="a")
    assert '"no": Outage' in chat[0]["content"]
    declaim.Program.from_module(predictor).save(tmp_path / "program.yaml")
    [loaded] = declaim.Program.load(tmp_path / "program.yaml").predictors()
    assert loaded.build_chat(source="a") == chat
