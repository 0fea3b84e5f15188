import json
import signal
import sys
from collections import Counter

import pytest
from support.command_line import (
    TRIAGE,
    get_error_line,
    get_lm_arguments,
    get_user_message,
    read_table,
    reply_with_team,
    run_cli,
    start_cli,
    write_table,
)
from support.http_stub import HttpStub, StubResponse, make_chat_reply, make_error_reply, wait_until

FILE_ARGUMENTS = ["--data", "in.csv", "--out", "out.csv"]
FILES_AFTER_RUN = ["in.csv", "out.csv", "out.csv.resume"]


def write_numbered_rows(directory, count):
    write_table(directory / "in.csv", ["message"], *([f"row {n}"] for n in range(count)))


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_output_preserves_columns_and_row_order(tmp_path):
    rows = [["007", 'a charge, "twice"\nsecond line', "é"], ["008", " app crash ", ""], ["009", "charge", "-5"]]
    write_table(tmp_path / "in.csv", ["Ticket ID", "Message", "Note"], *rows)
    with HttpStub(
        lambda request: StubResponse(
            make_chat_reply(reply_with_team(request)), delay=0.2 * ("twice" in get_user_message(request))
        )
    ) as stub:
        result = run_cli(
            tmp_path,
            "run",
            TRIAGE,
            *FILE_ARGUMENTS,
            *get_lm_arguments(stub),
            "--api-key-env",
            "K",
            env={"K": "dummy-key"},
        )
    teams = ["billing", "tech", "billing"]
    assert read_table(tmp_path / "out.csv") == [
        ["Ticket ID", "Message", "Note", "team", "error"],
        *([*row, team, ""] for row, team in zip(rows, teams, strict=True)),
    ]
    assert (result.stdout, "3 rows in out.csv" in result.stderr) == ("", True)
    assert {request.headers["authorization"] for request in stub.requests} == {"Bearer dummy-key"}
    assert list_file_names(tmp_path) == FILES_AFTER_RUN


def test_output_escapes_formulas_and_renames_colliding_columns(tmp_path):
    write_table(tmp_path / "in.csv", ["q", "Answer", "error", "=sum"], ["=1+1", "gold", "old", "@x"])
    with HttpStub(json.dumps({"answer": "=HYPERLINK(1)"})) as stub:
        result = run_cli(tmp_path, "run", "q -> answer", *FILE_ARGUMENTS, *get_lm_arguments(stub), "--json")
    assert read_table(tmp_path / "out.csv") == [
        ["q", "Answer", "error", "'=sum", "pred_answer", "run_error"],
        ["'=1+1", "gold", "old", "'@x", "'=HYPERLINK(1)", ""],
    ]
    assert get_user_message(stub.requests[0]) == "=1+1"
    assert "Escaped 3 cells" in result.stderr
    assert json.loads(result.stdout)["columns"] == {"answer": "pred_answer"}


