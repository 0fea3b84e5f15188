import copy
import pickle
import subprocess
import sys
from datetime import date
from decimal import Decimal
from typing import Annotated, ClassVar, Literal

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator
from support.prompts import build_chat, build_system_prompt, call_with_reply

from declaim import (
    AdapterParseError,
    DummyLM,
    Image,
    InputError,
    InputField,
    OutputField,
    Predict,
    Signature,
    SignatureError,
)


class QA(Signature):
    """Answer briefly.

    Never guess.
    """

    question: str = InputField()
    answer: int = OutputField(desc="a count", ge=0)


class Line(BaseModel):
    sku: str


def get_field_types(signature):
    return {name: field.annotation for name, field in signature.fields.items()}


def test_class_dict_and_string_signatures_are_equal():
    class Sum(Signature):
        """Add."""

        a = InputField()
        b: int = InputField()
        c: float = OutputField()

    as_dict = Signature({"a": InputField(), "b": (int, InputField()), "c": (float, OutputField())}, "Add.")
    as_text = Signature("a, b: int -> c: float", "Add.")
    assert Sum.equals(as_dict) and Sum.equals(as_text)
    assert not Sum.equals(as_text.with_instructions("Subtract."))
    assert build_chat(Sum, a="1", b=2) == build_chat(as_dict, a="1", b=2) == build_chat(as_text, a="1", b=2)


def test_docstring_becomes_instructions():
    assert QA.instructions == "Answer briefly.\n\nNever guess."
    assert build_system_prompt(QA, question="q").startswith(QA.instructions)
    assert Signature("text -> title").instructions == "From the text, work out the title."


def test_field_order_is_preserved_with_or_without_annotations():
    class Mixed(Signature):
        first = OutputField()
        text: str = InputField()
        second: int = OutputField()
        third = OutputField()
        limit: ClassVar[int] = 3

    assert Mixed.signature == "text -> first, second, third"


def test_field_can_be_declared_in_annotated_metadata():
    class Inline(Signature):
        text: Annotated[str, InputField()] = "hello"
        stars: Annotated[int, OutputField(le=5)]

    assert call_with_reply(Inline, {"stars": 5}).stars == 5
    with pytest.raises(AdapterParseError, match="stars"):
        call_with_reply(Inline, {"stars": 6})


@pytest.mark.parametrize("name", ["instructions", "fields", "signature", "items", "metadata", "self", "cls", "schema"])
def test_field_name_can_shadow_signature_attributes(name):
    asking = type(Signature)("Asking", (Signature,), {"__doc__": "Do it.", name: InputField(), "out": OutputField()})
    assert asking.instructions == "Do it."
    assert call_with_reply(asking, {"out": "x"}, **{name: "v"}).out == "x"
    assert getattr(call_with_reply(f"text -> {name}", {name: "x"}, text="t"), name) == "x"


def test_field_name_can_equal_its_type_name():
    class When(Signature):
        date: date = OutputField()

    assert call_with_reply(When, {"date": "2024-02-29"}).date == date(2024, 2, 29)


def test_defaults_apply_to_inputs_and_outputs_and_are_copied():
    class Tag(Signature):
        text: str = InputField()
        tone: str = InputField(default="dry")
        title: str = OutputField()
        tags: list[str] = OutputField(default=[])
        notes: list[str] = OutputField(default_factory=list)

    assert "tone: dry" in build_chat(Tag, text="t")[-1]["content"]
    first = call_with_reply(Tag, {"title": "a"}, text="t")
    first.tags.append("x")
    assert call_with_reply(Tag, {"title": "a"}, text="t").toDict() == {"title": "a", "tags": [], "notes": []}


def test_default_is_converted_to_declared_type():
    assert call_with_reply("-> n: int, due: date = '2024-01-02'", {"n": 1}).due == date(2024, 1, 2)


def test_prompt_uses_aliases_and_results_use_names():
    class Mail(Signature):
        sender: str = InputField(alias="from")
        body: str = InputField()
        kind: str = OutputField(alias="mail class")

    messages = build_chat(Mail, sender="Ann", body="Hi")
    assert messages[-1]["content"] == "from: Ann\nbody: Hi"
    assert '"mail class"' in messages[0]["content"] and "kind" not in messages[0]["content"]
    assert call_with_reply(Mail, {"mail class": "ham"}, sender="Ann", body="Hi").kind == "ham"
    assert build_chat(Mail, body="Hi", **{"from": "Ann"}) == messages
    with pytest.raises(InputError, match="both sender and its alias"):
        build_chat(Mail, sender="Ann", body="Hi", **{"from": "Bo"})


