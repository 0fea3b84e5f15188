"""Turn the free text of a spreadsheet into typed values, and check them against the sheet's own columns.

data/expenses.csv is model-written and model-labelled. It has a title row, semicolons and decimal commas, as a
spreadsheet may save it. An .xlsx file loads with the same call. Run: python examples/spreadsheet.py [MODEL]
"""

import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

import declaim
from declaim import InputField, OutputField, Signature


class Expense(Signature):
    """Read an expense note."""

    note: str = InputField()
    category: Literal["travel", "food", "equipment"] = OutputField()
    amount: Decimal = OutputField(desc="in dollars", gt=0, decimal_places=2)
    day: date = OutputField()


def main(model="local/HuggingFaceTB/SmolLM2-360M-Instruct"):
    declaim.configure(lm=declaim.LM(model))
    rows = declaim.load_examples(Path(__file__).with_name("data") / "expenses.csv", signature=Expense)
    extract = declaim.Predict(Expense, demos=rows[:3])

    # For a sheet with no columns to check against, use extract.batch(rows).
    result = declaim.Evaluate(devset=rows[3:], metric=declaim.field_match())(extract)
    for row in result.results:
        print(row.example.claim_id, row.error or f"{row.prediction} {row.feedback}")

    total = sum(row.prediction.amount for row in result.results if not row.error)
    print(f"Total ${total:.2f}. {result.score:.0f}% of the values match the sheet.")
    result.save_csv("out/expenses.csv")
    print("Saved the rows and their extracted values to out/expenses.csv.")


if __name__ == "__main__":
    main(*sys.argv[1:])
