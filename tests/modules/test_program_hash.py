import subprocess
import sys
from functools import partial

import declaim
from declaim import DummyLM, Example, Module, Predict, Program, ReAct
from declaim.modules.state.program_hash import compute_program_hash

SCRIPT = """
import declaim
from declaim.modules.state.program_hash import compute_program_hash

def search(query: str) -> str:
    return query

class Agent(declaim.Module):
    def __init__(self):
        self.client = object()
        self.react = declaim.ReAct("question -> answer", tools=[search])

    def forward(self, question):
        return self.react(question=question)

print(compute_program_hash(Agent()))
"""


def search(query: str) -> str:
    return query


def lookup(key: int) -> str:
    return str(key)


def test_hash_is_equal_across_processes_and_depends_on_code_but_not_comments(tmp_path):
    def hash_script(source):
        (tmp_path / "agent.py").write_text(source)
        return subprocess.check_output([sys.executable, tmp_path / "agent.py"], text=True)

    original = hash_script(SCRIPT)
    assert hash_script(SCRIPT.replace("question=question)", "question=question)  # a comment")) == original
    assert hash_script(SCRIPT.replace("question=question)", "question=question.upper())")) != original


def test_hash_depends_on_fields_state_options_and_tools():
    programs = [
        Predict("q -> a"),
        Predict("q -> a: int"),
        Predict("q -> a", instruction="Be brief."),
        Predict("q -> a", demos=[Example(q="1", a="2")]),
        Predict("q -> a", temperature=0.5),
        Predict("q -> a", tools=[search]),
        Predict("q -> a", tools=[lookup]),
        declaim.ChainOfThought("q -> a"),
        ReAct("q -> a", tools=[search]),
        ReAct("q -> a", tools=[lookup]),
        search,
        lookup,
    ]
    assert len(set(map(compute_program_hash, programs))) == len(programs)


def test_hash_does_not_depend_on_the_model_or_on_calls():
    class Counter(Module):
        def __init__(self):
            self.call_count = 0
            self.predict = Predict("q -> a")

        def forward(self, q):
            self.call_count += 1
            return self.predict(q=q)

    program = Counter()
    original = compute_program_hash(program)
    program.set_lm(DummyLM([{"a": "x"}]))
    program(q="y")
    assert compute_program_hash(program) == compute_program_hash(program.deepcopy()) == original


def test_hash_of_a_function_depends_on_the_predictors_that_it_calls():
    predict = Predict("q -> a")

    def run_program(q):
        return predict(q=q)

    original = compute_program_hash(run_program)
    predict.instruction = "Be brief."
    assert compute_program_hash(run_program) != original


def test_hash_of_a_program_file_is_its_content_hash():
    program = Program.from_module(Predict("q -> a"))
    assert compute_program_hash(program) == program.content_hash


def test_hash_depends_on_the_body_of_a_tool():
    def search_uppercase(query: str) -> str:
        return query.upper()

    class SearchLowercase:
        def __call__(self, query: str) -> str:
            return query.lower()

    class SearchStripped:
        def __call__(self, query: str) -> str:
            return query.strip()

    def hash_agent(function):
        return compute_program_hash(ReAct("q -> a", tools=[declaim.Tool(function, "search", "Search.")]))

    functions = [search, search_uppercase, SearchLowercase(), SearchStripped()]
    assert len(set(map(hash_agent, functions))) == len(functions)
    assert hash_agent(partial(search_uppercase)) == hash_agent(search_uppercase)
