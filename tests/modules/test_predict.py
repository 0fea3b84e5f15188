import pickle
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import BaseModel

import declaim
from declaim import DummyLM, Example, InputField, OutputField, Predict, Prediction, Signature


class Triage(Signature):
    """Route a support message."""

    message: str = InputField()
    team: Literal["billing", "tech"] = OutputField()
    urgency: int = OutputField(ge=1, le=5)


VALID_REPLY = {"team": "billing", "urgency": 2}


def make_constant_lm(answer):
    return DummyLM(lambda messages: answer)


def get_sent_text(lm):
    return str(lm.history[-1]["messages"])


async def test_sync_and_async_calls_send_same_request():
    lm = make_constant_lm(VALID_REPLY)
    triage = Predict(Triage, lm=lm)
    first, second = triage(message="Charged twice"), await triage.acall(message="Charged twice")
    assert first == second == Prediction(VALID_REPLY)
    assert lm.history[0]["messages"] == lm.history[1]["messages"]
    assert first.metadata.span_id != second.metadata.span_id
    assert first.metadata.fields["urgency"].raw == "2"
    assert first.get_lm_usage()[lm.model]["total_tokens"] == first.metadata.usage.total_tokens > 0


@pytest.mark.parametrize(
    "inputs", [{}, {"message": "a", "mesage": "b"}, {"message": 3}, {"message": "a", "team": "tech"}]
)
def test_invalid_input_raises_before_any_request(inputs):
    lm = make_constant_lm(VALID_REPLY)
    with pytest.raises(declaim.InputError):
        Predict(Triage, lm=lm)(**inputs)
    assert lm.history == []


def test_positional_inputs_are_rejected_with_usage_hint():
    with pytest.raises(declaim.InputError, match=r"message=\.\.\."):
        Predict(Triage, lm=make_constant_lm(VALID_REPLY))("hello")


def test_missing_lm_error_shows_hosted_and_local_examples():
    with pytest.raises(declaim.LMNotConfiguredError, match=r"(?s)openai/.*local/"):
        Predict(Triage)(message="hi")


def test_invalid_reply_gets_one_repair_turn_that_names_field():
    lm = DummyLM([{"team": "billing", "urgency": 9}, VALID_REPLY])
    out = Predict(Triage, lm=lm)(message="hi")
    assert out.urgency == 2
    assert "urgency" in lm.history[1]["messages"][-1]["content"]
    assert len(out.metadata.repairs) == 1
    assert out.metadata.usage.requests == 2


@pytest.mark.parametrize("max_repairs", [0, 1, 2])
def test_exhausted_repairs_raise_with_raw_reply_and_usage(max_repairs):
    with pytest.raises(declaim.AdapterParseError) as caught:
        Predict(Triage, lm=make_constant_lm({"team": "legal", "urgency": 9}), max_repairs=max_repairs)(message="hi")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.fields == ["team", "urgency"]
    assert "legal" in error.raw
    assert error.usage.requests == max_repairs + 1


def test_demos_render_as_turns_and_are_validated_on_construction():
    triage = Predict(Triage, demos=[{"message": "No wifi", "team": "tech", "urgency": 3}], instruction="Be fair.")
    chat = triage.build_chat(message="hi")
    assert [turn["role"] for turn in chat] == ["system", "user", "assistant", "user"]
    assert "Be fair." in chat[0]["content"]
    assert Triage.instructions == "Route a support message."
    with pytest.raises(declaim.InputError, match="urgency"):
        Predict(Triage, demos=[{"message": "x", "team": "tech", "urgency": "soon"}])


class Tag(BaseModel):
    words: list[str]


@dataclass(slots=True)
class Note:
    text: str


def test_mutating_validate_assignment_model_invalidates_prompt():
    class ValidatedOnAssignment(BaseModel, validate_assignment=True):
        text: str

    note = ValidatedOnAssignment(text="one")
    ask = Predict(
        Signature("q -> a: ValidatedOnAssignment", custom_types={"ValidatedOnAssignment": ValidatedOnAssignment}),
        demos=[{"q": "x", "a": note}],
    )
    assert "one" in str(ask.build_chat(q="y"))
    note.text = "two"
    assert "two" in str(ask.build_chat(q="y"))


