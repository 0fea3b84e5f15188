"""Take one measurement of one library, in a fresh process, and print it as JSON. calls.py runs this.

Usage: worker.py MEASURE LIBRARY WORKLOAD MODE URL COUNT
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial

from libraries import LIBRARIES, Call, build_declaim_program
from workloads import WORKLOADS, Workload

BATCH_SECONDS = 8.0  # long enough that the first and last waves count for little
Build = Callable[[], Call]


class RowRunner:
    """Runs batches of fresh inputs and checks every answer: one at a time, or `in_flight` at once."""

    def __init__(self, build: Build, work: Workload, mode: str, in_flight: int) -> None:
        self.work, self.in_flight, self.calls, self.loop = work, in_flight, 0, None
        if mode != "async":
            self.call = build()
            return
        import asyncio

        async def build_on_loop() -> Call:
            return build()

        self.loop = asyncio.new_event_loop()
        self.call = self.loop.run_until_complete(build_on_loop())

    def run(self, count: int) -> tuple[float, float]:
        """The CPU and wall seconds that `count` rows took."""
        self.calls += count
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        self.run_inputs(self.work.generate_input() for _ in range(count))
        return time.process_time() - cpu_start, time.perf_counter() - wall_start

    def run_inputs(self, texts) -> None:
        if self.loop is None:
            for text in texts:
                self.work.check(text, self.call(text))
            return
        import asyncio

        async def take_rows() -> None:
            for text in texts:
                self.work.check(text, await self.call(text))

        self.loop.run_until_complete(
            asyncio.gather(*[self.loop.create_task(take_rows()) for _ in range(self.in_flight)])
        )


class DeclaimBatch(RowRunner):
    """declaim has a batch call of its own, so that is what its rate is taken on."""

    def run_inputs(self, texts) -> None:
        from declaim import forward_all

        texts = list(texts)
        inputs = [{self.work.input_name: text} for text in texts]
        for text, result in zip(texts, forward_all(self.call, inputs, max_concurrency=self.in_flight), strict=True):
            self.work.check(text, result)


def measure_cpu(rows: RowRunner, _: int) -> dict[str, float]:
    rows.run(rows.in_flight)  # imports and connections
    trial_count = max(rows.in_flight, 3)
    count = max(trial_count, int(0.25 * trial_count / rows.run(trial_count)[0]))
    return {"microseconds": sorted(rows.run(count)[0] for _ in range(3))[1] / count * 1e6}


def measure_rate(rows: RowRunner, in_flight: int) -> dict[str, float]:
    rows.run(1)
    wall = rows.run(in_flight)[1]  # opens the connections
    count = in_flight * max(1, round(BATCH_SECONDS / wall))
    return {"per_second": count / rows.run(count)[1]}


def measure_first_call(rows: RowRunner, _: int) -> dict[str, float]:
    rows.run(1)
    return {"answered_at": time.time(), "cpu": time.process_time()}


def measure_memory(rows: RowRunner, count: int) -> dict[str, float]:
    import resource

    rows.run(10)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows.run(count)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"megabytes": growth / (2**20 if sys.platform == "darwin" else 2**10)}


def main(measure: str, library: str, workload: str, mode: str, url: str, count: str) -> None:
    work = WORKLOADS[workload]
    if measure == "rate" and library == "declaim":
        rows: RowRunner = DeclaimBatch(partial(build_declaim_program, work, url), work, "sync", int(count))
    else:
        in_flight = int(count) if mode == "async" else 1
        rows = RowRunner(partial(LIBRARIES[library][1], work, url, mode), work, mode, in_flight)
    measures = {"cpu": measure_cpu, "rate": measure_rate, "first": measure_first_call, "memory": measure_memory}
    figures = measures[measure](rows, int(count))
    print(json.dumps({**figures, "calls": rows.calls}), flush=True)
    os._exit(0)  # the peers' clients are still open, and would log errors at exit


if __name__ == "__main__":
    main(*sys.argv[1:])
