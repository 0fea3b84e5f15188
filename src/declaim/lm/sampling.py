"""Requests with `n` > 1 or a `rollout_id`."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from declaim.core.errors import LMInvalidRequestError
from declaim.core.messages import Reply, Request
from declaim.core.usage import Usage
from declaim.lm.options import merge_options
from declaim.lm.retry import send_with_retries
from declaim.runtime.calls import current_call

if TYPE_CHECKING:
    from declaim.lm.lm import LM


async def sample_completions(lm: LM, request: Request, deadline: float) -> Reply:
    """Get `n` completions: in one request if the provider supports `n`, and in one request for each missing choice."""
    options = {**request.options}
    rollout_id = options.pop("rollout_id", None)
    send_request = send_with_retries if rollout_id is None else _send_resampled_request
    requested_count = options.pop("n", 1)
    first_options = {**options}
    if requested_count > 1 and "n" in lm.capabilities.options:
        first_options["n"] = requested_count
    first_reply = await send_request(lm, replace(request, options=first_options), deadline)
    other_choices = [*first_reply.others]
    usage = first_reply.usage
    try:
        while len(other_choices) + 1 < requested_count:
            sample_options = merge_options(options, {"rollout_id": len(other_choices)}, (), lm.capabilities)
            del sample_options["rollout_id"]
            sample_request = Request(request.prefix, request.messages, sample_options)
            reply = await _send_resampled_request(lm, sample_request, deadline)
            other_choices.append(replace(reply, usage=Usage()))
            usage += reply.usage
    except BaseException:
        if call := current_call.get():  # the completed requests are billed despite the error
            call.add_usage(lm.model, usage)
        raise
    return replace(first_reply, usage=usage, others=other_choices or ())


async def _send_resampled_request(lm: LM, request: Request, deadline: float) -> Reply:
    """Send `request`, and resend it without a library-set seed or temperature that the server rejects."""
    sampling_options = {"seed", "temperature"} if request.options.get("temperature") == 1 else {"seed"}
    library_options = sampling_options.intersection(request.options).difference(lm.kwargs)
    omitted_options = library_options & lm.binding.rejected_options
    while True:
        options = {name: value for name, value in request.options.items() if name not in omitted_options}
        try:
            reply = await send_with_retries(lm, replace(request, options=options), deadline)
        except LMInvalidRequestError as error:
            candidates = library_options - omitted_options
            rejected_options = {name for name in candidates if re.search(rf"\b{name}\b", str(error))}
            if not rejected_options:
                raise
            omitted_options |= rejected_options
        else:
            lm.binding.rejected_options |= omitted_options  # the success confirms that they caused the error
            return reply
