import asyncio
import functools
import signal
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, Literal

import pytest
from support.http_stub import HttpStub, make_error_reply, wait_until
from support.traced import using_tools

import declaim
from declaim import (
    LM,
    ConfigurationError,
    DummyLM,
    Evaluate,
    EvaluationError,
    MetricError,
    Module,
    Predict,
    Prediction,
    Score,
    answer_exact_match,
    capture,
)

if TYPE_CHECKING:
    from sqlite3 import Row

ROWS = [{"question": f"q{n}.", "answer": str(n)} for n in range(4)]
REPLIES = {"q0.": {"answer": "0"}, "q1.": {"answer": "1"}, "q2.": {"answer": "2"}, "q3.": {"answer": "no"}}


@pytest.fixture
def qa():
    return Predict("question -> answer", lm=DummyLM(REPLIES))


def build_numbered_rows(count):
    return [{"n": n} for n in range(count)]


def accept_all(example, pred):
    return True


def test_result_preserves_row_order_and_computes_totals(qa):
    result = Evaluate(devset=ROWS, metric=answer_exact_match)(qa)
    assert (result.score, result.interval) == (75.0, (30.06, 95.44))
    assert [(example.answer, pred.answer, score) for example, pred, score in result.results] == [
        ("0", "0", 1),
        ("1", "1", 1),
        ("2", "2", 1),
        ("3", "no", 0),
    ]
    assert (result.wrong, result.failures) == ([result.results[3]], [])
    assert result.usage.total_tokens == sum(row.prediction.metadata.usage.total_tokens for row in result.results) > 0
    assert result.usage.requests == 4
    assert 0 < result.latency.p50 <= result.latency.p90 <= result.latency.p99 == max(r.seconds for r in result.results)
    assert [row.trace.spans[0].inputs for row in result.results] == [{"question": row["question"]} for row in ROWS]
    assert result > 74 and f"{result:.0f}" == "75"


def test_cost_uses_token_price_or_is_none(qa):
    assert Evaluate(devset=ROWS, metric=accept_all)(qa).cost is None
    qa.lm = DummyLM(REPLIES, price=declaim.Price(input=1e6, output=2e6))
    result = Evaluate(devset=ROWS, metric=accept_all)(qa)
    assert result.cost == pytest.approx(result.usage.prompt_tokens + 2 * result.usage.completion_tokens)


async def match_async(example, pred):
    await asyncio.sleep(0)
    return example.answer == pred.answer


class AsyncMatcher:
    async def __call__(self, example, pred, trace=None):
        return example.answer == pred.answer


class MatchModule(Module):
    def forward(self, gold, pred, trace=None):
        return gold.answer == pred.answer


METRICS = {
    "bool": lambda example, pred: example.answer == pred.answer,
    "required trace": lambda example, pred, trace: trace is None and example.answer == pred.answer,
    "keyword trace": lambda example, pred, *, trace: int(example.answer == pred.answer),
    "per predictor": lambda gold, pred, trace, pred_name, pred_trace: float(gold.answer == pred.answer),
    "own option": lambda example, pred, weight=1.0: weight * (example.answer == pred.answer),
    "varargs": lambda *args, **kwargs: args[0].answer == args[1].answer,
    "partial": functools.partial(answer_exact_match, frac=0.9),
    "async": match_async,
    "async object": AsyncMatcher(),
    "awaitable": lambda example, pred: match_async(example, pred),
    "module": MatchModule(),
    "score": lambda example, pred: Score(example.answer == pred.answer),
    "prediction": lambda example, pred: Prediction(score=example.answer == pred.answer),
    "dict": lambda example, pred: {"score": example.answer == pred.answer},
}


@pytest.mark.parametrize("shape", METRICS)
@pytest.mark.parametrize("threads", [1, 3])
def test_metric_calling_conventions_work_sync_and_async(qa, shape, threads):
    evaluate = Evaluate(devset=ROWS, metric=METRICS[shape], num_threads=threads)
    assert evaluate(qa).score == asyncio.run(evaluate.acall(qa)).score == 75


