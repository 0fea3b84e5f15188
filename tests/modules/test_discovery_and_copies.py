"""Finding every predictor, and copying a program."""

import copy
import dataclasses
import logging
import pickle
import sqlite3
import sys
import threading
from collections import UserDict
from types import MappingProxyType

import pytest
from pydantic import BaseModel

import declaim


def create_predictor(name=None):
    return declaim.Predict("question -> answer", name=name)


class Helper:
    def __init__(self):
        self.ask = create_predictor()
        self.lock = threading.Lock()
        self.notes = []

    def search(self, query: str) -> str:
        self.notes.append(query)
        return query


class SlotsHelper:
    __slots__ = ("ask",)

    def __init__(self):
        self.ask = create_predictor()


@dataclasses.dataclass
class DataclassHelper:
    def __post_init__(self):
        self.ask = create_predictor()


class ModelHelper(BaseModel, arbitrary_types_allowed=True):
    ask: object


class Holder(declaim.Module):
    def __init__(self, value):
        self.value = value


class ClassHolder(declaim.Module):
    ask = create_predictor()


@pytest.mark.parametrize(
    ("create_value", "path"),
    [
        (Helper, "value.ask"),
        (SlotsHelper, "value.ask"),
        (DataclassHelper, "value.ask"),
        (ClassHolder, "value.ask"),
        (lambda: ModelHelper(ask=create_predictor()), "value.ask"),
        (lambda: Helper().search, "value.ask"),
        (lambda: {create_predictor()}, "value[0]"),
        (lambda: MappingProxyType({"a": create_predictor()}), "value['a']"),
        (lambda: UserDict(a=create_predictor()), "value.data['a']"),
        (lambda: [*({"text": [index]} for index in range(200)), Helper()], "value[200].ask"),
        (lambda: declaim.Tool(create_predictor(), name="ask"), "value.func"),
    ],
)
def test_predictor_is_found_copied_and_saved(create_value, path):
    program = Holder(create_value())
    program_copy = program.deepcopy()
    dict(program_copy.named_predictors())[path].instruction = "Learned."
    assert [predictor.instruction == "Learned." for predictor in program.predictors()] == [False]
    assert program.deepcopy().load_state(program_copy.dump_state()).predictors()[0].instruction == "Learned."


def test_class_attribute_state_is_pickled():
    assert "ask" in vars(pickle.loads(pickle.dumps(ClassHolder())))


class Agent(declaim.Module):
    def __init__(self):
        self.notes = []
        self.lookup = create_predictor()
        tools = [self.remember, declaim.Tool(create_predictor(), name="ask"), declaim.Tool(self.lookup, name="lookup")]
        self.act = declaim.Predict("question -> answer", tools=tools)
        self.lookup = vars(self).pop("lookup")  # now after `act`

    def remember(self, note: str) -> str:
        self.notes.append(note)
        return note


def test_tools_add_paths_without_changing_others_or_including_the_parent():
    assert list(dict(Agent().named_predictors())) == ["act", "lookup", "act.tools['ask'].func"]
    agent = Agent()
    agent.other = create_predictor()
    assert agent.other not in agent.act.predictors()


def test_state_without_an_entry_for_a_tool_loads(caplog):
    state = Agent().dump_state()
    del state["predictors"]["act.tools['ask'].func"]
    state["predictors"]["lookup"]["instruction"] = "Learned."
    with caplog.at_level(logging.WARNING):
        assert Agent().load_state(state).lookup.instruction == "Learned."
    assert "act.tools['ask'].func" in caplog.text


def test_copied_tool_is_bound_to_the_copy():
    agent = Agent()
    agent_copy = agent.deepcopy()
    agent_copy.act.tools["remember"](note="PIN")
    assert (agent.notes, agent_copy.notes) == ([], ["PIN"])


def test_set_member_may_refer_to_its_parent():
    program = Holder(set())
    program.value.update(Holder([program, create_predictor(name)]) for name in "ba")
    assert [predictor.name for predictor in program.deepcopy().predictors()] == ["a", "b"]


@pytest.mark.parametrize("is_lazy", [False, pytest.param(True, marks=pytest.mark.skipif("sys.version_info < (3, 15)"))])
def test_function_module_finds_imported_predictors(is_lazy, tmp_path, monkeypatch):
    (tmp_path / "imported_steps.py").write_text("import declaim\ndraft = declaim.Predict('question -> answer')")
    monkeypatch.syspath_prepend(tmp_path)
    source = "def write():\n    from imported_steps import draft\n    return draft()"
    if is_lazy:
        source = "lazy from imported_steps import draft\ndef write():\n    return draft()"
    namespace = {"__name__": "application"}
    exec(source, namespace)
    assert list(dict(declaim.module(namespace["write"]).named_predictors())) == ["draft"]
    del sys.modules["imported_steps"]


@pytest.mark.parametrize("copy_module", [copy.deepcopy, declaim.Module.deepcopy])
def test_copy_has_its_own_data_and_shares_resources(copy_module):
    turns = []
    connection = sqlite3.connect(":memory:")
    lm = declaim.DummyLM([])
    program = Holder({"turns": (turns,), "alias": turns, "helper": Helper(), "connection": connection, "lm": lm})
    program.conversation = declaim.History(messages=[])
    program.row = declaim.Example(tags=set())
    program_copy = copy_module(program)
    values = program_copy.value
    values["alias"].append("PIN")
    values["helper"].search("PIN")
    program_copy.conversation.messages.append({"question": "PIN"})
    program_copy.row.tags.add("PIN")
    assert not (turns or program.value["helper"].notes or program.conversation.messages or program.row.tags)
    assert values["turns"] == (["PIN"],)
    assert values["connection"] is connection and values["lm"] is lm
    assert values["helper"].lock is program.value["helper"].lock
    connection.close()


def test_rollouts_do_not_change_the_trainset():
    class Appender(Holder):
        def forward(self, notes):
            notes.append("Be brief.")
            return self.value(question=str(notes))

    declaim.configure(lm=declaim.DummyLM(lambda messages: {"answer": "a"}))
    rows = [declaim.Example(notes=[index], answer="a").with_inputs("notes") for index in range(4)]
    declaim.BootstrapFewShot(metric=declaim.answer_exact_match).compile(Appender(create_predictor()), trainset=rows)
    assert [row.notes for row in rows] == [[0], [1], [2], [3]]
