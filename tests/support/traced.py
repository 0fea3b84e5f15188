"""Small programs and models for the tests of traces, replay and the reply log."""

import asyncio
import itertools
import json

from declaim import LM, Capabilities, DummyLM, Module, Predict, Reply, Usage


class Pipeline(Module):
    def __init__(self):
        self.draft = Predict("question -> answer")
        self.polish = Predict("text -> answer")

    def forward(self, question):
        return self.polish(text=self.draft(question=question).answer)


class Pitch(Module):
    """Every row sends the same first request, after its delay, and a second that depends on the reply."""

    def __init__(self, delays):
        self.delays = delays
        self.invent = Predict("topic -> answer")
        self.sell = Predict("idea, buyer -> answer")

    async def aforward(self, buyer):
        await asyncio.sleep(self.delays[buyer])
        idea = (await self.invent.acall(topic="anything")).answer
        return idea, (await self.sell.acall(idea=idea, buyer=buyer)).answer


def make_counting_lm(prefix="reply", **options):
    """Return an LM whose answers are numbered, and therefore unique."""
    numbers = itertools.count(1)
    return DummyLM(lambda _: {"answer": f"{prefix} {next(numbers)}"}, **options)


def make_failing_lm():
    def reject_request(messages):
        raise AssertionError(f"a request was made: {messages}")

    return DummyLM(reject_request)


class _FunctionProvider:
    def __init__(self, chat):
        self.chat = chat

    def capabilities(self):
        return Capabilities(structured_output=True, tools=True, instant=True)


def make_function_lm(chat):
    """Return an LM with native tool calls that replies with `chat(request)`."""
    return LM("acme/scripted", provider=_FunctionProvider(chat), num_retries=0)


def using_tools(*calls):
    """Return an LM that makes the (name, arguments) `calls` in order, then answers with their results."""

    def chat(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        if len(results) == len(calls):
            return Reply(json.dumps({"answer": " ".join(results)}), Usage(10, 5))
        name, arguments = calls[len(results)]
        call = {"id": f"call_{len(results)}", "name": name, "arguments": json.dumps(arguments)}
        return Reply("", Usage(10, 5), "tool_calls", tool_calls=[call])

    return make_function_lm(chat)
