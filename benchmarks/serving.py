"""Requests a second through the server, beside DSPy behind FastAPI: python benchmarks/serving.py

Each server is one uvicorn process whose model is the loopback stub. Every answer is checked against its input.
"""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time

from harness import OFFLINE_ENVIRONMENT, get_peer_python, print_table
from libraries import build_declaim_program, build_dspy_call
from stub import serve_stub
from workloads import WORKLOADS

CONNECTIONS, SECONDS = 32, 4.0
WORKLOAD = WORKLOADS["small"]


def run_server(library: str, url: str) -> None:
    if library == "declaim":
        import declaim

        declaim.serve(build_declaim_program(WORKLOAD, url), port=0)
        return
    import fastapi
    import pydantic
    import uvicorn

    class Question(pydantic.BaseModel):
        question: str

    app, call_program = fastapi.FastAPI(), build_dspy_call(WORKLOAD, url, "async", tuned=library == "DSPy tuned")

    @app.post("/run")
    async def handle_run(body: Question) -> dict[str, str]:
        return {"answer": (await call_program(body.question)).answer}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving on port :{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


async def generate_load(port: int, seconds: float) -> tuple[int, float]:
    """Requests answered, and the rate. Bare sockets, as an HTTP client would cost as much as the server."""
    head = b"POST /run HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"

    async def run_client() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count = 0
        while time.perf_counter() < started + seconds:
            text = WORKLOAD.generate_input()
            body = json.dumps({"question": text}).encode()
            writer.write(head % (len(body), body))
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            if (answer := json.loads(await reader.readexactly(int(length)))) != {"answer": text.split()[0]}:
                raise AssertionError(f"{text} was answered with {answer}")
            count += 1
        writer.close()
        return count

    started = time.perf_counter()
    total = sum(await asyncio.gather(*(run_client() for _ in range(CONNECTIONS))))
    return total, total / (time.perf_counter() - started)


def measure_library(library: str, url: str) -> list[object]:
    import psutil

    python = sys.executable if library == "declaim" else get_peer_python("dspy")
    command = [python, __file__, library, url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | OFFLINE_ENVIRONMENT) as server:
        try:
            port = next(int(line.rpartition(":")[2]) for line in server.stderr if line.startswith("Serving on"))
            process = psutil.Process(server.pid)
            asyncio.run(generate_load(port, SECONDS / 2))
            memory, cpu = process.memory_info().rss, sum(process.cpu_times()[:2])
            count, rate = asyncio.run(generate_load(port, SECONDS * 2))
            cpu_seconds = sum(process.cpu_times()[:2]) - cpu
            return [
                library,
                rate,
                cpu_seconds / count * 1e6,
                f"{count:,}",
                (process.memory_info().rss - memory) / 2**20,
            ]
        finally:
            server.kill()


def main() -> None:
    with serve_stub() as url:
        rows = [measure_library(library, url) for library in ("declaim", "DSPy", "DSPy tuned")]
    speedup = rows[0][1] / max(row[1] for row in rows[1:])
    header = ["Library", "Requests a second", "CPU per request, µs", "Requests", "Memory growth, MB"]
    print_table(f"One server process, {CONNECTIONS} connections", header, rows)
    cpu_ratio = min(row[2] for row in rows[1:]) / rows[0][2]
    print(f"\n{speedup:.2f} times the requests a second of the faster DSPy, which uses {cpu_ratio:.2f} times the CPU.")


if __name__ == "__main__":
    run_server(*sys.argv[1:]) if sys.argv[1:] else main()