def test_rerun_retries_only_failed_rows(tmp_path):
    write_table(tmp_path / "in.csv", ["message", "n"], ["good", 1], ["garbled", 2], ["down", 3], ["typo", "3.7"])
    arguments = ["run", "message, n: int -> team: Literal['billing', 'tech']", *FILE_ARGUMENTS, "--retries", 0]

    def reply_with_failures(request):
        return (
            "nonsense"
            if "garbled" in get_user_message(request)
            else make_error_reply(500)
            if "down" in get_user_message(request)
            else reply_with_team(request)
        )

    with HttpStub(reply_with_failures) as stub:
        assert "3 rows failed" in run_cli(tmp_path, *arguments, *get_lm_arguments(stub), code=1).stderr
        _, *rows = read_table(tmp_path / "out.csv")
        assert [row[2] for row in rows] == ["tech", "", "", ""]
        assert [row[3].partition(":")[0] for row in rows] == ["", "AdapterParseError", "LMServerError", "DataError"]
        assert "line 5, column 'n'" in rows[3][3]

        stub.replies, stub.requests = [reply_with_team], []
        (tmp_path / "in.csv").write_text((tmp_path / "in.csv").read_text().replace("3.7", "4"))
        run_cli(tmp_path, *arguments, *get_lm_arguments(stub))
    assert len(stub.requests) == 3
    assert not any("good" in get_user_message(request) for request in stub.requests)
    assert [row[2:] for row in read_table(tmp_path / "out.csv")[1:]] == [["tech", ""]] * 4
    assert list_file_names(tmp_path) == FILES_AFTER_RUN


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_repeats_only_in_flight_requests(tmp_path, signal_number):
    write_numbered_rows(tmp_path, 60)
    stalled = {"row 3", "row 30", "row 31", "row 40"}  # row 3 blocks the writing of every later row
    with HttpStub(
        lambda request: (
            StubResponse(fault="stall") if get_user_message(request) in stalled else reply_with_team(request)
        )
    ) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--concurrency", 4]
        with start_cli(tmp_path, *arguments) as process:
            wait_until(lambda: len(stub.requests) == 41, 120)
            assert "Another run is writing out.csv" in get_error_line(tmp_path, *arguments)
            process.send_signal(signal_number)
            error_text = process.communicate()[1]
        if signal_number != signal.SIGKILL:
            assert (process.returncode, error_text.count("\n"), "run the command again" in error_text) == (
                130,
                1,
                True,
            ), error_text
        assert not (tmp_path / "out.csv").exists()
        stub.replies = [reply_with_team]
        run_cli(tmp_path, *arguments)
    assert {text for text, times in Counter(map(get_user_message, stub.requests)).items() if times > 1} == stalled
    assert read_table(tmp_path / "out.csv")[1:] == [[f"row {n}", "tech", ""] for n in range(60)]
    assert list_file_names(tmp_path) == FILES_AFTER_RUN


def test_finished_run_sends_requests_only_for_new_rows(tmp_path):
    write_numbered_rows(tmp_path, 3)
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub)]
        run_cli(tmp_path, *arguments)
        first = (tmp_path / "out.csv").read_bytes()
        run_cli(tmp_path, *arguments)
        assert (len(stub.requests), (tmp_path / "out.csv").read_bytes()) == (3, first)
        write_numbered_rows(tmp_path, 5)
        run_cli(tmp_path, *arguments)
        assert (len(stub.requests), len(read_table(tmp_path / "out.csv"))) == (5, 6)

        assert "already exists" in get_error_line(tmp_path, *arguments, "--instruction", "Another task.")
        write_table(tmp_path / "in.csv", ["message"], ["a charge"], ["row 1"])
        assert "already exists" in get_error_line(tmp_path, *arguments)
        run_cli(tmp_path, *arguments, "--overwrite")
    assert len(stub.requests) == 6
    assert read_table(tmp_path / "out.csv")[1:] == [["a charge", "billing", ""], ["row 1", "tech", ""]]


@pytest.mark.parametrize("extra_arguments", [[], ["--overwrite"]], ids=["deleted", "overwritten"])
def test_restarted_run_discards_old_replies_and_is_resumable(tmp_path, extra_arguments):
    write_numbered_rows(tmp_path, 3)
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--concurrency", 1, *extra_arguments]
        run_cli(tmp_path, *arguments)
        if not extra_arguments:
            (tmp_path / "out.csv").unlink()
        stub.replies = [json.dumps({"team": "billing"})]
        get_error_line(tmp_path, *arguments, "--max-calls", 2, code=4)
        run_cli(tmp_path, *arguments)
    assert len(stub.requests) == 6
    assert [row[1] for row in read_table(tmp_path / "out.csv")[1:]] == ["billing"] * 3


def test_empty_row_fails_without_request(tmp_path):
    write_table(tmp_path / "in.csv", ["id", "title", "body"], [1, "", " "], [2, "", "text"])
    with HttpStub(json.dumps({"team": "tech"})) as stub:
        run_cli(tmp_path, "run", "title, body -> team", *FILE_ARGUMENTS, *get_lm_arguments(stub), code=1)
    _, empty, partly = read_table(tmp_path / "out.csv")
    assert (len(stub.requests), empty[3], "the cell is empty" in empty[4], partly[3:]) == (1, "", True, ["tech", ""])
    preview = run_cli(tmp_path, "prompt", "title, body -> team", "--data", "in.csv", "--json")
    assert json.loads(preview.stdout)["estimate"]["rows"] == 1


