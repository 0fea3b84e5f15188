"""Batches against loopback servers that fail and that limit. The faults and the limits are simulated."""

import asyncio
import gc
import math
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from harness import print_table
from libraries import build_declaim_program
from stub import build_http_response, build_reply
from workloads import WORKLOADS

import declaim

RATE_LIMIT = 200
CONCURRENCY = 256
FAULTS = ("429", "500", "reset", "stall", "half body")
WORKLOAD = WORKLOADS["small"]
FaultPolicy = Callable[[float], str | None]  # from the time of a request to its fault


def create_fault_injector() -> FaultPolicy:
    rng = random.Random(0)
    return lambda _: rng.choice(FAULTS) if rng.random() < 0.3 else None


def create_token_bucket(burst: int) -> FaultPolicy:
    full_at = -math.inf

    def choose_fault(now: float) -> str | None:
        nonlocal full_at
        if full_at - now > (burst - 1) / RATE_LIMIT:
            return "429"
        full_at = max(full_at, now) + 1 / RATE_LIMIT
        return None

    return choose_fault


def create_fixed_window() -> FaultPolicy:
    request_counts: Counter[int] = Counter()

    def choose_fault(now: float) -> str | None:
        request_counts[int(now)] += 1
        return "429" if request_counts[int(now)] > RATE_LIMIT else None

    return choose_fault


def create_sliding_window() -> FaultPolicy:
    admitted = deque([-math.inf], maxlen=RATE_LIMIT)

    def choose_fault(now: float) -> str | None:
        if len(admitted) == RATE_LIMIT and admitted[0] > now - 1:
            return "429"
        admitted.append(now)
        return None

    return choose_fault


LIMITERS = {
    "token bucket of 200": lambda: create_token_bucket(200),
    "token bucket of 20": lambda: create_token_bucket(20),
    "fixed window": create_fixed_window,
    "sliding window": create_sliding_window,
}


async def run_server(choose_fault: FaultPolicy, retry_after: str) -> None:
    rate_limit_response = build_http_response(b'{"error": {"message": "slow down"}}', b"429 Too Many Requests")
    if retry_after:
        rate_limit_response = rate_limit_response.replace(b"\r\n", f"\r\nretry-after: {retry_after}\r\n".encode(), 1)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                fault, reply = choose_fault(time.monotonic()), build_reply(b"completions", body)
                if fault == "reset":
                    linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    return
                if fault == "half body":
                    writer.write(reply[:-100])
                    return
                if fault != "stall":
                    writer.write(
                        {
                            "429": rate_limit_response,
                            "500": build_http_response(b"{}", b"500 Internal Server Error"),
                            None: reply,
                        }[fault]
                    )
        except OSError, asyncio.IncompleteReadError:
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextmanager
def start_server(kind: str, retry_after: str = "") -> Iterator[str]:
    with subprocess.Popen([sys.executable, __file__, kind, retry_after], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


async def run_batch(url: str, rows: int, concurrency: int | None = None, **options: Any) -> Counter[str]:
    """Return the count of each row outcome, the seconds and requests spent, and the tasks and sockets still open."""
    program = build_declaim_program(WORKLOAD, url, **options)
    texts = [WORKLOAD.generate_input() for _ in range(rows)]
    concurrency_option = {"max_concurrency": concurrency} if concurrency else {}
    with declaim.Budget() as budget:
        results = await declaim.aforward_all(
            program, [{"question": text} for text in texts], progress=False, **concurrency_option
        )
    counts = Counter(seconds=budget.spent.seconds, requests=budget.spent.lm_calls, tasks=len(asyncio.all_tasks()) - 1)
    counts["sockets"] = count_open_sockets()
    for text, result in zip(texts, results, strict=True):
        if isinstance(result, Exception):
            counts["typed" if isinstance(result, declaim.LMError) else "wrong"] += 1
        else:
            counts["correct" if result.answer == text.split()[0] else "wrong"] += 1
    return counts


def count_open_sockets() -> int:
    return len(psutil.Process().net_connections("all"))


def measure_faults() -> bool:
    with start_server("faulty") as url:
        threads, sockets = threading.active_count(), count_open_sockets()
        gc.disable()  # a socket that only the collector would close is a leak
        counts = asyncio.run(run_batch(url, 10_000, CONCURRENCY, stall_timeout=1))
        # Until the loop closes, each caller may keep one idle connection, and the loop has a pair of its own.
        leaked_sockets = max(count_open_sockets() - sockets, counts["sockets"] - sockets - CONCURRENCY - 2)
        leaks = [counts["tasks"], threading.active_count() - threads, leaked_sockets]
        gc.enable()
    print_table(
        f"10,000 calls, {CONCURRENCY} at a time, while 30% of requests fail ({', '.join(FAULTS)})",
        ["Correct", "Typed error", "Anything else", "Requests", "Seconds", "Leaked tasks", "Threads", "Sockets"],
        [[*(counts[name] for name in ("correct", "typed", "wrong", "requests", "seconds")), *leaks]],
    )
    return not counts["wrong"] and not any(leaks)


def measure_rate_limits(rows: int = 3000) -> None:
    async def measure_limiter(kind: str, retry_after: str, url: str) -> list[object]:
        counts = await run_batch(url, rows)
        share = counts["correct"] / counts["seconds"] / RATE_LIMIT
        return [
            kind,
            retry_after or None,
            rows - counts["correct"],
            f"{share:.0%}",
            counts["requests"] / rows,
        ]

    async def measure_limiter_pair(kind: str) -> list[list[object]]:
        with start_server(kind) as url_without_header, start_server(kind, "1") as url_with_header:
            return await asyncio.gather(
                measure_limiter(kind, "", url_without_header), measure_limiter(kind, "1", url_with_header)
            )

    print_table(
        f"{rows:,} rows with default settings, against {RATE_LIMIT} requests a second (a burst can exceed 100%)",
        ["Limiter", "Retry-After", "Rows lost", "Share of the rate", "Requests a row"],
        [row for kind in LIMITERS for row in asyncio.run(measure_limiter_pair(kind))],
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(run_server({"faulty": create_fault_injector, **LIMITERS}[sys.argv[1]](), sys.argv[2]))
    else:
        is_correct = measure_faults()
        measure_rate_limits()
        sys.exit(not is_correct)
