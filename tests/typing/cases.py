"""Never run. A line that ends in `# rejected` must fail under mypy --strict and pyright, and every other must pass."""

from collections.abc import Callable
from datetime import date
from typing import Any, Literal, assert_type

from pydantic import BaseModel

import declaim
from declaim import (
    ChainOfThought,
    Image,
    InputField,
    Metadata,
    Module,
    OutputField,
    Predict,
    Predicted,
    Prediction,
    Reasoned,
    Signature,
    aforward_all,
    forward_all,
)


class Order(BaseModel):
    order_date: date


class Triage(Signature):
    message: str = InputField()
    tier: int = InputField(default=0)
    team: Literal["billing", "tech"] = OutputField(desc="who answers")
    summary: str = OutputField(checks=["len(this) < 80"])
    order: Order | None = OutputField(default=None)


class WithNotes(Triage):
    notes: list[str] = InputField()


class Scored(Signature):
    score: float = OutputField(ge=0, le=1)


class ScoredTriage(Scored, Triage): ...


class Explained(Signature):
    photo: Image = InputField()
    reasoning: str = OutputField()


class LikeMethods(Signature):
    text: str = InputField()
    items: list[int] = OutputField()
    metadata: dict[str, str] = OutputField()


triage = Predict(Triage)
thinking = ChainOfThought(Triage)


def check_inputs() -> None:
    assert_type(triage(message="m"), Predicted[Triage])
    assert_type(triage(message="m", tier=2), Predicted[Triage])
    assert_type(Predict(WithNotes)(message="m", notes=[]), Predicted[WithNotes])
    triage.build_chat(message="m")
    triage(mesage="m")  # rejected
    triage(message=1)  # rejected
    triage()  # rejected
    triage("m")  # rejected
    triage(message="m", summary="an output")  # rejected
    triage.build_chat(message=1)  # rejected
    thinking(mesage="m")  # rejected
    Predict(WithNotes)(message="m")  # rejected
    Predict(Explained)(photo="cat.png")  # rejected
    Predict(int)  # rejected
    OutputField(ge=0, descr="misspelt")  # rejected


def check_outputs() -> None:
    result = triage(message="m")
    assert_type(result.team, Literal["billing", "tech"])
    assert_type(result.summary.upper(), str)
    assert_type(result.order, Order | None)
    assert_type(result.metadata, Metadata)
    assert_type(result.metadata.usage.prompt_tokens, int)
    assert_type(ChainOfThought(ScoredTriage)(message="m").score, float)
    assert_type(Predict(LikeMethods)(text="t").items, list[int])
    assert_type(Predict(LikeMethods)(text="t").metadata, dict[str, str])
    assert_type(triage.call_and_parse(triage.build_chat(message="m"))[0].summary, str)
    print(result.sumary)  # rejected
    print(thinking(message="m").sumary)  # rejected
    print(result.order.order_date)  # rejected
    count: int = result.summary  # rejected
    print(count)


def require_reasoning(result: Reasoned[Triage]) -> str:
    return result.reasoning


def check_reasoning() -> Predicted[Triage]:
    assert_type(thinking(message="m").reasoning, str)
    assert_type(thinking(message="m").summary, str)
    assert_type(thinking(message="m").metadata, Metadata)
    assert_type(thinking.map(lambda r: r.reasoning)(message="m"), str)
    assert_type(Predict(Explained)(photo=Image.from_path("cat.png")).reasoning, str)
    require_reasoning(thinking(message="m"))
    require_reasoning(triage(message="m"))  # rejected
    print(triage(message="m").reasoning)  # rejected
    triage.map(lambda r: r.reasoning)  # rejected
    return thinking(message="m")


def check_dynamic_signatures() -> Prediction:
    assert_type(Predict("question -> answer")(question="q").answer, Any)
    assert_type(Predict(Signature("question -> answer", "Be brief."))(question="q").answer, Any)
    assert_type(Predict(Signature({"a": (str, OutputField())}))().a, Any)
    assert_type(Predict(Triage.append("extra", OutputField()))(message="m").extra, Any)
    assert_type(Predict(Triage.with_instructions("Route it."))(message="m").summary, str)
    print(Predict("question -> reasoning, answer")(question="q").reasoning)
    erased: Predict[Triage] = Predict(Triage)
    assert_type(erased(anything=1), Predicted[Triage])
    return ChainOfThought("question -> answer")(question="q")


def check_signature_parameter(signature: type[Signature]) -> None:
    assert_type(Predict(signature)(question="q").answer, Any)
    assert_type(Predict(triage.signature)(message="m").summary, Any)
    assert_type(Predict({"a": OutputField()})().a, Any)
    assert_type(ChainOfThought(signature)(question="q").answer, Any)