def test_metric_annotations_may_use_type_checking_only_names(qa):
    def match_answer(example: Row, pred: Row, trace: list[Row] | None = None) -> bool:
        return example.answer == pred.answer

    class AnnotatedMetric(Module):
        def forward(self, example: Row, pred: Row, spans: list[Row]) -> Row:
            return len(spans) == 1 and example.answer == pred.answer

    def answer_question(question: str) -> Row:
        return qa(question=question)

    for metric in (match_answer, functools.partial(match_answer), AnnotatedMetric()):
        assert Evaluate(devset=ROWS, metric=metric)(answer_question).score == 75


def test_invalid_metric_with_type_checking_only_names_raises_metric_error(qa):
    def score_prediction(pred: Row) -> bool:
        return True

    with pytest.raises(MetricError, match=r"must take \(example, pred\)"):
        Evaluate(devset=ROWS, metric=score_prediction)(qa)


async def test_sync_call_works_inside_running_loop(qa):
    assert Evaluate(devset=ROWS, metric=match_async)(qa).score == 75


def test_row_result_includes_feedback_and_credit(qa):
    def score_prediction(example, pred, spans):
        return Score(0.5, "so-so", {spans[0].id: 1})

    row = Evaluate(devset=ROWS, metric=score_prediction)(qa).results[0]
    assert (row.score, row.feedback, row.credit) == (0.5, "so-so", {row.prediction.metadata.span_id: 1.0})


@pytest.mark.parametrize("metric", [accept_all, METRICS["async object"], match_async])
def test_concurrency_equals_num_threads(metric):
    barrier, lock, active, peak = threading.Barrier(4, timeout=30), threading.Lock(), set(), []

    def run_program(question):
        with lock:
            active.add(question)
            peak.append(len(active))
        barrier.wait()
        active.remove(question)
        return Prediction(answer="x")

    rows = [{"question": n, "answer": "x"} for n in range(12)]
    assert Evaluate(devset=rows, metric=metric, num_threads=4)(run_program).score == 100
    assert max(peak) == 4


def test_judge_calls_are_untraced_and_counted_separately(qa):
    judge = Predict("answer -> fine: bool", lm=DummyLM(lambda _: {"fine": True}, model="judge"))
    with capture() as outer:
        result = Evaluate(devset=ROWS, metric=lambda example, pred: judge(answer=pred.answer).fine)(qa)
    for trace in (outer, *(row.trace for row in result.results)):
        assert {exchange.reply.model for exchange in trace.exchanges} == {"dummy"}
    assert (len(outer.spans), result.usage.requests, result.judge_usage.requests) == (4, 4, 4)


def test_failures_are_counted_separately_from_wrong_answers(caplog):
    replies = {"q0.": {"answer": "a"}, "q1.": {"answer": "b"}, "q2.": {"answer": "z"}, "q3.": {"answer": "a"}}
    signature = declaim.Signature("question -> answer").with_updated_fields("answer", type_=Literal["a", "b"])
    rows = [row | {"answer": "a"} for row in ROWS]
    result = Evaluate(devset=rows, metric=answer_exact_match)(Predict(signature, lm=DummyLM(replies)))
    assert (result.score, result.wrong, result.failures) == (50, [result.results[1]], [result.results[2]])
    assert isinstance(result.failures[0].error, declaim.AdapterParseError)
    assert result.usage.requests == 5  # Includes the repair request.
    assert "1 of 4 rows failed" in caplog.text


def test_auth_error_raises_immediately():
    with (
        HttpStub(make_error_reply(401, "Incorrect API key")) as stub,
        pytest.raises(declaim.LMAuthError, match="Incorrect"),
    ):
        qa = Predict("question -> answer", lm=LM("openai/m", api_base=stub.url, api_key="dummy"))
        Evaluate(devset=ROWS * 500, metric=answer_exact_match, num_threads=4)(qa)
    assert len(stub.requests) <= 4


