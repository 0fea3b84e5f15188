"""Prompt sizes beside DSPy's and, with `--real`, accuracy on the embedded 360M model.

Each library renders its messages for the same signature, demos and rows, and they are counted with the model's
tokenizer and chat template. With `--real`, decoding is greedy and there is no repair turn, so "Valid" counts first
replies. Each task then takes a few minutes.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import public_data
from harness import REAL_MODEL, get_peer_python, print_table, run_json

TASKS = {
    "banking77": public_data.load_banking77,
    "other-intents": lambda: public_data.load_banking77(seed=3),
    "snips": public_data.load_snips,
}
ROW_COUNTS = {"snips": 30}  # its replies are five times as long
DEMO_COUNTS = (0, 16)
DSPY_ADAPTERS = ("XMLAdapter", "JSONAdapter")  # its default, and the one for constrained decoding
TOKEN_COUNT_SCRIPT = """
import pathlib, sys, tokenizers
text = pathlib.Path(sys.argv[2]).read_text("utf-8")
print(len(tokenizers.Tokenizer.from_file(sys.argv[1]).compile().encode(text).ids))
"""

type Chat = Sequence[dict[str, Any]]


def render_dspy_chats(name: str, demo_count: int) -> list[list[Chat]]:
    """Return the chat of each test row, for each of `DSPY_ADAPTERS`. This runs in DSPy's environment."""
    import dspy
    from dspy.adapters.base import prompt_to_openai_messages

    task = TASKS[name]()
    signature = task.build_signature(dspy)
    inputs = [{task.input: row[task.input]} for row in task.test[: ROW_COUNTS.get(name)]]
    chats = []
    for adapter_name in DSPY_ADAPTERS:
        prompts = [getattr(dspy, adapter_name)().format(signature, task.demos[:demo_count], row) for row in inputs]
        chats.append([prompt_to_openai_messages(prompt) for prompt in prompts])
    return chats


def count_mean_tokens(chats: Sequence[Chat]) -> float:
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "chats.txt")
        text_path.write_text("".join(map(apply_chat_template, chats)), "utf-8")
        paths = [hf_hub_download(REAL_MODEL, "tokenizer.json"), text_path]
        return run_json(get_peer_python("tokenizers"), "-c", TOKEN_COUNT_SCRIPT, *paths) / len(chats)


def apply_chat_template(chat: Chat) -> str:
    assert all(isinstance(turn["content"], str) for turn in chat)
    turns = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in chat)
    return f"{turns}<|im_start|>assistant\n"


def measure_task(name: str, demo_count: int, *, is_real: bool) -> list[object]:
    import declaim

    task = TASKS[name]()
    rows = task.test[: ROW_COUNTS.get(name)]
    lm = declaim.LM(f"local/{REAL_MODEL}", max_tokens=200)
    predict = declaim.Predict(task.build_signature(declaim), demos=task.demos[:demo_count], lm=lm, max_repairs=0)
    token_count = count_mean_tokens([predict.build_chat(**{task.input: row[task.input]}) for row in rows])
    dspy_chats = run_json(get_peer_python("dspy"), __file__, name, "--dspy-demos", demo_count)
    dspy_token_counts = [count_mean_tokens(chats) for chats in dspy_chats]
    figures = [task.name, demo_count, token_count, *dspy_token_counts, token_count / min(dspy_token_counts)]
    if not is_real:
        return figures
    scores = []
    for row in rows:
        with suppress(declaim.AdapterParseError):
            scores.append(task.metric(row, predict(**{task.input: row[task.input]})))
    return [*figures, f"{len(scores)}/{len(rows)}", f"{sum(scores) / len(rows):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    parser.add_argument("--real", action="store_true", help="also run declaim's prompts on the model")
    parser.add_argument("--dspy-demos", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not public_data.DATA.is_dir():
        sys.exit(f"Banking77 and SNIPS are not in {public_data.DATA}. benchmarks/public_data.py lists the files.")
    if options.dspy_demos is not None:
        print(json.dumps(render_dspy_chats(options.tasks[0], options.dspy_demos)))
        return
    header = ["Task", "Demos", "declaim", *(f"DSPy {name}" for name in DSPY_ADAPTERS), "To DSPy's smaller"]
    if options.real:
        header += ["Valid", "Score"]
    rows = [measure_task(name, count, is_real=options.real) for name in options.tasks or TASKS for count in DEMO_COUNTS]
    print_table(f"Prompt tokens for {REAL_MODEL}", header, rows)


if __name__ == "__main__":
    main()
