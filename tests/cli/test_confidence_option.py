"""`--confidence`."""

import json

import pytest
from support.command_line import TRIAGE, get_lm_arguments, get_user_message, read_table, run_cli, write_table
from support.http_stub import HttpStub
from support.token_logprobs import build_team_tokens, make_logprob_reply

ROWS = [["message", "team"], ["charge", "billing"], ["crash", "tech"]]


def reply_with_logprobs(request):
    probability = 0.75 if "charge" in get_user_message(request) else 0.5
    return make_logprob_reply(*build_team_tokens(billing=probability, tech=1 - probability))


def test_run_adds_a_column_that_is_reproduced_from_stored_replies(tmp_path):
    write_table(tmp_path / "in.csv", *ROWS)
    with HttpStub(reply_with_logprobs) as stub:
        for _ in range(2):
            run_cli(
                tmp_path, "run", TRIAGE, *get_lm_arguments(stub), "--data", "in.csv", "--out", "out.csv", "--confidence"
            )
            header, *rows = read_table(tmp_path / "out.csv")
            assert header == ["message", "team", "pred_team", "confidence", "error"]
            assert [float(row[3]) for row in rows] == pytest.approx([0.75, 0.5])
    assert len(stub.requests) == 2


def test_an_output_named_confidence_is_kept(tmp_path):
    with HttpStub(make_logprob_reply('{"confidence": "', {"high": 0.5}, '"}')) as stub:
        result = run_cli(
            tmp_path, "run", "q -> confidence", *get_lm_arguments(stub), "--q", "?", "--confidence", "--json"
        )
    assert json.loads(result.stdout) == {"confidence": "high", "measured_confidence": pytest.approx(0.5)}


def test_eval_reports_calibration(tmp_path):
    write_table(tmp_path / "in.csv", *ROWS)
    with HttpStub(reply_with_logprobs) as stub:
        result = run_cli(
            tmp_path, "eval", TRIAGE, *get_lm_arguments(stub), "--data", "in.csv", "--confidence", "--json"
        )
    assert json.loads(result.stdout)["calibration"]["auroc"] == 1
