"""Token log probabilities: requests that can do without them, and the decoding of OpenAI's format."""

import codecs
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from declaim.core.errors import LMError
from declaim.core.messages import JsonObject, Reply, Request, TokenAlternative, TokenLogprob

if TYPE_CHECKING:
    from declaim.lm.lm import LM

AUTO_LOGPROBS = "auto"  # the value of the `logprobs` option that requests them only from a model that has them
DEFAULT_TOP_LOGPROBS = 20  # the maximum of OpenAI, Ollama and vLLM
MIN_LOGPROB = -9999.0  # also the value that OpenAI reports for a very unlikely token


async def send_with_auto_logprobs(
    send_request: Callable[[LM, Request, float], Awaitable[Reply]], lm: LM, request: Request, deadline: float
) -> Reply:
    """Send `request` with logprobs if the model may have them, and without them otherwise or after a rejection.

    Args:
        send_request: Sends the request after its options are resolved.
        lm: The LM that the request is for.
        request: A request with `logprobs="auto"`.
        deadline: The monotonic time at which `LM.timeout` expires, or infinity.
    """
    options = {**request.options}
    del options["logprobs"]
    top_count = options.pop("top_logprobs", DEFAULT_TOP_LOGPROBS)
    plain_request = replace(request, options=options)
    # OpenAI's reasoning models have logprobs while reasoning is off.
    may_have_logprobs = lm.capabilities.logprobs or options.get("reasoning_effort") == "none"
    if not may_have_logprobs or "logprobs" in lm.binding.rejected_options:
        return await send_request(lm, plain_request, deadline)
    logprob_options = {**options, "logprobs": True, "top_logprobs": top_count}
    try:
        return await send_request(lm, replace(request, options=logprob_options), deadline)
    except LMError as error:
        if "logprob" not in str(error).lower():
            raise
    reply = await send_request(lm, plain_request, deadline)
    lm.binding.rejected_options.add("logprobs")  # the success confirms that they caused the error
    return reply


def decode_logprobs(entries: Iterable[JsonObject]) -> list[TokenLogprob]:
    """Convert a provider's entries. A character that spans several tokens is assigned to the last of them.

    Args:
        entries: One entry per generated token, with `token` and `logprob`, and optionally `bytes` and `top_logprobs`.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    tokens: list[TokenLogprob] = []
    for entry in entries:
        text = decoder.decode(bytes(entry["bytes"])) if entry.get("bytes") else entry["token"]
        alternatives: list[TokenAlternative] = [
            {"token": item["token"], "logprob": _decode_logprob(item["logprob"])}
            for item in entry.get("top_logprobs") or ()
        ]
        tokens.append({"token": text, "logprob": _decode_logprob(entry["logprob"]), "top_logprobs": alternatives})
    return tokens


def _decode_logprob(value: float | None) -> float:
    """Return a finite log probability. JSON has no negative infinity, so servers send null for probability 0."""
    if value is None:
        return MIN_LOGPROB
    return max(float(value), MIN_LOGPROB)
