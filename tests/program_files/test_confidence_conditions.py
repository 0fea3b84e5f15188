"""Steps that measure confidence, and steps that branch on it."""

from typing import Literal

import pytest
from support.program_files import build_document
from support.token_logprobs import TRIAGE, build_team_tokens, make_token_lm

from declaim import LM, Cascade, ChainOfThought, DataError, DummyLM, Predict, Program, get_confidence

TEXT = build_document("""
    signatures:
      Triage:
        inputs: {message: str}
        outputs: {team: [billing, tech, sales]}
    models: {small: ollama/small, large: ollama/large}
    inputs: {message: str}
    outputs: {team: [careful.team, quick.team]}
    steps:
      quick: {module: Predict, signature: Triage, model: small, confidence: true}
      careful:
        module: Predict
        signature: Triage
        model: large
        when: {quick.team: {confidence_below: 0.8}}
""")


def make_small_lm(confidence):
    return make_token_lm(*build_team_tokens(billing=confidence, tech=1 - confidence))


@pytest.mark.parametrize("source", ["quick.team", "quick"])
@pytest.mark.parametrize(
    ("condition", "expected_teams"),
    [
        ("confidence_below: 0.8", ["sales", "sales", "billing"]),
        ("confidence_at_least: 0.5", ["billing", "sales", "sales"]),
        ("confidence_at_least: 0.4, confidence_below: 0.8", ["billing", "sales", "billing"]),
    ],
)
def test_a_step_runs_only_within_its_confidence_bounds(source, condition, expected_teams):
    text = TEXT.replace("quick.team: {confidence_below: 0.8}", f"{source}: {{{condition}}}")
    canonical_text = Program.from_text(text).to_text()
    teams = []
    for confidence in (0.3, 0.5, 0.9):
        models = {"small": make_small_lm(confidence), "large": DummyLM([{"team": "sales"}])}
        program = Program.from_text(canonical_text, models=models)
        teams.append(program(message="Hi").team)
    assert teams == expected_teams
    assert program.to_text() == canonical_text


def test_complementary_branches_make_an_output_required():
    text = TEXT.replace("quick.team]", "other.team]")
    text += "  other: {module: Predict, signature: Triage, when: {quick.team: {confidence_at_least: 0.8}}}\n"
    labels = Literal["billing", "tech", "sales"]
    assert Program.from_text(text).signature.output_fields["team"].annotation == labels
    with_gap = Program.from_text(text.replace("at_least: 0.8", "at_least: 0.9"))
    assert with_gap.signature.output_fields["team"].annotation == labels | None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", confidence: true", "", "line 16.*not a step with `confidence: true`"),
        ("confidence: true", "confidence: 0.8", "line 11.*sample count"),
        ("below: 0.8", "below: 80", "line 16.*less than or equal to 1"),
        ("confidence_below", "confidence_belo", "line 16.*Did you mean 'confidence_below'"),
        ("{confidence_below: 0.8}", "{}", "line 16.*or both"),
        ("below: 0.8", "below: 0.8, confidence_at_least: 0.9", "line 16.*must be less than"),
        ("{quick.team:", "{quick.teem:", "line 16.*Did you mean 'quick.team'"),
    ],
)
def test_an_invalid_condition_is_reported_with_its_line(old, new, message):
    with pytest.raises(DataError, match=message):
        Program.from_text(TEXT.replace(old, new))


def test_a_cascade_is_exported_as_one_step_per_module():
    first = Predict(TRIAGE, lm=LM("ollama/small"), demos=[{"message": "Refund", "team": "billing"}])
    second = ChainOfThought(TRIAGE, lm=LM("ollama/large"), instruction="Route it.", confidence=2)
    text = Program.from_module(Cascade(first, second, min_confidence=0.8)).to_text()
    results = []
    for confidence in (0.9, 0.6):
        large_lm = DummyLM({"": {"reasoning": "Hm.", "team": "sales"}})
        program = Program.from_text(text, models={"stage1": make_small_lm(confidence), "stage2": large_lm})
        results.append(program(message="Hi"))
    assert [dict(result) for result in results] == [{"team": "billing"}, {"team": "sales"}]
    assert list(map(get_confidence, results)) == pytest.approx([0.9, 1])
    assert program.steps["stage1"].build_chat(message="Hi") == first.build_chat(message="Hi")
    assert program.steps["stage2"].predict.instruction == "Route it."
