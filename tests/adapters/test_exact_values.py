"""Values that JSON, float or UTF-8 cannot represent exactly."""

from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field
from support.replies import ADAPTERS, format_marker_reply, make_signature, parse_scripted_reply

from declaim import AdapterParseError, InputError, OutputField, Predict, SignatureError

for_each_format = pytest.mark.parametrize("reply_format", list(ADAPTERS))


class Bill(BaseModel):
    amounts: list[Decimal]
    tax: Decimal | None = Field(decimal_places=2)
    due: date = Field(ge=date(2030, 1, 1), description="the last day")
    code: str


@for_each_format
def test_demo_decimal_is_written_as_exact_number(reply_format):
    bill = Bill(amounts=["12345678901234567.890"], tax="1.50", due="2031-01-01", code="1.50")
    signature = make_signature({"bill": Bill, "total": Decimal})
    demo = {"question": "?", "bill": bill, "total": Decimal("0.10")}
    written = Predict(signature, demos=[demo], adapter=ADAPTERS[reply_format]).build_chat(question="?")[2]["content"]
    assert '[12345678901234567.890],"tax":1.50,"due":"2031-01-01","code":"1.50"' in written.replace(" ", "")
    out = parse_scripted_reply(signature, written, reply_format)
    assert (repr(out.bill), str(out.total)) == (repr(bill), "0.10")


@for_each_format
def test_date_and_decimal_constraints_appear_in_prompt_but_not_in_schema(reply_format):
    signature = make_signature({"bill": Bill, "paid": (date, OutputField(lt=date(2040, 1, 1), desc="when"))})
    prefix = ADAPTERS[reply_format].prefix(signature, "", [])
    for limit in ("at most 2 decimal places", "YYYY-MM-DD, >= 2030-01-01", "YYYY-MM-DD, < 2040-01-01"):
        assert limit in prefix.messages[0]["content"]
    assert "x-limits" not in str(prefix.schema)


@pytest.mark.parametrize("annotation", [float, float | None, Any])
def test_float_underflow_is_rejected(annotation):
    for reply, reply_format in [('{"p": 1e-999}', "json"), (format_marker_reply(p="-1E-999"), "markers")]:
        with pytest.raises(AdapterParseError, match="p: "):
            parse_scripted_reply({"p": annotation}, reply, reply_format)
    assert parse_scripted_reply({"p": annotation}, '{"p": 1e-300}', "json").p == 1e-300
    assert parse_scripted_reply({"p": annotation}, '{"p": 0e-999}', "json").p == 0


@pytest.mark.parametrize("reply", ['{"note": string | null}', '{"note": "{note}"}', 'Here: {"note":"<note>"}'])
def test_json_placeholder_is_rejected(reply):
    with pytest.raises(AdapterParseError, match="placeholder"):
        parse_scripted_reply({"note": str | None}, reply, "json")


@for_each_format
def test_lone_surrogate_is_rejected_before_request(reply_format):
    def build_messages(question="?", **options):
        return Predict("question -> answer", adapter=ADAPTERS[reply_format], **options).build_chat(question=question)

    with pytest.raises(InputError, match="surrogate") as caught:
        build_messages("cut \ud83d")
    assert [failure.field for failure in caught.value.failures] == ["question"]
    with pytest.raises(InputError, match="surrogate"):
        build_messages(demos=[{"question": "?", "answer": "cut \ud83d"}])
    with pytest.raises(SignatureError, match="surrogate"):
        build_messages(instruction="cut \ud83d")