class Router(Module):
    def __init__(self) -> None:
        self.triage = Predict(Triage)

    def forward(self, message: str, tries: int = 1) -> Predicted[Triage]:
        return self.triage(message=message)


class AsyncForward(Module):
    async def forward(self, message: str) -> int:
        return 1


class OnlyAforward(Module):
    async def aforward(self, message: str) -> float:
        return 1.0


class SyncAndAsyncForward(Module):
    def forward(self, message: str) -> bytes:
        return b""

    async def aforward(self, message: str) -> bytes:
        return b""


class NoForward(Module): ...


def check_modules() -> None:
    assert_type(Router()("m", tries=2), Predicted[Triage])
    assert_type(AsyncForward()(message="m"), int)
    assert_type(OnlyAforward()(message="m"), float)
    assert_type(SyncAndAsyncForward()(message="m"), bytes)
    Router()(message=1)  # rejected
    Router().triage(message=1)  # rejected
    OnlyAforward()(message=1)  # rejected
    NoForward()()  # rejected
    print(Router()("m").reasoning)  # rejected
    fits: Callable[[str], Predicted[Triage]] = Router()
    misfits: Callable[[int], Predicted[Triage]] = Router()  # rejected
    print(fits, misfits)


async def check_async_calls() -> None:
    assert_type(await triage.acall(message="m"), Predicted[Triage])
    assert_type((await thinking.acall(message="m")).reasoning, str)
    assert_type(await Router().acall("m"), Predicted[Triage])
    assert_type(await AsyncForward().acall("m"), int)
    assert_type(await OnlyAforward().acall("m"), float)
    assert_type(await aforward_all([triage.defer(message="m")]), list[Predicted[Triage] | Exception])
    await triage.acall(message=1)  # rejected
    await AsyncForward().acall(nope="m")  # rejected
    print((await triage.acall(message="m")).reasoning)  # rejected


def check_mapped_modules() -> None:
    assert_type(triage.map(lambda r: len(r.summary))(message="m"), int)
    assert_type(triage.map(lambda r: r.summary).map(lambda text: len(text))(message="m"), int)
    assert_type(triage.and_then(lambda r: r.order)(message="m"), Order | None)
    assert_type(Router().map(lambda r: r.summary)("m"), str)
    assert_type(AsyncForward().map(lambda count: str(count))("m"), str)
    assert_type(OnlyAforward().map(lambda share: str(share))("m"), str)
    triage.map(lambda r: r.nope)  # rejected
    triage.map(lambda r: r.summary)(message=1)  # rejected
    Router().map(lambda r: r.summary)(1)  # rejected
    AsyncForward().map(lambda count: str(count))(1)  # rejected


def check_batches() -> None:
    assert_type(forward_all(triage.defer(message=m) for m in "ab"), list[Predicted[Triage] | Exception])
    assert_type(forward_all(Router().defer(m) for m in "ab"), list[Predicted[Triage] | Exception])
    assert_type(forward_all(OnlyAforward().defer(m) for m in "ab"), list[float | Exception])
    assert_type(forward_all(triage, [{"message": "m"}]), list[Predicted[Triage] | Exception])
    assert_type(forward_all(Router(), [{"message": "m"}]), list[Predicted[Triage] | Exception])
    assert_type(forward_all(OnlyAforward(), [{"message": "m"}]), list[float | Exception])
    assert_type(Router().batch([]), list[Predicted[Triage] | Exception])
    for row in triage.batch([]):
        print(row.summary)  # rejected
        if not isinstance(row, Exception):
            assert_type(row.summary, str)
    triage.defer(mesage="m")  # rejected
    Router().defer(1)  # rejected


def score_program[T](program: Callable[..., T], metric: Callable[[T], float]) -> None: ...


def check_modules_as_arguments() -> None:
    score_program(triage, lambda r: len(r.summary))
    score_program(Router(), lambda r: len(r.summary))
    score_program(triage, lambda r: len(r.sumary))  # rejected
    score_program(Router(), lambda r: len(r.sumary))  # rejected


@declaim.predict
def count_people(text: str) -> int:
    """Count the people in the text."""
    raise NotImplementedError


@declaim.module
def summarize_message(message: str) -> str:
    return triage(message=message).summary


def check_decorated_functions() -> None:
    assert_type(count_people("t"), int)
    assert_type(summarize_message("m"), str)
    count_people(1)  # rejected
    summarize_message(1)  # rejected
