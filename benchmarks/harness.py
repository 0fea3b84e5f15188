"""Shared by every benchmark: the peers' environments, CPU timing and tables. Peers import it too."""

import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

PEERS = Path(__file__).resolve().parents[1] / ".peers"
REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Each library has an environment of its own, so that another library's imports, plugins and pins do not affect it.
REQUIREMENTS = {
    "declaim": ["--editable", str(PEERS.parent)],
    "dspy": ["dspy==3.5.1", "numpy", "fastapi", "uvicorn", "httptools"],
    # gepa declares Python < 3.15, although it runs there. uv ignores such upper bounds, and pip needs an option.
    "dspy-optimizers": ["dspy==3.5.1", "numpy", "optuna", "gepa"],
    "baml": ["baml-py", "pydantic", "typing-extensions"],
    "pydantic-ai": ["pydantic-ai-slim[openai]"],
    "openai": ["openai"],
    "tokenizers": ["tokenizers>=1.0"],  # the `finetune` extra needs an earlier version
}

# Peers talk to loopback only: no telemetry, price download or version check.
OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "BAML_LOG": "off",
    "DO_NOT_TRACK": "1",
    "DSPY_CACHEDIR": str(PEERS / "dspy-cache"),
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


def get_peer_python(name: str) -> Path:
    """Return the Python of the peer's environment under .peers/, which is created on first use."""
    environment_directory = PEERS / name
    python = environment_directory / "bin" / "python"
    if python.exists():
        return python
    print(f"Installing {name} into {environment_directory}", file=sys.stderr)
    uv = shutil.which("uv")
    create = [sys.executable, "-m", "venv", *(["--without-pip"] if uv else []), environment_directory]
    install = [python, "-m", "pip", "install", "--ignore-requires-python"]
    if uv:
        install = [uv, "pip", "install", "--compile-bytecode", "-p", python]
    try:
        subprocess.run(create, check=True)
        subprocess.run([*install, "--quiet", *REQUIREMENTS[name]], check=True, stdout=sys.stderr)
    except BaseException:
        # A partial environment would be treated as complete next time.
        shutil.rmtree(environment_directory, ignore_errors=True)
        raise
    return python


def run_json(python: str | Path, script: str | Path, *arguments: object, timeout: float = 600) -> Any:
    """Run a script with telemetry off, and parse the last line that it prints as JSON."""
    command = [str(part) for part in (python, script, *arguments)]
    process = subprocess.run(
        command, env=os.environ | OFFLINE_ENVIRONMENT, capture_output=True, text=True, timeout=timeout
    )
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


@contextmanager
def serve_real_model(model: str = REAL_MODEL) -> Iterator[tuple[str, str]]:
    """Yield the base URL and key of a llama.cpp server for a peer, with llama-server's default of four slots.

    It runs on the embedded runtime, because conda-forge's llama-server is built without AVX2 and is ten times slower.
    """
    from declaim.lm.local.download import resolve_gguf_path
    from declaim.lm.local.server import build_server_params, start_server

    api_key = secrets.token_hex(16)
    params = build_server_params(resolve_gguf_path(model), api_key)
    params.n_ctx = 8192
    params.n_parallel = 4
    params.kv_unified = True
    server = start_server(params)
    yield f"{server.listening_address}/v1", api_key


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    """Return the CPU time of one run of `work`, over all threads."""
    before = time.process_time()
    work()
    return time.process_time() - before


def measure_cpu_per_call(call: Callable[[], object], *, seconds: float = 0.2, rounds: int = 3) -> float:
    """Return the CPU microseconds of a call: the median of several rounds, after one to warm up."""

    def measure_round() -> float:
        calls, deadline, before = 0, time.perf_counter() + seconds, time.process_time()
        while not calls or time.perf_counter() < deadline:
            call()
            calls += 1
        return (time.process_time() - before) / calls * 1e6

    measure_round()
    return statistics.median(measure_round() for _ in range(rounds))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Floats get three digits or are rounded to an integer, and None is a dash."""
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
