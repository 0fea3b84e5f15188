"""Seeded property tests of reply formatting and parsing."""

import json
import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, RootModel, TypeAdapter
from support.replies import ADAPTERS, make_signature
from support.reply_types import Circle, Mood, Person, Priority, Square, Topic, resolve_type

from declaim import AdapterParseError
from declaim.adapters.streaming_parser import StreamingFieldParser
from declaim.core.messages import Reply
from declaim.core.usage import Usage

FRAGMENTS = [
    *("[[ ## a ## ]]", "[[ ## b ## ]]", "[[ ## completed ## ]]", "[[## x ##]]", "[[ b ]]", "[[ #", " (JSON)"),
    *("\n", "\n", "\r\n", " ", "    ", "\t", "\x00", "\u2028", "\ufeff", "\xa0", "é", "🍰", "\\", "\\n", "\\u0022"),
    *('"', "'", "“", "```", "```json\n", "`", "**", "#", "//", "/*", "-", ",", ":", "{", "}", "[", "]", "(", ")"),
    *("<think>", "</think>", "<text>", "{a}", '{"a": 1}', '"b": ', "a: ", "null", "None", "true", "NaN", "..."),
    *("0", "42", "1,200", "3.10", "1e5", "2031-03-09", "word", "positive", "Actually", "## completed"),
]


@dataclass
class Point:
    x: float
    label: str = ""


class Row(TypedDict):
    name: str
    cells: list[int]


class Pair(NamedTuple):
    left: int
    right: str


class Aliased(BaseModel):
    sender: str = Field(alias="from")
    price: Decimal


class Names(RootModel[list[str]]):
    pass


def random_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.choice([0, 1, 1, 2, 3, 8])))


def random_int(rng):
    return rng.choice([0, 1, -1, 2**53 + 1, -(10**30), rng.randrange(10**6)])


def random_float(rng):
    return rng.choice([0.0, 1.0, -2.5, 1e300, 5e-324, 1e16, rng.random()])


def random_decimal(rng):
    return Decimal(rng.choice(["0.10", "-1E+3", "1.000", "12345678901234567890123456789012.000000001", "7"]))


def choose_from(*options):
    return lambda rng: option(rng) if callable(option := rng.choice(options)) else option


def make_collection(generate, annotation=list):
    return lambda rng: annotation(generate(rng) for _ in range(rng.randrange(4)))


def make_dict(key, value):
    return make_collection(lambda rng: (key(rng), value(rng)), dict)


def random_json(rng):
    return choose_from(
        random_text,
        random_text,
        random_int,
        random_float,
        None,
        True,
        False,
        make_collection(random_json),
        make_dict(random_text, random_json),
    )(rng)


def random_person(rng):
    return Person(name=random_text(rng), age=random_int(rng), nickname=choose_from(random_text, None)(rng))


def random_topic(rng):
    return Topic(name=random_text(rng), children=make_collection(random_topic)(rng) if rng.random() < 0.4 else [])


def random_date(rng):
    return date.fromordinal(rng.randrange(1, 3_000_000))


AMBIGUOUS_LABELS = ("null", "None", " padded", "", "[[ ## b ## ]]", "1", '"q"', "{a}")
TYPES = [
    (str, random_text),
    (int, random_int),
    (float, random_float),
    (bool, choose_from(True, False)),
    (Decimal, random_decimal),
    (date, random_date),
    (
        datetime,
        lambda rng: datetime.combine(random_date(rng), time(microsecond=rng.randrange(2)), rng.choice([None, UTC])),
    ),
    (time, choose_from(time(0), time(23, 59, 1))),
    (timedelta, choose_from(timedelta(0), timedelta(days=-2, seconds=1))),
    (UUID, lambda rng: UUID(int=rng.getrandbits(128))),
    (Mood, choose_from(*Mood)),
    (Priority, choose_from(*Priority)),
    (Literal[AMBIGUOUS_LABELS], choose_from(*AMBIGUOUS_LABELS)),
    (Literal[AMBIGUOUS_LABELS] | None, choose_from(*AMBIGUOUS_LABELS, None)),
    (Literal[1, "1", True, "true"], choose_from(1, "1", True, "true")),
    (str | None, choose_from(random_text, random_text, None)),
    (int | str, choose_from(random_int, random_text)),
    (int | float | bool | None, choose_from(random_int, random_float, True, None)),
    (list[str] | str, choose_from(make_collection(random_text), random_text)),
    (Person | str, choose_from(random_person, random_text)),
    (Circle | Square, choose_from(Circle(kind="circle", radius=1.5), Square(kind="square", side=2))),
    (list[str], make_collection(random_text)),
    (list[list[int]], make_collection(make_collection(random_int))),
    (list[Decimal], make_collection(random_decimal)),
    (set[str], make_collection(random_text, set)),
    (frozenset[int], make_collection(random_int, frozenset)),
    (tuple[int, str], lambda rng: (random_int(rng), random_text(rng))),
    (tuple[date, ...], make_collection(random_date, tuple)),
    (dict[str, float], make_dict(random_text, random_float)),
    (dict[int, str], make_dict(random_int, random_text)),
    (dict[Mood, date], make_dict(choose_from(*Mood), random_date)),
    (dict, make_dict(random_text, random_json)),
    (Any, random_json),
    (Person, random_person),
    (list[Person] | None, choose_from(make_collection(random_person), None)),
    (Topic, random_topic),
    (Point, lambda rng: Point(random_float(rng), random_text(rng))),
    (Row, lambda rng: {"name": random_text(rng), "cells": make_collection(random_int)(rng)}),
    (Pair, lambda rng: Pair(random_int(rng), random_text(rng))),
    (Aliased, lambda rng: Aliased(**{"from": random_text(rng), "price": random_decimal(rng)})),
    (Names, lambda rng: Names(make_collection(random_text)(rng))),
]
FIXTURES = sorted((Path(__file__).parents[1] / "fixtures" / "replies").glob("*.jsonl"))
CASES = [json.loads(line) for path in FIXTURES for line in path.read_bytes().splitlines()]


