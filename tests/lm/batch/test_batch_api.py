"""`LM(batch=True)` against loopback servers."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from support.batch_kills import append_step
from support.batch_server import MOCK_APIS, BatchServer
from support.http_stub import StubResponse, make_error_reply

import declaim
from declaim import LM, Budget, Evaluate, Example, Predict, Price, forward_all
from declaim.lm.batch import jobs
from declaim.lm.batch.provider_clients import OpenAIBatchClient

parametrize_apis = pytest.mark.parametrize("api", MOCK_APIS)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(jobs, "INITIAL_POLL_SECONDS", 0.001)
    monkeypatch.setattr(jobs, "LISTING_DELAY_SECONDS", 0)
    with BatchServer(append_step) as batch_server:
        yield batch_server


class TwoSteps(declaim.Module):
    def __init__(self, first_lm, second_lm=None):
        self.first = Predict("text -> answer", lm=first_lm)
        self.second = Predict("draft -> answer", lm=second_lm or first_lm)

    def forward(self, text):
        return self.second(draft=self.first(text=text).answer)


def make_rows(row_count):
    return [{"text": f"v{index}"} for index in range(row_count)]


def make_examples(row_count):
    return [Example(text=f"v{index}", answer=f"v{index}++").with_inputs("text") for index in range(row_count)]


def get_answers(results):
    return [getattr(result, "answer", type(result)) for result in results]


def has_same_answer(example, prediction):
    return example.answer == prediction.answer


@parametrize_apis
def test_each_step_is_one_batch_of_all_rows_at_half_price(server, api):
    lm = server.create_lm(api, price=Price(2, 10), max_tokens=30_000)
    with declaim.track_usage() as tracker, Budget(lm_calls=40) as budget:
        results = forward_all(TwoSteps(lm), make_rows(20), max_concurrency=3)
    assert get_answers(results) == [f"v{index}++" for index in range(20)]
    assert server.job_sizes == [20, 20]
    row_cost = 2 * (100 * 2 + 30 * 10) / 1e6 / 2
    assert results[0].metadata.usage.cost == pytest.approx(row_cost)
    assert tracker.usage_by_model[lm.model].cost == pytest.approx(20 * row_cost)
    assert (budget.spent.lm_calls, budget.spent.usd) == (40, pytest.approx(20 * row_cost))


def test_list_prices_are_the_batch_rates(server):
    [batched] = forward_all(Predict("text -> answer", lm=server.create_lm("responses")), make_rows(1))
    server.replies = [MOCK_APIS["responses"].make_reply('{"answer": "a"}')]
    direct = Predict("text -> answer", lm=server.create_lm("responses", batch=False))(text="v0")
    assert batched.metadata.usage.cost == pytest.approx(direct.metadata.usage.cost / 2)


@parametrize_apis
def test_failed_and_expired_items_are_their_rows_errors(server, api):
    server.answer = lambda prompt: "error" if "v0" in prompt else "expired" if "v1" in prompt else append_step(prompt)
    results = forward_all(TwoSteps(server.create_lm(api)), make_rows(3))
    assert get_answers(results) == [declaim.LMInvalidRequestError, declaim.LMTimeoutError, "v2++"]
    assert "The item is invalid" in str(results[0])
    assert server.job_sizes == [3, 1]


def test_a_missing_or_malformed_result_is_its_rows_error(server):
    def corrupt_result(event):
        if event == "create":
            server.jobs[0].result_lines[:2] = ["{"]

    server.on_event = corrupt_result
    results = forward_all(Predict("text -> answer", lm=server.create_lm()), make_rows(3))
    assert get_answers(results) == ["v0+", declaim.LMServerError, declaim.LMServerError]


def test_a_repair_turn_is_a_later_batch(server):
    server.answer = lambda prompt: "no JSON" if "v1" in prompt else '{"answer": 1}'
    results = forward_all(Predict("text -> answer: int", lm=server.create_lm()), make_rows(3))
    assert get_answers(results) == [1, 1, 1]
    assert server.job_sizes == [3, 1]


def test_equal_rows_get_separate_samples(server):
    counter = count()
    server.answer = lambda prompt: json.dumps({"answer": next(counter)})
    results = forward_all(Predict("text -> answer: int", lm=server.create_lm()), [{"text": "same"}] * 4)
    assert sorted(get_answers(results)) == [0, 1, 2, 3]


def test_an_agents_tool_runs_once_for_each_row(server):
    calls = []

    def look_up(key: str) -> str:
        """Look up a key."""
        calls.append(key)
        return "found-value"

    final_call = ("finish", '{"answer": "done"}')
    first_call = ("look_up", '{"key": "k"}')
    server.answer = lambda prompt: final_call if "found-value" in prompt else first_call
    with declaim.context(lm=server.create_lm()):
        results = forward_all(declaim.ReAct("text -> answer", [look_up]), make_rows(3))
    assert get_answers(results) == ["done"] * 3
    assert calls == ["k"] * 3
    assert server.job_sizes == [3, 3]


def test_a_direct_request_in_a_row_is_sent_once(server):
    program = TwoSteps(server.create_lm(batch=False), server.create_lm())
    with declaim.capture() as trace:
        results = forward_all(program, make_rows(4))
    assert get_answers(results) == [f"v{index}++" for index in range(4)]
    assert (server.direct_count, server.job_sizes) == (4, [4])
    assert [result.metadata.usage.requests for result in results] == [2] * 4
    assert [exchange.error for exchange in trace.exchanges] == [None] * 8


@pytest.mark.parametrize("style", ["gather", "task_group", "threads", "forward_all"])
def test_concurrent_calls_of_a_row_share_a_batch(server, style):
    predict = Predict("text -> answer", lm=server.create_lm())

    async def run_branches(text):
        inputs = [text, f"{text}00"]
        if style == "gather":
            return await asyncio.gather(*(predict.acall(text=value) for value in inputs), return_exceptions=True)
        if style == "task_group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(predict.acall(text=value)) for value in inputs]
            return [task.result() for task in tasks]
        if style == "threads":
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda value: predict(text=value), inputs))
        return await declaim.aforward_all(predict, [{"text": value} for value in inputs])

    [results] = forward_all(declaim.module(run_branches), [{"text": "v1"}])
    assert get_answers(results) == ["v1+", "v100+"]
    assert sum(server.job_sizes) == 2
    assert style == "threads" or server.job_sizes == [2]  # a thread may start late


def test_a_program_that_catches_everything_still_gets_its_reply(server):
    predict = Predict("text -> answer", lm=server.create_lm())

    def answer_or_fall_back(text):
        try:
            return predict(text=text)
        except BaseException:  # noqa: BLE001
            return predict(text="v99")

    assert get_answers(forward_all(declaim.module(answer_or_fall_back), make_rows(2))) == ["v0+", "v1+"]
    assert server.job_sizes == [2]


def test_a_program_with_varying_prompts_fails_before_anything_is_submitted(server):
    predict = Predict("text -> answer", lm=server.create_lm())
    counter = count()
    results = forward_all(declaim.module(lambda text: predict(text=f"{text} {next(counter)}")), make_rows(5))
    assert get_answers(results) == [declaim.ConfigurationError] * 5
    assert not server.jobs


def test_an_enclosing_module_counts_each_request_once(server):
    program = TwoSteps(server.create_lm())
    summarize = declaim.module(lambda: declaim.Prediction(results=forward_all(program, make_rows(3))))
    assert summarize().metadata.usage.requests == 6


@pytest.mark.parametrize(("limit", "value", "job_count"), [("max_requests", 4, 3), ("max_bytes", 2000, 4)])
def test_a_round_is_split_at_the_providers_limits(server, monkeypatch, limit, value, job_count):
    monkeypatch.setattr(OpenAIBatchClient, limit, value)
    results = forward_all(Predict("text -> answer", lm=server.create_lm()), make_rows(10))
    assert get_answers(results) == [f"v{index}+" for index in range(10)]
    assert len(server.jobs) >= job_count
    assert sum(server.job_sizes) == 10


def test_a_budget_limits_what_is_submitted(server):
    predict = Predict("text -> answer", lm=server.create_lm(max_tokens=100))
    with Budget(lm_calls=4):
        assert get_answers(forward_all(predict, make_rows(6)))[3:] == ["v3+", *[declaim.BudgetExceeded] * 2]
    assert server.job_sizes == [4]
    with Budget(tokens=1000) as budget:
        forward_all(predict, make_rows(50))
    assert 1000 <= budget.spent.tokens < 1000 + 130


def test_a_budget_inside_a_row_counts_earlier_rounds(server):
    program = TwoSteps(server.create_lm())

    def run_with_one_call(text):
        with Budget(lm_calls=1):
            return program(text=text)

    assert get_answers(forward_all(declaim.module(run_with_one_call), make_rows(1))) == [declaim.BudgetExceeded]
    assert server.job_sizes == [1]


@parametrize_apis
def test_a_job_that_nothing_could_collect_is_cancelled(server, api):
    server.polls_per_job = 10**6
    lm = server.create_lm(api)

    async def cancel_while_polling():
        task = asyncio.create_task(declaim.aforward_all(TwoSteps(lm), make_rows(2)))
        while not (server.jobs and server.jobs[0].poll_count):
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel_while_polling())
    assert server.jobs[0].is_cancelled
    assert not server.files


@pytest.mark.parametrize("api", ["chat", "responses", "gemini"])
def test_an_input_file_is_deleted_after_its_results_are_downloaded(server, api):
    file_counts = {}
    server.on_event = lambda event: file_counts.update({event: len(server.files)})
    forward_all(TwoSteps(server.create_lm(api)), make_rows(2))
    assert (file_counts["download"], file_counts["delete"]) == (1, 0)


def test_a_failed_deletion_is_logged_and_loses_no_result(server, caplog):
    server.on_event = lambda event: make_error_reply(403, "Not allowed.") if event == "delete" else None
    assert get_answers(forward_all(TwoSteps(server.create_lm()), make_rows(1))) == ["v0++"]
    assert "Could not delete the uploaded file file-0" in caplog.text


@parametrize_apis
@pytest.mark.parametrize("event", ["upload", "before_create", "create", "poll", "download"])
def test_a_lost_response_never_duplicates_a_job(server, api, event):
    faults = {event: StubResponse(fault="reset")}
    server.on_event = lambda name: faults.pop(name, None)
    results = forward_all(TwoSteps(server.create_lm(api)), make_rows(2))
    assert get_answers(results) == ["v0++", "v1++"]
    assert server.job_sizes == [2, 2]


def test_a_rejected_job_fails_its_rows_without_leaking_the_key(server):
    server.on_event = lambda event: make_error_reply(401, "Bad key dummy-key") if event == "before_create" else None
    [error] = forward_all(TwoSteps(server.create_lm()), make_rows(1))
    assert isinstance(error, declaim.LMAuthError)
    assert str(error).startswith("openai/gpt-5.6: HTTP 401: Bad key [hidden]")
    assert not server.files


def test_evaluate_collects_the_job_of_an_interrupted_run(server, tmp_path):
    program = TwoSteps(server.create_lm())
    evaluate = Evaluate(devset=make_examples(12), metric=has_same_answer, run_dir=tmp_path)
    server.on_event = lambda event: make_error_reply(401) if event == "poll" else None
    with pytest.raises(declaim.LMAuthError):
        evaluate(program)
    server.on_event = lambda event: None
    result = evaluate(program, devset=make_examples(12)[::-1])
    assert (result.score, result.usage.requests) == (100, 24)
    assert evaluate(program).score == 100
    assert server.job_sizes == [12, 12]
    assert not server.files
    assert [path.name for path in tmp_path.iterdir()] == ["replies.jsonl"]


def test_a_judge_in_the_metric_is_batched(server):
    lm = server.create_lm()
    judge = Predict("draft -> answer", lm=lm)
    evaluate = Evaluate(
        devset=make_examples(12), metric=lambda row, pred: judge(draft=pred.answer).answer == row.answer
    )
    assert evaluate(Predict("text -> answer", lm=lm)).score == 100
    assert server.job_sizes == [12, 12]


def test_a_single_call_is_sent_directly_with_a_warning(server, caplog):
    assert Predict("text -> answer", lm=server.create_lm())(text="v1").answer == "v1+"
    assert (server.direct_count, server.jobs) == (1, [])
    assert "standard price" in caplog.text


def test_the_option_is_validated_copied_and_pickled():
    with pytest.raises(declaim.ConfigurationError, match="batch=True requires"):
        LM("groq/model", batch=True)
    lm = LM("openai/model", batch=True)
    assert lm.copy(temperature=0).batch
    assert pickle.loads(pickle.dumps(lm)).batch


def test_cached_replies_are_not_submitted_again(server, monkeypatch, tmp_path):
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path))
    program = TwoSteps(server.create_lm(cache=True))
    assert get_answers(forward_all(program, make_rows(2) * 2)) == ["v0++", "v1++"] * 2
    job_count = len(server.jobs)
    assert get_answers(forward_all(program, make_rows(3))) == ["v0++", "v1++", "v2++"]
    assert server.job_sizes[job_count:] == [1, 1]


def test_samples_that_take_several_rounds_are_charged_once(server):
    lm = server.create_lm("anthropic")
    with Budget(tokens=10**6) as budget:
        [texts] = forward_all(declaim.module(lambda text: lm(text, n=3)), make_rows(1))
    assert (len(texts), budget.spent.lm_calls, budget.spent.tokens) == (3, 3, 3 * 130)


def test_resampling_modules_get_new_samples(server):
    counter = count()
    server.answer = lambda prompt: json.dumps({"answer": next(counter)})
    predict = Predict("text -> answer: int", lm=server.create_lm())
    best = declaim.BestOfN(predict, N=3, reward_fn=lambda inputs, prediction: prediction.answer, threshold=100)
    assert get_answers(forward_all(best, make_rows(1))) == [2]


def test_an_expired_time_budget_stops_the_wait(server):
    server.polls_per_job = 10**6
    with Budget(seconds=0.5):
        results = forward_all(TwoSteps(server.create_lm()), make_rows(2))
    assert get_answers(results) == [declaim.BudgetExceeded] * 2
    assert all(job.is_cancelled for job in server.jobs)


def test_a_tool_may_call_a_batch_model(server):
    helper = Predict("text -> answer", lm=server.create_lm())

    def ask_helper() -> str:
        """Ask another model."""
        return helper(text="v7").answer

    def answer_prompt(prompt):
        if "v7+" in prompt:
            return "finish", '{"answer": "done"}'
        return append_step(prompt) if "v7" in prompt else ("ask_helper", "{}")

    server.answer = answer_prompt
    [result] = forward_all(declaim.ReAct("text -> answer", [ask_helper], lm=server.create_lm()), make_rows(1))
    assert (result.answer, result.metadata.usage.requests, server.job_sizes) == ("done", 3, [1, 1, 1])


@pytest.mark.parametrize(
    ("api", "status", "error_class"),
    [
        ("chat", {"status": "failed", "errors": {"data": [{"code": "model_not_found"}]}}, declaim.LMError),
        ("chat", {"status": "expired"}, declaim.LMTimeoutError),
        ("gemini", {"metadata": {"state": "BATCH_STATE_EXPIRED"}}, declaim.LMTimeoutError),
        ("gemini", {"metadata": {"state": "BATCH_STATE_FAILED"}, "error": {"code": 8}}, declaim.LMRateLimitError),
        ("anthropic", make_error_reply(404), declaim.LMServerError),
    ],
)
def test_a_job_without_results_fails_each_row(server, api, status, error_class):
    server.on_event = lambda event: status if event == "poll" else None
    results = forward_all(TwoSteps(server.create_lm(api)), make_rows(2))
    assert [isinstance(result, error_class) for result in results] == [True, True]
    assert server.job_sizes == [2]


def test_a_rejected_schema_is_omitted_in_the_next_round(server):
    def reject_schemas(event):
        if event == "create" and len(server.jobs) == 1:
            response = {"status_code": 400, "body": {"error": {"message": "Invalid schema for response_format."}}}
            lines = server.jobs[0].result_lines
            lines[:] = [json.dumps({**json.loads(line), "response": response}) for line in lines]

    server.on_event = reject_schemas
    results = forward_all(Predict("text -> answer", lm=server.create_lm()), make_rows(3))
    assert get_answers(results) == ["v0+", "v1+", "v2+"]
    assert not any(result.metadata.constrained for result in results)
    assert server.job_sizes == [3, 3]


@parametrize_apis
def test_completions_with_equal_bodies_are_separate_samples(server, api):
    counter = count()
    server.answer = lambda prompt: json.dumps({"answer": next(counter)})
    [result] = forward_all(Predict("text -> answer: int", lm=server.create_lm(api), n=3), make_rows(1))
    assert sorted(result.completions.answer) == [0, 1, 2]
    assert sum(server.job_sizes) == 3
