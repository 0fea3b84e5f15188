import pytest
from pydantic import BaseModel, field_validator, model_validator
from support.prompts import build_chat, call_with_reply

from declaim import (
    AdapterParseError,
    AssertFailedError,
    ChainOfThought,
    Check,
    DummyLM,
    InputError,
    InputField,
    OutputField,
    Predict,
    Signature,
    SignatureError,
)


def make_signature_with_rules(annotation=str, **rules):
    return Signature({"value": (annotation, OutputField(**rules))})


def get_check_results(prediction):
    return [(check.label, check.expression, check.passed) for check in prediction.metadata.fields["value"].checks]


def test_failed_check_is_recorded_and_value_is_returned():
    out = call_with_reply(
        make_signature_with_rules(checks={"short": "len(this) < 3", "lower": lambda text: text.islower()}),
        {"value": "long"},
    )
    assert (out.value, out.metadata.has_failed_checks()) == ("long", True)
    assert get_check_results(out) == [("short", "len(this) < 3", False), ("lower", "text.islower()", True)]


@pytest.mark.parametrize(
    ("checks", "label"),
    [("len(this) > 1", "len(this) > 1"), (str.islower, "islower"), ([Check("long", "len(this) > 1")], "long")],
)
def test_checks_option_accepts_every_rule_form(checks, label):
    out = call_with_reply(make_signature_with_rules(checks=checks), {"value": "ab"})
    assert (get_check_results(out)[0][0], out.metadata.has_failed_checks()) == (label, False)


def test_failed_assert_triggers_repair_then_raises():
    lm = DummyLM([{"value": 3}, {"value": 4}, {"value": 5}, {"value": 7}])
    predict = Predict(make_signature_with_rules(int, asserts={"even": "this % 2 == 0"}), lm=lm)
    assert predict().value == 4
    assert "'even': this % 2 == 0" in lm.history[1]["messages"][-1]["content"]
    with pytest.raises(AssertFailedError, match="even") as caught:
        predict()
    assert (caught.value.fields, caught.value.retryable, caught.value.usage.requests) == (["value"], True, 2)


def test_rule_exception_counts_as_failure():
    with pytest.raises(AssertFailedError, match="IndexError"):
        call_with_reply(make_signature_with_rules(list[int], asserts="this[0] > 0"), {"value": []})


class Line(BaseModel):
    qty: int


@pytest.mark.parametrize(
    ("rule", "annotation", "passing", "failing"),
    [
        ("0 <= this <= 1", float, 0.5, 1.5),
        ("this is None or this.startswith('a')", str | None, None, "b"),
        ("all(line.qty > 0 for line in this)", list[Line], [{"qty": 1}], [{"qty": 0}]),
        ("this == sorted(this) and len(set(this)) == len(this)", list[int], [1, 2], [1, 1]),
        ("this['a'] in (1, 2) if this else False", dict[str, int], {"a": 1}, {}),
        ("not this[-1:].isupper()", str, "Ab", "aB"),
    ],
)
def test_check_expression_evaluates_value(rule, annotation, passing, failing):
    signature = make_signature_with_rules(annotation, checks=rule)
    assert [get_check_results(call_with_reply(signature, {"value": value}))[0][2] for value in (passing, failing)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "rule", ["len(that) > 1", "this >", "True", "this.__class__", "open(this)", "this ** 2", "this.pop()", 3, lambda: 1]
)
def test_invalid_rule_raises_at_declaration(rule):
    with pytest.raises(SignatureError, match="rule"):
        OutputField(checks=rule)


class Quote(Signature):
    text: str = InputField()
    quote: str = OutputField()

    @field_validator("text")
    @classmethod
    def _reject_blank(cls, text):
        if not text.strip():
            raise ValueError("it is blank")
        return text

    @field_validator("quote")
    @classmethod
    def _strip_quotes(cls, quote):
        return quote.strip("«»")

    @model_validator(mode="after")
    def _require_quote_in_text(self):
        if self.quote not in self.text:
            raise ValueError("the quote is not in the text")
        return self


def test_field_validators_run_on_inputs_and_outputs():
    assert call_with_reply(Quote, {"quote": "«b»"}, text="abc").quote == "b"
    with pytest.raises(InputError, match="it is blank"):
        build_chat(Quote, text=" ")


class Inherited(Quote): ...


@pytest.mark.parametrize("signature", [Quote, Inherited, Quote.with_instructions("x"), ChainOfThought(Quote).signature])
def test_model_validator_receives_inputs_in_derived_signatures(signature):
    with pytest.raises(AdapterParseError, match="not in the text"):
        call_with_reply(signature, {"reasoning": "r", "quote": "z"}, text="abc")
