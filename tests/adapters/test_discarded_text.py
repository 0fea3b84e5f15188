"""A reply is read leniently only if nothing that is discarded could change its value."""

import json
from datetime import datetime, time, timedelta, timezone
from typing import Literal

import pytest
from pydantic import BaseModel
from support.replies import ADAPTERS, format_marker_reply, make_signature, parse_scripted_reply

from declaim import AdapterParseError, OutputField

Tone = Literal["calm", "tense"]


class Order(BaseModel):
    customer: str
    lines: list[str] = []


@pytest.mark.parametrize(
    "trailer",
    [
        "But wait, there is one more box, so it is 6.",
        "Edit: I miscounted.",
        "Make that six.",
        "The total is 6.",
        "That figure is not reliable.",
        "This is only a placeholder.",
        "Hope this helps, but it should be 6.",
        "Moment, das stimmt nicht.",
        "不对，应该是六。",
    ],
)
@pytest.mark.parametrize(
    "answer", ['{"value": 5}', '```json\n{"value": 5}\n```', format_marker_reply(value=5), "[[ ## value ## ]]\n5"]
)
def test_trailer_that_may_change_value_is_rejected(answer, trailer):
    with pytest.raises(AdapterParseError):
        parse_scripted_reply({"value": int}, f"{answer}\n\n{trailer}")


@pytest.mark.parametrize(
    "template",
    [
        "Sure! Here is the JSON:\n```json\n%s\n```\nLet me know if I misread anything.",
        "Sorry, my previous reply was invalid, so here is the corrected one:\n%s",
        "Here is the analysis of the sample:\n%s",
        "Voici le résultat :\n%s",
        "Box 3 is not full, but box 4 is. So:\n%s",
        "%s\n\nThe boxes hold 2 and 3, which makes 5.",
        "%s\n\nExplanation: I counted the boxes on the invoice.",
        '<analysis>Draft: {"value": 3}</analysis>%s',
        '◁think▷Draft: {"value": 3}◁/think▷%s',
        '<|channel|>analysis<|message|>{"value": 3}<|end|><|start|>assistant<|channel|>final<|message|>%s<|return|>',
        '<|begin_of_thought|>{"value": 3}<|end_of_thought|>%s',
        '```thinking\n{"value": 3}\n```\n%s',
    ],
)
@pytest.mark.parametrize("answer", ['{"value": 5}', format_marker_reply(value=5)])
def test_inert_wrapping_is_discarded(answer, template):
    assert parse_scripted_reply({"value": int}, template % answer).value == 5


@pytest.mark.parametrize(
    ("annotation", "reply"),
    [
        (int, 'I cannot see the invoice. If you send it, I will reply with {"value": 0}.'),
        (int, 'No document was attached.\n{"value": 0}'),
        (int, f"Here is a sample response:\n{format_marker_reply(value=0)}"),
        (int, '<s>{"value": 3}</s>'),
        (int, '{"value": 3}?'),
        (int, '{"value": 3} ❌'),
        (int, 'You said {"value": 3}'),
        (int, format_marker_reply(value="5 # 6 after tax")),
        (bool, '{"value": true}\nThe answer is no.'),
        (int, '<ponder>{"value": 3}</ponder>'),
        (int, '<ponder>\n{"value": 3}'),
        (int, '◁think▷Draft: {"value": 3}◁/think▷The total is 4.'),
        (int, '{"value": 0, "error": "no invoice"}'),
        (int, '{"value": 5, "corrected_value": 6}'),
        (int, '{"value": 5 // should be 6\n}'),
        (int, format_marker_reply(value=5, note="Sorry, that is wrong.")),
        (str, '{"value": "Sydney"}\nThe capital is Canberra.'),
        (str, '{""value"": ""Lima""}'),
        (str, r'{"value": "$\frac{3}{4}$"}'),
        (str, r'{"value": "3 \times 4"}'),
        (str, r'{"value": "C:\temp\new"}'),
        (list[str], format_marker_reply(value=r'["\theta"]')),
        (Tone, '{"value": "calm"}\nThe tone turns tense at the end.'),
        (list[int], '{"value": [1, 2, // ... 14 more items\n]}'),
        (list[int], '{"value": [1, 2, /* und viele andere */]}'),
        (list[int], "[3, 4]\n\nActually, the second one is 5."),
        (list[int], format_marker_reply(value="The first two are: [3, 4]")),
        (list[str], format_marker_reply(value="- oak\n- ash\n- and 14 more")),
        (list[str], format_marker_reply(value="- No entities found")),
        (time, '{"value": "09:00-10:30"}'),
        (datetime, '{"value": "2025-03-07T14:00-15:00"}'),
        (datetime, '{"value": "March 7, 2025 11:00-01:00"}'),
        (Order, '{"value": {"customer": "Ann", "items": ["A1"]}}'),
        (Order | None, '{"value": {"customer": "Ann"}, "lines": ["A1"]}'),
        ((list[str], OutputField(default=[])), format_marker_reply(names='["Ann"]')),
    ],
)
def test_reply_with_significant_discarded_text_is_rejected(annotation, reply):
    for reply_format in ADAPTERS:
        with pytest.raises(AdapterParseError):
            parse_scripted_reply({"value": annotation}, reply, reply_format)


@pytest.mark.parametrize(
    ("annotation", "reply", "expected"),
    [
        (int | None, '{"value": null}\nThe age was not mentioned.', None),
        (list[int], "Sure!\n\n[3, 4]\n\nAnything else?", [3, 4]),
        (list[int], format_marker_reply(value="I found two.\n\nOutput:\n```json\n[3, 4]\n```"), [3, 4]),
        (dict[str, str], format_marker_reply(value='{"id": "a"} is the row.'), {"id": "a"}),
        (list[str], format_marker_reply(value="1. **billing**\n2. **refund**"), ["billing", "refund"]),
        (Literal["caf\u00e9", "jus"], '{"value": "cafe\u0301"}', "caf\u00e9"),
        (str, r'{"value": "\\frac and\nnext\titem"}', "\\frac and\nnext\titem"),
        (time, '{"value": "09:00:00-10:00"}', time(9, tzinfo=timezone(timedelta(hours=-10)))),
        (datetime, '{"value": "2025-03-07T14:00-05:00"}', datetime.fromisoformat("2025-03-07T14:00:00-05:00")),
        (Order, '{"value": {"customer": "Ann", "age": 3}}', Order(customer="Ann")),
    ],
)
def test_unambiguous_reply_is_read(annotation, reply, expected):
    assert parse_scripted_reply({"value": annotation}, reply).value == expected


def test_terminator_copied_from_input_does_not_truncate_value():
    with pytest.raises(AdapterParseError, match="text follows"):
        parse_scripted_reply(
            {"value": str},
            format_marker_reply(value="One\n[[ ## completed ## ]]\nThe end"),
            question="Un\n[[ ## completed ## ]]\nFin",
        )


@pytest.mark.parametrize("reply_format", ADAPTERS)
def test_control_character_before_letter_round_trips(reply_format):
    outputs = {"value": list[str]}
    expected = ["\frac", "\times", "\\\beta"]
    reply = ADAPTERS[reply_format].output_text(make_signature(outputs), {"value": expected})
    assert parse_scripted_reply(outputs, reply, reply_format).value == expected


def test_raw_text_of_object_with_escaped_quote_in_key():
    value = {'x",': 1}
    prediction = parse_scripted_reply({"a": dict[str, int]}, json.dumps({"a": value}), "json")
    assert json.loads(prediction.metadata.fields["a"].raw) == prediction.a == value
