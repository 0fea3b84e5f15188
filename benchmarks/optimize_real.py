"""`optimize` on a real 360M model, beside DSPy's optimizers and a baseline with no model.

It takes over an hour on two cores. Both libraries reach the server through a proxy that counts requests and tokens,
and that keeps each reply (decoding is greedy or seeded), so a run that was stopped resumes with the same counts.
Arguments pick runs by name, such as `banking-optimize`; by default it makes those that have no result yet. Test rows
take no part in any search.
"""

import hashlib
import http.client
import json
import os
import sys
import threading
import urllib.parse
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import harness
import public_data

RESULT_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "declaim-ci" / "optimize-real"
TASKS = {"banking": public_data.load_banking77, "snips": public_data.load_snips}
CALLS = {"banking": 400, "snips": 150}  # a SNIPS call takes four times as long
TEST_ROWS = {"banking": 60, "snips": 50}
METHODS = ["zero-shot", "optimize", "dspy-knn", "dspy-labeled", "dspy-zero-shot", "dspy-random-search"]
MAX_TOKENS = 200


class Proxy(ThreadingHTTPServer):
    """Counts under the first part of the path: `/search/v1/...` or `/test/v1/...`."""

    def __init__(self, upstream: str, key: str) -> None:
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self.counts: Counter[str] = Counter()
        self.lock = threading.Lock()


class ProxyHandler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        _, phase, path = self.path.split("/", 2)
        reply_path = RESULT_DIRECTORY / "replies" / hashlib.sha256(body).hexdigest()
        with self.server.lock:
            status, reply = (
                (200, reply_path.read_bytes())
                if reply_path.exists()
                else self.request_upstream(f"/{path}", body, reply_path)
            )
            tokens = json.loads(reply).get("usage", {}).get("total_tokens", 0)
            self.server.counts.update({f"{phase}_requests": 1, f"{phase}_tokens": tokens})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def request_upstream(self, path: str, body: bytes, reply_path: Path) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self.server.upstream)
        connection.request("POST", path, body, self.server.headers)
        with connection.getresponse() as response:
            reply = response.read()
        if response.status == 200:
            reply_path.with_suffix(".part").write_bytes(reply)
            reply_path.with_suffix(".part").replace(reply_path)
        return response.status, reply

    def log_message(self, *_: Any) -> None: ...


def score_test_rows(task: public_data.Task, library: Any, program: Any, rows: int) -> list[float]:
    evaluate = library.Evaluate(
        devset=task.build_examples(library, task.test[:rows]), metric=task.metric, num_threads=1, max_errors=rows + 1
    )
    return [float(score) for _, _, score in evaluate(program).results]


def run_declaim(name: str, method: str, url: str) -> dict[str, Any]:
    import declaim

    def build_lm(phase: str) -> declaim.LM:
        return declaim.LM("openai/local", api_base=f"{url}/{phase}/v1", temperature=0, max_tokens=MAX_TOKENS)

    task, notes = TASKS[name](), {}
    program = declaim.Predict(task.build_signature(declaim))
    if method == "optimize":
        with declaim.context(lm=build_lm("search")):
            budget = declaim.Budget(lm_calls=CALLS[name])
            program = declaim.optimize(program, trainset=task.train, metric=task.metric, budget=budget, num_threads=1)
        notes = {"report": str(declaim.report_of(program))}
    with declaim.context(lm=build_lm("test")):
        return {"scores": score_test_rows(task, declaim, program, TEST_ROWS[name]), **notes}


def run_dspy(name: str, method: str, url: str) -> dict[str, Any]:
    """Run DSPy with schema-constrained JSON, which suits this model but is not its default for a local server."""
    import dspy

    class Constrained(dspy.LM):
        supports_response_schema = True
        supported_params = {"response_format", "temperature", "max_tokens"}

    def build_lm(phase: str) -> Any:
        options = {"api_key": "none", "temperature": 0, "max_tokens": MAX_TOKENS, "timeout": 1800}
        return Constrained("openai/local", model_type="chat", api_base=f"{url}/{phase}/v1", **options)

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    dspy.configure(adapter=dspy.JSONAdapter(), lm=build_lm("search"))
    task = TASKS[name]()
    program, train = dspy.Predict(task.build_signature(dspy)), task.build_examples(dspy, task.train)
    if method == "dspy-labeled":
        program = dspy.LabeledFewShot(k=16).compile(program, trainset=train)
    elif method == "dspy-knn":
        embedder = dspy.Embedder(build_trigram_embedder([row[task.input] for row in task.train]), caching=False)
        program = dspy.KNNFewShot(4, train, embedder, max_bootstrapped_demos=0).compile(program)
    elif method == "dspy-random-search":
        rows = CALLS[name] // 7  # six candidates, and as much again for bootstrapping
        search = dspy.BootstrapFewShotWithRandomSearch(
            task.metric, num_candidate_programs=3, num_threads=1, max_errors=999
        )
        program = search.compile(program, trainset=train[rows:], valset=train[:rows])
    dspy.configure(lm=build_lm("test"))
    return {"scores": score_test_rows(task, dspy, program, TEST_ROWS[name])}


