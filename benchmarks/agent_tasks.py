"""30 small tool tasks: our ReAct on an embedded model, and DSPy's on the same runtime.

Both get the same weights, tools, greedy decoding and limits. No answer can be known without a tool, or worked out
by a model this small. A task succeeds when the typed answer equals the expected one; an error is a failure.
Name sides on the command line to run those: declaim, dspy or dspy-json. `--every 3` runs every third task.
`--model` takes a `local/` name; the default is SmolLM2-360M-Instruct.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import nullcontext

from harness import OFFLINE_ENVIRONMENT, REAL_MODEL, get_peer_python, print_table, serve_real_model

MAX_ITERS = 3
MAX_TOKENS = 128
SIDES = {"declaim": "declaim", "dspy": "DSPy, default adapter", "dspy-json": "DSPy, JSONAdapter"}

STOCK = {"lamp": 37, "chair": 212, "desk": 58, "kettle": 9, "mirror": 143}
PRICES = {"lamp": 46, "chair": 89, "desk": 315, "kettle": 27, "mirror": 64}
DEGREES = {"oslo": -7, "lima": 23, "cairo": 34, "perth": 29, "quito": 14}


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def get_stock(item: str) -> int:
    """How many units of an item are in stock."""
    return STOCK[item.lower().removesuffix("s")]


def get_price(item: str) -> int:
    """The price of one item in dollars."""
    return PRICES[item.lower().removesuffix("s")]


def get_temperature(city: str) -> int:
    """The current temperature in a city, in degrees Celsius."""
    return DEGREES[city.lower()]


def generate_tasks():
    """(kind, question, tools, answer): ten of each kind."""
    for a, b in [(4817, 2966), (70351, 8879), (1294, 38707), (56683, 27459), (9078, 6545)]:
        yield "one tool", f"What is {a} plus {b}?", [add], a + b
    for city, degrees in DEGREES.items():
        yield "one tool", f"How warm is it in {city.title()} right now?", [get_temperature], degrees
    three = [multiply, get_stock, get_temperature]
    for a, b in [(347, 29), (86, 913), (1207, 54), (768, 431), (59, 6023)]:
        yield "choice of three", f"What is {a} times {b}?", three, a * b
    for item, units in STOCK.items():
        yield "choice of three", f"How many {item}s do we have in stock?", three, units
    for (item, price), count in zip(PRICES.items(), [17, 23, 14, 38, 19], strict=True):
        yield "two calls", f"What do {count} {item}s cost in total?", [get_price, multiply], price * count
    for (item, units), more in zip(STOCK.items(), [486, 1379, 667, 2894, 758], strict=True):
        question = f"{more} more {item}s arrive today. How many will we have in stock?"
        yield "two calls", question, [get_stock, add], units + more


def run_side(side, every, model):
    if side == "declaim":
        import declaim as library

        lm = library.LM(model, temperature=0, max_tokens=MAX_TOKENS)
    else:
        import dspy as library

        options = {"temperature": 0, "max_tokens": MAX_TOKENS, "cache": False, "timeout": 3600, "model_type": "chat"}
        options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
        lm = library.LM("openai/local", api_base=os.environ["MODEL_URL"], api_key=os.environ["MODEL_KEY"], **options)
    library.configure(lm=lm, adapter=library.JSONAdapter() if side == "dspy-json" else None)
    for kind, question, tools, expected in list(generate_tasks())[::every]:
        lm.history.clear()
        try:
            answer = library.ReAct("question -> answer: int", tools=tools, max_iters=MAX_ITERS)(
                question=question
            ).answer
        except Exception as error:  # noqa: BLE001 - an error is a failed task
            answer = type(error).__name__
        tokens = sum(dict(entry["usage"]).get("prompt_tokens", 0) for entry in lm.history)
        row = {"side": side, "kind": kind, "question": question, "answer": answer, "right": answer == expected}
        print(json.dumps({**row, "requests": len(lm.history), "prompt_tokens": tokens}), flush=True)


def measure_side(side, every, model):
    python = sys.executable if side == "declaim" else get_peer_python("dspy")
    command = [python, __file__, "--side", side, "--every", str(every), "--model", model]
    with (
        nullcontext(("", "")) if side == "declaim" else serve_real_model(model.removeprefix("local/")) as (url, key),
        subprocess.Popen(
            command,
            env=os.environ | OFFLINE_ENVIRONMENT | {"MODEL_URL": url, "MODEL_KEY": key},
            stdout=subprocess.PIPE,
            text=True,
        ) as child,
    ):
        for line in child.stdout:
            print(line, end="", file=sys.stderr, flush=True)
            yield json.loads(line)
    if child.returncode:
        sys.exit(f"The {side} side failed.")


def format_score(rows):
    return f"{sum(row['right'] for row in rows)}/{len(rows)}"


def main(sides, every, model):
    kinds = list(dict.fromkeys(kind for kind, *_ in generate_tasks()))
    table = []
    for side in sides:
        rows = list(measure_side(side, every, model))
        by_kind = [format_score([row for row in rows if row["kind"] == kind]) for kind in kinds]
        errors = sum(isinstance(row["answer"], str) for row in rows)
        means = [sum(row[name] for row in rows) / len(rows) for name in ("requests", "prompt_tokens")]
        table.append([SIDES[side], format_score(rows), *by_kind, errors, *means])
    header = ["ReAct", "right", *kinds, "errors", "requests a task", "prompt tokens a task"]
    print_table(f"Tool tasks on {model}", header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sides", nargs="*", default=["declaim", "dspy"])
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--model", default=f"local/{REAL_MODEL}")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        run_side(options.side, options.every, options.model)
    else:
        main(options.sides, options.every, options.model)
