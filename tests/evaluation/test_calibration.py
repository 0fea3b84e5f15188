"""The calibration of an evaluation."""

import json

import pytest

from declaim import DummyLM, Evaluate, Example, Predict, field_match

# By message: the answer, followed by three samples. The label is always True.
SAMPLES = {"a": "TTTT", "b": "TTTF", "c": "FFFT", "d": "FFTT"}


def evaluate_samples(messages="abcd", confidence=4):
    answers = [{"spam": letter == "T"} for message in messages for letter in SAMPLES.get(message, "")]
    predictor = Predict("message -> spam: bool", lm=DummyLM(answers), confidence=confidence)
    rows = [Example(message=message, spam=True).with_inputs("message") for message in messages]
    return Evaluate(devset=rows, metric=field_match(), num_threads=1)(predictor)


def test_calibration_has_the_values_computed_by_hand():
    calibration = evaluate_samples("abcde").calibration  # row "e" fails
    assert (calibration.row_count, calibration.auroc) == (4, 3.5 / 4)
    assert calibration.bins == [(0.5, 0, 1), (0.75, 0.5, 2), (1, 1, 1)]
    assert calibration.expected_error == pytest.approx((0.5 + 2 * 0.25) / 4)
    assert calibration.curve == [(1, 1 / 5, 1), (0.75, 3 / 5, 2 / 3), (0.5, 4 / 5, 0.5)]


def test_auroc_is_undefined_without_incorrect_rows():
    result = evaluate_samples("ab")
    assert result.calibration.auroc is None
    assert "AUROC     undefined" in str(result)


@pytest.mark.parametrize("confidence", [4, False])
def test_reports_show_calibration_only_if_confidence_was_measured(confidence, tmp_path):
    result = evaluate_samples(confidence=confidence)
    result.save_html(tmp_path / "report.html")
    result.save_json(tmp_path / "report.json")
    assert [
        "AUROC     0.88" in str(result),
        "Accuracy against coverage" in (tmp_path / "report.html").read_text(),
        "calibration" in json.loads((tmp_path / "report.json").read_text()),
    ] == [bool(confidence)] * 3