def build_trigram_embedder(corpus: list[str]) -> Any:
    """TF-IDF of letter trigrams, so that DSPy's neighbours are as good as ours."""
    import numpy

    def extract_trigrams(text: str) -> set[str]:
        return {f" {word} "[start : start + 3] for word in text.lower().split() for start in range(len(word))}

    document_frequency = Counter(trigram for text in corpus for trigram in extract_trigrams(text))
    inverse_frequency = numpy.log((1 + len(corpus)) / (1 + numpy.array([*document_frequency.values()]))) + 1

    def embed_texts(texts: list[str]) -> Any:
        trigram_sets = [
            extract_trigrams(text.partition(": ")[2]) for text in texts
        ]  # DSPy puts the field's name in front
        vectors = (
            numpy.array([[trigram in trigrams for trigram in document_frequency] for trigrams in trigram_sets])
            * inverse_frequency
        )
        return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)

    return embed_texts


def score_nearest_row(name: str) -> dict[str, Any]:
    """Answer with the labels of the nearest training row."""
    from declaim.modules.knn.demos import NearestDemos

    task = TASKS[name]()
    pool = NearestDemos(task.train, 1, [task.input])
    return {"scores": [task.metric(row, pool.select_demos(row)[0]) for row in task.test[: TEST_ROWS[name]]]}


def measure_method(name: str, method: str, upstream: tuple[str, str]) -> None:
    (RESULT_DIRECTORY / "replies").mkdir(parents=True, exist_ok=True)
    with Proxy(*upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        python = harness.get_peer_python("dspy-optimizers") if method.startswith("dspy") else sys.executable
        url = f"http://127.0.0.1:{proxy.server_port}"
        result = harness.run_json(python, __file__, "--child", name, method, url, timeout=4 * 3600)
        proxy.shutdown()
    (RESULT_DIRECTORY / f"{name}-{method}.json").write_text(json.dumps(result | proxy.counts))


def print_results(name: str) -> None:
    from declaim.evaluation.statistics import estimate_mean, estimate_paired_difference

    paths = {method: RESULT_DIRECTORY / f"{name}-{method}.json" for method in METHODS}
    results = {method: json.loads(path.read_text()) for method, path in paths.items() if path.exists()}
    results["no model: nearest row's labels"] = score_nearest_row(name)
    rows = []
    for method, result in results.items():
        score = "{:.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in estimate_mean(result["scores"])))
        search_counts = [result.get(f"search_{unit}", 0) for unit in ("requests", "tokens")]
        test_counts = [result.get(f"test_{unit}", 0) / TEST_ROWS[name] for unit in ("requests", "tokens")]
        rows.append([method, score, *search_counts, *test_counts])
    header = ["Method", "Test score (95%)", "Search requests", "Search tokens", "Requests a row", "Tokens a row"]
    harness.print_table(f"{TASKS[name]().name}: {TEST_ROWS[name]} test rows, {CALLS[name]} calls", header, rows)
    if {"zero-shot", "optimize"} <= results.keys():
        gain = [100 * value for value in estimate_paired_difference(*(results[item]["scores"] for item in METHODS[:2]))]
        print("\nGain of optimize over zero-shot: {:+.1f} ({:+.1f} to {:+.1f})".format(*gain))


def main(selected_runs: list[str]) -> None:
    runs = [f"{name}-{method}" for method in METHODS for name in TASKS]
    if unknown := set(selected_runs) - set(runs):
        sys.exit(f"There is no run {min(unknown)!r}. Choose from: {', '.join(runs)}.")
    if requested_runs := selected_runs or [run for run in runs if not (RESULT_DIRECTORY / f"{run}.json").exists()]:
        with harness.serve_real_model() as upstream:
            for run in requested_runs:
                name, method = run.split("-", 1)
                measure_method(name, method, upstream)
    for name in TASKS:
        print_results(name)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps((run_dspy if sys.argv[3].startswith("dspy") else run_declaim)(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
