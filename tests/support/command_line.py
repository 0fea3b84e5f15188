"""Run the `declaim` command as a subprocess in a temporary directory, against a model stub on loopback."""

import csv
import json
import os
import subprocess
import sys

TRIAGE = "message -> team: Literal['billing', 'tech']"


def get_user_message(request):
    """Return the last user message that is not a repair turn."""
    turns = [turn["content"] for turn in request.json["messages"] if turn["role"] == "user"]
    return turns[-2] if turns[-1].startswith("That reply") else turns[-1]


def reply_with_team(request):
    return json.dumps({"team": "billing" if "charge" in get_user_message(request) else "tech"})


def get_lm_arguments(stub):
    return ["--lm", "openai/stub", "--api-base", f"{stub.url}/v1"]


def start_cli(directory, *arguments, env=(), **options):
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("_API_KEY", "_TOKEN"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [sys.executable, "-m", "declaim", *map(str, arguments)]
    return subprocess.Popen(command, cwd=directory, env=environment | dict(env), encoding="utf-8", **pipes)


def run_cli(directory, *arguments, code=0, stdin="", **options):
    """Run the command to completion, and assert its exit code and that it prints no traceback."""
    with start_cli(directory, *arguments, **options) as process:
        try:
            out, err = process.communicate(stdin, timeout=150)
        finally:
            process.kill()
    assert process.returncode == code, err
    assert "Traceback" not in err
    return subprocess.CompletedProcess(arguments, code, out, err)


def get_error_line(directory, *arguments, code=2, **options):
    """Run a command that must fail, and return its one line of stderr."""
    result = run_cli(directory, *arguments, code=code, **options)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1), result.stderr
    return result.stderr


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))
