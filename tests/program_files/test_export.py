from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator
from support.program_files import build_one_step_file

import declaim
from declaim import (
    LM,
    ChainOfThought,
    ChatAdapter,
    DataError,
    DummyLM,
    InputField,
    OutputField,
    Predict,
    Program,
    ReAct,
    RespAct,
    Signature,
)


class Size(Enum):
    """How large."""

    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    """One item."""

    sku: str = Field(description="as printed", pattern=r"^\d+$")
    qty: Annotated[int, Field(ge=1)] = 1
    size: Size | None = None


@dataclass
class Address:
    city: str
    floors: list[int] = field(default_factory=list)


class Order(Signature):
    """Read the order.

    Keep codes as written."""

    text: str = InputField(desc="an email", alias="Email")
    today: date = InputField(default=date(2026, 1, 2))
    team: Literal["tech", "no", "007"] = OutputField()
    lines: list[Line] = OutputField(min_length=1, checks={"few": "len(this) < 9"}, asserts="len(this) < 99")
    address: Address | None = OutputField()
    total: Decimal = OutputField(ge=0)


OUTPUTS = {"team": "007", "lines": [{"sku": "01", "size": "s"}], "address": {"city": "Oslo"}, "total": "1.50"}
FINISH = {"next_thought": "", "next_tool_name": "finish", "next_tool_args": OUTPUTS}
DEMOS = [{"text": "two of 01", **OUTPUTS}]


def stock(sku: str) -> int:
    """How many are left."""
    return 4


@pytest.mark.parametrize(
    ("create_module", "replies"),
    [
        (lambda: Predict(Order, demos=DEMOS, temperature=0.3, stop=["END"], max_repairs=0), [OUTPUTS]),
        (lambda: Predict(Order, instruction="Mine.\n", adapter=ChatAdapter()), [OUTPUTS]),
        (lambda: ChainOfThought(Order, demos=DEMOS), [{"reasoning": "r", **OUTPUTS}]),
        (lambda: ChainOfThought(Order, OutputField(desc="why")), [{"reasoning": "r", **OUTPUTS}]),
        (lambda: ChainOfThought(Order, two_step=True), [{"reasoning": "r"}, OUTPUTS]),
        (lambda: Predict(Order, tools=[stock], max_turns=3), [FINISH]),
        (lambda: RespAct(Order, [stock], 5), [FINISH]),
        (
            lambda: ReAct(Order, [stock], 1, instruction="Act.", extract_instruction="Sum up."),
            [{**FINISH, "next_tool_name": "stock", "next_tool_args": {"sku": "1"}}, {"reasoning": "r", **OUTPUTS}],
        ),
    ],
)
def test_exported_module_sends_identical_requests(tmp_path, create_module, replies):
    def record_requests(module):
        with declaim.context(lm=(lm := DummyLM(replies))):
            result = module(text="one of 01")
        return [(entry["messages"], entry["kwargs"]) for entry in lm.history], set(result), result.total

    Program.from_module(create_module()).save(tmp_path / "order.yaml")
    loaded = Program.load(tmp_path / "order.yaml", tools=[stock])
    assert record_requests(loaded) == record_requests(create_module())
    assert loaded.to_text() == (tmp_path / "order.yaml").read_text()


def test_exported_model_omits_secrets():
    lm = LM(
        "openai/x", api_base="http://me:dummy@127.0.0.1:1/v1", api_key="dummy", extra_headers={"a": "dummy"}, seed=1
    )
    program = Program.from_module(Predict("a -> b", lm=lm))
    assert program.get_lm() is lm
    assert "dummy" not in program.to_text()
    reloaded = Program.from_text(program.to_text(), endpoints=["http://127.0.0.1:1/v1"])
    assert reloaded.get_lm().dump_state() == lm.dump_state()


class FieldValidated(Signature):
    b: str = OutputField()

    @field_validator("b")
    @classmethod
    def normalize_value(cls, value):
        return value


class ModelValidated(Signature):
    b: str = OutputField()

    @model_validator(mode="after")
    def check_consistency(self):
        return self


class Inner(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def check_even(cls, value):
        return value


def create_predictor_with_output(annotation=str, **options):
    return Predict(Signature({"b": (annotation, OutputField(**options))}))


@pytest.mark.parametrize(
    ("module", "expected_message"),
    [
        (Predict(FieldValidated), "FieldValidated.b has the Python validator 'normalize_value'"),
        (ChainOfThought(ModelValidated), "ModelValidated has the Python validator 'check_consistency'"),
        (create_predictor_with_output(list[Inner]), "Inner has the Python validator 'check_even'"),
        (create_predictor_with_output(list[Annotated[str, AfterValidator(str.strip)]]), "the Python validator 'strip'"),
        (
            create_predictor_with_output(checks={"short": lambda value: len(value) < 5}),
            "the Python function 'short' among its checks",
        ),
        (create_predictor_with_output(default_factory=lambda: "x"), "default_factory"),
        (Predict("a -> b", extra_body={"x": 1}), "'extra_body'"),
        (Predict("a -> b").map(str), "it is Python code"),
    ],
)
def test_export_error_names_unsupported_feature(module, expected_message):
    with pytest.raises(DataError, match="cannot be a program file") as caught:
        Program.from_module(module)
    assert expected_message in str(caught.value)


ROWS = [{"question": f"is {n} odd", "answer": str(n % 2 == 1)} for n in range(8)]


def test_optimized_program_saves_learned_state_and_lineage(tmp_path):
    original = Program.from_text(build_one_step_file())
    first = declaim.LabeledFewShot(k=3).compile(original, trainset=ROWS)
    second = declaim.KNNFewShot(k=2).compile(first, trainset=ROWS)
    second.save(tmp_path / "better.yaml")
    loaded = Program.load(tmp_path / "better.yaml")
    assert loaded.content_hash == second.content_hash != original.content_hash
    assert loaded.steps["ask"].build_chat(question="is 3 odd") == second.steps["ask"].build_chat(question="is 3 odd")
    assert [(item["optimizer"], item["parent"]) for item in loaded.lineage] == [
        ("LabeledFewShot", original.content_hash),
        ("KNNFewShot", first.content_hash),
    ]


def test_exported_predictor_keeps_lineage():
    optimized = declaim.LabeledFewShot(k=3).compile(Predict("question -> answer"), trainset=ROWS)
    loaded = Program.from_text(Program.from_module(optimized).to_text())
    assert (len(loaded.steps["main"].demos), loaded.lineage[0]["optimizer"]) == (3, "LabeledFewShot")


def test_failed_save_preserves_existing_file(tmp_path):
    program = Program.from_text(build_one_step_file())
    program.save(path := tmp_path / "p.yaml")
    before = path.read_bytes()
    program.steps["ask"].demos = [{"question": "half \ud83d", "answer": "a"}]
    with pytest.raises(DataError, match="not valid Unicode"):
        program.save(path)
    program.steps["ask"].signature = "other -> fields"
    with pytest.raises(DataError, match="changed in Python"):
        program.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("option", [{"validation_alias": "N"}, {"examples": [1]}], ids=str)
def test_export_rejects_field_options_that_affect_prompt(option):
    model_class = pydantic.create_model("Count", n=(int, pydantic.Field(**option)))
    with pytest.raises(DataError, match=f"Count.n has {next(iter(option))}="):
        Program.from_module(create_predictor_with_output(model_class))


def test_to_text_rejects_options_modified_in_python():
    program = Program.from_module(Predict("q -> a"))
    program.steps["main"].config["temperature"] = 0.9
    with pytest.raises(DataError, match="options or tools of the step 'main'"):
        program.to_text()
