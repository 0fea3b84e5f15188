"""An agent whose tool takes and returns pydantic models."""

import dspy
from pydantic import BaseModel
from shared_setup import configure_lm, write_result

configure_lm(dspy)
bookings = []


class Seat(BaseModel):
    row: int
    letter: str


def book_seat(seat: Seat):
    """Book a seat on the night train."""
    bookings.append(f"{seat.row}{seat.letter}")
    return seat


class Support(dspy.Signature):
    """Help a railway customer."""

    request: str = dspy.InputField()
    outcome: str = dspy.OutputField(desc="what was done")


result = dspy.ReAct(Support, tools=[book_seat])(request="Book seat 4B.")
write_result(outcome=result.outcome, bookings=bookings)
