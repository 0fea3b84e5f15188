"""Helpers that parse a scripted reply through a complete predictor call."""

import declaim
from declaim import InputField, OutputField

ADAPTERS = {"json": declaim.JSONAdapter(), "markers": declaim.ChatAdapter()}


def make_signature(outputs):
    fields = {
        name: annotation if isinstance(annotation, tuple) else (annotation, OutputField())
        for name, annotation in outputs.items()
    }
    return declaim.Signature({"question": (str, InputField()), **fields})


def format_marker_reply(**sections):
    return "".join(f"[[ ## {key} ## ]]\n{text}\n\n" for key, text in sections.items()) + "[[ ## completed ## ]]"


def parse_scripted_reply(signature, reply, form="markers", question="What is it?"):
    """Return the prediction for a model that always returns `reply`."""
    signature = make_signature(signature) if isinstance(signature, dict) else signature
    with declaim.context(lm=declaim.DummyLM([reply, reply]), adapter=ADAPTERS[form]):
        return declaim.Predict(signature)(question=question)
