import random
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

import declaim
from declaim import DummyLM, Evaluate, Example, LMJudge, Prediction, SemanticF1, compare, field_match
from declaim.evaluation.statistics import estimate_mean, estimate_paired_difference


@pytest.mark.parametrize(
    ("expected", "actual", "matches"),
    [
        ("The Eiffel Tower", "eiffel  tower.", True),
        (["Paris", "City of Light"], "city of light", True),
        ("1200", "1,200", True),
        (42, "42", True),
        ("42", 42.0, True),
        ("Größe", "«GRÖSSE»", True),
        ("3.5", "35", False),
        ("-4", "4", False),
        ("1/2", "12", False),
        ("A", "the", False),
        ("?", "!", False),
        ("Paris", "", False),
        ("Paris", None, False),
    ],
)
def test_exact_match_normalizes_answers(expected, actual, matches):
    assert declaim.answer_exact_match(Example(answer=expected), Prediction(answer=actual)) is matches


@pytest.mark.parametrize(
    ("expected", "actual", "f1"),
    [
        ("red wine", "the red wine", 1),
        ("red wine", "red red ale", 0.4),
        (["x", "ale"], "pale ale", 2 / 3),
        ("x", "", 0),
    ],
)
def test_answer_f1_measures_word_overlap(expected, actual, f1):
    assert declaim.answer_f1(Example(answer=expected), Prediction(answer=actual)) == pytest.approx(f1)


def test_field_match_gives_partial_credit_and_lists_mismatches():
    example = Example(text="?", team="Tech", urgency=3, tags=["a", "b"], note="unused").with_inputs("text")
    pred = Prediction(reasoning="...", team=" tech", urgency=4, tags=["a", "b"])
    result = field_match()(example, pred)
    assert (result.score, result.feedback) == (pytest.approx(2 / 3), "urgency: expected 3, got 4.")
    assert field_match("team", "tags")(example, pred).score == 1
    assert field_match()(Example(dish="cre\u0300me\xa0fine", n="3"), Prediction(dish="Crème fine", n=3.0)).score == 1


class Line(BaseModel):
    item: str
    price: Decimal


@dataclass
class Bill:
    lines: list[Line]


def build_bill(item, price):
    return Bill([Line(item=item, price=price)])


@pytest.mark.parametrize(
    ("expected", "actual", "score"),
    [
        (Decimal("31.00"), Decimal("31"), 1),
        ("31.50", Decimal("31.5"), 1),
        ([Decimal("30"), Decimal("31.0")], Decimal("31"), 1),
        (build_bill("Tea", "4.50"), build_bill("tea", "4.5"), 1),
        ({"lines": [{"item": "tea", "price": 4.5}]}, build_bill("tea", "4.50"), 1),
        (build_bill("tea", "4.50"), build_bill("tea", "4.51"), 0),
        (Decimal("0.10000000000000000001"), Decimal("0.1"), 0),
        ("unknown", Decimal("1"), 0),
        ("007", "7", 0),
    ],
)
def test_field_match_compares_decimals_as_numbers(expected, actual, score):
    assert field_match()(Example(total=expected), Prediction(total=actual)).score == score


@pytest.mark.parametrize("metric", [declaim.answer_exact_match, declaim.answer_f1, field_match(), field_match("x")])
def test_missing_label_raises_metric_error(metric):
    with pytest.raises(declaim.MetricError, match="team"):
        Evaluate(devset=[{"text": "?", "team": "tech"}], metric=metric)(lambda text: Prediction(label="tech"))


def test_semantic_f1_is_harmonic_mean_and_thresholded_while_bootstrapping():
    metric = SemanticF1(lm=DummyLM(lambda _: {"reasoning": "Half is missing.", "recall": 0.5, "precision": 1}))
    example = Example(question="Why?", response="Rain and wind.").with_inputs("question")
    result = Evaluate(devset=[example], metric=metric)(lambda question: Prediction(response="Rain."))
    assert (result.score, result.results[0].feedback) == (66.67, "Half is missing.")
    assert "Rain and wind." in metric.judge.lm.history[0]["messages"][-1]["content"]
    assert metric(example, Prediction(response="Rain."), trace=[]).score is True


def test_lm_judge_receives_labels_without_reasoning_and_fails_on_invalid_reply():
    lm = DummyLM({"Thanks": {"reasoning": "Polite.", "passed": True}, "Go": {"reasoning": "Rude.", "passed": False}})
    rows = [{"text": text, "ideal": "Welcome"} for text in ("Thanks", "Go", "Eh")]
    evaluate = Evaluate(devset=rows, metric=LMJudge("Polite.", lm=lm))
    result = evaluate(lambda text: Prediction(reasoning="SECRET", reply=text))
    assert [(row.score, row.feedback) for row in result.results[:2]] == [(1, "Polite."), (0, "Rude.")]
    assert result.failures == [result.results[2]]
    prompt = lm.history[0]["messages"][-1]["content"]
    assert "Welcome" in prompt and "SECRET" not in prompt


def evaluate_scores(*scores):
    return Evaluate(devset=[{"n": n} for n in range(len(scores))], metric=lambda _, pred: pred)(lambda n: scores[n])


def test_interval_is_nonzero_for_identical_scores():
    assert evaluate_scores(*[1] * 10).interval == (72.25, 100)  # The published Wilson interval.
    assert evaluate_scores(*[0] * 10).interval == (0, 27.75)
    low, high = evaluate_scores(*[0.5] * 10).interval
    assert low < 50 < high


@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize(
    ("draw", "mean"),
    [(lambda r: float(r.random() < 0.9), 0.9), (lambda r: r.random() ** 4, 0.2), (lambda r: r.randint(1, 5), 3)],
)
def test_interval_covers_true_mean(rows, draw, mean):
    rng = random.Random(0)
    estimates = [estimate_mean([draw(rng) for _ in range(rows)]) for _ in range(500)]
    assert sum(estimate.low <= mean <= estimate.high for estimate in estimates) >= 0.91 * 500


def test_paired_difference_has_low_false_positive_rate():
    rng = random.Random(0)
    runs = [[[float(rng.random() < 0.7) for _ in range(30)] for _ in "ab"] for _ in range(500)]
    assert sum(estimate_paired_difference(*pair).excludes_zero for pair in runs) <= 0.07 * 500


def test_compare_pairs_rows():
    before, after = evaluate_scores(*[1] * 50, *[0] * 50), evaluate_scores(0, *[1] * 61, *[0] * 38)
    assert after.interval[0] < before.interval[1]  # The unpaired intervals overlap.
    change = compare(before, after)
    assert (change.difference, change.significant) == (11, True)
    assert 0 < change.interval[0] < 11 < change.interval[1] < 20
    assert [row.position for row in change.flipped] == [0, *range(50, 62)]
    assert (len(change.improved), [row.position for row in change.regressed]) == (12, [0])
    assert "+11.0 points" in str(change)
    assert not compare(before, before).significant
