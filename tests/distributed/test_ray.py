"""Batches, evaluation and optimizers on Ray."""

import os
import signal
import threading
import time
from ipaddress import ip_address
from pathlib import Path

import pytest
from pydantic import BaseModel
from support import cluster_programs as programs
from support import command_line
from support.cluster_programs import (
    CrashingMeasurer,
    CustomInitError,
    NeverFinishes,
    Size,
    WordMeasurer,
    make_measuring_lm,
)
from support.http_stub import HttpStub, make_error_reply, wait_until
from support.loopback_lm import make_failure_reply, serve_lm
from support.token_logprobs import TRIAGE, build_team_tokens, make_token_lm

import declaim
from declaim import Budget, DummyLM, Example, Predict, capture, forward_all

ray = pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
pytestmark = pytest.mark.xdist_group("ray")

WORDS = [{"word": "w-" + "x" * number} for number in range(12)]
LETTERS = [len(row["word"]) for row in WORDS]
EXAMPLES = [Example(**row, size=Size(letters=len(row["word"]))).with_inputs("word") for row in WORDS]
KEY = "sk-dummy-0123456789abcdef"


def get_letter_counts(results):
    return [result if isinstance(result, Exception) else result.size.letters for result in results]


def has_same_size(example, prediction, trace=None):
    return example.size == prediction.size


def test_cluster_listens_on_loopback_without_dashboard(cluster):
    alive = [process for process in cluster if process.is_running()]
    sockets = [
        connection for process in alive for connection in process.net_connections() if connection.status == "LISTEN"
    ]
    assert sockets
    assert all(ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback for connection in sockets)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in alive)
    assert {process.environ()["RAY_USAGE_STATS_ENABLED"] for process in alive if process.name() == "raylet"} == {"0"}
    assert not ray.get_runtime_context().runtime_env  # under `uv run`, one that installs packages


def test_workers_run_calls_concurrently():
    pids = forward_all(programs.ConcurrencyBarrier(), [{"party_count": 10}] * 20, ray=2)
    assert sorted(map(pids.count, set(pids))) == [10, 10]
    assert os.getpid() not in pids


def test_results_and_errors_match_local_run():
    rows = [*WORDS, {"word": "garbled"}, {"wrong": 1}, {"word": "custom_error"}]
    local, remote = forward_all(WordMeasurer(), rows), forward_all(WordMeasurer(), rows, ray=2)
    assert remote[:12] == local[:12]
    assert [(type(result), str(result)) for result in remote] == [(type(result), str(result)) for result in local]
    assert remote[0].metadata.usage == local[0].metadata.usage
    assert remote[0].metadata.fields == local[0].metadata.fields
    assert (remote[12].raw, remote[12].usage) == (local[12].raw, local[12].usage)
    assert (type(remote[-1]), remote[-1].reason, type(remote[-1].__cause__)) == (CustomInitError, "invalid", KeyError)


async def test_all_batch_functions_accept_ray():
    program = WordMeasurer()
    assert get_letter_counts(await declaim.aforward_all(program, WORDS, ray=2)) == LETTERS
    assert get_letter_counts([result async for result in declaim.aforward_iter(program, iter(WORDS), ray=2)]) == LETTERS
    assert get_letter_counts(declaim.forward_iter(program, iter(WORDS), max_concurrency=3, ray=2)) == LETTERS
    assert get_letter_counts(forward_all([program.defer(**row) for row in WORDS], ray={"workers": 2})) == LETTERS


def test_module_batch_accepts_ray():
    assert os.getpid() not in programs.ConcurrencyBarrier().batch([{"party_count": 1}], ray=2)
    assert get_letter_counts(WordMeasurer().batch(EXAMPLES, ray=2)) == LETTERS