def test_wrapped_auth_error_aborts_evaluation():
    def run_program(n):
        try:
            raise declaim.LMAuthError("Incorrect API key")
        except declaim.LMError as error:
            raise RuntimeError("the lookup failed") from error

    with pytest.raises(EvaluationError, match=r"lookup failed.*Incorrect API key"):
        Evaluate(devset=build_numbered_rows(100), metric=accept_all)(run_program)


@pytest.mark.parametrize(
    "program",
    [
        lambda qa, question: Prediction(answer=str(qa.batch([{"question": question}])[0])),
        lambda qa, question: call_with_fallback(qa, question),
    ],
)
def test_suppressed_auth_error_aborts_evaluation(program):
    with HttpStub(make_error_reply(401, "Incorrect API key")) as stub, pytest.raises(declaim.LMAuthError):
        qa = Predict("question -> answer", lm=LM("openai/m", api_base=stub.url, api_key="dummy"))
        Evaluate(devset=ROWS, metric=answer_exact_match)(lambda question: program(qa, question))


def call_with_fallback(qa, question):
    try:
        return qa(question=question)
    except declaim.LMError:
        return Prediction(answer="unknown")


def test_suppressed_server_errors_abort_evaluation():
    with HttpStub(make_error_reply(503, "overloaded")) as stub, pytest.raises(EvaluationError, match="overloaded"):
        qa = Predict("question -> answer", lm=LM("openai/m", api_base=stub.url, num_retries=0))
        Evaluate(devset=ROWS, metric=answer_exact_match)(lambda question: call_with_fallback(qa, question))


def test_program_with_fallback_lm_is_scored(qa):
    def run_program(question):
        try:
            return qa(question=question, lm=revoked)
        except declaim.LMAuthError:
            return qa(question=question)

    with HttpStub(make_error_reply(401, "revoked")) as stub:
        revoked = LM("openai/m", api_base=stub.url, api_key="dummy")
        assert Evaluate(devset=ROWS, metric=answer_exact_match)(run_program).score == 75


def test_metric_exception_raises_with_cause(qa):
    with pytest.raises(MetricError, match="no field 'anser'") as raised:
        Evaluate(devset=ROWS * 500, metric=lambda example, pred: pred.anser, num_threads=2)(qa)
    assert isinstance(raised.value.__cause__, AttributeError)
    assert len(qa.lm.history) <= 2


@pytest.mark.parametrize("metric_result", [None, "1", float("nan"), {"feedback": "no score"}, [True]])
def test_invalid_metric_result_raises(qa, metric_result):
    with pytest.raises(MetricError, match="returned"):
        Evaluate(devset=ROWS, metric=lambda example, pred: metric_result)(qa)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda pred: True}, r"must take \(example, pred\)"),
        ({"metric": declaim.SemanticF1}, r"Write SemanticF1\(...\)"),
        ({"devset": []}, "no rows"),
        ({"devset": "rows.csv"}, "load_examples"),
        ({"devset": [{"query": "?"}]}, "no column for the input 'question'"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_errors": -1}, "max_errors"),
        ({"failure_score": float("nan")}, "failure_score"),
        ({"save_as_csv": "."}, "is a directory"),
        ({"threads": 2}, "no option 'threads'"),
    ],
)
def test_invalid_argument_raises_before_any_request(qa, options, message):
    with pytest.raises((ConfigurationError, declaim.DataError), match=message):
        Evaluate(devset=ROWS, metric=accept_all)(qa, **options)
    assert not qa.lm.history


@pytest.mark.parametrize(
    ("count", "fails", "options", "message", "expected_calls"),
    [
        (3, lambda n: True, {}, "Every row failed", 3),
        (5000, lambda n: True, {}, "Rows 0 to 9 all failed", 10),
        (5000, lambda n: n >= 100, {}, "Rows 100 to 149 all failed", 150),
        (5000, lambda n: n % 2, {"max_errors": 3}, "3 rows failed", 6),
        (3, lambda n: True, {"max_errors": 100}, "Every row failed", 3),
    ],
)
def test_repeated_failures_abort_with_cause(count, fails, options, message, expected_calls):
    calls = []

    def run_program(n):
        calls.append(n)
        if fails(n):
            raise OSError("the index is offline")

    with pytest.raises(EvaluationError, match=f"{message}.*the index is offline") as raised:
        Evaluate(devset=build_numbered_rows(count), metric=accept_all, num_threads=1, **options)(run_program)
    assert isinstance(raised.value.__cause__, OSError) and len(calls) == expected_calls


