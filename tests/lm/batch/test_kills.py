import pytest
from support.batch_kills import append_step, list_kill_points, run_with_kills
from support.batch_server import BatchServer


@pytest.mark.parametrize("api", ["chat", "anthropic", "gemini"])
def test_no_row_is_lost_or_billed_twice_after_kills(tmp_path, api):
    # The providers differ only in how an unacknowledged job is found.
    kill_points = list_kill_points(api) if api == "chat" else [("create", 1), ("rows", 1), ("before_create", 2)]
    with BatchServer(append_step) as server:
        report = run_with_kills(tmp_path, server, api, 30, kill_points)
    assert report.correct_row_count == 30
    assert server.job_sizes == [30, 30]
    assert (len(server.billed), set(server.billed.values())) == (60, {1})
