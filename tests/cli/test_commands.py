import json
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from support.command_line import (
    TRIAGE,
    get_error_line,
    get_lm_arguments,
    get_user_message,
    reply_with_team,
    run_cli,
    start_cli,
    write_table,
)
from support.http_stub import HttpStub, make_error_reply
from support.program_files import build_one_step_file

from declaim import Predict, Program

EXAMPLE = Path(__file__).parents[2] / "examples" / "support.yaml"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "program-v1.yaml"


def test_help_imports_no_heavy_modules():
    code = "import sys; from declaim.cli.main import main\ntry: main(['run', '--help'])\nfinally: print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--api-key-env" in out
    assert not {"pydantic", "asyncio", "yaml", "aiohttp", "declaim.core"} & set(out.splitlines()[-1].split())


def test_run_reads_inputs_from_flags_and_stdin(tmp_path):
    with HttpStub(json.dumps({"answer": "é", "sure": True})) as stub:
        arguments = ["run", "the_text, data, n: int -> answer, sure: bool", "--the-text", "-", "--input", "data=--x=1"]
        result = run_cli(
            tmp_path, *arguments, "--n", "-5", *get_lm_arguments(stub), stdin="piped\n", env={"OPENAI_API_KEY": "dummy"}
        )
        as_json = run_cli(tmp_path, *arguments, "--n=1", *get_lm_arguments(stub), "--json")
    assert result.stdout == "answer: é\nsure: true\n"
    assert json.loads(as_json.stdout) == {"answer": "é", "sure": True}
    assert all(part in get_user_message(stub.requests[0]) for part in ("piped", "--x=1", "-5"))
    assert "authorization" not in stub.requests[0].headers


@pytest.mark.parametrize(
    ("arguments", "error_text"),
    [
        (["frobnicate"], "invalid choice"),
        (["optimise"], "maybe you meant 'optimize'?"),
        (["run", "question"], "is not a program"),
        (["run", "q -> a: Strr"], "'Strr' is unknown"),
        (["run", "q -> a", "--q", "x"], "Add --lm"),
        (["run", "q -> a"], "Add --q VALUE"),
        (["run", "q -> a", "--q", "x", "--dta", "in.csv"], "--dta is neither an option nor an input"),
        (["run", "n: int -> a", "--n", "3.7"], "--n: cannot read '3.7'"),
        (["run", "q -> a", "--lm", "openai/x", "--api-key-env", "dummy-pasted-key"], "variable of that name is not"),
        (["run", "q -> a", "--data", "in.csv", "--out", "."], "is a directory"),
        (["run", "missing:thing"], "No module named 'missing'"),
        (["check", "gone.yaml"], "gone.yaml: No such file"),
        (["view", "gone.jsonl"], "gone.jsonl"),
        (["serve", "q -> a", "--port", "0"], "Add --lm"),
    ],
)
def test_usage_error_prints_one_line(tmp_path, arguments, error_text):
    assert error_text in get_error_line(tmp_path, *arguments)


def test_exit_code_distinguishes_invalid_reply_from_unavailable_model(tmp_path):
    with HttpStub(make_error_reply(401, "bad\nkey \x1b[2J dummy-secret"), "nonsense") as stub:
        arguments = ["run", TRIAGE, "--message", "x", *get_lm_arguments(stub), "--api-key-env", "K"]
        error_text = get_error_line(tmp_path, *arguments, code=3, env={"K": "dummy-secret"})
        get_error_line(tmp_path, *arguments, code=1, env={"K": "dummy-secret"})
    assert "\x1b" not in error_text
    assert "dummy-secret" not in error_text


