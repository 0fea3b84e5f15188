import json
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

import declaim
from declaim import DataError, DummyLM, Evaluate, EvaluationResult, Predict, Score, compare, field_match
from declaim.core.example import set_metadata
from declaim.core.metadata import FieldMetadata, Metadata

RELEASE_RESULT = Path(__file__).parents[1] / "fixtures/release-0.1.0/evaluation.json"
ROWS = [{"question": f"{n} + 1?", "answer": str(n + 1), "day": date(2026, 1, n - 9)} for n in range(10, 40)]
METRICS = {"match": field_match(), "short": lambda example, pred: Score(len(pred.answer) < 3, "Counted.")}


def evaluate_rows(rows=ROWS, *, wrong_count=0, metric=METRICS, instruction=None):
    replies = {row["question"]: {"answer": row["answer"]} for row in ROWS}
    replies |= {row["question"]: {"answer": "0"} for row in ROWS[:wrong_count]}
    program = Predict("question -> answer", instruction=instruction, lm=DummyLM(replies))
    return Evaluate(devset=rows, metric=metric)(program)


def test_named_metrics_score_one_run(tmp_path):
    result = evaluate_rows(wrong_count=3)
    assert (result.score, result.scores, result.usage.requests) == (90, {"match": 90, "short": 100}, 30)
    assert result.intervals["match"] == result.interval
    assert result.results[0].scores == {"match": 0, "short": 1}
    assert result.results[0].feedback == "answer: expected '11', got '0'.\nshort: Counted."
    assert "short     100.0" in str(result)
    result.save_csv(tmp_path / "r.csv")
    assert "pred_answer,score,short,feedback" in (tmp_path / "r.csv").read_text()


def test_failed_judge_does_not_change_other_metrics():
    judge = declaim.LMJudge("Any.", lm=DummyLM(lambda _: {"reasoning": "", "passed": True}))

    def unreliable_judge(example, pred):
        if example.answer == "11":
            raise declaim.LMServerError("unavailable")
        return judge(example, pred)

    result = evaluate_rows(metric={"match": field_match(), "judge": unreliable_judge})
    assert (result.scores, len(result.failures)) == ({"match": 100, "judge": 96.67}, 1)
    assert (result.usage.requests, result.judge_usage.requests) == (30, 29)


@pytest.mark.parametrize("metric", [{}, {1: field_match()}, {"a": 5}])
def test_invalid_metrics_are_rejected(metric):
    with pytest.raises(declaim.ConfigurationError, match="metric"):
        evaluate_rows(metric=metric)


def test_provenance_identifies_the_program_and_the_data():
    result = evaluate_rows()
    assert datetime.now(UTC) - result.date < timedelta(minutes=10)
    assert result.model == DummyLM([]).model
    assert result.program_hash == evaluate_rows(ROWS[:5]).program_hash != evaluate_rows(instruction="Add.").program_hash
    assert result.data_hash == evaluate_rows(ROWS[::-1]).data_hash != evaluate_rows(ROWS[1:]).data_hash


def test_saved_result_loads_and_saves_identically(tmp_path):
    def run_program(question):
        if question == "10 + 1?":
            raise KeyError(question)
        prediction = declaim.Prediction(answer="12")
        set_metadata(prediction, Metadata(fields={"answer": FieldMetadata("12", confidence=0.75)}))
        return prediction

    for result in (evaluate_rows(wrong_count=2), Evaluate(devset=ROWS, metric=METRICS)(run_program)):
        result.save_json(tmp_path / "a.json")
        loaded = EvaluationResult.load(tmp_path / "a.json")
        loaded.save_json(tmp_path / "b.json")
        assert (tmp_path / "b.json").read_text() == (tmp_path / "a.json").read_text()
        assert str(loaded) == str(result)
        change = compare(result, loaded)
        assert (change.matched_count, change.changed, change.notes) == (30, [], [])
    assert loaded.calibration.row_count == 29


def test_result_of_release_loads_and_compares():
    saved = EvaluationResult.load(RELEASE_RESULT)
    assert (saved.scores, saved.interval, saved.usage.requests) == ({"field_match": 100}, (60.97, 100), 6)
    assert (saved.model, saved.program_hash, saved.date) == (None, None, None)
    rows = [{"question": f"Where is order {n}?", "answer": "shipped"} for n in reversed(range(6))]
    result = Evaluate(devset=rows, metric=field_match())(lambda question: "lost" if "0" in question else "shipped")
    change = compare(RELEASE_RESULT, result)
    assert ([row.position for row in change.changed], saved.data_hash) == ([5], result.data_hash)
    assert "unknown" in change.summary()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2}, "format version 2"), ({"results": []}, "results"), ({"results": [{}]}, "results.0.example")],
)
def test_invalid_file_is_rejected(tmp_path, changes, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(RELEASE_RESULT.read_text()) | changes))
    with pytest.raises(DataError, match=message):
        EvaluationResult.load(tmp_path / "r.json")


def test_compare_matches_rows_by_content_and_reports_other_differences():
    edited_rows = [*ROWS[:-2], ROWS[-2] | {"answer": "other"}][::-1]
    change = compare(evaluate_rows(), evaluate_rows(edited_rows, wrong_count=10))
    assert (change.matched_count, change.difference, change.is_regression) == (29, -37.93, True)
    assert all(old.example.question == new.example.question for _, old, new in change.regressed)
    assert change.notes == [
        "Excluded 1 row that only the before run has.",
        "Labels or other columns differ in 1 matched row.",
    ]


def test_compare_pairs_duplicate_inputs_by_their_labels():
    rows = [ROWS[0], ROWS[0] | {"answer": "other"}, ROWS[0]]
    change = compare(evaluate_rows(rows), evaluate_rows([*rows[1:], rows[0]]))
    assert (change.matched_count, change.flipped, change.notes) == (3, [], [])


def test_compare_selects_a_metric_by_name():
    before = evaluate_rows()
    after = evaluate_rows(wrong_count=9, metric=dict(reversed(METRICS.items())))
    assert compare(before, after).difference == -30
    change = compare(before, after, metric="short")
    assert (change.difference, len(change.flipped), len(change.changed)) == (0, 0, 9)
    with pytest.raises(declaim.ConfigurationError, match="before has match, short"):
        compare(before, after, metric="f1")


def test_compare_rejects_disjoint_rows():
    with pytest.raises(DataError, match="No row has the same inputs"):
        compare(evaluate_rows(ROWS[:5]), evaluate_rows(ROWS[5:]))
