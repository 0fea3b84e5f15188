"""Scripted models for agents. The same script works with every tool call format:

    provider = configure_script("native", make_call("add", a=1, b=2), {"answer": 3})

An item is a `ScriptedCall`, a list of them (native only), a dict of outputs, raw text, or an error to raise.
"""

import json
from typing import NamedTuple

import declaim
from declaim import Capabilities, Reply, Usage

TASK = "question -> answer: int"
CALL_FORMATS = ["native", "typed", "markers"]
AGENT_FACTORIES = {
    "Predict": lambda tools, limit=8, signature=TASK, **options: declaim.Predict(
        signature, tools=tools, max_turns=limit, **options
    ),
    "ReAct": lambda tools, limit=8, signature=TASK, **options: declaim.ReAct(signature, tools, limit, **options),
    "RespAct": lambda tools, limit=8, signature=TASK, **options: declaim.RespAct(signature, tools, limit, **options),
}


class ScriptedCall(NamedTuple):
    name: str
    arguments: object


def make_call(name, /, **arguments):
    return ScriptedCall(name, arguments)


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


class ScriptedProvider:
    """A provider that returns scripted replies and records each request."""

    def __init__(self, call_format, items):
        self.call_format = call_format
        self.items = list(items)
        self.requests = []

    def capabilities(self):
        return Capabilities(
            self.call_format != "markers", self.call_format == "native", frozenset({"image"}), instant=True
        )

    def chat(self, request):
        self.requests.append(request)
        item = self.items.pop(0)
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Reply):
            return item
        if self.call_format == "native" and isinstance(item, ScriptedCall | list):
            calls = [
                {"id": f"id{len(self.requests)}_{index}", "name": name, "arguments": _encode_text(arguments)}
                for index, (name, arguments) in enumerate(item if isinstance(item, list) else [item])
            ]
            return Reply("Thinking.", Usage(10, 5), "tool_calls", tool_calls=calls)
        if isinstance(item, ScriptedCall):
            item = {"next_thought": "Thinking.", "next_tool_name": item.name, "next_tool_args": item.arguments}
        if self.call_format == "markers" and isinstance(item, dict):
            item = "".join(f"[[ ## {key} ## ]]\n{_encode_text(value)}\n\n" for key, value in item.items())
        return Reply(_encode_text(item), Usage(10, 5))


def _encode_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def configure_script(call_format, *items):
    """Configure an LM with this script, and return its provider."""
    script = ScriptedProvider(call_format, items)
    declaim.configure(lm=declaim.LM("scripted", provider=script))
    return script


def get_last_message(script):
    """Return the content of the last message sent to the model."""
    return script.requests[-1].messages[-1]["content"]


def get_tool_results(tools, *items, agent_name="Predict", call_format="native"):
    """Return the tool results of an episode that makes these calls and then answers."""
    configure_script(call_format, *items, {"answer": 0})
    return AGENT_FACTORIES[agent_name](tools, 20)(question="?").metadata.tool_results
