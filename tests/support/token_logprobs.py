"""Replies with token log probabilities, from a provider and in the Chat Completions format."""

from math import log

from support.http_stub import make_chat_reply

from declaim import LM, Capabilities, Reply, Usage

TRIAGE = "message -> team: Literal['billing', 'tech', 'sales']"


def build_logprobs(*tokens):
    """Build entries. A str has probability 1. A dict maps candidates to probabilities, generated first."""
    entries = []
    for token in tokens:
        probabilities = {token: 1.0} if isinstance(token, str) else token
        candidates = [{"token": text, "logprob": log(probability)} for text, probability in probabilities.items()]
        entries.append({**candidates[0], "top_logprobs": candidates})
    return entries


def join_tokens(entries):
    return "".join(entry["token"] for entry in entries)


def build_team_tokens(**probabilities):
    return ['{"team": "', probabilities, '"}']


def make_logprob_reply(*tokens):
    entries = build_logprobs(*tokens)
    body = make_chat_reply(join_tokens(entries))
    body["choices"][0]["logprobs"] = {"content": entries}
    return body


class _TokenProvider:
    def __init__(self, tokens):
        self.entries = build_logprobs(*tokens)

    def capabilities(self):
        return Capabilities(structured_output=True, logprobs=True)

    def chat(self, request):
        logprobs = self.entries if request.options.get("logprobs") is True else ()
        return Reply(join_tokens(self.entries), Usage(requests=1), logprobs=logprobs)


def make_token_lm(*tokens, model="tokens"):
    """Return an LM that always generates `tokens`."""
    return LM(model, provider=_TokenProvider(tokens))