def test_main_module_classes_keep_identity():
    script = {"__name__": "__main__"}
    exec(
        "import declaim, enum, pydantic\n"
        "class Mood(enum.Enum):\n  GLAD = 'glad'\n"
        "class Note(pydantic.BaseModel):\n  mood: Mood\n  def loud(self): return self.mood.value.upper()\n"
        "class Read(declaim.Signature):\n  seen: Note = declaim.InputField()\n  note: Note = declaim.OutputField()\n"
        "class Reader(declaim.Module):\n"
        "  def __init__(self): self.read = declaim.ChainOfThought(Read)\n"
        "  def forward(self, seen): return self.read(seen=seen)\n",
        script,
    )
    note, method = script["Note"](mood="glad"), script["Note"].loud
    with declaim.context(lm=DummyLM({"glad": {"reasoning": "so", "note": {"mood": "glad"}}})), capture() as trace:
        results = forward_all(script["Reader"](), [{"seen": note}] * 2, ray=2)
    assert [result.note for result in results] == [note, note]
    assert script["Note"].loud is method
    assert isinstance(trace.named("read.predict")[0].outputs["note"], BaseModel)


def test_unpicklable_values_raise_specific_errors():
    results = forward_all(WordMeasurer(), [{"word": threading.Lock()}, {"word": "lock"}, WORDS[0]], ray=2)
    assert [type(result) for result in results] == [declaim.InputError, declaim.DataError, declaim.Prediction]
    program = WordMeasurer()
    program.lock = threading.Lock()
    with pytest.raises(declaim.ClusterError, match=r"cannot be pickled.*lock"):
        forward_all(program, WORDS, ray=2)
    with declaim.context(lm=DummyLM(["a", "b"])), pytest.raises(declaim.ClusterError, match="dict or a function"):
        forward_all(WordMeasurer(), WORDS, ray=2)


@pytest.mark.parametrize(
    "value",
    [0, -1, "auto", {"workers": 1.5}, {"gpus": 1}, {"resources": {"none": 1}}, {"workers": 9999, "num_cpus": 1}],
)
def test_invalid_ray_argument_is_rejected(value):
    with pytest.raises(declaim.ConfigurationError, match=r"(?i)ray"):
        forward_all(WordMeasurer(), WORDS, ray=value)


def test_overlays_and_learned_state_reach_workers():
    program, increased_counts = WordMeasurer(), [count + 100 for count in LETTERS]
    with declaim.with_params(program, {"measure": {"instruction": "Add 100."}}):
        assert get_letter_counts(forward_all(program, WORDS, ray=2)) == increased_counts
    assert get_letter_counts(forward_all(program, WORDS, ray=2)) == LETTERS
    learned = declaim.Params({"global_predictor": {"instruction": "Add 100."}})
    assert (
        get_letter_counts(forward_all(learned.applied_to(declaim.module(programs.measure_via_global)), WORDS, ray=2))
        == increased_counts
    )
    with pytest.raises(declaim.ClusterError, match="learned state"):
        forward_all(learned.applied_to(declaim.module(programs.measure_via_module)), WORDS, ray=2)


def test_traces_usage_history_and_callbacks_match_local_run():
    class Outer(declaim.Module):
        def __init__(self):
            self.inner = WordMeasurer()

        def forward(self, ray):
            return declaim.Prediction(letters=get_letter_counts(forward_all(self.inner, WORDS, ray=ray)))

    class Counter(declaim.BaseCallback):
        def on_lm_end(self, call_id, outputs, exception=None):
            self.lm_outputs.append(outputs[0])

    def collect_observations(ray):
        lm, counter = make_measuring_lm(), Counter()
        counter.lm_outputs = []
        with declaim.context(lm=lm, callbacks=[counter]), capture() as trace:
            result = Outer()(ray=ray)
        names = {span.id: span.name for span in trace.spans}
        spans = sorted(str((s.name, names.get(s.parent_id), s.inputs, s.outputs, s.usage)) for s in trace.spans[1:])
        return spans, result.metadata.usage, sorted(counter.lm_outputs), len(lm.history)

    assert collect_observations(2) == collect_observations(False)
    assert collect_observations(2)[1].requests == 12