def parse_reply(reply_format, signature, reply):
    return ADAPTERS[reply_format].parse(signature, Reply(reply, Usage()), {"question": "What is it?"})


def parse_stream(signature, reply, sizes):
    stream = StreamingFieldParser(signature.compiled.outputs)
    texts = {}
    position = 0
    while position <= len(reply):
        size = next(sizes)
        chunks = stream.feed(reply[position : position + size]) + (
            stream.close() if position + size > len(reply) else []
        )
        for name, chunk in chunks:
            texts[name] = texts.get(name, "") + chunk
        stream.get_partial_values()
        position += size
    return texts, stream.get_partial_values()


@pytest.mark.parametrize("reply_format", ADAPTERS)
@pytest.mark.parametrize(("annotation", "generate"), TYPES, ids=[f"type{n}" for n in range(len(TYPES))])
def test_formatted_value_round_trips(annotation, generate, reply_format):
    rng = random.Random(1)
    signature = make_signature({"a": annotation, "b": str})
    for _ in range(150):
        values = {"a": generate(rng), "b": random_text(rng)}
        reply = ADAPTERS[reply_format].output_text(signature, values)
        for variant in (reply, f"<think>Hm.</think>\n{reply}"):  # the second cannot take the fast path
            parsed = parse_reply(reply_format, signature, variant)
            assert parsed.values == values, variant
            assert type(parsed.values["a"]) is type(values["a"]), variant
            assert list(dict(parsed.fields)) == ["a", "b"]


@pytest.mark.parametrize(
    "annotation", [annotation for annotation, _ in TYPES if annotation is not Row], ids=lambda _: "type"
)
def test_arbitrary_text_yields_valid_value_or_parse_error(annotation):
    rng = random.Random(2)
    signature = make_signature({"a": annotation})
    validator = TypeAdapter(annotation)
    for _ in range(200):
        template = rng.choice(["%s", '{"a": %s}', '{"a": [%s]}', "[[ ## a ## ]]\n%s\n[[ ## completed ## ]]"])
        reply = template % (random_text(rng) + random_text(rng) + "\ud83d" * (rng.random() < 0.05))
        try:
            parsed = parse_reply(rng.choice(list(ADAPTERS)), signature, reply)
        except AdapterParseError as error:
            assert error.fields == ["a"]
            assert error.raw == reply
        else:
            validator.validate_python(parsed.values["a"], strict=True)
            assert isinstance(parsed.fields["a"].raw, str)


def test_mutated_reply_parses_or_raises_and_stream_is_chunking_invariant():
    rng = random.Random(3)
    for case in CASES:
        outputs = {name: resolve_type(annotation) for name, annotation in case["outputs"].items()}
        signature = make_signature(outputs)
        for mutation_count in range(3):
            reply = case["reply"]
            for _ in range(mutation_count):
                position = rng.randrange(len(reply) + 1)
                reply = reply[:position] + rng.choice(["", *FRAGMENTS]) + reply[position + rng.randrange(3) :]
            try:
                assert list(parse_reply(case["format"], signature, reply).values) == list(outputs)
            except AdapterParseError as error:
                assert error.failures
            unchunked = parse_stream(signature, reply, iter([len(reply) + 1]))
            assert parse_stream(signature, reply, iter(lambda: 1, None)) == unchunked, reply
            assert parse_stream(signature, reply, iter(lambda: rng.randint(1, 9), None)) == unchunked, reply


@pytest.mark.parametrize("reply_format", ADAPTERS)
def test_streamed_text_equals_final_value(reply_format):
    rng = random.Random(4)
    signature = make_signature({"a": str, "b": list[str]})
    for _ in range(500):
        values = {"a": random_text(rng), "b": make_collection(random_text)(rng)}
        reply = ADAPTERS[reply_format].output_text(signature, values)
        texts, partial = parse_stream(signature, reply, iter(lambda: rng.randint(1, 5), None))
        assert texts.get("a", "") == values["a"], reply
        assert partial == values, reply


def test_every_proper_prefix_of_json_reply_is_rejected():
    signature = make_signature({"a": list[Person], "b": int})
    reply = json.dumps({"a": [{"name": 'Al "}" B', "age": 31}, {"name": "Cy", "age": 5}], "b": 120})
    for end in range(len(reply)):
        with pytest.raises(AdapterParseError):
            parse_reply("json", signature, reply[:end])
