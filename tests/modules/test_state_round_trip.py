"""Saved demos load equal, and loading keeps the code's descriptions."""

import dataclasses
import json
from datetime import date
from enum import Enum
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, field_serializer, field_validator, model_serializer

import declaim


class Currency(Enum):
    EUR = "eur"


class Price(BaseModel):
    amount: int
    currency: Currency = Currency.EUR
    days: dict[int, tuple[date, ...]] = {1: (date(2026, 1, 2),)}

    @field_validator("amount")
    @classmethod
    def convert_to_cents(cls, dollars):
        return dollars * 100


class Aliased(BaseModel):
    amount: int = Field(validation_alias="asked", serialization_alias="written")
    note: str = Field("", exclude=True)


class Formatted(BaseModel):
    amount: float

    @field_serializer("amount")
    def round_amount(self, amount):
        return round(amount)


class Flattened(BaseModel):
    amount: int

    @model_serializer
    def format_amount(self):
        return f"${self.amount}"


@dataclasses.dataclass
class Doubled:
    amount: int

    def __post_init__(self):
        self.amount *= 2


def create_predictor(annotation, demos=(), **options):
    fields = {"text": (str, declaim.InputField()), "value": (annotation, declaim.OutputField(**options))}
    return declaim.Predict(declaim.Signature(fields), demos=demos)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Price, Price(amount=2)),
        (Price, {"amount": 2}),
        (list[Price], [Price(amount=2)]),
        (Aliased, Aliased(asked=2, note="kept")),
        (Formatted, Formatted(amount=2.4)),
        (Flattened, Flattened(amount=2)),
        (Doubled, Doubled(2)),
        (Annotated[int, AfterValidator(lambda amount: amount * 100)], 2),
        (dict[str, int], {"$exact": 1}),
    ],
)
def test_demo_loads_equal(annotation, value, tmp_path):
    predictor = create_predictor(annotation, [{"text": "a", "value": value}])
    predictor.save(tmp_path / "state.json")
    loaded = create_predictor(annotation).load(tmp_path / "state.json")
    assert loaded.demos[0].value == value
    assert loaded.build_chat(text="b") == predictor.build_chat(text="b")
    assert loaded.dump_state() == predictor.dump_state()


@pytest.mark.parametrize("adapter", [declaim.JSONAdapter(), declaim.ChatAdapter()])
@pytest.mark.parametrize("value", [Aliased(asked=2, note="kept"), Flattened(amount=2)])
def test_demo_reply_has_the_keys_that_the_prompt_asks_for(value, adapter):
    predictor = create_predictor(type(value), [{"text": "a", "value": value}])
    with declaim.context(adapter=adapter):
        reply = predictor.build_chat(text="b")[-2]["content"]
        assert predictor(text="b", lm=declaim.DummyLM([reply])).value == value


def test_program_file_restores_exact_values(tmp_path):
    predictor = create_predictor(dict[str, int], [{"text": "a", "value": {"$exact": 1}}])
    declaim.Program.from_module(predictor).save(tmp_path / "program.yaml")
    assert declaim.Program.load(tmp_path / "program.yaml").predictors()[0].demos[0].value == {"$exact": 1}


def test_secret_is_not_saved():
    class Login(BaseModel):
        password: SecretStr

    state = create_predictor(Login, [{"text": "a", "value": Login(password="hunter2")}]).dump_state()
    assert "hunter2" not in json.dumps(state)


@pytest.mark.parametrize(
    "data", [{"class": "Popen", "fields": {}}, {"class": "Price", "fields": {}}, {}, {"date": 1.5}]
)
def test_corrupt_exact_value_is_rejected(data):
    state = create_predictor(Price).dump_state()
    state["predictors"]["self"]["demos"] = [{"text": "a", "value": {"$exact": data}}]
    with pytest.raises(declaim.DataError, match="Demo 0"):
        create_predictor(Price).load_state(state)


def test_load_keeps_the_description_in_code(caplog):
    loaded = create_predictor(float, desc="in cents").load_state(
        create_predictor(float, desc="in dollars").dump_state()
    )
    assert loaded.signature.output_fields["value"].desc == "in cents"
    assert "in dollars" in caplog.text