def test_program_file_uses_only_allowed_endpoints_and_tools(tmp_path):
    (tmp_path / "mine.py").write_text("def stock(sku: str) -> int:\n    return 4\n")
    with HttpStub(json.dumps({"answer": "four"})) as stub:
        top = f"tools: [stock]\nmodels: {{m: {{model: openai/x, api_base: '{stub.url}'}}}}\noutputs: {{a: ask.answer}}"
        (tmp_path / "p.yaml").write_text(build_one_step_file(step="model: m\n    tools: [stock]", top=top))
        arguments, env = ["run", "p.yaml", "--question", "q"], {"K": "dummy-key"}
        assert "--allow-endpoint" in get_error_line(tmp_path, *arguments, env=env)
        assert "--tool" in get_error_line(tmp_path, *arguments, "--allow-endpoint", stub.url, env=env)
        assert not stub.requests
        result = run_cli(tmp_path, *arguments, "--allow-endpoint", f"K={stub.url}", "--tool", "mine.py:stock", env=env)
    assert (result.stdout, stub.requests[0].headers["authorization"]) == ("four\n", "Bearer dummy-key")


def test_check_lists_requirements_and_prints_canonical_text(tmp_path):
    summary = json.loads(run_cli(tmp_path, "check", FIXTURE, "--json").stdout)
    assert (summary["tools"], summary["functions"], summary["models"]) == (["stock"], ["clean"], ["openai/small"])
    assert summary["outputs"]["answer"] == "str | None"
    assert run_cli(tmp_path, "check", FIXTURE, "--canonical").stdout == FIXTURE.read_text()
    (tmp_path / "p.yaml").write_text(FIXTURE.read_text().replace("read.lines", "read.code"))
    line = FIXTURE.read_text().splitlines().index("      lines: read.lines") + 1
    assert f"p.yaml, line {line}: steps.answer.with.lines" in get_error_line(tmp_path, "check", "p.yaml")


def test_prompt_prints_request_without_sending_it(tmp_path):
    write_table(tmp_path / "in.csv", ["message"], ["short"], ["long " * 800])
    with HttpStub(reply_with_team) as stub:
        arguments = [TRIAGE, *get_lm_arguments(stub), "--price", "1,2", "--json"]
        one = json.loads(run_cli(tmp_path, "prompt", *arguments, "--message", "short").stdout)
        both = json.loads(run_cli(tmp_path, "prompt", *arguments, "--data", "in.csv").stdout)["estimate"]
        text = run_cli(tmp_path, "prompt", EXAMPLE, "--message", "my words").stdout
        assert not stub.requests
        run_cli(tmp_path, "run", *arguments, "--message", "short")
    assert one["requests"][0]["messages"] == stub.requests[0].json["messages"]
    assert one["estimate"]["cost"] == pytest.approx((one["estimate"]["prompt_tokens"] + 2 * 100) / 1e6)
    assert both["prompt_tokens"] == pytest.approx(2 * one["estimate"]["prompt_tokens"] + 1000, abs=5)
    assert (text.count("my words"), text.count("known only after")) == (2, 2)


def test_view_renders_trace_as_html(tmp_path):
    with HttpStub(reply_with_team) as stub:
        run_cli(
            tmp_path, "run", TRIAGE, "--message", "a charge </script>", *get_lm_arguments(stub), "--trace", "t.jsonl"
        )
    page = run_cli(tmp_path, "view", "t.jsonl").stdout
    assert (page.startswith("<!doctype html>"), "a charge" in page, "charge </script>" in page) == (True, True, False)
    assert json.loads(run_cli(tmp_path, "view", "t.jsonl", "--json").stdout)["out"] == "t.html"
    assert (tmp_path / "t.html").read_text() == page


