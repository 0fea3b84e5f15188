"""The requests, prompt characters and client CPU time of an agent's loop, beside DSPy's.

Each library's `ReAct` has its default settings, and is called synchronously. Its model is a script on loopback, and
its tool returns 500 characters a step. A character is uncached if it lies past the longest prefix that its request
shares with an earlier one, so that no provider's prefix cache could have it.
"""

import json
import statistics
import sys
import threading
from bisect import bisect_left
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness import get_peer_python, measure_cpu_seconds, print_table, run_json
from stub import build_chat_completion, build_http_response
from workloads import format_xml

STEP_COUNTS = (10, 100)
MIN_CPU_SECONDS = 2.0  # of each measurement
FINAL_TOOL_BY_LIBRARY = {"declaim": "finish", "dspy": "submit"}
THOUGHT = "I should read the next page."


def look_up(page: int) -> str:
    """Read one page of the archive."""
    return f"Page {page:03}. ".ljust(500, "x")


class ScriptedModel(ThreadingHTTPServer):
    """Answers each episode with `step_count` calls of `look_up`, and then a call of `final_tool`."""

    def __init__(self, step_count: int, final_tool: str) -> None:
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.calls = [*(("look_up", {"page": page}) for page in range(step_count)), (final_tool, {"answer": "42"})]
        self.prompts: list[str] = []

    def build_message(self, request: dict[str, Any]) -> dict[str, Any]:
        name, arguments = self.calls[len(self.prompts) % len(self.calls)]
        self.prompts.append(json.dumps([request.get("tools"), *request["messages"]]))
        if "tools" in request:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{len(self.prompts)}", "type": "function", "function": function}
            return {"role": "assistant", "content": THOUGHT, "tool_calls": [call]}
        tool_calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
        return {"role": "assistant", "content": format_xml({"next_thought": THOUGHT, "tool_calls": tool_calls})}


class RequestHandler(BaseHTTPRequestHandler):
    server: ScriptedModel
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body, _ = build_chat_completion("", [])
        body["choices"][0]["message"] = self.server.build_message(request)
        self.wfile.write(build_http_response(json.dumps(body).encode()))


def get_common_prefix_length(text: str, other: str) -> int:
    return bisect_left(range(1, len(text) + 1), True, key=lambda length: not other.startswith(text[:length]))


def count_uncached_characters(prompts: list[str]) -> int:
    total = 0
    for index, prompt in enumerate(prompts):
        prefix_lengths = [get_common_prefix_length(prompt, earlier) for earlier in prompts[:index]]
        total += len(prompt) - max(prefix_lengths, default=0)
    return total


def measure_episode_seconds(library_name: str, step_count: int, url: str) -> list[float]:
    """Return the CPU time of each episode, the first of which warms up. This runs in the library's own process."""
    library = __import__(library_name)
    library.configure(lm=library.LM("openai/stub", api_base=url, api_key="dummy", model_type="chat", cache=False))
    agent = library.ReAct("question -> answer", tools=[look_up], max_iters=step_count + 1)

    def run_episode() -> None:
        assert agent(question="What does the archive say?").answer == "42"

    durations: list[float] = []
    while sum(durations[1:]) < MIN_CPU_SECONDS:
        durations.append(measure_cpu_seconds(run_episode))
    return durations


def measure_library(library_name: str, step_count: int) -> list[object]:
    python = get_peer_python("dspy") if library_name == "dspy" else sys.executable
    with ScriptedModel(step_count, FINAL_TOOL_BY_LIBRARY[library_name]) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        durations = run_json(python, __file__, library_name, step_count, f"http://127.0.0.1:{model.server_port}/v1")
        model.shutdown()
    prompts = model.prompts[: step_count + 1]
    # A repeated request would consume a scripted call, so that its tool result would be missing.
    assert all(look_up(page) in prompts[-1] for page in range(step_count))
    request_count = len(model.prompts) / len(durations)
    seconds = statistics.median(durations[1:])
    character_counts = [f"{sum(map(len, prompts)):,}", f"{count_uncached_characters(prompts):,}"]
    return [library_name, step_count, request_count, *character_counts, seconds * 1000, seconds * 1e6 / step_count]


def main() -> None:
    rows = [measure_library(name, count) for count in STEP_COUNTS for name in FINAL_TOOL_BY_LIBRARY]
    header = ["Library", "Steps", "Requests", "Prompt characters", "Uncached", "CPU, ms", "CPU a step, µs"]
    print_table("One episode of an agent over HTTP", header, rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_episode_seconds(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
    else:
        main()
