from __future__ import annotations

import dataclasses
from datetime import date
from enum import Enum
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field
from support.prompts import build_system_prompt, call_with_reply

from declaim import AdapterParseError, ChainOfThought, DummyLM, InputField, OutputField, Signature, SignatureError


class Node(BaseModel):
    children: list[Node] = []


class Outline(Signature):
    text: str = InputField()
    root: Node = OutputField()
    mood: Literal["calm", "cross"] | None = OutputField()
    date: date = OutputField()
    stars: Annotated[int, Field(le=5)] = OutputField()


def test_module_level_types_resolve():
    answer = {"root": {"children": [{}]}, "mood": "calm", "date": "2024-01-02", "stars": 5}
    out = call_with_reply(Outline, answer, text="t")
    assert (out.root, out.date) == (Node(children=[Node()]), date(2024, 1, 2))
    with pytest.raises(AdapterParseError, match="stars"):
        call_with_reply(Outline, answer | {"stars": 6}, text="t")


def make_local_signature():
    class Size(Enum):
        BIG = "big"

    @dataclasses.dataclass
    class Box:
        size: Size
        inside: list[Box]

    class Label(TypedDict):
        size: Size
        note: NotRequired[str]

    class Pair(NamedTuple):
        size: Size

    class Crate(BaseModel):
        lid: Lid

    class Lid(BaseModel):
        size: Size

    class Pack(Signature):
        box: Box = OutputField()
        labels: list[Label] = OutputField()
        pair: Pair = OutputField()
        crate: Crate = OutputField()

    return Pack, Size.BIG


def test_local_types_resolve_after_function_returns():
    pack, big = make_local_signature()
    size = {"size": "big"}
    answer = {"box": size | {"inside": [size | {"inside": []}]}, "labels": [size], "pair": ["big"]}
    out = ChainOfThought(pack, lm=DummyLM([{"reasoning": "r", **answer, "crate": {"lid": size}}]))()
    assert (out.box.inside[0].size, out.labels, out.pair.size, out.crate.lid.size) == (big, [{"size": big}], big, big)


def test_local_types_resolve_in_string_signatures():
    class Size(Enum):
        BIG = "big"

    @dataclasses.dataclass
    class Box:
        size: Size

    assert call_with_reply("-> box: Box", {"box": {"size": "big"}}).box == Box(Size.BIG)


def test_nested_and_inherited_types_resolve():
    class Rate(Signature):
        class Verdict(BaseModel):
            fair: bool

        verdict: Verdict = OutputField()

    class Child(Rate):
        second: Rate.Verdict = OutputField()

    assert "fair" in build_system_prompt(Child)


def test_undefined_type_raises_signature_error():
    with pytest.raises(SignatureError, match=r"Broken\.item.*Missing"):

        class Broken(Signature):
            item: Missing = OutputField()  # noqa: F821
