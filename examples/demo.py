"""Get more accuracy from fewer model calls: measure a small model, then let `optimize` put a classifier before it.

The messages in data/shop-messages.csv are model-written and model-labelled. Run this with `make demo`.
"""

import sys
from pathlib import Path
from typing import Literal

import declaim
from declaim import InputField, OutputField, Signature

MODEL = sys.argv[1] if sys.argv[1:] else "local/HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "local/sentence-transformers/all-MiniLM-L6-v2"
OUTPUT_DIRECTORY = Path("out")
TEST_ROW_COUNT = 32


class Triage(Signature):
    """Classify a message to an online shop."""

    message: str = InputField()
    intent: Literal[
        "double_charge",
        "late_delivery",
        "damaged_item",
        "wrong_item",
        "cancel_order",
        "change_address",
        "login_problem",
        "invoice_request",
    ] = OutputField()


def match_intent(example, pred):
    return example.intent == pred.intent


def print_prediction(message, prediction):
    confidence = prediction.metadata.fields["intent"].confidence
    source = "the model"
    if prediction.metadata.model == "classifier":
        source = f"the classifier, with confidence {confidence:.2f}"
    print(f"  {message:46.46} {prediction.intent:16} from {source}")


def print_result(result):
    for row in result.results[:5]:
        if not row.error:
            print_prediction(row.example.message, row.prediction)
    call_count = sum(row.usage.requests for row in result.results)
    seconds = sum(row.seconds for row in result.results)
    print(f"  ...\n  {result.score:.0f}% correct, with {call_count} model calls, in {seconds:.1f} s\n")


def main():
    declaim.configure(lm=declaim.LM(MODEL))
    triage = declaim.Predict(Triage)
    rows = declaim.load_examples(Path(__file__).with_name("data") / "shop-messages.csv", signature=Triage)
    test_rows = rows[:TEST_ROW_COUNT]
    train_rows = rows[TEST_ROW_COUNT:]
    evaluate = declaim.Evaluate(devset=test_rows, metric=match_intent, num_threads=1)

    print("The messages are model-written and model-labelled. The first run downloads two small models.\n")
    print(f"1. The model alone, on {len(test_rows)} messages")
    before = evaluate(triage)
    print_result(before)

    print(f"2. Optimizing on {len(train_rows)} other messages", flush=True)
    budget = declaim.Budget(lm_calls=60)
    optimized = declaim.optimize(triage, trainset=train_rows, metric=match_intent, embedder=EMBEDDER, budget=budget)

    print(f"\n3. The same {len(test_rows)} messages, which the optimizer never saw")
    after = evaluate(optimized)
    print_result(after)

    print("4. An input unlike the training rows goes to the model")
    for message in ("My teapot turned up with its spout broken off.", "Will it rain in Lisbon on Sunday?"):
        print_prediction(message, optimized(message=message))

    optimized.save(OUTPUT_DIRECTORY / "triage.json")
    after.save_html(OUTPUT_DIRECTORY / "report.html")
    print(f"\nSaved the program and the report in {OUTPUT_DIRECTORY}/triage.json and {OUTPUT_DIRECTORY}/report.html.")


if __name__ == "__main__":
    main()
