"""Incremental field extraction from a streamed reply."""

import pytest
from support.replies import format_marker_reply, make_signature

from declaim.adapters.streaming_parser import StreamingFieldParser

OUTPUT_RECORD = make_signature({"note": str, "ids": list[int], "n": int}).compiled.outputs
EXPECTED_VALUES = {"note": 'Café "🍰" [1]\nok', "ids": [1, 2], "n": 30}
JSON_REPLY = '{"note": "Caf\\u00e9 \\"\\ud83c\\udf70\\" [1]\\nok", "other": {"n": "}"}, "ids": [1, 2], "n": 30 }'
MARKER_REPLY = format_marker_reply(note=EXPECTED_VALUES["note"], other="x", ids="[1, 2]", n=30)


@pytest.mark.parametrize("reply", [JSON_REPLY, MARKER_REPLY])
@pytest.mark.parametrize("template", ["%s", "Sure:\n```\n%s\n```", '<think>{"n": 1}\n[[ ## n ## ]]\n2</think>\n%s'])
def test_stream_chunks_are_attributed_to_their_fields(reply, template):
    stream = StreamingFieldParser(OUTPUT_RECORD)
    chunks = [chunk for character in template % reply for chunk in stream.feed(character)] + stream.close()
    texts = {name: "".join(text for field_name, text in chunks if field_name == name) for name, _ in chunks}
    assert texts == {"note": EXPECTED_VALUES["note"], "ids": "[1, 2]", "n": "30"}
    assert stream.get_partial_values() == EXPECTED_VALUES


@pytest.mark.parametrize("opening", ['{"note": "', "[[ ## note ## ]]\n"])
def test_stream_emits_text_without_delay(opening):
    stream = StreamingFieldParser(OUTPUT_RECORD)
    assert stream.feed(f"{opening}Hel") == [("note", "Hel")]
    assert stream.feed("lo [1") == [("note", "lo [1")]
    assert stream.get_partial_values() == {"note": "Hello [1"}


def test_partial_output_omits_incomplete_number():
    stream = StreamingFieldParser(OUTPUT_RECORD)
    stream.feed('{"ids": [1, 2, ')
    assert stream.get_partial_values() == {"ids": [1, 2]}
    stream.feed('3], "n": 3')
    assert stream.get_partial_values() == {"ids": [1, 2, 3]}
