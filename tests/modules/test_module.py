import asyncio
import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import pytest

import declaim
from declaim import ChainOfThought, DummyLM, Module, Params, Predict, Prediction, with_params

if TYPE_CHECKING:
    from sqlite3 import Row


def make_echo_lm():
    """Return an LM that replies with the whole prompt, so that a test can inspect its request."""
    return DummyLM(lambda messages: {"a": " | ".join(turn["content"] for turn in messages), "reasoning": "r"})


class Base(Module):
    def __init__(self):
        self.step = Predict("q -> a")


class Sync(Base):
    def forward(self, q):
        return Prediction(a=self.step(q=q).a, thread=threading.get_ident())


class Async(Base):
    async def aforward(self, q):
        first, _ = await asyncio.gather(self.step.acall(q=q), asyncio.sleep(0.001))
        return first


class AsyncForward(Base):
    async def forward(self, q):
        return self.step(q=q)  # a sync call inside async code


@pytest.mark.parametrize("kind", [Sync, Async, AsyncForward])
def test_forward_and_aforward_work_from_every_caller(kind):
    declaim.configure(lm=make_echo_lm())
    program = kind()

    async def call_in_event_loop():
        return [await program.acall("ping"), program("ping"), await declaim.asyncify(program)(q="ping")]

    with ThreadPoolExecutor(2) as threads:
        results = [program("ping"), *asyncio.run(call_in_event_loop()), *threads.map(program, ["ping"] * 4)]
    assert all(result.a.endswith("ping") and result.metadata.usage.requests == 1 for result in results)
    assert len(program.history) == len(program.step.history) == 8


async def test_sync_forward_runs_on_caller_thread_unless_awaited():
    declaim.configure(lm=make_echo_lm())
    assert Sync()("x").thread == threading.get_ident()
    assert (await Sync().acall("x")).thread != threading.get_ident()


async def test_inherited_method_never_bypasses_override():
    class Uppercase(Predict):
        def forward(self, **inputs):
            return super().forward(**inputs).a.upper()

    uppercase = Uppercase("q -> a", lm=DummyLM([{"a": "hi"}] * 2))
    assert uppercase(q="x") == await uppercase.acall(q="x") == "HI"


def test_direct_forward_call_warns_once_and_runs():
    class Direct(Base):
        def forward(self, q):
            return self.step(q=q)

    declaim.configure(lm=make_echo_lm())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Direct()("x")
        assert not caught
        assert Direct().forward("x").a == Direct().forward("x").a
    assert [str(warning.message) for warning in caught] == [
        "Direct.forward was called directly. Write module(...) instead."
    ]


def test_module_without_forward_raises():
    with pytest.raises(declaim.ConfigurationError, match="forward"):
        Base()()


async def test_stop_iteration_in_threaded_forward_does_not_hang():
    class Empty(Module):
        def forward(self):
            return next(iter([]))

    with pytest.raises(RuntimeError, match="StopIteration"):
        await Empty().acall()


def test_usage_is_totalled_by_model_and_inner_usage_is_unchanged():
    class Two(Module):
        def __init__(self):
            self.history = "the user's own attribute"
            self.first, self.second = Predict("q -> a"), Predict("q -> a")

        def forward(self, q):
            self.first(q=q)
            self.first(q=q)
            self.kept = self.second(q=q)
            return self.kept

    program = Two()
    program.first.lm, program.second.lm = make_echo_lm(), make_echo_lm()
    program.second.lm.model = "other"
    out = program("x")
    assert {model: usage.requests for model, usage in out.metadata.usage_by_model.items()} == {
        program.first.lm.model: 2,
        "other": 1,
    }
    assert program.kept.metadata.usage.requests == 1
    with pytest.raises(declaim.ConfigurationError, match="second: other"):
        program.get_lm()
    program.set_lm(lm := make_echo_lm())
    assert program.get_lm() is lm


def test_callbacks_receive_nested_calls_and_their_errors_are_isolated(caplog):
    received = []

    class Listener(declaim.BaseCallback):
        def on_module_start(self, call_id, instance, inputs):
            received.append((type(instance).__name__, inputs))

        def on_lm_start(self, call_id, instance, inputs):
            raise RuntimeError("a broken hook")

        def on_lm_end(self, call_id, outputs, exception=None):
            received.append(outputs)

        def on_module_end(self, call_id, outputs, exception=None):
            received.append(outputs.a)

    with declaim.context(lm=DummyLM(['{"a": "b"}']), callbacks=[Listener()]):
        Sync()("x")
    assert received == [("Sync", {"q": "x"}), ("Predict", {"q": "x"}), ['{"a": "b"}'], "b", "b"]
    assert "a broken hook" in caplog.text


