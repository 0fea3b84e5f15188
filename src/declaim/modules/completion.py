"""Send a predictor's request, parse the reply and repair it, for one completion or several."""

from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from declaim.adapters.adapter import Adapter, get_default_adapter
from declaim.adapters.parser import ParsedReply
from declaim.core.errors import AdapterParseError, ContextWindowExceededError
from declaim.core.example import Prediction, make_prediction, metadata_of
from declaim.core.messages import Message, Prefix, Reply, Request
from declaim.core.metadata import Metadata, Repair
from declaim.core.usage import Usage
from declaim.runtime.callbacks import CallbackStep
from declaim.runtime.calls import get_current_call, suppress_streaming
from declaim.runtime.concurrency import for_each
from declaim.runtime.settings import get_setting, use_resampling
from declaim.signatures.signature import Signature, make_signature_from_fields

if TYPE_CHECKING:
    from declaim.lm.lm import LM

EXTRACTION_INSTRUCTION = "The user gives an answer in free text. Report the values that it states, unchanged."


def rejected_reply_to_message(reply: Reply) -> Message:
    """Convert a rejected reply to a message. Providers reject empty content and unanswered tool calls."""
    if reply.text.strip() and not reply.tool_calls:
        return reply.message
    return {"role": "assistant", "content": reply.text.strip() or "(no answer)"}


@dataclass(slots=True)
class CompletionRequest:
    """The request for one prediction. `messages` follow the prefix, and grow with each repair turn."""

    lm: LM
    adapter: Adapter
    signature: type[Signature]
    prefix: Prefix
    messages: list[Message]
    inputs: Mapping[str, object]
    options: Mapping[str, Any]
    max_repairs: int

    async def send_and_parse(self, reply: Reply | None = None) -> tuple[Prediction, Reply]:
        """Return the prediction and the accepted reply, after at most `max_repairs` repair turns.

        Args:
            reply: A reply to parse instead of sending the first request.
        """
        call = get_current_call()
        repairs: tuple[Repair, ...] = ()
        if reply is None:
            reply = await self.lm.send(Request(self.prefix, self.messages, self.options))
        while True:
            try:
                if self.adapter.extraction_model is not None:
                    parsed = await self._extract_outputs(self.adapter.extraction_model, reply)
                elif call.observers and get_setting("callbacks"):
                    parsed = self._parse_with_callbacks(reply)
                else:
                    parsed = self.adapter.parse(self.signature, reply, self.inputs)
                break
            except AdapterParseError as error:
                error.usage = sum(call.usage.values(), Usage())
                if len(repairs) >= self.max_repairs:
                    if repairs and repairs[0].reason != str(error):
                        error.add_note(f"Before the repair turn: {repairs[0].reason}")
                    raise
                repairs = (*repairs, Repair(reply.text, str(error)))
                reply = await self._request_repair(reply, error)
        self.lm.keep(reply)
        metadata = Metadata(
            reply.text,
            parsed.fields,
            call.usage,
            reply.thinking or parsed.thinking,
            reply.model,
            reply.constrained,
            reply.cached,
            repairs,
            call.id,
        )
        return make_prediction(parsed.values, metadata), reply

    def _parse_with_callbacks(self, reply: Reply) -> ParsedReply:
        inputs = {"signature": self.signature, "completion": reply.text}
        with CallbackStep("adapter_parse", self.adapter, inputs) as step:
            parsed = self.adapter.parse(self.signature, reply, self.inputs)
            step.output = dict(parsed.values)
        return parsed

    async def _extract_outputs(self, lm: LM, reply: Reply) -> ParsedReply:
        """Request the outputs that the free text of `reply` states from `lm`."""
        if reply.finish_reason == "length" or not reply.text.strip():
            return self._parse_with_callbacks(reply)  # raises the error for a truncated or empty reply
        adapter = get_default_adapter(lm.capabilities)
        outputs_only = make_signature_from_fields(self.signature.__name__, [], self.signature.output_fields.values())
        prefix = adapter.prefix(outputs_only, EXTRACTION_INSTRUCTION, [])
        messages: list[Message] = [{"role": "user", "content": reply.text}]
        request = CompletionRequest(lm, adapter, self.signature, prefix, messages, self.inputs, {}, self.max_repairs)
        prediction, _ = await request.send_and_parse()
        return ParsedReply(vars(prediction), metadata_of(prediction).fields)

    async def _request_repair(self, reply: Reply, error: AdapterParseError) -> Reply:
        self.messages = [
            *self.messages,
            rejected_reply_to_message(reply),
            self.adapter.repair_turn(self.signature, error),
        ]
        try:
            return await self.lm.send(Request(self.prefix, self.messages, self.options))
        except ContextWindowExceededError:
            raise error from None  # the invalid reply is the root cause: it filled the context window


def complete_request(request: CompletionRequest) -> Coroutine[object, None, tuple[Prediction, Reply]]:
    """Return a coroutine that gives the prediction for `request`, with `n` completions, and its reply."""
    count = request.options.get("n") or request.lm.kwargs.get("n") or 1
    if count > 1:
        return _complete_many(request, count)
    return request.send_and_parse()


async def _complete_many(request: CompletionRequest, count: int) -> tuple[Prediction, Reply]:
    """Get `count` completions: in one request if the provider supports `n`, and the remainder by resampling.

    Unlike the LM's own sampling, this resamples concurrently, and repairs each completion with its own seed.
    """
    results: dict[int, tuple[Prediction, Reply]] = {}
    choices: list[Reply] = []

    async def complete_choice(index: int) -> None:
        choice_request = request if index == 0 else replace(template)
        choice = choices[index] if index < len(choices) else None
        with use_resampling(index):
            results[index] = await choice_request.send_and_parse(choice)

    # Concurrent completions would interleave their streamed text.
    with suppress_streaming():
        if "n" in request.lm.capabilities.options:
            reply = await request.lm.send(Request(request.prefix, request.messages, {**request.options, "n": count}))
            choices = [
                replace(choice, others=(), model=reply.model, cached=reply.cached) for choice in (reply, *reply.others)
            ]
        request.options = {**request.options, "n": None}
        template = replace(request)
        await for_each(complete_choice, range(count), limit=count)
    predictions = [results[index][0] for index in range(count)]
    if choices and not any(metadata_of(prediction).repairs for prediction in predictions):
        request.lm.keep(reply)
    first_prediction, first_reply = results[0]
    return make_prediction(dict(vars(first_prediction)), metadata_of(first_prediction), predictions), first_reply
