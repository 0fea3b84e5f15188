"""By default, the server streams a predictor's text only if the module returns its result unchanged."""

from typing import Annotated

import pytest
from pydantic import AfterValidator
from support.served import run_server

import declaim
from declaim import ChainOfThought, DummyLM, Module, Predict, Prediction, create_app
from declaim.cli.arguments import parse_arguments


class Pipeline(Module):
    def __init__(self):
        self.draft = Predict("q -> a")
        self.answer = ChainOfThought("q -> a")

    def forward(self, q):
        return self.answer(q=self.draft(q=q).a)


class AsyncPipeline(Module):
    def __init__(self):
        self.inner = Pipeline()

    async def aforward(self, q):
        return await self.inner.acall(q=q)


class Redacting(Pipeline):
    def forward(self, q):
        return Prediction(a=self.answer(q=q).a[:1])


class Mutating(Pipeline):
    def forward(self, q):
        result = self.answer(q=q)
        result.a = "redacted"
        return result


class Reusing(Pipeline):
    def forward(self, q):
        return self.answer(q=self.answer(q=q).a)


class ReusingInMethod(Pipeline):
    def rewrite_question(self, q):
        return self.answer(q=q).a

    def forward(self, q):
        return self.answer(q=self.rewrite_question(q))


class RedactingPredict(Predict):
    def forward(self, **inputs):
        return Prediction(a=super().forward(**inputs).a[:1])


def redact_result(function):
    def call_redacted(self, q):
        return Prediction(a=function(self, q).a[:1])

    return call_redacted


class Decorated(Pipeline):
    @redact_result
    def forward(self, q):
        return self.answer(q=q)


def build_function_module():
    draft = Predict("q -> a")
    answer = Predict("q -> a")

    @declaim.module
    def run_pipeline(q):
        return answer(q=draft(q=q).a)

    return run_pipeline


class MaskedAnswer(declaim.Signature):
    q: str = declaim.InputField()
    a: Annotated[str, AfterValidator(lambda text: text.replace("4111", "****"))] = declaim.OutputField()


def build_asserting_predictor():
    output_field = declaim.OutputField(asserts={"short": "len(this) < 99"})
    return Predict(declaim.Signature({"q": (str, declaim.InputField()), "a": (str, output_field)}))


@pytest.mark.parametrize(
    ("build_module", "expected_paths"),
    [
        (lambda: Predict("q -> a"), {"self"}),
        (lambda: ChainOfThought("q -> a"), {"predict"}),
        (Pipeline, {"answer.predict"}),
        (AsyncPipeline, {"inner.answer.predict"}),
        (build_function_module, {"answer"}),
        (lambda: declaim.Program.from_module(Predict("q -> a")), {"main"}),
        (Redacting, set()),
        (Mutating, set()),
        (Reusing, set()),
        (ReusingInMethod, set()),
        (Decorated, set()),
        (lambda: Predict(MaskedAnswer), set()),
        (build_asserting_predictor, set()),
        (lambda: RedactingPredict("q -> a"), set()),
        (lambda: Predict("q -> a").map(lambda result: Prediction(a=result.a[:1])), set()),
        (lambda: declaim.BestOfN(Predict("q -> a"), 2, lambda inputs, result: 1, 1), set()),
    ],
)
def test_only_predictors_returned_unchanged_are_streamed(build_module, expected_paths):
    declaim.configure(lm=DummyLM(lambda _: {"reasoning": "because", "a": "card 4111"}))
    with run_server(create_app(build_module())) as client:
        *events, (last_name, _) = client("/stream", {"q": "ask"}).events
    assert (last_name, {data["predictor"] for _, data in events}) == ("result", expected_paths)


@pytest.mark.parametrize(
    ("flags", "expected"), [([], None), (["--streamed"], []), (["--streamed", "a", "b"], ["a", "b"])]
)
def test_streamed_flag_lists_predictors(flags, expected):
    assert parse_arguments(["serve", "app:program", *flags]).streamed == expected
