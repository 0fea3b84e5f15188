"""Confidence in the responses of a served module."""

import jsonschema
import pytest
from support.served import run_server
from support.token_logprobs import TRIAGE, make_token_lm

from declaim import Cascade, ChainOfThought, DummyLM, Predict, create_app


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [
        (
            0.5,
            {
                "team": "tech",
                "_confidence": {
                    "team": {"confidence": 0.5, "probabilities": [["billing", 0], ["tech", 0.5], ["sales", 0.5]]}
                },
            },
        ),
        (0.6, {"team": "billing"}),
    ],
)
def test_a_served_cascade_returns_the_common_outputs_with_their_confidence(threshold, expected):
    small_lm = make_token_lm('{"reasoning": "Hm.", "team": "', {"tech": 0.5, "sales": 0.5}, '"}')
    large = Predict(TRIAGE, lm=DummyLM({"": {"team": "billing"}}))
    with run_server(
        create_app(Cascade(ChainOfThought(TRIAGE, lm=small_lm), large, min_confidence=threshold))
    ) as client:
        assert client("/run", {"message": "Hi"}).json == expected
        assert client("/stream", {"message": "Hi"}).events[-1] == ("result", expected)
        jsonschema.validate(expected, client("/openapi.json").json["components"]["schemas"]["Outputs"])
