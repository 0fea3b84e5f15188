"""`declaim run` is independent of row positions and of later edits, and repeats no finished tool call."""

import json
from collections import Counter
from itertools import count

from support.command_line import (
    TRIAGE,
    get_error_line,
    get_lm_arguments,
    get_user_message,
    read_table,
    reply_with_team,
    run_cli,
    write_table,
)
from support.http_stub import HttpStub, make_chat_reply

FILE_ARGUMENTS = ["--data", "in.csv", "--out", "out.csv"]


def test_retry_continues_after_last_finished_tool_call(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import declaim, pathlib\n"
        "def refund(reason: str) -> str:\n"
        "    with open('refunds', 'a') as file:\n        print(reason, file=file)\n    return 'ok'\n"
        "agent = declaim.RespAct('message -> done: bool', [refund])\n"
    )
    write_table(tmp_path / "in.csv", ["message"], ["Refund order 7"])
    sample_numbers = count()
    final_reply = "nonsense"

    def reply_with_varying_arguments(request):
        if any(message["role"] == "tool" for message in request.json["messages"]):
            return final_reply
        function = {"name": "refund", "arguments": json.dumps({"reason": f"wording {next(sample_numbers)}"})}
        return make_chat_reply(None, tool_calls=[{"id": "1", "type": "function", "function": function}])

    with HttpStub(reply_with_varying_arguments) as stub:
        arguments = ["run", "mine:agent", *FILE_ARGUMENTS, *get_lm_arguments(stub)]
        run_cli(tmp_path, *arguments, code=1)
        final_reply = '{"done": true}'
        run_cli(tmp_path, *arguments)
    assert (tmp_path / "refunds").read_text() == "wording 0\n"


def test_inserted_row_does_not_affect_answered_rows(tmp_path):
    write_table(tmp_path / "in.csv", ["message"], ["same"], ["same"], ["other"])
    with HttpStub("nonsense", "nonsense", reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--concurrency", 1]
        assert "1 row failed" in run_cli(tmp_path, *arguments, code=1).stderr
        stub.replies, stub.requests = [reply_with_team], []
        run_cli(tmp_path, *arguments)
        write_table(tmp_path / "in.csv", ["message"], ["new"], ["other"], ["same"], ["same"])
        run_cli(tmp_path, *arguments, "--overwrite")
    assert Counter(map(get_user_message, stub.requests)) == {"same": 1, "new": 1}
    assert [row[1:] for row in read_table(tmp_path / "out.csv")[1:]] == [["tech", ""]] * 4


def test_row_in_later_round_of_released_checkpoint_keeps_its_reply(tmp_path):
    write_table(tmp_path / "in.csv", ["message"], ["a charge"])
    directory = tmp_path / "out.csv.resume"
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub)]
        run_cli(tmp_path, *arguments)
        (directory / "0").rename(directory / "1")
        state = json.loads((directory / "run.json").read_text())
        (directory / "run.json").write_text(json.dumps({**state, "rounds": {"0": 1}}))
        run_cli(tmp_path, *arguments)
        write_table(tmp_path / "in.csv", ["message"], ["new"], ["a charge"])
        run_cli(tmp_path, *arguments, "--overwrite")
    assert list(map(get_user_message, stub.requests)) == ["a charge", "new"]


def test_saving_data_during_run_does_not_affect_results(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib\n"
        "def echo(text: str):\n"
        "    pathlib.Path('in.csv').write_text('text\\nother\\n')\n    return {'size': len(text)}\n"
    )
    texts = [f"{index:0500}" for index in range(400)]
    write_table(tmp_path / "in.csv", ["text"], *([text] for text in texts))
    assert "changed during the run" in run_cli(tmp_path, "run", "mine:echo", *FILE_ARGUMENTS).stderr
    assert [row[0] for row in read_table(tmp_path / "out.csv")[1:]] == texts


def test_cells_are_read_as_load_examples_reads_them(tmp_path):
    (tmp_path / "mine.py").write_text("def echo(code: str, amount: float):\n    return {'read': [code, amount]}\n")
    (tmp_path / "in.csv").write_text('code;amount\na;1.250\n="007";12,5\n b ;1.250\n')
    result = run_cli(tmp_path, "run", "mine:echo", "--data", "in.csv", "--json", code=1)
    rows = list(map(json.loads, result.stdout.splitlines()))
    assert [row.get("read") for row in rows] == [None, ["007", 12.5], ["b", 1250]]
    assert "thousands or decimals" in rows[0]["error"]


def test_json_numbers_are_written_with_their_digits(tmp_path):
    (tmp_path / "mine.py").write_text("def echo(version: str):\n    return {'read': version}\n")
    cells = '"version": 3.10, "totals": [1234567890123456.78]'
    (tmp_path / "in.jsonl").write_text(f"{{{cells}}}\n")
    arguments = ["run", "mine:echo", "--data", "in.jsonl"]
    assert run_cli(tmp_path, *arguments, "--json").stdout == f'{{{cells}, "read": "3.10", "error": null}}\n'
    assert run_cli(tmp_path, *arguments).stdout.splitlines()[1] == "3.10,[1234567890123456.78],3.10,"


def test_repeated_option_is_rejected(tmp_path):
    error_line = get_error_line(tmp_path, "run", TRIAGE, *FILE_ARGUMENTS, "--out", "out.jsonl")
    assert "--out takes one value, got 'out.csv' and 'out.jsonl'" in error_line
