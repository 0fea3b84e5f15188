"""Proposals that are too long or that copy a training row never reach a program."""

import pytest
from support import quiz
from support.quiz import EFFECTIVE_INSTRUCTION, configure_model, run_optimizer

import declaim
from declaim import report_of

PROPOSING_OPTIMIZERS = {
    "COPRO": {},
    "GEPA": {},
    "MIPROv2": {"max_bootstrapped_demos": 0, "max_labeled_demos": 0},
    "SIMBA": {"max_demos": 0},
    "optimize": {},
}
SHARED_SUFFIX = "was counted by the warehouse on the last working day of the month, as usual"


def build_long_rows():
    questions = {number: f"Is item {number} an even one or not? It {SHARED_SUFFIX}" for number in range(40)}
    return [{"question": question, "answer": quiz.get_parity(number)} for number, question in questions.items()]


def search_with_proposal(name, text, program=None, **options):
    """Run an optimizer whose first proposal is valid and useless, and whose other proposals are `text`."""
    first_texts = ["Guess."]

    def propose_instruction(messages):
        is_first = first_texts and '"summary"' not in messages[0]["content"]
        return quiz.build_proposal(messages, first_texts.pop() if is_first else text)

    model = configure_model(lambda messages: EFFECTIVE_INSTRUCTION in messages[0]["content"], propose_instruction)
    options = {"trainset": build_long_rows(), "num_threads": 1, **PROPOSING_OPTIMIZERS[name], **options}
    return run_optimizer(name, program, **options), model


@pytest.mark.parametrize("name", PROPOSING_OPTIMIZERS)
@pytest.mark.parametrize(("max_length", "is_accepted"), [(200, False), (400, True)])
def test_max_instruction_length_is_stated_and_enforced(name, max_length, is_accepted):
    text = EFFECTIVE_INSTRUCTION.ljust(250, "!")
    optimized, model = search_with_proposal(name, text, max_instruction_length=max_length)
    assert (text in optimized.instruction) == is_accepted
    assert any(f"{max_length} characters" in messages[0]["content"] for messages in model.requests)
    assert is_accepted or report_of(optimized).failed_proposals > 0


@pytest.mark.parametrize(("original_length", "is_accepted"), [(999, False), (1000, True)])
def test_default_length_limit_is_relative_to_the_original(original_length, is_accepted):
    text = EFFECTIVE_INSTRUCTION.ljust(5000, "!")
    program = declaim.Predict("question -> answer", instruction="x" * original_length)
    optimized, _ = search_with_proposal("COPRO", text, program)
    assert (optimized.instruction == text) == is_accepted


@pytest.mark.parametrize("name", PROPOSING_OPTIMIZERS)
def test_proposal_that_copies_training_rows_is_rejected(name, caplog):
    copies = " ".join(row["question"].upper().replace("?", " -") for row in build_long_rows()[:20])
    optimized, model = search_with_proposal(name, f"{EFFECTIVE_INSTRUCTION} {copies}")
    assert not any(EFFECTIVE_INSTRUCTION in messages[0]["content"] for messages in model.rollouts)
    assert report_of(optimized).failed_proposals > 0
    assert "from a training row" in caplog.text


def test_copy_of_text_without_spaces_is_rejected():
    question = "".join(chr(0x4E00 + offset) for offset in range(30))
    rows = [*build_long_rows(), {"question": question, "answer": "even"}]
    optimized, _ = search_with_proposal(
        "COPRO", f"{EFFECTIVE_INSTRUCTION}{question}", trainset=rows, valset=quiz.build_rows(10)
    )
    assert EFFECTIVE_INSTRUCTION not in optimized.instruction


def test_text_that_rows_share_is_not_a_copy():
    text = f"{EFFECTIVE_INSTRUCTION} Each item {SHARED_SUFFIX}."
    assert search_with_proposal("COPRO", text)[0].instruction == text


def test_row_quoted_by_the_original_instruction_is_not_a_copy():
    original = f"For example: {build_long_rows()[3]['question']}"
    text = f"{EFFECTIVE_INSTRUCTION} {original}"
    optimized, _ = search_with_proposal("COPRO", text, declaim.Predict("question -> answer", instruction=original))
    assert optimized.instruction == text


def test_custom_proposer_may_copy_rows_but_not_exceed_the_length_limit():
    text = f"{EFFECTIVE_INSTRUCTION} {build_long_rows()[3]['question']}"
    options = {"instruction_proposer": lambda components_to_update, **_: dict.fromkeys(components_to_update, text)}
    assert search_with_proposal("GEPA", "", **options)[0].instruction == text
    with pytest.raises(declaim.EvaluationError, match="max_instruction_length is 50"):
        search_with_proposal("GEPA", "", max_instruction_length=50, **options)


@pytest.mark.parametrize("value", [0, -1, 2.5, "100"])
def test_invalid_max_instruction_length_is_rejected(value):
    with pytest.raises(declaim.ConfigurationError, match="max_instruction_length"):
        declaim.GEPA(quiz.match_answer, max_instruction_length=value)