def test_non_consecutive_failures_get_failure_score():
    result = Evaluate(devset=build_numbered_rows(200), metric=accept_all, failure_score=0.5)(lambda n: 1 / (n % 2))
    assert (result.score, len(result.failures), result.wrong) == (75, 100, [])


async def test_cancellation_stops_every_row():
    started = []

    async def run_program(n):
        started.append(n)
        await asyncio.sleep(60)

    task = asyncio.create_task(
        Evaluate(devset=build_numbered_rows(100), metric=accept_all, num_threads=3).acall(run_program)
    )
    while len(started) < 3:
        await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.sleep(0.05)
    assert len(started) == 3


RESUME_SCRIPT = """
import sys, declaim
url, directory, expected = sys.argv[1:]
qa = declaim.Predict("question -> answer", lm=declaim.LM("openai/m", api_base=url))
rows = [{"question": f"q{n}"} for n in range(40)]
metric = lambda example, pred: pred.answer == expected
result = declaim.Evaluate(devset=rows, metric=metric, num_threads=4, run_dir=directory)(qa)
print(result.score, result.usage.requests, result.stored_replies)
"""


def test_killed_evaluation_resumes_without_repeating_requests(tmp_path):
    async def wait_forever(seen):
        await asyncio.sleep(60)

    def build_command(expected):
        return [sys.executable, "-c", RESUME_SCRIPT, stub.url, tmp_path, expected]

    yes = '{"answer": "yes"}'
    with HttpStub(*[yes] * 25, *[wait_forever] * 4, yes) as stub:
        with subprocess.Popen(build_command("yes")) as first:
            wait_until(lambda: len(stub.requests) == 29, 60)
            first.send_signal(signal.SIGKILL)
        assert subprocess.check_output(build_command("yes"), text=True).split() == ["100.0", "15", "25"]
        assert subprocess.check_output(build_command("no"), text=True).split() == ["0.0", "0", "40"]
    assert len(stub.requests) == 44


def test_run_directory_serves_judge_replies_and_reruns_edited_code(qa, tmp_path):
    judge = Predict("answer -> fine: bool", lm=DummyLM({"no": {"fine": False}, "": {"fine": True}}))
    evaluate = Evaluate(devset=ROWS[:3], metric=lambda _, pred: judge(answer=pred).fine, run_dir=tmp_path)
    assert evaluate(lambda question: qa(question=question).answer).score == 100
    edited = evaluate(lambda question: qa(question=question).answer.replace("2", "no"))
    assert (edited.score, edited.usage.requests, edited.judge_usage.requests) == (66.67, 0, 1)
    assert "3 stored replies" in str(edited)


@pytest.mark.parametrize(("reuse", "runs", "requests"), [(False, 8, 4), (True, 4, 0)])
def test_resumed_run_repeats_tools_unless_reuse_tools_is_set(tmp_path, reuse, runs, requests):
    sent = []

    def send(to: str) -> int:
        """Send a mail."""
        sent.append(to)
        return len(sent)

    agent = Predict("question -> answer", tools=[send], lm=using_tools(("send", {"to": "desk"})))
    evaluate = Evaluate(devset=ROWS, metric=answer_exact_match, run_dir=tmp_path, reuse_tools=reuse)
    evaluate(agent)
    assert (evaluate(agent).usage.requests, len(sent)) == (requests, runs)


def test_result_behaves_as_its_score():
    result = Evaluate(devset=ROWS, metric=answer_exact_match)(Predict("question -> answer", lm=DummyLM(REPLIES)))
    assert (result["score"], result / 100, sum([result, result]), len(result["results"])) == (75, 0.75, 150, 4)
