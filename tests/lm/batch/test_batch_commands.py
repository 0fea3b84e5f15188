"""`--batch` on the command line."""

import signal

from support.batch_kills import append_step
from support.batch_server import BatchServer
from support.command_line import get_error_line, read_table, run_cli, start_cli, write_table
from support.http_stub import wait_until

KEY = {"BATCH_KEY": "dummy-key"}


def get_batch_arguments(server):
    return [
        "--data",
        "rows.csv",
        "--batch",
        "--lm",
        "openai/m",
        "--api-base",
        f"{server.url}/v1",
        "--api-key-env",
        *KEY,
    ]


def test_a_run_resumes_after_ctrl_c_and_retries_only_expired_rows(tmp_path):
    write_table(tmp_path / "rows.csv", ["text"], *([f"v{index}"] for index in range(12)))
    with BatchServer(lambda prompt: append_step(prompt) if "v11" in prompt else "expired", polls_per_job=99) as server:
        command = ["run", "text -> answer", "--out", "out.csv", *get_batch_arguments(server)]
        with start_cli(tmp_path, *command, env=KEY) as process:
            wait_until(lambda: server.jobs and server.jobs[0].poll_count, 120)
            process.send_signal(signal.SIGINT)
            assert "run the command again to collect" in process.communicate(timeout=60)[1]
        server.polls_per_job = 1
        assert "11 rows failed" in run_cli(tmp_path, *command, env=KEY, code=1).stderr
        server.answer = append_step
        run_cli(tmp_path, *command, env=KEY)
    assert (server.job_sizes, server.jobs[0].is_cancelled) == ([12, 11], False)
    assert [row[1] for row in read_table(tmp_path / "out.csv")[1:]] == [f"v{index}+" for index in range(12)]


def test_eval_uses_one_batch(tmp_path):
    write_table(tmp_path / "rows.csv", ["text", "answer"], *([f"v{index}", f"v{index}+"] for index in range(20)))
    with BatchServer(append_step) as server:
        run_cli(tmp_path, "eval", "text -> answer", "--min-score", 100, *get_batch_arguments(server), env=KEY)
    assert server.job_sizes == [20]


def test_batch_requires_a_data_file(tmp_path):
    assert "--batch requires --data" in get_error_line(tmp_path, "run", "text -> answer", "--batch", "--lm", "openai/m")


def test_independent_steps_of_a_program_file_share_a_round(tmp_path):
    (tmp_path / "steps.yaml").write_text("""
format: declaim.program
version: 1
signatures:
  Step: {inputs: {text: str}, outputs: {answer: str}}
inputs: {text: str}
outputs: {short: left.answer, long: last.answer}
steps:
  left: {module: Predict, signature: Step}
  right: {module: Predict, signature: Step}
  last: {module: Predict, signature: Step, with: {text: right.answer}}
""")
    write_table(tmp_path / "rows.csv", ["text"], ["v0"], ["v1"])
    with BatchServer(append_step) as server:
        result = run_cli(tmp_path, "run", "steps.yaml", *get_batch_arguments(server), env=KEY)
    assert "v1,v1+,v1++" in result.stdout
    assert server.job_sizes == [4, 2]