def test_untyped_input_accepts_string_or_passage_list():
    class Rag(Signature):
        context = InputField()
        answer = OutputField()

    for signature in (Rag, Signature("context -> answer"), Signature({"context": InputField(), "a": OutputField()})):
        assert build_chat(signature, context=["one", "two"])[-1]["content"] == "[1] one\n[2] two"
        assert build_chat(signature, context=[1])[-1]["content"] == "[1]"
        for rejecting_signature, value in [
            (signature, [object()]),
            (signature.with_updated_fields("context", str), ["one"]),
        ]:
            with pytest.raises(InputError, match="context"):
                build_chat(rejecting_signature, context=value)


def test_subclass_overrides_fields_and_inherits_instructions():
    class Child(QA):
        context: str = InputField()
        answer: float = OutputField()

    assert Child.signature == "question, context -> answer"
    assert (Child.instructions, get_field_types(Child)["answer"], get_field_types(QA)["answer"]) == (
        QA.instructions,
        float,
        int,
    )


def test_mixins_and_string_signatures_can_be_bases():
    class Sure(Signature):
        confidence: float = OutputField()

    class Sourced:
        source: str = OutputField()

    class All(Sourced, Sure, Signature("question -> answer", "Answer.")): ...

    assert (All.signature, All.instructions) == ("question -> answer, confidence, source", "Answer.")


def test_derivation_does_not_mutate_original():
    assert QA.with_instructions("Other.").instructions == "Other."
    assert QA.append("note", OutputField()).signature == "question -> answer, note"
    assert QA.prepend("plan", OutputField()).signature == "question -> plan, answer"
    assert QA.prepend("context", InputField(), type_=list[str]).signature == "context, question -> answer"
    assert QA.append("a", OutputField()).insert(1, "b", OutputField()).delete("answer").signature == "question -> b, a"
    assert (QA.signature, QA.instructions) == ("question -> answer", "Answer briefly.\n\nNever guess.")


def test_with_updated_fields_preserves_omitted_options():
    updated = QA.with_updated_fields("answer", type_=float, le=9)
    assert '"answer": number (0 to 9) // a count' in build_system_prompt(updated, question="q")
    assert "a total" in build_system_prompt(QA.with_updated_fields("answer", desc="a total"), question="q")


def test_default_instructions_track_field_changes():
    derived = Signature("text, hint -> title, tags").delete("tags").delete("hint")
    assert derived.instructions == "From the text, work out the title."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("list[dict[str, int]]", list[dict[str, int]]),
        ("Optional[int]", int | None),
        ("int | str | None", int | str | None),
        ("tuple[int, ...]", tuple[int, ...]),
        ("typing.List[set[str]]", list[set[str]]),
        ("Literal['a, b', 'c -> d', -1]", Literal["a, b", "c -> d", -1]),
        ("datetime.date", date),
        ("Decimal", Decimal),
        ("list[Line]", list[Line]),
    ],
)
def test_string_signature_parses_type_expressions(text, expected):
    assert get_field_types(Signature(f"a: {text}, b -> c: {text}")) == {"a": expected, "b": str, "c": expected}


def test_string_signature_resolves_local_custom_and_media_types():
    class Local(BaseModel):
        x: int

    found = Signature("a: Local, b: Thing, c: Image, n: int = 3 -> d", custom_types={"Thing": Line})
    assert get_field_types(found) == {"a": Local, "b": Line, "c": Image, "n": int, "d": str}
    assert found.fields["n"].default == 3
    assert Predict("a -> b: Local").signature.fields["b"].annotation is Local


@pytest.mark.parametrize(
    "text",
    [
        "a: touch() -> b",
        "a -> b: list[touch()]",
        "a -> b: Literal[touch()]",
        "a = touch() -> b",
        "a -> b: int; touch()",
    ],
)
def test_string_signature_is_never_evaluated(text):
    touched = []
    with pytest.raises(SignatureError):
        Signature(text, custom_types={"touch": lambda: touched.append(1)})
    assert not touched


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"ab,:[]|'=.( \n1", "->", "int", "list", "Literal", "None", "..."]), max_size=12))
def test_arbitrary_string_parses_or_raises_signature_error(pieces):
    try:
        assert Signature("x -> y: " + "".join(pieces)).output_fields
    except SignatureError as error:
        assert str(error)


class Opaque: ...


def declare_signature_class(**body):
    return type(Signature)("Bad", (Signature,), body)


