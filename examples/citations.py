"""Answer from a handbook, with a quote that is checked against the passage that it cites.

The handbook is model-written. Run: python examples/citations.py [MODEL]
"""

import re
import sys

from pydantic import model_validator

import declaim
from declaim import InputField, OutputField, Signature

HANDBOOK = {
    "returns": "Unused items can be returned within 30 days. Return postage is free.",
    "refunds": "A refund reaches your card in 5 working days. Gift cards are never refunded.",
    "delivery": "Standard delivery takes 3 days and costs $4. Delivery is free on orders over $50.",
    "warranty": "Every kettle has a warranty of 2 years. The warranty does not cover limescale.",
    "hours": "The help desk opens at 8 in the morning. It is closed on Sundays.",
}
QUESTIONS = ["How long is the warranty on a kettle?", "When will a refund reach my card?", "Do you sell bicycles?"]


def search_handbook(question, k=2):
    """Replace this with your search index. It returns the passages that share the most words with the question."""
    words = set(re.findall(r"\w{4,}", question.lower()))
    best = sorted(HANDBOOK, key=lambda name: -sum(word in HANDBOOK[name].lower() for word in words))
    return {name: HANDBOOK[name] for name in best[:k]}


class Answer(Signature):
    """Copy the sentence that answers the question, name its passage, and answer briefly."""

    passages: dict[str, str] = InputField()
    question: str = InputField()
    quote: str = OutputField(min_length=10)
    source: str = OutputField()
    answer: str = OutputField()

    @model_validator(mode="after")
    def is_cited(self):
        # The model is shown the error and tries once more. A made-up citation never reaches the caller.
        if self.source not in self.passages:
            raise ValueError(f"source must be one of {list(self.passages)}")
        if self.quote not in self.passages[self.source]:
            raise ValueError(f"quote must be copied exactly from {self.source!r}")
        return self


DEMO = declaim.Example(
    passages={"gifts": "Wrapping costs $2. Cards are free.", "stock": "Lamps are sold out. More come in May."},
    question="When will more lamps come?",
    quote="More come in May.",
    source="stock",
    answer="In May.",
)


class Handbook(declaim.Module):
    def __init__(self):
        self.respond = declaim.Predict(Answer, demos=[DEMO])

    def forward(self, question: str):
        return self.respond(passages=search_handbook(question), question=question)


def main(model="local/HuggingFaceTB/SmolLM2-360M-Instruct"):
    declaim.configure(lm=declaim.LM(model))
    handbook = Handbook()
    for question in QUESTIONS:
        print(question)
        try:
            out = handbook(question)
            print(f'  {out.answer} [{out.source}: "{out.quote}"]')
        except declaim.AdapterParseError as error:
            print(f"  No answer with a valid citation. {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
