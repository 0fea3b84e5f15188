"""A DSPy program, moved over by changing its import, then optimized, saved and tested.

    python examples/from_dspy.py [MODEL]    # optimizes, and saves out/router.json
    pytest examples/from_dspy.py            # tests that file: with the model once, then from a recording

The messages are model-written and model-labelled.
"""

import json
import sys
from pathlib import Path
from typing import Literal

import declaim as dspy  # was: import dspy

SAVED = Path("out/router.json")


class Route(dspy.Signature):
    """Route a customer's message to the team that should answer it."""

    message: str = dspy.InputField()
    team: Literal["billing", "shipping", "account", "tech"] = dspy.OutputField()


class Router(dspy.Module):
    def __init__(self):
        super().__init__()
        self.route = dspy.Predict(Route)

    def forward(self, message):
        return dspy.Prediction(team=self.route(message=message).team)


def match_team(example, pred, trace=None):
    return example.team == pred.team


def main(model="local/HuggingFaceTB/SmolLM2-360M-Instruct"):
    lines = (Path(__file__).with_name("data") / "support-messages.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [dspy.Example(**json.loads(line)).with_inputs("message") for line in lines]
    devset, trainset = rows[:12], rows[12:]

    router = Router()
    router.set_lm(dspy.LM(model))
    optimizer = dspy.BootstrapFewShot(metric=match_team, max_bootstrapped_demos=2, max_labeled_demos=12)
    better = optimizer.compile(router, trainset=trainset)

    evaluate = dspy.Evaluate(devset=devset, metric=match_team, num_threads=1)
    print(f"On {len(devset)} unseen messages: {evaluate(router).score} before, {evaluate(better).score} after.")
    better.save(SAVED)
    print(f"Saved {len(better.route.demos)} demos to {SAVED}. Next: pytest examples/from_dspy.py")


def test_a_double_charge_goes_to_billing(lm_recording):
    """The fixture records the first run in recordings/. Later runs replay it, and fail if the prompt has changed."""
    router = Router().load(SAVED, load_lm=True)
    assert router(message="I was charged twice on my last invoice.").team == "billing"


if __name__ == "__main__":
    main(*sys.argv[1:])