@pytest.mark.parametrize(
    ("declare", "expected_message"),
    [
        (lambda: Signature("question"), "exactly one '->'"),
        (lambda: Signature("a -> b -> c"), "exactly one '->'"),
        (lambda: Signature("a ->"), "no outputs"),
        (lambda: Signature("a -> a"), "two fields named 'a'"),
        (lambda: Signature("my question -> b"), "'my question'"),
        (lambda: Signature("a -> b: Nope"), "'Nope' is unknown"),
        (lambda: Signature("a -> b: list[int"), "brackets"),
        (lambda: Signature("a -> b: dict[str]"), "not a type"),
        (lambda: Signature("a -> b: " + "list[" * 40 + "int" + "]" * 40), "32 levels"),
        (lambda: Signature("a -> b" + " " * 100_000), "100,000 characters"),
        (lambda: Signature("a -> b: Image"), "input-only type"),
        (lambda: Signature("a -> b", 3), "instructions must be a str"),
        (lambda: Signature({"a": str}), "must be InputField"),
        (lambda: Signature({"a": (Opaque, OutputField())}), "cannot be validated"),
        (lambda: Signature({"a": (str, OutputField(pattern="("))}), "pattern"),
        (lambda: Signature({"a": (str, OutputField(ge=1))}), "ge="),
        (lambda: Signature({"a": (int | None, OutputField(max_length=1))}), "max_length="),
        (lambda: Signature({"a": (int, OutputField(ge="one"))}), "invalid for its type"),
        (lambda: Signature({"a": (Annotated[int, Field(alias="b")], OutputField())}), "Pass alias="),
        (lambda: Signature({"a": (int, OutputField(ge=5, le=1))}), "No value"),
        (lambda: Signature({"a": (int, OutputField(default="many"))}), "default"),
        (lambda: Signature({"a": OutputField(alias="b"), "b": OutputField()}), "two fields named 'b'"),
        (lambda: declare_signature_class(__annotations__={"a": str}), "neither an input nor an output"),
        (lambda: declare_signature_class(a=InputField), "missing parentheses"),
        (lambda: declare_signature_class(a=(InputField(),)), "ends in a comma"),
        (lambda: declare_signature_class(_a=OutputField()), "'_a'"),
        (
            lambda: declare_signature_class(a=OutputField(), check=field_validator("b")(lambda cls, v: v)),
            "validates 'b'",
        ),
        (lambda: OutputField(descr="x"), "Did you mean desc="),
        (lambda: InputField(checks=["this"]), "Only outputs"),
        (lambda: OutputField(default=1, default_factory=int), "not both"),
        (lambda: QA.append("answer", OutputField()), "two fields"),
        (lambda: QA.with_updated_fields("nope", desc="x"), "no field 'nope'"),
        (lambda: QA.insert(5, "x", OutputField()), "no index 5"),
        (lambda: Predict(declare_signature_class(a=InputField())), "no outputs"),
    ],
)
def test_invalid_declaration_raises_immediately(declare, expected_message):
    with pytest.raises(SignatureError, match=expected_message):
        declare()


@pytest.mark.parametrize(
    ("inputs", "expected_message"),
    [({}, "question"), ({"question": "q", "x": 1}, "x"), ({"question": [1]}, "question")],
)
def test_input_error_names_invalid_input(inputs, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_chat(QA, **inputs)


@pytest.mark.parametrize(
    "signature", [QA, QA.append("n", OutputField(checks="len(this) < 3")), Signature("question -> b")]
)
def test_signature_supports_pickle_and_deepcopy(signature):
    assert pickle.loads(pickle.dumps(signature)).equals(signature)
    assert copy.deepcopy(signature).equals(signature)


def test_local_signature_unpickles_in_subprocess_with_checks():
    class Item(BaseModel):
        sku: str

    class Pick(Signature):
        """Pick one."""

        item: Item = OutputField(checks={"short": lambda item: len(item.sku) < 2})

        @field_validator("item")
        @classmethod
        def uppercase_sku(cls, item):
            return Item(sku=item.sku.upper())

    build_system_prompt(Pick)
    script = """
import pickle, sys, declaim
Pick = pickle.load(sys.stdin.buffer)
out = declaim.Predict(Pick, lm=declaim.DummyLM([{"item": {"sku": "ab"}}]))()
print(Pick.instructions, out.item.sku, out.metadata.has_failed_checks())
"""
    process = subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(Pick), capture_output=True)
    assert process.stdout.decode().strip() == "Pick one. AB True", process.stderr.decode()


def test_errors_identify_string_signature_by_fields():
    count = Predict("text -> words: int", lm=DummyLM(["many", "many"]))
    with pytest.raises(InputError, match=r'^Signature\("text -> words"\) cannot take'):
        count(txet="one")
    with pytest.raises(AdapterParseError, match=r'reply for Signature\("text -> words"\)'):
        count(text="one")