async def test_contexts_nest_propagate_to_threads_and_are_isolated_between_tasks():
    async def ask_question(word):
        with declaim.context(lm=DummyLM([{"a": word}])), declaim.context(adapter=declaim.ChatAdapter()):
            await asyncio.sleep(0.001)
            return (await Sync().acall("x")).a

    assert await asyncio.gather(*map(ask_question, "abcdef")) == list("abcdef")
    assert declaim.settings.lm is None
    with pytest.raises(declaim.ConfigurationError, match="LM"):
        declaim.configure(lm="openai/some-model")


@dataclass
class Box:
    inside: object


class NestedProgram(Module):
    def __init__(self):
        self.shared = Predict("q -> a")
        self.deep = [({"k": [Predict("q -> a"), self.shared]},)]
        self.cycle = [self]
        self.cycle.append(self.cycle)
        self.mapped = ChainOfThought("q -> a").map(str)
        self.best = declaim.BestOfN(Predict("q -> a"), 2, lambda inputs, out: 1)
        self.box = Box(partial(Predict("q -> a"), q="x"))
        self.through_lambda = lambda q: self.shared(q=q)
        self.corpus = ["text"] * 10
        self.lock = threading.Lock()

    def forward(self, q):
        return self.through_lambda(q)


def test_predictors_are_found_once_at_any_depth():
    names = [name for name, _ in NestedProgram().named_predictors()]
    assert names == ["shared", "deep[0][0]['k'][0]", "mapped.predict", "best.module", "box.inside"]
    assert [name for name, _ in Predict("q -> a").named_predictors()] == ["self"]


@pytest.mark.parametrize("duplicate", [Module.deepcopy, copy.deepcopy])
def test_copy_has_separate_learned_state_and_data(duplicate):
    program = NestedProgram()
    program.set_lm(make_echo_lm())
    program.shared.demos = [{"q": "old", "a": "b"}]
    program_copy = duplicate(program)
    program_copy.shared.demos[0]["q"] = "new"
    program_copy.shared.signature.instructions = "Changed."

    assert set(program_copy.predictors()).isdisjoint(program.predictors())
    assert program_copy.deep[0][0]["k"][1] is program_copy.shared
    assert program_copy.cycle[0] is program_copy and program_copy.cycle[1] is program_copy.cycle
    assert (program_copy.corpus, program_copy.lock, program_copy.get_lm()) == (
        program.corpus,
        program.lock,
        program.get_lm(),
    )
    assert program_copy.corpus == program.corpus and program_copy.corpus is not program.corpus
    assert "new" in program_copy("x").a and "Changed." in program_copy("x").a
    assert "old" in program("x").a and "Changed." not in program("x").a


def test_overlay_applies_per_parameter_and_only_to_its_program():
    declaim.configure(lm=make_echo_lm())
    program, judge = Sync(), Sync()
    program.step.demos = [{"q": "own demo", "a": "b"}]
    with with_params(program, {"step": {"instruction": "Outer."}}):
        assert "Outer." in program("x").a and "own demo" in program("x").a
        assert "Outer." not in judge("x").a
        with with_params(program, Params({"step": {"demos": []}})):
            assert "Outer." in program("x").a and "own demo" not in program("x").a
    assert "Outer." not in program("x").a
    with pytest.raises(declaim.ConfigurationError, match="It has: step"), with_params(program, {"stp": {}}):
        pass


async def test_concurrent_overlays_leave_program_unchanged():
    declaim.configure(lm=make_echo_lm())
    program = Sync()
    before = program.dump_state()

    async def run_candidate(number):
        with with_params(program, {"step": {"instruction": f"<{number}>"}}):
            await asyncio.sleep(0.001)
            return (await program.acall("x")).a

    answers = await asyncio.gather(*map(run_candidate, range(100)))
    assert all(answer.startswith(f"<{number}>") for number, answer in enumerate(answers))
    assert program.dump_state() == before


def test_params_are_read_from_program_and_applied_to_copy():
    program = Sync()
    tuned = (Params.of(program) | {"step": {"instruction": "Tuned."}}).applied_to(program)
    assert Params.of(tuned)["step"].instruction == "Tuned." != program.step.instruction


def test_annotations_may_use_names_imported_only_for_type_checking():
    class Doubler(Module):
        def forward(self, number: int, row: Row | None = None) -> Row:
            return number * 2

    def double_number(number: int) -> Row:
        return number * 2

    for program in (Doubler(), declaim.module(double_number)):
        assert program.input_names()[0] == "number"
        # The annotation that does resolve still converts the cell.
        assert program.batch([{"Number": "21", "label": "x"}]) == [42]
    assert declaim.load_examples([{"number": 1, "label": "x"}], signature=double_number)[0].inputs().keys() == [
        "number"
    ]