def test_error_message_names_command_line_option(tmp_path):
    (tmp_path / "in.csv").write_text("message\ncafé charge\n", encoding="cp1252")
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub)]
        assert "--encoding" in get_error_line(tmp_path, *arguments)
        assert "--price" in get_error_line(tmp_path, *arguments, "--encoding", "cp1252", "--max-usd", 1)
        run_cli(tmp_path, *arguments, "--encoding", "cp1252")
    assert read_table(tmp_path / "out.csv")[1] == ["café charge", "billing", ""]


def test_budget_stops_run_and_changed_prompt_reuses_no_replies(tmp_path):
    write_numbered_rows(tmp_path, 6)
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--concurrency", 1]
        get_error_line(tmp_path, *arguments, "--max-calls", 4, code=4)
        assert len(stub.requests) == 4
        run_cli(tmp_path, *arguments, "--instruction", "Another task.")
    assert len(stub.requests) == 10


def test_authentication_error_stops_run_and_preserves_output(tmp_path):
    write_numbered_rows(tmp_path, 2000)
    (tmp_path / "out.csv").write_text("previous output")
    with HttpStub(
        lambda request: StubResponse(fault="stall") if get_user_message(request) == "row 0" else make_error_reply(401)
    ) as stub:
        get_error_line(tmp_path, "run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--overwrite", code=3)
    assert len(stub.requests) <= 16
    assert (tmp_path / "out.csv").read_text() == "previous output"
    assert list_file_names(tmp_path) == ["in.csv", "out.csv"]


def test_consecutive_server_errors_stop_run(tmp_path):
    write_numbered_rows(tmp_path, 80)
    with HttpStub(make_error_reply(500)) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--retries", 0, "--concurrency", 1]
        assert "--keep-going" in get_error_line(tmp_path, *arguments, code=3)
        assert len(stub.requests) == 10
        run_cli(tmp_path, *arguments, "--keep-going", code=1)
    assert len(read_table(tmp_path / "out.csv")) == 81


def test_data_file_and_edited_output_are_not_overwritten(tmp_path):
    write_table(tmp_path / "in.csv", ["message"], ["garbled"])
    (tmp_path / "link.csv").symlink_to("in.csv")
    before = (tmp_path / "in.csv").read_bytes()
    with HttpStub("nonsense") as stub:
        arguments = ["run", TRIAGE, "--data", "in.csv", *get_lm_arguments(stub)]
        assert "is the --data file" in get_error_line(tmp_path, *arguments, "--out", "link.csv", "--overwrite")
        assert not stub.requests
        run_cli(tmp_path, *arguments, "--out", "out.csv", code=1)
        (tmp_path / "out.csv").write_text("corrected by the user")
        assert "already exists" in get_error_line(tmp_path, *arguments, "--out", "out.csv")
    assert ((tmp_path / "in.csv").read_bytes(), (tmp_path / "out.csv").read_text()) == (before, "corrected by the user")


@pytest.mark.parametrize(
    ("text", "error_text"),
    [
        ("id,body\n1,a\n", "no column for the input 'message'. Its columns are: id, body"),
        ("id,message\n" + "1,a\n" * 300 + "2,b,c\n", "line 302"),
        ("id,message\n", "has no rows"),
    ],
    ids=["column", "late error", "empty"],
)
def test_invalid_data_file_sends_no_requests(tmp_path, text, error_text):
    (tmp_path / "in.csv").write_text(text)
    with HttpStub(reply_with_team) as stub:
        assert error_text in get_error_line(tmp_path, "run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub))
    assert not stub.requests
    assert list_file_names(tmp_path) == ["in.csv"]


def test_json_rows_with_constant_input_stream_to_stdout(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 1, "q": "a"}\n{"q": "b", "tags": ["=x"]}\n')
    with HttpStub(json.dumps({"n": [1, 2]})) as stub:
        arguments = [
            "run",
            "q, tone -> n: list[int]",
            "--data",
            "in.jsonl",
            "--tone",
            "dry",
            *get_lm_arguments(stub),
            "--json",
        ]
        result = run_cli(tmp_path, *arguments, "--quiet")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"id": 1, "q": "a", "n": [1, 2], "error": None},
        {"q": "b", "tags": ["=x"], "n": [1, 2], "error": None},
    ]
    assert result.stderr == ""
    assert all("dry" in get_user_message(request) for request in stub.requests)