def test_nested_batch_streams_and_uses_module_overrides():
    measure = Predict(programs.Measure)
    outer = declaim.module(lambda ray: get_letter_counts(forward_all(measure, WORDS[:1], ray=ray)))
    learned = declaim.Params({"measure": {"instruction": "Add 100."}}).applied_to(outer)
    local, remote = [*learned.stream(ray=False)], [*learned.stream(ray=2)]
    assert [*map(type, remote)] == [*map(type, local)]
    assert (len(remote) > 1, remote[-1]) == (True, [102])
    assert forward_all(learned, [{"ray": 2}], ray=2) == [[102]]  # on a worker, `ray=` runs locally


def test_replay_serves_worker_calls():
    with capture() as trace:
        forward_all(WordMeasurer(), WORDS[:6], ray=2)
    with Budget(lm_calls=0), declaim.replay(trace) as replay:
        results = forward_all(WordMeasurer(), WORDS[:7], ray=2)
    assert (get_letter_counts(results[:6]), type(results[6]), replay.served) == (LETTERS[:6], declaim.ReplayError, 6)


def test_approver_runs_on_driver(tmp_path):
    def touch(name: str) -> str:
        """Make a file."""
        (tmp_path / name).touch()
        return "made"

    def choose_step(messages):
        name = "alpha" if "alpha" in str(messages) else "beta"
        if any(message["role"] == "assistant" for message in messages):
            return {"next_thought": "", "next_tool_name": "finish", "next_tool_args": {"answer": "done"}}
        return {"next_thought": "", "next_tool_name": "touch", "next_tool_args": {"name": name}}

    approval_requests = []
    agent = declaim.ReAct("task -> answer", [declaim.Tool(touch, needs_approval=True)])
    rows = [{"task": "alpha"}, {"task": "beta"}]
    with declaim.context(lm=DummyLM(choose_step)):
        assert [result.pending[0]["name"] for result in forward_all(agent, rows, ray=2)] == ["touch", "touch"]
        approver = declaim.approving(
            lambda call: approval_requests.append(call) or call["arguments"]["name"] == "alpha"
        )
        with approver, capture() as trace:
            assert [result.answer for result in forward_all(agent, rows, ray=2)] == ["done", "done"]
    assert (len(approval_requests), os.listdir(tmp_path)) == (2, ["alpha"])
    assert "made" in [run.result.value for span in trace.spans for run in span.tool_runs]


def test_lm_call_budget_is_exact_and_counts_retries():
    with serve_lm(make_failure_reply(500), make_failure_reply(500), "[[ ## answer ## ]]\nyes") as (lm, stub):
        declaim.configure(lm=lm, adapter=declaim.ChatAdapter())
        with Budget(lm_calls=9) as budget:
            results = forward_all(Predict("word -> answer"), WORDS, ray=2)
    assert len(stub.requests) == budget.spent.lm_calls == 9
    assert sum(isinstance(result, declaim.BudgetExceeded) for result in results) == 5
    assert budget.spent.tokens == 7 * 15


def test_usd_and_time_budgets_are_enforced():
    with declaim.context(lm=make_measuring_lm(price=declaim.Price(input=1e6, output=0))), Budget(usd=1):
        results = forward_all(WordMeasurer(), WORDS[:4], ray=2)
    assert sorted(type(result).__name__ for result in results) == [*["BudgetExceeded"] * 3, "Prediction"]
    with declaim.context(lm=make_measuring_lm(requests_per_minute=1)), Budget(seconds=1):
        assert (
            sum(isinstance(result, declaim.BudgetExceeded) for result in forward_all(WordMeasurer(), WORDS, ray=2))
            >= 10
        )


def test_program_budget_is_shared_by_workers():
    program = programs.BudgetedMeasurer(Budget(lm_calls=3))
    results = forward_all(program, WORDS, ray=2)
    assert sum(isinstance(result, declaim.Prediction) for result in results) == program.budget.spent.lm_calls == 3
    assert program.budget.spent.tokens > 0


