"""Signatures as DSPy programs write and inspect them."""

import pytest

from declaim import InputField, OutputField, Signature


def test_deprecated_options_warn_at_call_site_and_have_no_effect():
    with pytest.warns(UserWarning, match="has no effect") as caught:
        old = Signature({"context": InputField(format=list), "answer": OutputField(prefix="Answer:", parser=str)})
    assert [warning.filename for warning in caught] == [__file__] * 3
    assert old.equals(Signature({"context": InputField(), "answer": OutputField()}))


def test_field_exposes_pydantic_field_attributes():
    signature = Signature({"hint": InputField(default=""), "best_answer": (int, OutputField(desc="a count"))})
    hint, answer = signature.model_fields.values()
    assert (hint.description, hint.is_required()) == (None, False)
    assert (answer.description, answer.is_required(), answer.annotation) == ("a count", True, int)
    assert answer.json_schema_extra == {"desc": "a count", "prefix": "Best Answer:", "__dspy_field_type": "output"}
    with pytest.raises(TypeError):
        answer.json_schema_extra["desc"] = "would be lost"
