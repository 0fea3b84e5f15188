"""Each feature at a usual size and at ten times that: python benchmarks/scaling.py [WORD ...]

Figures are this process's CPU time, which excludes the workers that run a model's scripts. Every answer is checked.
With words, only the rows whose titles contain one are run.
"""

import asyncio
import gc
import json
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from operator import truediv
from pathlib import Path
from typing import Any

import uvicorn
from harness import measure_cpu_seconds, print_table
from pydantic_core import to_jsonable_python
from scaling_calls import CALLS, Job, Json
from scaling_model import serve_model
from scaling_rows import run_file
from scaling_tasks import TASKS, assert_equal

import declaim

SECONDS = 0.1  # of CPU in each measurement

Run = Callable[[int], list[Any]]  # makes that many calls, and returns their results


@contextmanager
def open_sync(job: Job) -> Iterator[Run]:
    yield lambda count: [job.module(**job.inputs) for _ in range(count)]


@contextmanager
def open_async(job: Job) -> Iterator[Run]:
    async def run_calls(count: int) -> list[Any]:
        return [await job.module.acall(**job.inputs) for _ in range(count)]

    with asyncio.Runner() as runner:
        yield lambda count: runner.run(run_calls(count))


@contextmanager
def open_batch(job: Job) -> Iterator[Run]:
    yield lambda count: job.module.batch([job.inputs] * count, 16, disable_progress_bar=True)


@contextmanager
def open_stream(job: Job) -> Iterator[Run]:
    yield lambda count: [list(job.module.stream(**job.inputs))[-1] for _ in range(count)]


@contextmanager
def open_streamify(job: Job) -> Iterator[Run]:
    stream_outputs = declaim.streamify(job.module, async_streaming=False)
    yield lambda count: [list(stream_outputs(**job.inputs))[-1] for _ in range(count)]


@contextmanager
def open_command_line(job: Job) -> Iterator[Run]:
    """In this process: command_line.py times the start of a new one."""

    def run_calls(count: int) -> list[Json]:
        with tempfile.TemporaryDirectory() as directory:
            data_path = Path(directory, "in.jsonl")
            data_path.write_text(line * count)
            output_path, _ = run_file(job.module, data_path, ".jsonl")
            return [json.loads(row) for row in output_path.read_bytes().splitlines()]

    line = json.dumps(job.inputs) + "\n"
    yield run_calls


@contextmanager
def open_server(job: Job) -> Iterator[Run]:
    def post_request() -> Json:
        client.request("POST", "/run", body, {"content-type": "application/json"})
        return json.load(client.getresponse())

    body = json.dumps(job.inputs).encode()
    server = uvicorn.Server(uvicorn.Config(declaim.create_app(job.module), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(HTTPConnection(*listener.getsockname())) as client:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield lambda count: [post_request() for _ in range(count)]
        finally:
            server.should_exit = True
            thread.join()


INTERFACES = {
    "sync": open_sync,
    "async": open_async,
    "batch": open_batch,
    "stream": open_stream,
    "streamify": open_streamify,
    "command line": open_command_line,
    "server": open_server,
}


def measure_call(job: Job, interface: Callable[[Job], Any]) -> float:
    """Return the CPU milliseconds of one call, without the fixed cost of a run. The call count doubles as needed."""

    def read_cpu_time() -> float:
        client_seconds = time.thread_time() if interface is open_server else 0
        return time.process_time() - client_seconds

    with interface(job) as run_calls:
        run_calls(1)
        gc.freeze()  # or garbage collection would scan other calls' inputs
        durations: list[float] = []
        while not durations or durations[-1] - durations[0] < SECONDS:
            count, before = 2 ** len(durations), read_cpu_time()
            results = run_calls(count)
            durations.append(read_cpu_time() - before)
    assert_equal(
        [to_jsonable_python({name: result[name] for name in job.outputs}) for result in results], [job.outputs] * count
    )
    return 1000 * (durations[-1] - durations[0]) / (count - 1)


def measure_calls(is_selected: Callable[[str], bool]) -> Iterator[list[object]]:
    with serve_model() as url:
        for build_job, (title, usual_size) in CALLS.items():
            if is_selected(title):
                small, large = (measure_interfaces(build_job, size, url) for size in (usual_size, 10 * usual_size))
                yield [title.format(f"{usual_size:,}"), *small, None]
                yield [title.format(f"{10 * usual_size:,}"), *large, max(map(truediv, large, small, strict=True))]


def measure_interfaces(build_job: Callable[[int], Job], size: int, url: str) -> list[float]:
    job = build_job(size)
    job.module.set_lm(declaim.LM("openai/stub", api_base=f"{url}/{build_job.__name__}/{size}"))
    return [measure_call(job, interface) for interface in INTERFACES.values()]


def measure_task(prepare_task: Callable[[int, Path], Any], size: int) -> float:
    """Return the minimum CPU milliseconds of a few runs, since the first fills caches. A slow task runs once."""
    durations: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        work = prepare_task(size, Path(directory))
        gc.freeze()
        while (sum(durations) < SECONDS and len(durations) < 20) or (len(durations) == 1 and durations[0] < 1.5):
            durations.append(measure_cpu_seconds(work))
    return 1000 * min(durations)


def measure_tasks(is_selected: Callable[[str], bool]) -> Iterator[list[object]]:
    for title, usual_size, prepare_task in TASKS:
        if is_selected(title):
            small, large = (measure_task(prepare_task, size) for size in (usual_size, 10 * usual_size))
            yield [title.format("N"), f"{usual_size:,}", small, large, large / small]


def main(keywords: list[str]) -> None:
    def is_selected(title: str) -> bool:
        return not keywords or any(word in title for word in keywords)

    print_table(
        "CPU ms for a call to a model on loopback", ["call", *INTERFACES, "worst growth"], measure_calls(is_selected)
    )
    print_table("CPU ms with an instant model", ["task", "N", "at N", "at 10 N", "growth"], measure_tasks(is_selected))


if __name__ == "__main__":
    main(sys.argv[1:])