def test_rate_limit_persists_across_batches():
    with declaim.context(lm=make_measuring_lm(requests_per_minute=0.01)):
        assert get_letter_counts(forward_all(WordMeasurer(), WORDS[:1], ray=1)) == LETTERS[:1]
        with Budget(seconds=0.3):
            assert type(forward_all(WordMeasurer(), WORDS[:1], ray=1)[0]) is declaim.BudgetExceeded


def test_workers_share_rate_limit():
    started = time.monotonic()
    with declaim.context(lm=make_measuring_lm(requests_per_minute=600)):
        assert get_letter_counts(forward_all(WordMeasurer(), WORDS, ray=2)) == LETTERS
    assert time.monotonic() - started > 0.9  # five gaps of 0.2 s each; unshared, they would be 0.1 s


def test_credentials_reach_workers_and_are_not_logged(monkeypatch):
    with serve_lm(make_error_reply(401, f"bad key {KEY}"), api_key=KEY) as (lm, stub), declaim.context(lm=lm):
        errors = forward_all(Predict("word -> answer"), WORDS[:2], ray=2)
    assert {seen.headers["authorization"] for seen in stub.requests} == {f"Bearer {KEY}"}
    assert [type(error) for error in errors] == [declaim.LMAuthError] * 2
    assert KEY not in repr([(error, error.__cause__, error.__context__) for error in errors])

    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    check_variable = declaim.module(lambda name: os.environ.get(name) == KEY)
    with declaim.context(lm=declaim.LM("anthropic/never-called")):
        assert forward_all(check_variable, [{"name": "ANTHROPIC_API_KEY"}, {"name": "GEMINI_API_KEY"}], ray=2) == [
            True,
            False,
        ]
    files = [
        path for path in Path(ray._private.worker._global_node.get_session_dir_path()).rglob("*") if path.is_file()
    ]
    assert files
    assert all(any(directory.stat().st_mode & 0o077 == 0 for directory in path.parents[:-1]) for path in files)
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_evaluation_matches_local_run_and_resumes(tmp_path):
    devset = [*EXAMPLES, Example(word="garbled", size=None).with_inputs("word")]
    evaluate, program = declaim.Evaluate(devset=devset, metric=has_same_size), WordMeasurer()
    local, remote = evaluate(program), evaluate(program, ray=2, run_dir=tmp_path)
    assert [(*row, row.usage, type(row.error)) for row in remote.results] == [
        (*row, row.usage, type(row.error)) for row in local.results
    ]
    assert remote.results[0].trace.named("measure")[0].owner is program.measure
    with Budget(lm_calls=0):
        assert evaluate(program, run_dir=tmp_path).score == local.score
        assert evaluate(program, run_dir=tmp_path, ray=2).score == local.score


def test_failed_evaluation_row_keeps_cause_and_is_isolated():
    devset = [
        EXAMPLES[0],
        *(Example(word=word, size=None).with_inputs("word") for word in ("custom_error", "unpicklable_error")),
    ]
    successful_row, custom_error_row, unpicklable_error_row = declaim.Evaluate(
        devset=devset, metric=has_same_size, ray=2
    )(WordMeasurer()).results
    assert (successful_row.score, type(custom_error_row.error), type(custom_error_row.error.__cause__)) == (
        1,
        CustomInitError,
        KeyError,
    )
    assert (type(unpicklable_error_row.error), str(unpicklable_error_row.error)[:12]) == (
        declaim.DeclaimError,
        "RuntimeError",
    )
    assert "in forward" in str(unpicklable_error_row.error.__context__)


def test_judge_runs_on_worker_and_is_not_traced():
    judge, driver = Predict("word -> fine: bool", lm=DummyLM({"w-": {"fine": True}})), os.getpid()
    with capture() as trace:
        result = declaim.Evaluate(devset=EXAMPLES, ray=2)(
            WordMeasurer(), lambda example, _: judge(word=example.word).fine and os.getpid() != driver
        )
    assert (result.score, trace.usage.requests, result.results[0].judge_usage.requests) == (100, 12, 1)


