"""Small program files for tests."""

from textwrap import dedent

HEADER = "format: declaim.program\nversion: 1\n"


def build_document(body):
    """Return the text of a program file. The body starts at line 3."""
    return HEADER + dedent(body).lstrip("\n")


def build_one_step_file(outputs="answer: str", step="", top="", inputs="question: str"):
    """Return a file whose inputs are at line 5, outputs at line 6 and further keys of its step at line 11."""
    return (
        f"{HEADER}signatures:\n  Ask:\n    inputs: {{{inputs}}}\n    outputs: {{{outputs}}}\n"
        f"steps:\n  ask:\n    module: Predict\n    signature: Ask\n    {step}\n{top}"
    )
