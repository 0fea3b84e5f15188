"""CPU for a whole typed call that the cache answers from memory, beside DSPy's."""

import json
import os
import sys
import tempfile

from harness import get_peer_python, measure_cpu_per_call, print_table, run_json
from libraries import KEY, MODEL, build_predictor
from stub import serve_stub
from workloads import WORKLOADS

ROUND_COUNT = 3


def measure_cache_hits(name: str, url: str, directory: str) -> dict[str, float]:
    os.environ["DECLAIM_CACHE_DIR"] = os.environ["DSPY_CACHEDIR"] = directory
    library = __import__(name)
    library.configure(lm=library.LM(f"openai/{MODEL}", api_base=url, api_key=KEY, model_type="chat", cache=True))
    figures = {}
    for work in WORKLOADS.values():
        program, text = build_predictor(library, work), work.generate_input()
        inputs = {work.input_name: text}
        for _ in range(2):
            work.check(text, program(**inputs))
        figures[work.name] = measure_cpu_per_call(lambda program=program, inputs=inputs: program(**inputs))
    return figures


def measure_best_round() -> dict[str, dict[str, float]]:
    """Alternate the libraries, so that system load affects both equally."""
    from http.client import HTTPConnection

    pythons = {"declaim": sys.executable, "dspy": get_peer_python("dspy")}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in pythons}
    with serve_stub() as url:
        for _ in range(ROUND_COUNT):
            for name, python in pythons.items():
                with tempfile.TemporaryDirectory() as directory:
                    runs[name].append(run_json(python, __file__, name, url, directory))
        server = HTTPConnection(url.split("/")[2])
        server.request("GET", "/count")
        requests = int(server.getresponse().read())
    if requests != ROUND_COUNT * len(pythons) * len(WORKLOADS):
        raise AssertionError(f"The server had {requests} requests, so some of the timed calls were not hits.")
    return {name: {work: min(run[work] for run in runs[name]) for work in WORKLOADS} for name in runs}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure_cache_hits(*sys.argv[1:])))
    else:
        declaim_times, dspy_times = measure_best_round().values()
        print_table(
            "CPU for a cache hit, in µs",
            ["Workload", "declaim", "DSPy", "DSPy / declaim"],
            [
                [name, declaim_times[name], dspy_times[name], dspy_times[name] / declaim_times[name]]
                for name in WORKLOADS
            ],
        )
