"""What a call costs, beside the peers: python benchmarks/calls.py [SECTION ...]

Prints Markdown. declaim runs with its default settings. Every answer is checked against its input, and the server
must have seen exactly one request for each call. The first run installs the peers under .peers/.
"""

import argparse
import compileall
import json
import os
import platform
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from harness import get_peer_python, measure_cpu_seconds, print_table, run_json
from libraries import LIBRARIES, MODEL, Call, build_declaim_program, wrap_program
from stub import CHUNK_CHARACTERS, serve_stub
from workloads import WORKLOADS, Workload

import declaim
from declaim.tracing.reply_log import ReplyLog

PEERS = ["DSPy", "DSPy tuned", "BAML", "pydantic-ai", "OpenAI SDK"]
FLOOR = "bare aiohttp"
CODECS = {
    "Chat Completions": {"model": f"openai/{MODEL}"},
    "Responses": {"model": f"openai/{MODEL}", "model_type": "responses"},
    "Anthropic": {"model": "anthropic/claude-sonnet-5-5"},
    "Gemini": {"model": "gemini/gemini-2.5-flash"},
}
Scope = Callable[[], AbstractContextManager[object]]


def get_request_count(url: str) -> int:
    with build_opener(ProxyHandler({})).open(f"{url}/count") as response:
        return json.load(response)


def run_worker(measure: str, library: str, workload: str, url: str, *, mode: str = "sync", count: int = 1) -> dict:
    """One run of worker.py. An empty `url` stands for the in-process model."""
    python = get_peer_python(LIBRARIES[library][0])
    before, started = get_request_count(url) if url else 0, time.time()
    figures = run_json(python, Path(__file__).with_name("worker.py"), measure, library, workload, mode, url, count)
    if url and (requests := get_request_count(url) - before) != figures["calls"]:
        raise AssertionError(f"{library} made {requests} requests for {figures['calls']} calls")
    return {**figures, "started": started}


def measure_microseconds(library: str, workload: str, url: str, mode: str = "sync") -> float:
    return run_worker("cpu", library, workload, url, mode=mode, count=32)["microseconds"]


def measure_interleaved(
    work: Workload, variants: Mapping[str, tuple[Call, Scope]], rounds: int = 11
) -> dict[str, float]:
    """Microseconds of CPU a call for variants of declaim. Short rounds alternate, so that drift affects all equally."""

    def run_round(call: Call, scope: Scope, count: int) -> None:
        with scope():
            for _ in range(count):
                text = work.generate_input()
                work.check(text, call(text))

    counts = {}
    for name, variant in variants.items():
        run_round(*variant, 3)
        counts[name] = max(3, int(0.04 * 5 / measure_cpu_seconds(partial(run_round, *variant, 5))))
    times = [
        {
            name: measure_cpu_seconds(partial(run_round, *variants[name], count)) / count
            for name, count in counts.items()
        }
        for _ in range(rounds)
    ]
    return {name: statistics.median(item[name] for item in times) * 1e6 for name in variants}


def measure_http() -> None:
    rows = []
    with serve_stub() as url:
        for workload in WORKLOADS:
            for mode in ("sync", "async"):
                ours, *peers = (measure_microseconds(name, workload, url, mode) for name in ["declaim", *PEERS])
                floor = measure_microseconds(FLOOR, workload, url, mode) if mode == "async" else None
                rows.append([f"{workload}, {mode}", ours, *peers, floor, min(peers) / ours])
    header = ["Workload", "declaim", *PEERS, FLOOR, "Fastest peer / declaim"]
    print_table("CPU per HTTP call, µs (async: 32 in flight)", header, rows)


def measure_instant() -> None:
    rows = []
    for workload in WORKLOADS:
        ours, theirs = (measure_microseconds(name, workload, "") for name in ("declaim", "DSPy"))
        rows.append([workload, ours, theirs, theirs / ours])
    print_table("CPU per call of an instant model, µs", ["Workload", "declaim", "DSPy", "DSPy / declaim"], rows)


def measure_start() -> None:
    modes = {"declaim": "sync", "DSPy": "sync", FLOOR: "async"}
    # An install compiles the bytecode, as it has for the peers.
    for directory in (Path(declaim.__file__).parent, Path(__file__).parent):
        compileall.compile_dir(directory, quiet=1)
    with serve_stub() as url:
        runs = [[run_worker("first", name, "small", url, mode=mode) for name, mode in modes.items()] for _ in range(5)]
    rows = []
    for label, read in (("wall", lambda run: run["answered_at"] - run["started"]), ("CPU", lambda run: run["cpu"])):
        figures = [statistics.median(map(read, column)) * 1000 for column in zip(*runs, strict=True)]
        rows.append([label, *figures, figures[1] / figures[0]])
    print_table("Process start to first answer, ms", ["Time", *modes, "DSPy / declaim"], rows)


