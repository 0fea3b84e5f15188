"""A shop assistant that looks orders up by itself, and asks you before it refunds one.

python examples/agent.py                      # a scripted model: no key and no download
python examples/agent.py openai/MODEL_NAME    # any real one
"""

import json
import sys

from pydantic import BaseModel

import declaim
from declaim import InputField, OutputField, RespAct, Signature, Suspended, Tool


class Order(BaseModel):
    item: str
    dollars: int
    refunded: bool = False


ORDERS = {1042: Order(item="kettle", dollars=27), 1043: Order(item="desk", dollars=315)}


def find_order(number: int) -> Order:
    """Look up an order.

    Args:
        number: The number on the customer's receipt.
    """
    return ORDERS[number].model_copy()


def refund(number: int) -> str:
    """Pay an order's whole price back."""
    ORDERS[number].refunded = True
    return f"Refunded ${ORDERS[number].dollars}."


class Support(Signature):
    """Help the customer. Refund an order only if it arrived damaged."""

    message: str = InputField()
    reply: str = OutputField(desc="one or two sentences for the customer")
    dollars_refunded: int = OutputField(ge=0)


def get_scripted_reply(messages):
    """Return a scripted model reply that depends on the last message."""
    last = messages[-1]["content"]
    if "Refunded" in last:
        return {"reply": "Sorry about that. Your $27 is on its way back.", "dollars_refunded": 27}
    if "declined" in last:
        return {"reply": "I cannot refund this myself, so a colleague will write to you.", "dollars_refunded": 0}
    name = "refund" if "dollars" in last else "find_order"
    return {"next_thought": "", "next_tool_name": name, "next_tool_args": {"number": 1042}}


def prompt_for_approval(call):
    print(f"Allow {call['name']}({json.dumps(call['arguments'])})? [y/N]", flush=True)
    return sys.stdin.readline().strip().lower() == "y"


def main():
    declaim.configure(lm=declaim.LM(sys.argv[1]) if sys.argv[1:] else declaim.DummyLM(get_scripted_reply))
    agent = RespAct(Support, [find_order, Tool(refund, needs_approval=True)])
    suspension = None
    while True:
        try:
            if suspension is None:
                result = agent(message="Order 1042 arrived cracked.")
            else:
                result = agent.resume(
                    suspension, approvals={call["id"]: prompt_for_approval(call) for call in suspension["pending"]}
                )
            break
        except Suspended as suspended:
            suspension = suspended.suspension  # plain JSON data: a web app would store it and resume in a later request
    for call in result.metadata.tool_results:
        print(f"{call.name}: {call.text}")
    print(f"{result.reply} (${result.dollars_refunded} refunded, {result.steps} steps)")


if __name__ == "__main__":
    main()
