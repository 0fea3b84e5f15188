import asyncio
import gc
import json
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel, RootModel, SecretStr, create_model
from support.http_stub import HttpStub, make_error_reply
from support.traced import Pipeline, make_counting_lm, make_failing_lm, using_tools

import declaim
from declaim import LM, DataError, DummyLM, Module, Predict, Prediction, Trace, capture, replay
from declaim.tracing.capture import suspend_capture

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "trace-v1.jsonl"


@pytest.fixture(autouse=True)
def _configure_lm():
    declaim.configure(lm=make_counting_lm())


class Echo(Module):
    def forward(self, value):
        return value


def get_span_outline(trace):
    names = {span.id: span.name for span in trace.spans}
    return [(span.name, span.sequence, names.get(span.parent_id)) for span in trace.spans]


def test_spans_nest_under_their_modules_and_count_by_name():
    program = Pipeline()
    with capture() as trace:
        result = program("one")
        program(question="two")
    program("outside")

    assert get_span_outline(trace) == [
        (name, n, parent)
        for n in (0, 1)
        for name, parent in [("Pipeline", None), ("draft", "Pipeline"), ("polish", "Pipeline")]
    ]
    root, draft, polish = trace.spans[:3]
    assert (root.kind, root.inputs, root.outputs) == ("module", {"question": "one"}, {"answer": "reply 2"})
    assert (polish.kind, polish.owner, polish.inputs) == ("predictor", program.polish, {"text": "reply 1"})
    assert polish.id == result.metadata.span_id
    assert root.usage == result.metadata.usage == draft.usage + polish.usage
    assert root.seconds >= draft.seconds >= draft.exchanges[0].seconds > 0
    assert draft.exchanges[0].request.chat == program.draft.build_chat(question="one")
    assert "reply 1" in draft.exchanges[0].reply.text
    assert len({exchange.request_hash for exchange in trace.exchanges}) == trace.usage.requests == 4
    assert [line.split()[0] for line in str(trace).splitlines()[:2]] == ["Pipeline", "draft"]


def test_failed_call_records_all_exchanges_and_error():
    with capture() as trace, pytest.raises(declaim.AdapterParseError):
        Predict("question -> count: int", lm=DummyLM([{"count": "few"}, {"count": "many"}]))(question="?")
    (span,) = trace.spans
    assert (span.name, span.error.type, span.outputs, len(span.exchanges)) == ("self", "AdapterParseError", {}, 2)


def test_direct_lm_call_and_inline_predictor_get_spans():
    class InlineModule(Module):
        def forward(self):
            return Predict("question -> answer")(question="?")

    with capture() as trace:
        declaim.settings.lm("hi")
        InlineModule()()
    assert [(s.kind, s.name) for s in trace.spans] == [
        ("lm", "dummy"),
        ("module", "InlineModule"),
        ("predictor", "Predict"),
    ]
    assert trace.usage.requests == 2


def test_tool_runs_are_recorded_on_agents_span():
    def double(n: int) -> int:
        """Twice n."""
        return 2 * n

    with capture() as trace:
        Predict("question -> answer", tools=[double], lm=using_tools(("double", {"n": 4})))(question="?")
    (span,) = trace.spans
    assert [(run.name, run.arguments, run.result.value) for run in span.tool_runs] == [("double", {"n": 4}, 8)]
    assert len(span.exchanges) == 2


def test_trace_is_unaffected_by_later_mutation():
    class Line(BaseModel):
        tags: list[str]

    @dataclass(frozen=True)
    class Order:
        lines: tuple
        seen: set

    order = Order((Line(tags=["a"]), {"k": [1]}), {1})
    messages = [{"role": "user", "content": "hi"}]
    with capture() as trace:
        Echo()(value=order)
        prediction = Predict("q -> names: list[str]", lm=DummyLM([{"names": ["x"]}]))(q="?")
        declaim.settings.lm(messages=messages)
    order.lines[0].tags.append("b")
    order.lines[1]["k"].clear()
    order.seen.add(2)
    prediction.names.append("y")
    messages[0]["content"] = "changed"

    assert trace.spans[0].inputs == trace.spans[0].outputs == {"value": Order((Line(tags=["a"]), {"k": [1]}), {1})}
    assert trace.spans[1].outputs == {"names": ["x"]}
    assert trace.exchanges[-1].request.chat[-1]["content"] == "hi"


def test_pydantic_model_variants_are_copied_completely():
    class Open(BaseModel, extra="allow"):
        tags: list[str] = []

    class Private(BaseModel):
        _note: str = "kept"

    values = [Open(more=1), Private(), RootModel[list[int]]([1]), create_model("Plain", n=(int, 1), m=(int, 2))(n=3)]
    with capture() as trace:
        Echo()(value=values)
    recorded = trace.spans[0].inputs["value"]
    assert recorded == values and not any(a is b for a, b in zip(recorded, values, strict=True))
    assert recorded[-1].model_dump(exclude_unset=True) == {"n": 3}