def test_undeclared_outputs_get_columns(tmp_path):
    code = "def measure(message):\n    print('noise')\n    return {'a': 1} if message == 'row 0' else {'b': [2]}\n"
    (tmp_path / "mine.py").write_text(code)
    write_numbered_rows(tmp_path, 2)
    result = run_cli(tmp_path, "run", "mine:measure", "--data", "in.csv", "--concurrency", 1)
    assert result.stdout.splitlines() == ["message,a,b,error", "row 0,1,,", "row 1,,[2],"]


def test_excel_table_keeps_byte_order_mark(tmp_path):
    (tmp_path / "in.csv").write_text("Export\n\nid;Message\n1;café\n", encoding="utf-8-sig")
    with HttpStub(reply_with_team) as stub:
        run_cli(tmp_path, "run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub))
    assert (tmp_path / "out.csv").read_bytes() == "id,Message,team,error\r\n1,café,tech,\r\n".encode("utf-8-sig")


def test_closed_pipe_exits_without_error_message(tmp_path):
    write_numbered_rows(tmp_path, 20_000)
    with (
        HttpStub(reply_with_team) as stub,
        start_cli(tmp_path, "run", TRIAGE, "--data", "in.csv", *get_lm_arguments(stub), "--quiet") as process,
    ):
        assert process.stdout.readline() == "message,team,error\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
    assert len(stub.requests) < 20_000


def test_resumed_run_does_not_repeat_tool_calls(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import declaim\n"
        "def send(to: str) -> str:\n    print(to, file=open('sent', 'a'), flush=True)\n    return 'ok'\n"
        "agent = declaim.RespAct('message -> answer', [send])\n"
    )
    write_numbered_rows(tmp_path, 2)

    def reply_with_tool_call(request):
        if request.json["messages"][-1]["role"] == "tool":
            return json.dumps({"answer": "done"})
        function = {"name": "send", "arguments": json.dumps({"to": get_user_message(request)})}
        return make_chat_reply(None, tool_calls=[{"id": "1", "type": "function", "function": function}])

    with HttpStub(reply_with_tool_call) as stub:
        arguments = ["run", "mine:agent", *FILE_ARGUMENTS, *get_lm_arguments(stub), "--concurrency", 1]
        get_error_line(tmp_path, *arguments, "--max-calls", 3, code=4)
        run_cli(tmp_path, *arguments)
    assert (len(stub.requests), (tmp_path / "sent").read_text()) == (4, "row 0\nrow 1\n")
    assert read_table(tmp_path / "out.csv")[0] == ["message", "answer", "trajectory", "steps", "error"]


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
def test_ray_run_resumes_and_totals_usage(tmp_path):
    write_numbered_rows(tmp_path, 6)
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, *FILE_ARGUMENTS, *get_lm_arguments(stub), "--json"]
        run_cli(tmp_path, *arguments, "--max-calls", 2, "--concurrency", 1, code=4)
        totals = json.loads(run_cli(tmp_path, *arguments, "--ray", 1, env={"RAY_ADDRESS": "local"}).stdout)
    assert (len(stub.requests), totals["reused"], totals["usage"]["requests"]) == (6, 2, 4)
    assert read_table(tmp_path / "out.csv")[1:] == [[f"row {n}", "tech", ""] for n in range(6)]


def test_run_succeeds_on_file_system_without_locks(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import errno, fcntl\n"
        "def flock(*args):\n    open('flock_called', 'w').close()\n    raise OSError(errno.ENOLCK, 'No locks')\n"
        "fcntl.flock = flock\n"
        "def measure(message):\n    return {'length': len(message)}\n"
    )
    write_numbered_rows(tmp_path, 1)
    run_cli(tmp_path, "run", "mine:measure", *FILE_ARGUMENTS)
    assert (tmp_path / "flock_called").exists()
    assert read_table(tmp_path / "out.csv")[1] == ["row 0", "5", ""]
