"""Helpers that call a predictor with a scripted reply, or build its messages without a request."""

from declaim import DummyLM, Predict


def call_with_reply(signature, answer, /, adapter=None, **inputs):
    return Predict(signature, lm=DummyLM([answer]), adapter=adapter, max_repairs=0)(**inputs)


def build_chat(signature, /, adapter=None, demos=(), **inputs):
    return Predict(signature, adapter=adapter, demos=demos).build_chat(**inputs)


def build_system_prompt(signature, /, adapter=None, **inputs):
    return build_chat(signature, adapter, **inputs)[0]["content"]