def test_eval_reports_score_and_enforces_min_score(tmp_path):
    write_table(tmp_path / "dev.csv", ["Message", "Team"], *[["charge", "billing"]] * 3, ["refund", "billing"])
    write_table(tmp_path / "bare.csv", ["Message"], ["charge"])
    (tmp_path / "mine.py").write_text("def always_one(example, pred):\n    return 1\n")
    with HttpStub(reply_with_team) as stub:
        arguments = ["eval", TRIAGE, *get_lm_arguments(stub), "--data"]
        assert "has no labels" in get_error_line(tmp_path, *arguments, "bare.csv")
        assert not stub.requests
        result = run_cli(tmp_path, *arguments, "dev.csv", "--json", "--min-score", 80, "--out", "r.html", code=1)
        assert "100" in run_cli(tmp_path, *arguments, "dev.csv", "--metric", "mine:always_one").stdout
    assert (json.loads(result.stdout)["score"], "below --min-score" in result.stderr) == (75, True)
    assert "refund" in (tmp_path / "r.html").read_text()


def test_optimize_writes_program_file_or_state(tmp_path):
    rows = [[f"{word} {n}", team] for n in range(20) for word, team in (("charge", "billing"), ("crash", "tech"))]
    write_table(tmp_path / "train.csv", ["message", "team"], *rows)

    def reply_correctly_with_demos(request):
        return reply_with_team(request) if len(request.json["messages"]) > 2 else json.dumps({"team": "tech"})

    with HttpStub(reply_correctly_with_demos) as stub:
        arguments = ["optimize", TRIAGE, *get_lm_arguments(stub), "--data", "train.csv", "--max-calls", 120]
        report = json.loads(run_cli(tmp_path, *arguments, "--out", "p.yaml", "--report", "r.html", "--json").stdout)
        assert len(stub.requests) == report["spend"]["lm_calls"] <= 120
        assert (
            run_cli(tmp_path, "run", "p.yaml", *get_lm_arguments(stub), "--message", "a charge").stdout == "billing\n"
        )
        run_cli(tmp_path, *arguments, "--out", "state.json")
        result = run_cli(
            tmp_path, "run", TRIAGE, "--state", "state.json", *get_lm_arguments(stub), "--message", "a charge"
        )
    assert result.stdout == "billing\n"
    (entry,) = Program.load(tmp_path / "p.yaml").lineage
    assert entry["parent"] == Program.from_module(Predict(TRIAGE)).content_hash
    assert (tmp_path / "r.html").exists()


@pytest.mark.parametrize(
    "arguments", [["eval"], ["optimize", "--out", "p.yaml", "--max-calls", 60]], ids=lambda w: w[0]
)
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
def test_ray_option_runs_rows_in_another_process(tmp_path, arguments):
    write_table(tmp_path / "dev.csv", ["message", "team"], *([f"charge {n}", "billing"] for n in range(30)))
    metric = "import os\nDRIVER_PID = os.environ.setdefault('DRIVER', str(os.getpid()))\n"
    metric += (
        "def ran_remotely(example, pred):\n    return pred.team == example.team and str(os.getpid()) != DRIVER_PID\n"
    )
    (tmp_path / "mine.py").write_text(metric)
    with HttpStub(reply_with_team) as stub:
        options = ["--data", "dev.csv", *get_lm_arguments(stub), "--metric", "mine:ran_remotely", "--ray", 1, "--json"]
        result = json.loads(run_cli(tmp_path, *arguments, TRIAGE, *options, env={"RAY_ADDRESS": "local"}).stdout)
    assert (result.get("score") or result["scores"]["after"]["mean"]) == 100


def test_serve_responds_and_exits_on_sigterm(tmp_path):
    with HttpStub(reply_with_team) as stub:
        process = start_cli(
            tmp_path, "serve", TRIAGE, *get_lm_arguments(stub), "--port", 0, env={"DECLAIM_TOKEN": "dummy-token" * 3}
        )
        with process:
            try:
                url = process.stderr.readline().split()[-1]
                headers = {"Content-Type": "application/json", "Authorization": f"Bearer {'dummy-token' * 3}"}
                request = Request(f"{url}/run", b'{"message": "charge"}', headers)
                with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                    assert "billing" in response.read().decode()
            finally:
                process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