def test_every_kind_of_mutation_invalidates_prompt():
    lm = make_constant_lm({"tag": {"words": []}})
    tagger = Predict(Signature("note: Note -> tag: Tag", custom_types={"Tag": Tag, "Note": Note}), lm=lm)
    demo = Example(note=Note("one"), tag=Tag(words=["two"]))
    edits = {
        "two": lambda: tagger.demos.append(demo),
        "three": lambda: demo.tag.words.append("three"),
        "four": lambda: setattr(demo.tag, "words", ["four"]),
        "five": lambda: setattr(demo.note, "text", "five"),
        "six": lambda: demo.__setitem__("note", Note("six")),
        "seven": lambda: setattr(tagger, "demos", [{"note": Note("seven"), "tag": Tag(words=[])}]),
        "eight": lambda: tagger.demos[0].update(note=Note("eight")),
        "nine": lambda: setattr(tagger.signature, "instructions", "nine"),
        "eleven": lambda: setattr(tagger, "signature", tagger.signature.with_updated_fields("tag", desc="eleven")),
    }
    tagger(note=Note(""))
    for word, edit in edits.items():
        assert word not in get_sent_text(lm)
        edit()
        tagger(note=Note(""))
        assert word in get_sent_text(lm)


@pytest.mark.parametrize("adapter", [declaim.JSONAdapter(), declaim.ChatAdapter()])
def test_build_chat_and_call_and_parse_match_plain_call(adapter):
    lm = make_constant_lm(VALID_REPLY)
    declaim.configure(lm=lm, adapter=adapter)
    triage = Predict(Triage, demos=[{"message": "No wifi", "team": "tech", "urgency": 3}])
    chat = triage.build_chat(message="hi")
    assert lm.history == []
    out, longer = triage.call_and_parse(chat)
    assert out == triage(message="hi")
    assert lm.history[0]["messages"] == lm.history[1]["messages"] == chat
    assert longer == [*chat, {"role": "assistant", "content": out.metadata.raw}]

    longer[0]["content"] = "Another system turn."
    triage.call_and_parse([*longer, {"role": "user", "content": "Sure?"}])
    assert lm.history[-1]["messages"][:-1] == longer
    assert triage.build_chat(message="hi")[0]["content"] == lm.history[0]["messages"][0]["content"]


def test_n_completions_are_validated_and_support_majority():
    lm = DummyLM([{"count": "7"}, {"count": "many"}, {"count": 8}, {"count": 8}])
    out = Predict("text -> count: int", lm=lm, n=3)(text="x")
    assert sorted(out.completions.count) == [7, 8, 8]
    assert out.count == out.completions[0].count
    assert out.metadata.usage.requests == 2  # one for three choices, and one repair
    assert declaim.majority(out).count == 8


def test_call_options_override_instance_and_settings():
    configured, own, given = (make_constant_lm({"a": word}) for word in ("configured", "own", "given"))
    declaim.configure(lm=configured)
    assert Predict("q -> a")(q="x").a == "configured"
    predictor = Predict("q -> a", lm=own)
    assert predictor(q="x").a == "own"
    assert predictor(q="x", lm=given, demos=[{"q": "shown", "a": "b"}]).a == "given"
    assert "shown" in get_sent_text(given)
    assert Predict("lm, self -> a", lm=own)(lm="an input", self="another").a == "own"


def test_fields_shadow_prediction_methods():
    answer = {"items": ["a"], "values": 2, "metadata": "m", "completions": "c"}
    out = Predict("keys -> items: list[str], values: int, metadata, completions", lm=make_constant_lm(answer))(keys="k")
    assert (out.items, out.values, out.metadata, out.completions) == (["a"], 2, "m", "c")
    assert declaim.metadata_of(out).usage.requests == 1
    assert pickle.loads(pickle.dumps(out)).toDict() == answer


def test_examples_are_mappings_with_marked_inputs():
    row = Example({"a": 1}, b=Tag(words=["w"]), base=16)
    assert dict(row) == {"a": 1, "b": Tag(words=["w"]), "base": 16}
    assert row.toDict()["b"] == {"words": ["w"]}
    assert Example(base=row) == row
    assert len({row, row.copy(), row.copy(a=2)}) == 2
    assert list(row.with_inputs("a").without("base").labels()) == ["b"]
    with pytest.raises(declaim.InputError, match="with_inputs"):
        row.inputs()
    with pytest.raises(AttributeError, match="a, b, base"):
        _ = row.c


def test_prediction_converts_to_its_score():
    half = Prediction(score=0.5)
    assert (half + 1, 1 - half, half * 4, 1 / half, half < 0.6) == (1.5, 0.5, 2, 2, True)
    with pytest.raises(declaim.InputError, match="score"):
        float(Prediction(answer="x"))
