import random
import zlib

import pytest
from support.topics import UNRELATED_MESSAGE, CountingModel, Route, build_rows, embed_words, find_topic

import declaim
from declaim.optimizers.distill.certification import (
    certify_threshold,
    plan_sample_for_fixed_rows,
    plan_sample_for_future_rows,
)


def distill_route(model, row_count=600, program=None, **options):
    rows = [{"message": row["message"]} for row in build_rows(row_count)]
    with declaim.context(lm=model.lm):
        optimizer = declaim.Distill(**{"embedder": embed_words, "display_progress": False, **options})
        return optimizer.compile(program or declaim.Predict(Route), trainset=rows)


@pytest.mark.parametrize("embedder", [None, embed_words])
def test_distilled_program_agrees_with_few_calls(embedder):
    model = CountingModel()
    program = distill_route(model, embedder=embedder)
    assert len(model.messages) < 350
    assert "at least 95%" in declaim.report_of(program).summary()
    model.messages.clear()
    with declaim.context(lm=model.lm):
        assert all(program(message=row["message"]).topic == row["topic"] for row in build_rows(100, seed=1))
        assert len(model.messages) < 20
        assert program(message=UNRELATED_MESSAGE).metadata.model != "classifier"


def test_unlearnable_teacher_keeps_the_agreement():
    def get_topic(message):
        return ["billing", "shipping", "account"][zlib.crc32(message.encode()) % 3]

    model = CountingModel(get_topic)
    program = distill_route(model, 300)
    with declaim.context(lm=model.lm):
        messages = [row["message"] for row in build_rows(200, seed=1)]
        assert sum(program(message=message).topic == get_topic(message) for message in messages) >= 190


@pytest.mark.parametrize(
    ("get_topic", "options", "reason", "max_calls"),
    [
        (find_topic, {"row_count": 50}, "needs at least 79 labeled rows, and there are 50", 0),
        (find_topic, {"budget": declaim.Budget(lm_calls=40)}, "the budget allows 40", 0),
        (lambda message: "billing", {}, "needs two classes", 200),
    ],
)
def test_report_explains_why_nothing_was_certified(get_topic, options, reason, max_calls):
    model = CountingModel(get_topic)
    program = distill_route(model, **options)
    report = declaim.report_of(program)
    assert program.classifier is None and report.model_share == 1
    assert "Every row goes to the model" in report.summary() and reason in report.summary()
    assert len(model.messages) <= max_calls


def test_budget_leaves_calls_for_certification():
    model = CountingModel()
    assert distill_route(model, budget=declaim.Budget(lm_calls=110)).classifier
    assert len(model.messages) <= 110


def test_run_directory_resumes_without_calls(tmp_path):
    model = CountingModel()
    first = distill_route(model, run_dir=tmp_path)
    model.messages.clear()
    assert distill_route(model, run_dir=tmp_path).dump_state() == first.dump_state()
    assert model.messages == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_agreement": 95}, "min_agreement must be a number > 0 and < 1"),
        ({"min_agreement": 1.0}, "min_agreement must be a number > 0 and < 1"),
        ({"program": declaim.ChainOfThought(Route)}, "Use Predict instead of ChainOfThought"),
        ({"program": declaim.Predict("message -> topic")}, "'topic' has the type str"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_call(options, message):
    model = CountingModel()
    with pytest.raises(declaim.ConfigurationError, match=message):
        distill_route(model, **options)
    assert model.messages == []


def test_smallest_sample_follows_the_binomial_distribution():
    assert 0.95**59 < 0.05 < 0.95**58
    assert plan_sample_for_future_rows(0.95, target_size=0) == (59, 0)


def test_certified_threshold_fails_in_about_one_trial_of_twenty():
    rng = random.Random(0)
    confidences = [index / 1000 for index in range(1000)]
    disagreements = {confidence for confidence in confidences if rng.random() > confidence**0.25}
    plan = plan_sample_for_fixed_rows(0.95, 1000, 1000, target_size=150)
    failure_count = 0
    for _ in range(2000):
        threshold = certify_threshold(plan, disagreements.intersection(rng.sample(confidences, plan.sample_size)))
        failure_count += sum(confidence >= threshold for confidence in disagreements) > 50
    assert 60 < failure_count < 130
