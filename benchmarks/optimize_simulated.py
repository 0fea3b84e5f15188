"""SIMULATED: true scores and requests of three optimizers, beside DSPy's with the same settings.

The models are those of worlds.py, behind a loopback server that counts requests and tokens. DSPy runs with its
reply cache on, as by default. Its runs take about half an hour, so they are kept in .peers/ until this file or the
worlds change. An argument sets the number of seeds.
"""

import hashlib
import json
import logging
import re
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import harness
import worlds
from worlds import ALL_WORLDS, WORLDS, Prompt

SEEDS = 10
VALIDATION = range(100, 200)
RANDOM_SEARCH = "BootstrapFewShotWithRandomSearch"
SETTINGS = {
    RANDOM_SEARCH: {"max_labeled_demos": 4},
    "MIPROv2": {"auto": "light"},
    "GEPA": {"max_metric_calls": 900},
}


class Simulator(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.counts: Counter[str] = Counter()

    def build_reply(self, request: dict[str, Any], world: str, seed: int) -> str:
        texts = [message["content"] for message in request["messages"]]
        schema = request.get("response_format", {}).get("json_schema", {}).get("schema")
        field_list = texts[0].partition("Your output fields are:")[2].partition("All interactions")[0]
        names = list(schema["properties"]) if schema else re.findall(r"^\d+\. `(\w+)`", field_list, re.MULTILINE)
        if request["model"] == "task":
            fields = {names[0]: self.answer_row(ALL_WORLDS[world], seed, names[0], texts)}
        else:
            fields = {
                name: self.propose_instruction(seed, texts) if "instruction" in name else "It is a quiz."
                for name in names
            }
        if schema or "JSON object" in texts[-1]:
            self.counts["json_task_requests"] += request["model"] == "task"
            return json.dumps(fields)
        # DSPy's default format. After a reply in any other format, it sends a second request.
        if f"<{names[0]}>" in texts[0]:
            return "\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in fields.items())
        return "".join(f"[[ ## {name} ## ]]\n{text}\n\n" for name, text in fields.items()) + "[[ ## completed ## ]]"

    def answer_row(self, world: worlds.World, seed: int, step: str, texts: list[str]) -> str:
        (row,) = worlds.find_rows(texts[-1])
        is_correct = world.is_correct(seed, step, Prompt.parse(texts[0], worlds.find_rows(" ".join(texts[1:-1]))), row)
        return f"{step[0]}{row}" if is_correct and "unsure" not in texts[-1] else "unsure"

    def propose_instruction(self, seed: int, texts: list[str]) -> str:
        self.counts["proposals"] += 1
        return worlds.propose_instruction(seed, self.counts["proposals"], texts[-1])


class Handler(BaseHTTPRequestHandler):
    """POST /WORLD/SEED/v1/chat/completions answers, and POST /count gives the counts and clears them."""

    server: Simulator
    protocol_version = "HTTP/1.1"
    wbufsize = -1
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request, counts = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.counts
        if self.path == "/count":
            body = json.dumps(counts).encode()
            counts.clear()
        else:
            world, seed = map(int, self.path.split("/")[1:3])
            text = self.server.build_reply(request, list(ALL_WORLDS)[world], seed)
            prompt_tokens = sum(len(message["content"]) for message in request["messages"]) // 4
            completion_tokens = len(text) // 4
            total_tokens = prompt_tokens + completion_tokens
            counts.update(requests=1, tokens=total_tokens)
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            usage = {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": total_tokens,
            }
            header = {"id": "1", "object": "chat.completion", "created": 1, "model": request["model"]}
            body = json.dumps({**header, "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None: ...


def run_search(library: Any, optimizer: str, world: str, seed: int, task: Any, proposer: Any) -> float:
    """Return the true score of what the optimizer returns. This code is the same for both libraries."""

    class TwoSteps(library.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = library.Predict("question -> note"), library.Predict("question, note -> answer")

        def forward(self, question: str) -> Any:
            return self.second(question=question, note=self.first(question=question).note)

    def metric(example: Any, prediction: Any, trace: Any = None, pred_name: Any = None, pred_trace: Any = None) -> Any:
        score = float(example.answer == prediction.answer)
        hint = f"Wrong. hint-{worlds.get_topic(seed, *worlds.find_rows(example.question))}"
        return library.Prediction(score=score, feedback="Right." if score else hint) if optimizer == "GEPA" else score

    def build_examples(rows: range) -> list[Any]:
        return [library.Example(question=f"q{row}", answer=f"a{row}").with_inputs("question") for row in rows]

    steps = ALL_WORLDS[world].steps
    student = TwoSteps() if len(steps) == 2 else library.Predict("question -> answer")
    extras = {
        "MIPROv2": {"prompt_model": proposer, "seed": seed + 1},
        "GEPA": {"reflection_lm": proposer, "seed": seed},
    }
    with library.context(lm=task):
        optimizer_instance = getattr(library, optimizer)(
            metric=metric, num_threads=1, **SETTINGS[optimizer], **extras.get(optimizer, {})
        )
        trainset = build_examples(range(ALL_WORLDS[world].train_size))
        tuned = optimizer_instance.compile(student, trainset=trainset, valset=build_examples(VALIDATION))
    prompts = {}
    for step, predictor in zip(steps, tuned.predictors(), strict=True):
        demo_text = " ".join(demo["question"] for demo in predictor.demos if step in demo)
        prompts[step] = Prompt.parse(predictor.signature.instructions, worlds.find_rows(demo_text))
    return ALL_WORLDS[world].compute_true_score(seed, prompts)


def run_child(name: str, optimizer: str, world: str, seeds: str, url: str) -> list[dict[str, float]]:
    from urllib.request import urlopen

    library, results = __import__(name), []
    logging.disable(logging.INFO)
    if name == "dspy":
        library.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    for seed in range(int(seeds)):
        if name == "dspy":
            library.cache.reset_memory_cache()
        connection_options = {"api_base": f"{url}/{list(ALL_WORLDS).index(world)}/{seed}/v1", "api_key": "none"}
        score = run_search(
            library,
            optimizer,
            world,
            seed,
            *(library.LM(f"openai/{model}", model_type="chat", **connection_options) for model in ("task", "proposer")),
        )
        with urlopen(f"{url}/count", b"{}") as response:
            counts = json.load(response)
        if name == "dspy" and counts.get("json_task_requests"):  # its fallback after a reply that it cannot parse
            raise AssertionError(f"DSPy repeated {counts['json_task_requests']} requests as JSON.")
        results.append({"score": score, **counts})
    return results


def get_results(name: str, optimizer: str, world: str, seeds: int, url: str) -> list[dict[str, float]]:
    arguments = [__file__, "--child", name, optimizer, world, seeds, url]
    if name == "declaim":
        return harness.run_json(sys.executable, *arguments, timeout=3600)
    code = Path(worlds.__file__).read_text() + Path(__file__).read_text().partition("def get_results")[0]
    key = hashlib.sha256(repr([code, optimizer, world, seeds]).encode()).hexdigest()[:16]
    result_path = harness.PEERS / "optimize-simulated" / f"{key}.json"
    if not result_path.exists():
        results = harness.run_json(harness.get_peer_python("dspy-optimizers"), *arguments, timeout=3600)
        result_path.parent.mkdir(exist_ok=True)
        result_path.write_text(json.dumps(results))
    return json.loads(result_path.read_text())


def compare_results(label: str, results: list[dict[str, float]], dspy_results: list[dict[str, float]]) -> list[Any]:
    def compute_mean(runs: list[dict[str, float]], name: str) -> float:
        return fmean(run[name] for run in runs)

    gaps = [result["score"] - dspy_result["score"] for result, dspy_result in zip(results, dspy_results, strict=True)]
    gap, margin = fmean(gaps), 2 * stdev(gaps) / sqrt(len(gaps))
    request_ratio, token_ratio = (
        compute_mean(results, name) / compute_mean(dspy_results, name) for name in ("requests", "tokens")
    )
    scores = [compute_mean(results, "score"), compute_mean(dspy_results, "score"), f"{gap:+.1f} ± {margin:.1f}"]
    request_counts = [compute_mean(results, "requests"), compute_mean(dspy_results, "requests")]
    return [label, *scores, *request_counts, request_ratio, token_ratio]


def main(seeds: int = SEEDS) -> None:
    header = ["World", "True score", "DSPy's", "Gap ± 2 SE", "Requests", "DSPy's", "Ratio", "Token ratio"]
    with Simulator() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for optimizer in SETTINGS:
            runs = {
                world: [get_results(name, optimizer, world, seeds, url) for name in ("declaim", "dspy")]
                for world in (ALL_WORLDS if optimizer == RANDOM_SEARCH else WORLDS)
            }
            runs["all"] = [[result for pair in runs.values() for result in pair[side]] for side in (0, 1)]
            rows = [compare_results(world, *pair) for world, pair in runs.items()]
            harness.print_table(f"Simulated: {optimizer}, {seeds} seeds a world", header, rows)
        server.shutdown()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print("\n" + json.dumps(run_child(*sys.argv[2:])))
    else:
        main(*map(int, sys.argv[1:]))