def make_cyclic_list():
    loop = []
    loop.append(loop)
    return loop


def make_nested_list(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "saved"),
    [
        (threading.Lock(), "<lock>"),
        (make_cyclic_list(), "<list>"),
        (make_nested_list(5000), "<list>"),
        ({"ok": 1, "odd": object()}, {"ok": 1, "odd": "<object>"}),
        ({"name": "half \ud83d", "n": 1}, {"name": "half ?", "n": 1}),
        (b"\xff\x00", "_wA="),
        (float("nan"), "NaN"),
        (SecretStr("hunter2"), "**********"),
        ("line\u2028break\r\n", "line\u2028break\r\n"),
        (Prediction(a=1), None),
    ],
    ids=range(10),
)
def test_non_json_values_do_not_fail_call(tmp_path, value, saved):
    with capture(tmp_path / "t.jsonl") as trace:
        Echo()(value=value)
    assert Trace.load(tmp_path / "t.jsonl").spans[0].inputs == {"value": saved or {"a": 1}}
    assert pickle.loads(pickle.dumps(trace)).spans[0].id == trace.spans[0].id


def test_capture_does_not_consume_iterator(tmp_path):
    with capture(tmp_path / "t.jsonl"):
        assert list(Echo()(value=iter("ab"))) == ["a", "b"]


def test_captures_nest_and_untraced_hides_from_enclosing_ones():
    step = Predict("question -> answer")
    with capture() as outer, capture(include_untraced=True) as everything:
        with capture() as inner:
            step(question="a")
        with suspend_capture(), capture() as judge:
            step(question="b")
    questions = [[span.inputs["question"] for span in trace.spans] for trace in (outer, everything, inner, judge)]
    assert questions == [["a"], ["a", "b"], ["a"], ["b"]]


async def test_concurrent_captures_are_isolated_and_end_with_their_block():
    async def capture_row(question):
        with capture() as trace:
            await Pipeline().acall(question=question)
            late = asyncio.create_task(Pipeline().acall(question="late"))
        await late
        return [span.inputs["question"] for span in trace.spans if "question" in span.inputs]

    assert await asyncio.gather(capture_row("a"), capture_row("b")) == [["a", "a"], ["b", "b"]]


def test_trace_does_not_keep_failed_calls_frames_alive():
    class Heavy:
        pass

    class Failing(Module):
        def forward(self):
            heavy = Heavy()
            references.append(weakref.ref(heavy))
            raise ValueError("no")

    references = []
    with capture() as trace, pytest.raises(ValueError, match="no"):
        Failing()()
    gc.collect()
    assert (references[0](), str(trace.spans[0].error)) == (None, "ValueError: no")


def test_pickled_trace_has_no_owners():
    with capture() as remote:
        Pipeline()("far away")
    received = pickle.loads(pickle.dumps(remote))
    assert received.spans[1].owner is None
    assert received.exchanges[0].request_hash == remote.exchanges[0].request_hash
    assert get_span_outline(received) == get_span_outline(remote)


def test_trace_file_stores_each_prefix_once_and_round_trips(tmp_path):
    program = Pipeline()
    program.draft.instruction = "A very particular instruction."
    with capture(tmp_path / "live.jsonl") as trace:
        program.batch([{"question": str(n)} for n in range(40)])
    trace.save(tmp_path / "saved.jsonl")

    def summarize_trace(trace):
        spans = [(s.id, s.parent_id, s.name, s.sequence, s.inputs, s.outputs, s.usage, s.seconds) for s in trace.spans]
        return spans, [(e.request_hash, e.request.chat, e.reply.text, e.reply.usage) for e in trace.exchanges]

    for path in tmp_path.iterdir():
        assert path.read_text().count("A very particular instruction.") == 1
        loaded = Trace.load(path)
        assert loaded.complete
        assert summarize_trace(loaded) == summarize_trace(trace)


def test_no_key_or_header_is_recorded(tmp_path):
    key, header = "sk-0123456789abcdefSECRET", "tenant-0123456789SECRET"
    with HttpStub('{"answer": "fine"}', make_error_reply(401, f"Incorrect key {key}")) as stub:
        lm = LM("openai/m", api_base=stub.url, api_key=key, extra_headers={"X-Token": header})
        with capture(tmp_path / "t.jsonl") as trace:
            Predict("question -> answer")(question="?", lm=lm)
            with pytest.raises(declaim.LMAuthError):
                Predict("question -> answer", lm=lm)(question="?")
    assert trace.spans[0].inputs == {"question": "?"}
    assert trace.exchanges[1].error.status == 401
    assert b"SECRET" not in (tmp_path / "t.jsonl").read_bytes() + pickle.dumps(trace)


