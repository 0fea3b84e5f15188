"""Install outside the checkout, bare and with each extra, and run a job that needs it: python .ci/installs.py

Name the interpreters to try as arguments, and any extras to leave out with --skip. The wheel is installed with each
extra. The git URL takes HEAD and builds the same package, so it is installed bare and with `all`.
Needs uv beside this Python or on PATH.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])) or "uv"
MAX_DISTRIBUTIONS = 20
# The cloud SDKs must not look for credentials on a metadata server.
ENVIRONMENT = os.environ | {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

# Every install makes a typed call over a real socket, then evaluates, optimizes and saves.
MAIN_JOB = """
import http.server, json, subprocess, sys, threading, declaim

text = '{"n": 7}'
replies = {
    "completions": {
        "choices": [{"message": {"content": text}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 3},
    },
    "converse": {"output": {"message": {"role": "assistant", "content": [{"text": text}]}}, "stopReason": "end_turn"},
    "generateContent": {"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}]},
    "traces": {},
}
paths = []

class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        paths.append(self.path)
        body = json.dumps(next(reply for suffix, reply in replies.items() if self.path.endswith(suffix))).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%s" % (len(body), body))

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}/v1"
declaim.configure(lm=declaim.LM("openai/gpt-4o-mini", api_base=url))
predictor, rows = declaim.Predict("q -> n: int"), [{"q": f"row {n}", "n": 7} for n in range(12)]
metric = declaim.field_match("n")
assert predictor(q="x").n == 7 and declaim.Evaluate(devset=rows, metric=metric)(predictor).score == 100
declaim.optimize(predictor, trainset=rows, metric=metric).save("state.json")
declaim.Evaluate(devset=rows, metric=metric)(predictor.load("state.json")).save_html("report.html")
"""
JOBS = {
    "local": """
lm = declaim.LM("local/HuggingFaceTB/SmolLM2-135M-Instruct")
assert type(predictor(q="Two plus two?", lm=lm).n) is int
""",
    "finetune": """
student = declaim.Predict("q -> n: int", lm=declaim.LM("local/HuggingFaceTB/SmolLM2-135M-Instruct"))
assert declaim.BootstrapFinetune(output_directory=".").compile(student, trainset=rows)(q="x").n == 7
""",
    "cli": """
declaim.Program.from_module(predictor).save("predictor.yaml")
command = [sys.prefix + "/bin/declaim", "run", "predictor.yaml", "--q", "x"]
command += ["--lm", "openai/m", "--api-base", url, "--json"]
assert json.loads(subprocess.check_output(command))["n"] == 7
""",
    "serve": "import uvicorn; uvicorn.Config(declaim.create_app(predictor)).load()",
    "postgres": """
from declaim.serving.store import PostgresStore
PostgresStore(f"postgresql://127.0.0.1:{server.server_port}/unused")  # loads the driver, and connects on first use
""",
    "bedrock": """
lm = declaim.LM("bedrock/us.anthropic.claude-sonnet-5-5", api_base=url, api_key="dummy")
assert predictor(q="x", lm=lm).n == 7 and "botocore" in sys.modules
""",
    "vertex": """
import google.auth.transport.requests  # refreshes default credentials, which are never sent to an api_base
lm = declaim.LM("vertex_ai/gemini-2.5-flash", api_base=url, api_key="dummy", vertex_project="dummy")
assert predictor(q="x", lm=lm).n == 7
""",
    "classifier": """
teacher = declaim.DummyLM(lambda chat: {"is_odd": "odd" in chat[-1]["content"]})
labeler = declaim.Predict("q -> is_odd: bool", lm=teacher)
questions = [{"q": f"{'odd' if n % 2 else 'even'} number {n}"} for n in range(300)]
assert declaim.report_of(declaim.Distill().compile(labeler, trainset=questions)).model_share < 0.5
""",
    "otlp": """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(endpoint=url + "/traces")))
with declaim.context(callbacks=[declaim.OpenTelemetry(tracer_provider=provider)]): predictor(q="x")
assert "/v1/traces" in paths
""",
    "mcp": "import declaim.tools.mcp, mcp",
    "code": """
def double(n: int): return 2 * n
assert "42" in str(declaim.ToolSet.code_mode([double])["run_js"](code="return await double({n: 21})"))
""",
    "ray": "assert sys.version_info >= (3, 15) or predictor.batch(rows, ray=1)[0].n == 7",
    "otel": "with declaim.context(callbacks=[declaim.OpenTelemetry()]): assert predictor(q='x').n == 7",
    "prices": "assert predictor(q='x').metadata.usage.cost > 0",
    "xlsx": """
import openpyxl
book = openpyxl.Workbook()
book.active.append(["q", "n"]), book.active.append(["x", 7]), book.save("rows.xlsx")
assert declaim.load_examples("rows.xlsx", signature=predictor)[0].n == 7
""",
    "pickle": """
predictor.save("whole", save_program=True)
assert declaim.load("whole", allow_pickle=True)(q="x").n == 7
""",
    "embeddings": """
nearest = declaim.KNNFewShot(vectorizer=lambda texts: [[1, len(t)] for t in texts]).compile(predictor, trainset=rows)
assert nearest(q="x").n == 7
""",
    "mipro": """
writer = declaim.DummyLM(lambda _: {"proposed_instruction": "Count.", "summary": "Rows."})
assert declaim.MIPROv2(metric, prompt_model=writer).compile(predictor, trainset=rows)(q="x").n == 7
""",
}


def run_command(*command: object, directory: Path) -> str:
    process = subprocess.run(list(map(str, command)), cwd=directory, env=ENVIRONMENT, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{process.stderr[-3000:]}")
    return process.stdout


def check_install(python: str, source: str, extra: str) -> int:
    """Install `extra` in a new environment, run its job, and return the number of installed distributions."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        interpreter = directory / "env" / "bin" / "python"
        run_command(UV, "venv", "--python", python, "env", directory=directory)
        run_command(
            UV,
            "pip",
            "install",
            "-p",
            interpreter,
            f"declaim{f'[{extra}]' if extra else ''} @ {source}",
            directory=directory,
        )
        jobs = [JOBS[extra]] if extra not in ("", "all") else []
        if extra == "all":
            jobs = [job for job_extra, job in JOBS.items() if job_extra != "finetune"]
        (directory / "job.py").write_text("\n".join([MAIN_JOB, *jobs]))
        run_command(interpreter, "job.py", directory=directory)
        return len(
            json.loads(run_command(UV, "pip", "list", "-p", interpreter, "--format", "json", directory=directory))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--skip", action="append", default=[], choices=JOBS, metavar="EXTRA")
    options = parser.parse_args()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys() - {"dev"}
    if missing_extras := extras - JOBS.keys() - {"all"}:
        sys.exit(f"JOBS has no job for the extras {sorted(missing_extras)}.")
    with tempfile.TemporaryDirectory() as dist:
        run_command(UV, "build", "--out-dir", dist, directory=ROOT)
        wheel_url = next(Path(dist).glob("*.whl")).as_uri()
        installs = [("wheel", wheel_url, extra) for extra in ["", *sorted(extras - set(options.skip))]]
        installs += [("git", f"git+{ROOT.as_uri()}", extra) for extra in ["", "all"]]
        for python in options.pythons:
            for kind, source, extra in installs:
                count = check_install(python, source, extra)
                print(f"{python}, {kind}, {extra or 'bare'}: works, {count} distributions", flush=True)
                if not extra and count > MAX_DISTRIBUTIONS:
                    sys.exit(f"A bare install may have at most {MAX_DISTRIBUTIONS}.")


if __name__ == "__main__":
    main()
