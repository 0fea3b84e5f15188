"""A hosted embedder on Ray workers."""

import pytest
from support.http_stub import HttpStub

import declaim

pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
pytestmark = pytest.mark.xdist_group("ray")

KEY = "sk-dummy-0123456789abcdef"


def test_workers_share_credentials_and_budget():
    with HttpStub({"data": [{"index": 0, "embedding": [1.0, 2.0]}]}) as stub:
        embedder = declaim.Embedder("openai/m", api_base=stub.url, api_key=KEY)
        embed_word = declaim.module(lambda word: embedder(word).tolist())
        with declaim.Budget(lm_calls=2):
            assert declaim.forward_all(embed_word, [{"word": "a"}, {"word": "b"}], ray=2) == [[1.0, 2.0]] * 2
            with pytest.raises(declaim.BudgetExceeded):
                embedder("word")
    assert [request.headers["authorization"] for request in stub.requests] == [f"Bearer {KEY}"] * 2
