"""Several typed steps with enums, models and optional values, run as a batch."""

from enum import Enum

import dspy
from pydantic import BaseModel
from shared_setup import configure_lm, write_result

configure_lm(dspy)


class Category(Enum):
    INVOICE = "invoice"
    OTHER = "other"


class Party(BaseModel):
    name: str
    share: float


class Classify(dspy.Signature):
    body = dspy.InputField()
    category: Category = dspy.OutputField()


class Extract(dspy.Signature):
    body = dspy.InputField()
    category: Category = dspy.InputField()
    parties: list[Party] = dspy.OutputField()
    amount: float | None = dspy.OutputField()


class Inbox(dspy.Module):
    def __init__(self):
        super().__init__()
        self.classify = dspy.ChainOfThought(Classify)
        self.extract = dspy.Predict(Extract)

    def forward(self, body):
        if not body:
            raise ValueError("body is empty")
        category = self.classify(body=body).category
        return dspy.Prediction(category=category, **self.extract(body=body, category=category))


rows = [dspy.Example(body=body).with_inputs("body") for body in ["Please pay 12.50.", ""]]
results, failed_rows, errors = Inbox().batch(rows, num_threads=2, max_errors=5, return_failed_examples=True)
write_result(
    category=results[0].category.value,
    parties=[party.model_dump() for party in results[0].parties],
    amount=results[0].amount,
    failures=[results[1], failed_rows[0].body, str(errors[0])],
)
