import asyncio
import json
import threading
from pathlib import Path
from typing import Literal, Optional

import cloudpickle
import pytest
from support.http_stub import HttpStub
from support.program_files import build_document, build_one_step_file

import declaim
from declaim import LM, ConversionError, DataError, DummyLM, InputError, Program

EXAMPLE = Path(__file__).parents[2] / "examples" / "support.yaml"

ROUTED = build_document("""
    signatures:
      Sort: {inputs: {text: str}, outputs: {team: [a, b, c], size: int}}
      Reply: {inputs: {text: str}, outputs: {reply: str}}
    inputs: {text: str}
    outputs: {reply: [left.reply, right.reply], echo: echo.reply}
    steps:
      echo: {function: shout, signature: Reply, with: {text: left.reply}}
      left: {function: shout, signature: Reply, when: {sort.team: a}}
      right: {function: whisper, signature: Reply, when: {sort.team: [b, c]}}
      sort: {function: sort, signature: Sort}
""")
FUNCTIONS = {
    "sort": lambda text: {"team": text[0], "size": len(text)},
    "shout": lambda text: text.upper() + "!",
    "whisper": lambda text: text.lower(),
}


def test_label_selects_branch_and_skips_dependent_steps():
    program = Program.from_text(ROUTED, functions=FUNCTIONS)
    assert dict(program(text="aB")) == {"reply": "AB!", "echo": "AB!!"}
    assert dict(program(text="cB")) == {"reply": "cb", "echo": None}


def test_output_is_optional_only_if_every_source_can_be_skipped():
    fields = Program.from_text(ROUTED, functions=FUNCTIONS).signature.output_fields
    assert (fields["reply"].annotation, fields["echo"].annotation) == (str, Optional[str])  # noqa: UP045
    partial_program = Program.from_text(ROUTED.replace("[b, c]}", "b}"), functions=FUNCTIONS)
    assert partial_program.signature.output_fields["reply"].annotation == Optional[str]  # noqa: UP045
    assert partial_program(text="c").reply is None


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (
            "{text: left.reply}",
            "{text: lefty.reply}",
            "line 9: steps.echo.with.text: there is no step 'lefty'. Did you",
        ),
        ("{text: left.reply}", "{text: left.repy}", "there is no field 'left.repy'. Did you mean 'left.reply'?"),
        ("{text: left.reply}", "{txt: left.reply}", "line 9: steps.echo.with.txt: there is no input"),
        ("{text: left.reply}", "{text: hello}", "For a constant"),
        ("{text: left.reply}", "{text: sort.size}", "line 9: steps.echo.with.text: sort.size is int, but the input"),
        ("{text: left.reply}", "{text: echo.reply}", "line 9: steps.echo: these steps form a dependency cycle"),
        ("{text: left.reply}", "{text: left.reply}, when: {sort.team: b}", "line 9: steps.echo: this step can never"),
        ("{sort.team: a}", "{sort.team: z}", "line 10: steps.left.when.sort.team: there is no label 'z'"),
        ("{sort.team: a}", "{sort.size: 1}", "`when` requires a list of labels or a bool"),
        ("\ninputs: {text: str}", "\ninputs: {body: str}", "line 10: steps.left: the input 'text' has no source"),
        ("\ninputs: {text: str}", "", "must declare its `inputs` and `outputs`"),
        ("echo: echo.reply", "echo: echo.text", "line 7: outputs.echo: there is no field"),
        ("signature: Sort", "signature: Sorts", "line 12: steps.sort.signature: there is no signature"),
        ("function: sort", "function: os.system", "line 12: steps.sort.function: the file uses the function"),
        ("Sort: {inputs: {text: str}", "Sort: {inputs: {}", "the function cannot accept the inputs of Sort"),
    ],
)
def test_wiring_is_validated_on_load(old, new, expected_message):
    with pytest.raises(DataError) as caught:
        Program.from_text(ROUTED.replace(old, new), functions=FUNCTIONS)
    assert expected_message in str(caught.value)


@pytest.mark.parametrize(
    ("source_type", "target_type", "is_assignable"),
    [
        ("Literal['a']", "str", True),
        ("Literal['a', 'b']", "Literal['b', 'a', 'c'] | None", True),
        ("list[int]", "list[float] | None", True),
        ("tuple[int, int]", "tuple[float, ...]", True),
        ("dict[str, int]", "Any", True),
        ("Literal['a', 'z']", "Literal['a', 'b']", False),
        ("str", "Literal['a']", False),
        ("str | None", "str", False),
        ("float", "int", False),
        ("bool", "int", False),
        ("str", "list[str]", False),
        ("list[int]", "list[str]", False),
    ],
)
def test_input_source_type_must_be_assignable(source_type, target_type, is_assignable):
    text = build_one_step_file(inputs=f'question: "{target_type}"', top=f'inputs: {{question: "{source_type}"}}')
    if is_assignable:
        assert Program.from_text(text).input_names() == ["question"]
    else:
        with pytest.raises(DataError, match="but the input 'question' takes"):
            Program.from_text(text)


PAIR = build_document("""
    signatures: {Reply: {inputs: {text: str}, outputs: {reply: str}}}
    inputs: {text: str}
    outputs: {one: one.reply, two: two.reply}
    steps:
      one: {function: one, signature: Reply}
      two: {function: two, signature: Reply}
""")


