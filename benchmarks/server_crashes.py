"""Approvals through two servers that are killed at random: python benchmarks/server_crashes.py [--store URL]

Each run needs two approvals. A client sends each request to a random server, and repeats it until one responds.
The model is scripted. The tool appends a line to a file, which is the record of how often it ran.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

APPROVALS_BETWEEN_KILLS = (1, 16)
CLIENT_COUNT = 16
REQUEST_TIMEOUT_SECONDS = 120


def run_server(listener: socket.socket, store: str | Path, payments_path: Path, lease_seconds: float) -> None:
    import uvicorn

    import declaim
    from declaim.serving import run_entry

    run_entry.LEASE_SECONDS = lease_seconds

    def pay(payment: str) -> str:
        """Make a payment."""
        time.sleep(random.uniform(0, 0.05))
        with open(payments_path, "a") as file:
            file.write(f"{payment}\n")
        time.sleep(random.uniform(0, 0.05))
        return "PAID"

    def answer_request(messages: list[dict[str, str]]) -> dict[str, object]:
        last_message = messages[-1]["content"]
        if "PAID" in last_message or "outcome is unknown" in last_message:
            return {"outcome": "paid" if "PAID" in last_message else "unknown"}
        payment = next(word for word in last_message.split() if word.startswith("payment-"))
        return {"next_thought": "", "next_tool_name": "pay", "next_tool_args": {"payment": payment}}

    tools = [declaim.Tool(pay, needs_approval=True)]
    agent = declaim.RespAct("payment -> outcome", tools, lm=declaim.DummyLM(answer_request))

    def make_payments(payments: list[str]) -> dict[str, str]:
        return {payment: agent(payment=payment).outcome for payment in payments}

    app = declaim.create_app(declaim.module(make_payments), store=store)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


class ServerProcess:
    """A server whose port stays the same across restarts. It is forked, so that a restart skips the imports."""

    def __init__(self, *arguments: object) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.arguments = (self.listener, *arguments)
        self.start_process()

    def start_process(self) -> None:
        self.process = multiprocessing.get_context("forkserver").Process(target=run_server, args=self.arguments)
        self.process.start()

    def kill_process(self) -> None:
        self.process.kill()
        self.process.join()


def post_until_answered(ports: list[int], path: str, body: object, events: list[str]) -> tuple[int, dict]:
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", random.choice(ports), timeout=60)) as connection:
                connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
                response = connection.getresponse()
                data = json.load(response)
        except OSError, http.client.HTTPException:
            events.append("Requests interrupted by a kill")
            continue
        if data.get("error", {}).get("type") not in ("InProgress", "RunTakenOverError"):
            return response.status, data
    raise TimeoutError(f"{path} was not answered in {REQUEST_TIMEOUT_SECONDS} seconds.")


def complete_run(ports: list[int], index: int, events: list[str]) -> dict[str, str]:
    """Start a run and approve its calls. Return the reported outcome of each payment."""
    payments = [f"payment-{index}-a", f"payment-{index}-b"]
    status, data = post_until_answered(ports, "/run", {"payments": payments}, events)
    while status == 202:
        events.append("Approvals")
        status, data = post_until_answered(ports, "/resume", {"id": data["approval"]["id"], "approved": True}, events)
    if status != 200:
        print(f"Run {index}: {status} {data}", file=sys.stderr)
        events.append("Runs lost")
        return {}
    return data["result"]


def measure_crashes(approval_count: int, directory: Path, store: str | None, lease_seconds: float) -> Counter[str]:
    """Complete `approval_count` approvals while the servers are killed, and count what happened."""
    payments_path = directory / "payments.txt"
    payments_path.touch()
    events: list[str] = []
    is_done = threading.Event()
    servers = [ServerProcess(store or directory / "store.sqlite3", payments_path, lease_seconds) for _ in range(2)]

    def kill_repeatedly() -> None:
        # Paced by progress, so that the number of kills does not depend on the machine's speed.
        next_count = random.randint(*APPROVALS_BETWEEN_KILLS)
        while not is_done.wait(random.uniform(0, 0.2)):
            if events.count("Approvals") >= next_count:
                server = random.choice(servers)
                server.kill_process()
                events.append("Kills")
                server.start_process()
                next_count = events.count("Approvals") + random.randint(*APPROVALS_BETWEEN_KILLS)

    kill_thread = threading.Thread(target=kill_repeatedly)
    kill_thread.start()
    ports = [server.port for server in servers]
    try:
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            results = list(clients.map(lambda index: complete_run(ports, index, events), range(approval_count // 2)))
    finally:
        is_done.set()
        kill_thread.join()
        for server in servers:
            server.kill_process()
            server.listener.close()
    outcomes = {payment: outcome for result in results for payment, outcome in result.items()}
    executions = Counter(payments_path.read_text().split())
    unknown = [payment for payment, outcome in outcomes.items() if outcome == "unknown"]
    paid = outcomes.keys() - unknown
    counts = Counter({"Approvals": 0, "Kills": 0, "Requests interrupted by a kill": 0, "Runs lost": 0})
    counts.update(events)
    counts["Tools that ran twice"] = sum(count > 1 for count in executions.values())
    counts["Tools reported as done that did not run"] = sum(payment not in executions for payment in paid)
    counts["Tools reported as interrupted"] = len(unknown)
    counts["Interrupted tools that had taken effect"] = sum(payment in executions for payment in unknown)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--approvals", type=int, default=500)
    parser.add_argument("--store", help="a postgresql:// URL, instead of a temporary SQLite file")
    parser.add_argument("--lease-seconds", type=float, default=5.0, help="the library's value by default")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["declaim.serving.server", "declaim.testing.dummy_lm"])
    with tempfile.TemporaryDirectory() as directory:
        counts = measure_crashes(options.approvals, Path(directory), options.store, options.lease_seconds)
    if options.json:
        print(json.dumps(counts))
        return
    from harness import print_table

    print_table("Two server processes, killed with SIGKILL", ["Event", "Count"], [list(row) for row in counts.items()])


if __name__ == "__main__":
    main()