def test_trace_file_of_killed_process_loads_with_warning(tmp_path):
    script = """
import os, signal, sys, declaim
class Dies(declaim.Module):
    def __init__(self):
        self.first = declaim.Predict("q -> a", lm=declaim.DummyLM([{"a": "kept"}]))
    def forward(self):
        self.first(q="?")
        os.kill(os.getpid(), signal.SIGKILL)
with declaim.capture(sys.argv[1]):
    Dies()()
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "t.jsonl"]).returncode == -signal.SIGKILL
    with pytest.warns(UserWarning, match="truncated. Loaded its 1 complete spans"):
        trace = Trace.load(tmp_path / "t.jsonl")
    assert not trace.complete
    assert [(span.name, span.parent_id, span.outputs) for span in trace.spans] == [("first", None, {"a": "kept"})]


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_file_truncated_at_any_byte_loads_complete_spans(tmp_path):
    path = tmp_path / "t.jsonl"
    with capture(path):
        Pipeline()("größer 🙂")
    content = path.read_bytes()
    for length in range(content.index(b"\n"), len(content) - 1):
        path.write_bytes(content[:length])
        trace = Trace.load(path)
        finished = content[: length + 1].split(b"\n")[:-1]
        assert (trace.complete, len(trace.spans)) == (False, sum(b'"type":"span"' in line for line in finished))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_disk_full_error_is_deferred_until_capture_exits(tmp_path):
    script = """
import resource, sys, declaim
step = declaim.Predict("q -> a", lm=declaim.DummyLM(lambda _: {"a": "fine"}))
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
try:
    with declaim.capture(sys.argv[1]) as trace:
        answers = [step(q=str(n)).a for n in range(20)]
except OSError as error:
    print(len(answers), len(trace.spans), error.__notes__[0])
"""
    done = subprocess.run([sys.executable, "-Bc", script, tmp_path / "t.jsonl"], capture_output=True, text=True)
    assert done.stdout.startswith("20 20 ") and "truncated" in done.stdout, done.stderr


def test_version_1_file_still_loads_and_replays():
    trace = Trace.load(VERSION_1)
    assert get_span_outline(trace) == [("Shop", 0, None), ("ask", 0, "Shop"), ("dummy", 0, None)]
    (run,) = trace.spans[1].tool_runs
    assert (run.name, run.arguments, run.result.value) == ("stock", {"item": "tea"}, 3)
    assert trace.spans[0].outputs["answer"] == "3"
    written = [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    hashes = {exchange["request_hash"] for record in written for exchange in record.get("exchanges", ())}
    assert {exchange.request_hash for exchange in trace.exchanges} == hashes
    with replay(VERSION_1):
        assert make_failing_lm()("Say hello.") == ["Hello."]


@pytest.mark.parametrize(
    "transform", [lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\n" + b + b"\n \n"]
)
def test_trace_file_tolerates_bom_crlf_and_blank_lines(tmp_path, transform):
    (tmp_path / "t.jsonl").write_bytes(transform(VERSION_1.read_bytes()))
    assert str(Trace.load(tmp_path / "t.jsonl")) == str(Trace.load(VERSION_1))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda b: b"", "not a trace"),
        (lambda b: b'{"question": "?"}\n', "not a trace"),
        (lambda b: b.decode().encode("utf-16"), "not a trace.*UTF-8"),
        (lambda b: b.replace(b'"version":1', b'"version":2'), "version 2.*Upgrade"),
        (lambda b: b.replace(b"\n", b"\n<<<<<<< HEAD\n", 1), "line 2: not a JSON object"),
        (lambda b: b.replace(b"\n", b"\n" + b"[" * 100_000 + b"\n", 1), "line 2: not a JSON object"),
        (lambda b: b.replace(b'"kind":"module"', b'"kind":7'), r"line \d: kind"),
        (lambda b: b.replace(b'"prefix":0', b'"prefix":9'), "no earlier line defines prefix 9"),
        (lambda b: b + b, "contains only one trace"),
    ],
)
def test_corrupt_trace_file_is_rejected_with_cause(tmp_path, transform, message):
    (tmp_path / "t.jsonl").write_bytes(transform(VERSION_1.read_bytes()))
    with pytest.raises(DataError, match=message):
        Trace.load(tmp_path / "t.jsonl")


def test_missing_trace_file_error_includes_path(tmp_path):
    with pytest.raises(DataError, match=r"absent\.jsonl cannot be read"):
        Trace.load(tmp_path / "absent.jsonl")