async def test_independent_steps_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)

    def wait_at_barrier(text):
        barrier.wait()
        return text

    program = Program.from_text(PAIR, functions={"one": wait_at_barrier, "two": wait_at_barrier})
    assert dict(await program.acall(text="x")) == {"one": "x", "two": "x"}
    assert dict(await asyncio.to_thread(program, text="y")) == {"one": "y", "two": "y"}


def test_failed_step_is_named_and_cancels_other_steps():
    started, cancelled = asyncio.Event(), []

    async def sleep_until_cancelled(text):
        started.set()
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.append(text)

    async def return_wrong_type(text):
        await started.wait()
        return 3

    with pytest.raises(ConversionError, match="'two' breaks its signature") as caught:
        Program.from_text(PAIR, functions={"one": sleep_until_cancelled, "two": return_wrong_type})(text="x")
    assert caught.value.__notes__ == ["In the step 'two'."]
    assert cancelled == ["x"]


def create_support_lm():
    return DummyLM([{"team": "billing", "urgency": 4}, {"mood": "angry"}, {"reply": "x" * 700}])


def test_program_supports_module_api(tmp_path):
    program = Program.load(EXAMPLE, lm=(lm := create_support_lm()))
    assert [path for path, _ in program.named_predictors()] == ["triage", "mood", "billing_reply", "other_reply"]
    assert program.signature.output_fields["team"].annotation == Literal["billing", "shipping", "tech"]
    with pytest.raises(InputError):
        program(mesage="typo")
    assert not lm.history
    with declaim.with_params(program, {"mood": {"instruction": "Overlaid."}}):
        result = program(message="Charged twice")
    assert "Overlaid." in lm.history[1]["messages"][0]["content"]
    assert (result.team, result.metadata.usage.requests, result.metadata.has_failed_checks()) == ("billing", 3, True)

    program_copy = program.deepcopy()
    program_copy.steps["mood"].instruction = "Learned."
    assert program_copy.content_hash != program.content_hash
    program_copy.save(tmp_path / "state.json")
    assert program.load(tmp_path / "state.json").content_hash == program_copy.content_hash


def test_program_pickles_with_declared_types():
    program = Program.from_text(build_one_step_file("line: Line", top="types: {Line: {fields: {qty: int}}}"))
    reloaded = cloudpickle.loads(cloudpickle.dumps(program))
    with declaim.context(lm=DummyLM([{"line": {"qty": 2}}])):
        assert reloaded(question="q").line.qty == 2
    assert reloaded.content_hash == program.content_hash


def build_endpoint_file(url, extra=""):
    return build_one_step_file(
        step="model: m", top=f"models:\n  m:\n    model: openai/x\n    api_base: {url}\n    {extra}"
    )


def test_endpoint_must_be_allowed_and_receives_only_its_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-environment-key")
    with HttpStub(json.dumps({"answer": "a"})) as stub:
        url = f"{stub.url}/v1"
        for allowed in ([], {f"{stub.url}/v": "dummy-key"}, [stub.url]):
            with pytest.raises(DataError, match=r"line 15: models\.m\.api_base: .* has not been allowed"):
                Program.from_text(build_endpoint_file(url), endpoints=allowed)
        assert not stub.requests
        Program.from_text(build_endpoint_file(url), endpoints=[url + "/"])(question="q")
        program = Program.from_text(build_endpoint_file(url), endpoints={url: "dummy-key", f"{url}2": "dummy-other"})
        program(question="q")
    assert [request.headers.get("authorization") for request in stub.requests] == [None, "Bearer dummy-key"]
    assert "dummy" not in program.to_text()


@pytest.mark.parametrize("extra", ["api_key: dummy-key", "api_key_env: HOME", "extra_headers: {a: b}"])
def test_file_with_secret_is_rejected(extra):
    with pytest.raises(DataError, match=r"line 16: .* cannot contain a secret") as caught:
        Program.from_text(build_endpoint_file("http://127.0.0.1:1", extra))
    assert "dummy-key" not in str(caught.value)
    with pytest.raises(DataError, match="this URL contains a secret"):
        Program.from_text(build_endpoint_file("http://me:dummy@127.0.0.1:1"), endpoints=["http://me:dummy@127.0.0.1:1"])


def test_model_override_does_not_change_file_requirements():
    text = build_endpoint_file("http://127.0.0.1:1")
    program = Program.from_text(text, models={"m": DummyLM([{"answer": "mine"}])}, lm=LM("openai/unused"))
    assert program(question="q").answer == "mine"
    assert program.needs["endpoints"] == ["http://127.0.0.1:1"]
    with pytest.raises(DataError, match="no model to replace called 'n'"):
        Program.from_text(text, models={"n": DummyLM([])})


def test_tool_must_be_declared_and_bound():
    def add(a: int) -> int:
        return a + 1

    def erase() -> None: ...

    with pytest.raises(DataError, match=r"line 11: .* no entry in the file's `tools` called 'add'"):
        Program.from_text(build_one_step_file(step="tools: [add]"), tools=[add])
    text = build_one_step_file(step="tools: [add]", top="tools: [add]")
    with pytest.raises(DataError, match=r"line 11: .* the tool 'add', which was not provided"):
        Program.from_text(text, tools=[erase], functions=[add])
    assert list(declaim.tools_of(Program.from_text(text, tools=[add, erase]))) == ["add"]
    assert declaim.tools_of(Program.from_text(text, tools={"add": erase}))["add"].func is erase
