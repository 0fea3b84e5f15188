"""Model-written, model-labelled replies: each is parsed to its labelled value, or rejected.

A case has `expect` or `error`. Those marked `may_refuse` may be rejected, but must never parse to another value.
"""

import json
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python
from support.replies import ADAPTERS, make_signature
from support.reply_types import resolve_type

from declaim import AdapterParseError
from declaim.core.messages import Reply
from declaim.core.usage import Usage

FILES = sorted((Path(__file__).parents[1] / "fixtures" / "replies").glob("*.jsonl"))
CASES = [json.loads(line) for path in FILES for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_corpus_reply_matches_label(case):
    signature = make_signature({name: resolve_type(annotation) for name, annotation in case["outputs"].items()})
    reply = Reply(case["reply"], Usage(), finish_reason=case["finish_reason"])
    inputs = {"question": case.get("question", "What is it?")}
    try:
        parsed = ADAPTERS[case["format"]].parse(signature, reply, inputs)
    except AdapterParseError as error:
        assert error.raw == case["reply"]
        assert case.get("may_refuse") or case["error"]["field"] in (None, *error.fields)
    else:
        # Compared as text, because 1 == 1.0 == True in Python.
        values = json.dumps(to_jsonable_python(parsed.values), sort_keys=True)
        assert values == json.dumps(case.get("expect"), sort_keys=True)
        assert list(dict(parsed.fields)) == list(case["outputs"])


def get_parse_result(case, text):
    signature = make_signature({name: resolve_type(annotation) for name, annotation in case["outputs"].items()})
    try:
        parsed = ADAPTERS[case["format"]].parse(signature, Reply(text, Usage()), {"question": "What is it?"})
    except AdapterParseError as error:
        return error.fields
    field_metadata = [
        (field.raw, {"json_in_text", "other_format"} & {*field.flags}) for field in parsed.fields.values()
    ]
    return json.dumps(to_jsonable_python(parsed.values)), field_metadata, parsed.thinking


@pytest.mark.parametrize(
    "wrapper", ["```json\n%s\n```", "Here it is:\n%s\nThat's all.", "<think>Hm.</think>\n%s", "For example: %s"]
)
def test_wrapped_json_fast_path_matches_full_scan(wrapper, monkeypatch):
    cases = [case for case in CASES if case["reply"].startswith("{")]
    fast_path_results = [get_parse_result(case, wrapper % case["reply"]) for case in cases]
    monkeypatch.setattr("declaim.adapters.lenient_parser.LenientParser.find_single_object", lambda *_: None)
    for case, expected in zip(cases, fast_path_results, strict=True):
        assert get_parse_result(case, wrapper % case["reply"]) == expected, case["id"]
