import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from support.http_stub import HttpStub
from support.providers import Scripted
from support.traced import Pipeline, Pitch, make_counting_lm, make_failing_lm, make_function_lm, using_tools

import declaim
from declaim import LM, Predict, context
from declaim.tracing.reply_log import ReplyLog

WRITER_SCRIPT = """
import os, signal, sys, declaim
from declaim.tracing.reply_log import ReplyLog
directory, name, count, should_kill = sys.argv[1:]
lm = declaim.DummyLM(lambda messages: messages[-1]["content"] * 500)
with ReplyLog(directory):
    for n in range(int(count)):
        lm(f"{name} {n}")
    if should_kill:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def run_with_log(directory, lm, work):
    with context(lm=lm), ReplyLog(directory) as reply_log:
        return work(), reply_log.served_count, reply_log.live_count


def send_prompts(*prompts):
    return lambda: [declaim.settings.lm(prompt)[0] for prompt in prompts]


def test_repeated_requests_are_separate_samples_and_sent_once(tmp_path):
    step = Predict("question -> answer")

    def sample_answers(times):
        return lambda: [step(question="?").answer for _ in range(times)]

    assert run_with_log(tmp_path, make_counting_lm(), sample_answers(2)) == (["reply 1", "reply 2"], 0, 2)
    assert run_with_log(tmp_path, make_counting_lm("new"), sample_answers(4)) == (
        ["reply 1", "reply 2", "new 1", "new 2"],
        2,
        2,
    )
    assert run_with_log(tmp_path, make_failing_lm(), sample_answers(4)) == (
        ["reply 1", "reply 2", "new 1", "new 2"],
        4,
        0,
    )


def test_changed_request_is_sent_and_served_reply_has_no_usage(tmp_path):
    program = Pipeline()
    run_with_log(tmp_path, make_counting_lm(), lambda: program("?"))
    program.polish.instruction = "Be brief."
    with declaim.Budget(lm_calls=1):
        result, served, live = run_with_log(tmp_path, make_counting_lm("new"), lambda: program("?"))
    assert (result.answer, served, live, result.metadata.usage.requests) == ("new 1", 1, 1, 1)


def test_reordered_rows_with_equal_requests_are_all_served(tmp_path):
    def run_batch(waits):
        return lambda: declaim.forward_all(Pitch(waits), [{"buyer": name} for name in "ab"])

    first, *_ = run_with_log(tmp_path, make_counting_lm(), run_batch({"a": 0, "b": 0.02}))
    assert run_with_log(tmp_path, make_failing_lm(), run_batch({"a": 0.02, "b": 0})) == (first, 4, 0)


def test_on_served_receives_original_usage(tmp_path):
    first, *_ = run_with_log(tmp_path, make_counting_lm(), lambda: Pipeline()("?"))
    served_replies = []
    with context(lm=make_failing_lm()), ReplyLog(tmp_path, served_replies.append):
        Pipeline()("?")
    assert served_replies[0].usage + served_replies[1].usage == first.metadata.usage


def test_tool_results_are_served_per_row_only_when_enabled(tmp_path):
    sent = []

    def send(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "sent"

    agent = Predict("question -> answer", tools=[send], lm=using_tools(("send", {"to": "desk"})))
    for questions, tools, total in [("a", True, 1), ("b", True, 2), ("ba", True, 2), ("a", False, 3)]:
        with ReplyLog(tmp_path, tools=tools):
            assert {agent(question=question).answer for question in questions} == {"sent"}
        assert len(sent) == total


def test_errors_are_not_stored(tmp_path):
    def raise_server_error(request):
        raise declaim.LMServerError("down")

    with pytest.raises(declaim.LMServerError):
        run_with_log(tmp_path, make_function_lm(raise_server_error), send_prompts("hi"))
    assert run_with_log(
        tmp_path, make_function_lm(lambda _: declaim.Reply("up", declaim.Usage())), send_prompts("hi")
    ) == (["up"], 0, 1)


def test_threads_share_one_reply_log(tmp_path):
    def run_batch():
        return Pipeline().batch([{"question": str(n % 50)} for n in range(300)], 16)

    first, *counts = run_with_log(tmp_path, make_counting_lm(), run_batch)
    again, *second_counts = run_with_log(tmp_path, make_failing_lm(), run_batch)
    assert (counts, second_counts) == ([0, 600], [600, 0])
    assert sorted(row.answer for row in again) == sorted(row.answer for row in first)


def test_concurrent_processes_append_despite_kill(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path, name, "1500", should_kill])
        for name, should_kill in ("a1", ("b", ""))
    ]
    assert [writer.wait() for writer in writers] == [-signal.SIGKILL, 0]
    prompts = [f"{name} {n}" for name in "ab" for n in range(1500)]
    assert run_with_log(tmp_path, make_failing_lm(), send_prompts(*prompts)) == (
        [prompt * 500 for prompt in prompts],
        3000,
        0,
    )


def test_truncated_record_invalidates_only_its_request(tmp_path):
    run_with_log(tmp_path, declaim.DummyLM(["one", "two"]), send_prompts("a", "b"))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert run_with_log(tmp_path, declaim.DummyLM(["again"]), send_prompts("a", "b")) == (["one", "again"], 1, 1)
    assert run_with_log(tmp_path, make_failing_lm(), send_prompts("a", "b")) == (["one", "again"], 2, 0)


def test_index_memory_is_independent_of_reply_count(tmp_path):
    def measure_peak_memory(count):
        def send_requests():
            for n in range(count):
                declaim.settings.lm(str(n))

        run_with_log(tmp_path / str(count), make_counting_lm(), send_requests)
        tracemalloc.start()
        try:
            ReplyLog(tmp_path / str(count)).close()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    baseline_peak = measure_peak_memory(50)
    assert measure_peak_memory(5000) < baseline_peak + 50_000


def test_reply_log_is_private_and_contains_no_prompt(tmp_path):
    run_with_log(tmp_path / "run", make_counting_lm(), send_prompts("a confidential prompt"))
    (path,) = (tmp_path / "run").iterdir()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert "confidential" not in path.read_text()


def test_version_1_run_directory_is_reused(tmp_path):
    shutil.copyfile(Path(__file__).parents[1] / "fixtures" / "replies-v1.jsonl", tmp_path / "replies.jsonl")
    assert run_with_log(tmp_path, make_failing_lm(), send_prompts("Say hello.")) == (["Hello."], 1, 0)


def test_newer_format_and_unusable_directory_are_rejected(tmp_path):
    run_with_log(tmp_path, make_counting_lm(), send_prompts("a"))
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(declaim.DataError, match="version 2"):
        ReplyLog(tmp_path)
    with pytest.raises(declaim.ConfigurationError, match="another run directory"):
        ReplyLog(path)


class OtherProvider(Scripted):
    pass


def make_identified_provider(reply):
    provider = Scripted(reply)
    provider.identity = reply
    return provider


@pytest.fixture(params=["class", "identity", "prefix", "api_base", "headers", "azure_environment"])
def lms_with_one_name(request, monkeypatch):
    """Yield two LMs with the model name "m" that reply "first" and "second", and differ only in one respect."""
    with HttpStub("first", "second") as stub, HttpStub("second") as other_stub:
        match request.param:
            case "class":
                yield LM("m", provider=Scripted("first")), LM("m", provider=OtherProvider("second"))
            case "identity":
                yield [LM("m", provider=make_identified_provider(reply)) for reply in ("first", "second")]
            case "prefix":
                yield LM("openai/m", api_base=stub.url), LM("vllm/m", api_base=stub.url)
            case "api_base":
                yield LM("openai/m", api_base=stub.url), LM("openai/m", api_base=other_stub.url)
            case "headers":
                yield [LM("openai/m", api_base=stub.url, extra_headers={"X-Route": route}) for route in "ab"]
            case "azure_environment":
                monkeypatch.setenv("AZURE_OPENAI_API_KEY", "dummy-key")
                monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", stub.url)
                first_lm = LM("azure/m")
                monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", other_stub.url)
                yield first_lm, LM("azure/m")


def test_providers_with_one_model_name_do_not_share_replies(tmp_path, lms_with_one_name):
    first_lm, second_lm = lms_with_one_name
    assert run_with_log(tmp_path, first_lm, send_prompts("hi")) == (["first"], 0, 1)
    assert run_with_log(tmp_path, second_lm, send_prompts("hi")) == (["second"], 0, 1)
    assert run_with_log(tmp_path, first_lm, send_prompts("hi")) == (["first"], 1, 0)
    assert run_with_log(tmp_path, second_lm, send_prompts("hi")) == (["second"], 1, 0)


def test_unscoped_replies_are_served_only_to_first_claiming_provider(tmp_path):
    shutil.copyfile(Path(__file__).parents[1] / "fixtures" / "replies-v1.jsonl", tmp_path / "replies.jsonl")
    first_lm = LM("dummy", provider=Scripted("first"))
    second_lm = LM("dummy", provider=OtherProvider("second"))
    assert run_with_log(tmp_path, second_lm, send_prompts("Not stored.")) == (["second"], 0, 1)  # a miss is no claim
    assert run_with_log(tmp_path, first_lm, send_prompts("Say hello.")) == (["Hello."], 1, 0)
    assert run_with_log(tmp_path, second_lm, send_prompts("Say hello.")) == (["second"], 0, 1)
    assert run_with_log(tmp_path, first_lm, send_prompts("Say hello.", "Say hello.")) == (["Hello.", "first"], 1, 1)
    assert run_with_log(tmp_path, first_lm, send_prompts("Say hello.", "Say hello.")) == (["Hello.", "first"], 2, 0)