def measure_memory() -> None:
    with serve_stub() as url:
        ours = run_worker("memory", "declaim", "large", url, count=20_000)["megabytes"]
        theirs = run_worker("memory", "DSPy", "large", url, count=1000)["megabytes"]  # 20,000 would take minutes
    rows = [["declaim", "20,000", ours], ["DSPy", "1,000", theirs]]
    print_table("Growth of peak memory over large HTTP calls", ["Library", "Calls", "MB"], rows)


def measure_batch() -> None:
    with serve_stub(latency=0.1) as url:
        rates = {
            name: run_worker("rate", name, "small", url, mode="async", count=1000)["per_second"]
            for name in ["declaim", *PEERS, FLOOR]
        }
    ratio = rates["declaim"] / max(rates[name] for name in PEERS)
    title = "Calls a second at 1,000 in flight, against a 100 ms server"
    print_table(title, [*rates, "declaim / best peer"], [[*rates.values(), ratio]])


class Chain(declaim.Module):
    def __init__(self, steps: list[declaim.Predict]) -> None:
        self.steps = steps

    def forward(self, question: str) -> declaim.Prediction:
        for step in self.steps:
            result = step(question=question)
            question = result.answer
        return result


def measure_chain() -> None:
    work, rows = WORKLOADS["small"], []
    with serve_stub() as url:
        for label, address in (("instant", ""), ("HTTP", url)):
            steps = [build_declaim_program(work, address) for _ in range(10)]
            for step in steps:
                step.lm = steps[0].lm
            module = Chain(steps)

            def call_separately(text: str, steps: list[declaim.Predict] = steps) -> declaim.Prediction:
                return [step(question=text) for step in steps][-1]

            calls = {"singly": call_separately, "chained": wrap_program(module, work, "sync")}
            ten, chained = measure_interleaved(
                work, {name: (call, nullcontext) for name, call in calls.items()}
            ).values()
            rows.append([label, ten, chained, chained / ten])
    print_table("Ten predictors, µs of CPU", ["Model", "Ten single calls", "One chain", "Ratio"], rows)


def measure_each_codec(work: Workload, url: str, mode: str, rounds: int) -> dict[str, float]:
    calls = {
        name: wrap_program(build_declaim_program(work, url, **options), work, mode) for name, options in CODECS.items()
    }
    return measure_interleaved(work, {name: (call, nullcontext) for name, call in calls.items()}, rounds)


def measure_codecs() -> None:
    rows = []
    with serve_stub() as url:
        for work in WORKLOADS.values():
            chat, *others = measure_each_codec(work, url, "sync", 11).values()
            rows.append([work.name, chat, *others, max(others) / chat])
    print_table("CPU per call by codec, µs", ["Workload", *CODECS, "Highest to Chat Completions"], rows)


def measure_streaming() -> None:
    peers, rows = ["BAML", "OpenAI SDK"], []
    with serve_stub() as url:
        for work in WORKLOADS.values():
            ours = list(measure_each_codec(work, url, "stream", 5).values())
            theirs = [measure_microseconds(name, work.name, url, "stream") for name in peers]
            chunks = -(-len(work.reply(markers=False)) // CHUNK_CHARACTERS)
            rows.append([work.name, chunks, *ours, *theirs, ours[0] / min(theirs)])
    header = ["Workload", "Events", *CODECS, *peers, "Chat Completions to the fastest peer"]
    print_table("CPU per streamed call, µs (the events arrive together)", header, rows)


def measure_capture() -> None:
    rows = []
    with serve_stub() as url, tempfile.TemporaryDirectory() as directory:
        scopes: dict[str, Scope] = {
            "Plain": nullcontext,
            "capture()": declaim.capture,
            "capture(path)": lambda: declaim.capture(Path(directory, "trace.jsonl")),
            "Run directory": lambda: ReplyLog(tempfile.mkdtemp(dir=directory)),
        }
        for work in WORKLOADS.values():
            call = wrap_program(build_declaim_program(work, url), work, "sync")
            figures = list(
                measure_interleaved(work, {name: (call, scope) for name, scope in scopes.items()}, 21).values()
            )
            rows.append([work.name, *figures, figures[1] / figures[0]])
    print_table("CPU per HTTP call while recording, µs", ["Workload", *scopes, "capture() to plain"], rows)


SECTIONS = {
    item.__name__.removeprefix("measure_"): item
    for item in (
        measure_http,
        measure_instant,
        measure_start,
        measure_memory,
        measure_batch,
        measure_chain,
        measure_codecs,
        measure_streaming,
        measure_capture,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of: {', '.join(SECTIONS)} (default: all)")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; use some of: {', '.join(SECTIONS)}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))  # for 1,000 connections
    print(f"Python {platform.python_version()} on {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}.")
    for name in names:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