def test_optimizer_matches_local_result_and_cost():
    def run_search(ray):
        optimizer = declaim.BootstrapFewShotWithRandomSearch(
            metric=has_same_size, num_candidate_programs=2, budget=Budget(lm_calls=60), display_progress=False, ray=ray
        )
        return optimizer.compile(WordMeasurer(), trainset=EXAMPLES).dump_state(), optimizer.budget.spent[:2]

    assert run_search(2) == run_search(False)
    compiled = declaim.BootstrapFewShot(metric=has_same_size, max_labeled_demos=0, ray=2).compile(
        WordMeasurer(), trainset=EXAMPLES
    )
    assert type(compiled.measure.demos[0]["size"]) is Size


def test_cli_joins_cluster_at_ray_address(tmp_path):
    (tmp_path / "in.csv").write_text("message\ncharged twice\nit crashes\n")
    env = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    (tmp_path / "noisy.py").write_text(
        f"import declaim\npredict = declaim.Predict({command_line.TRIAGE!r})\n"
        "@declaim.module\ndef triage(message):\n  print('not data')\n  return predict(message=message)\n"
    )
    with HttpStub(command_line.reply_with_team) as stub:
        arguments = "run", "noisy.py:triage", "--data", "in.csv", "--ray", 1, *command_line.get_lm_arguments(stub)
        process = command_line.run_cli(tmp_path, *arguments, env=env)
    assert process.stdout.splitlines() == ["message,team,error", "charged twice,billing,", "it crashes,tech,"]
    assert len(ray._private.state.jobs()) == 2


def test_keyboard_interrupt_cancels_rows_on_workers(tmp_path):
    def send_interrupt():
        wait_until(lambda: len(os.listdir(tmp_path)) == 4, 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=send_interrupt).start()
    with pytest.raises(declaim.BatchInterrupted):
        forward_all(
            NeverFinishes(), [{"directory": tmp_path, "name": name} for name in range(9)], max_concurrency=4, ray=2
        )
    wait_until(lambda: len(list(tmp_path.glob("ended-*"))) == 4, 30)
    assert len(os.listdir(tmp_path)) == 8


def test_embedded_model_loads_once_per_worker():
    lm = declaim.LM("local/HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=2)
    rows = [{"lm": lm, "text": "What is the capital of France?"}] * 2
    results = [result for _ in range(2) for result in forward_all(programs.EngineInspector(), rows, ray=2)]
    assert [reply for reply, _, _ in results] == [["The capital"]] * 4
    assert len({(pid, engine) for _, pid, [engine] in results}) == 2


def test_rows_are_retried_after_worker_crash(tmp_path):
    rows = [*WORDS[:5], {**WORDS[5], "marker": tmp_path / "died"}, *WORDS[6:]]
    with Budget(lm_calls=100) as budget:
        assert get_letter_counts(forward_all(CrashingMeasurer(), rows, ray=2)) == LETTERS
    assert (tmp_path / "died").exists()
    assert budget.spent.lm_calls > 12  # what the dead worker spent is counted


def test_row_is_retried_after_tool_call_only_if_tool_is_repeatable(tmp_path):
    path = tmp_path / "once"
    [error] = forward_all(programs.CrashesAfterTool(), [{"path": str(path), "repeatable": False}], ray=2)
    assert (type(error), path.read_text()) == (declaim.WorkerLostError, "called\n")
    row = {"path": str(tmp_path / "twice"), "repeatable": True}
    assert forward_all(programs.CrashesAfterTool(), [row], ray=2) == ["finished"]


def test_row_that_always_crashes_worker_fails_alone():
    first, *others = forward_all(CrashingMeasurer(), [{"word": "w-poison"}, *WORDS], ray=2)
    assert (type(first), get_letter_counts(others)) == (declaim.WorkerLostError, LETTERS)


def test_confidence_is_returned_from_workers():
    predictor = Predict(TRIAGE, lm=make_token_lm(*build_team_tokens(billing=0.75, tech=0.25)))
    results = forward_all(declaim.Cascade(predictor, predictor, min_confidence=0.5), [{"message": "Hi"}] * 2, ray=2)
    assert list(map(declaim.get_confidence, results)) == pytest.approx([0.75, 0.75])
