"""Behaviour specific to each optimizer, tested with scripted proposers."""

import itertools
import json
import re

import pytest
from support import quiz
from support.quiz import build_rows, configure_model, run_optimizer

import declaim
from declaim import Score, report_of


def create_numbered_proposer():
    numbers = itertools.count(1)
    return lambda messages: quiz.build_proposal(messages, f"Rule {next(numbers)}.")


def get_proposal_prompts(model):
    return [messages[-1]["content"] for messages in model.requests if quiz.is_proposal(messages)]


def test_random_search_finds_single_effective_demo():
    configure_model(lambda messages: 3 in quiz.get_demo_numbers(messages))
    options = {"num_candidate_programs": 16, "max_labeled_demos": 2, "max_bootstrapped_demos": 1}
    optimized = run_optimizer(
        "BootstrapFewShotWithRandomSearch", trainset=build_rows(6), valset=build_rows(100, 100), **options
    )
    assert quiz.evaluate_program(optimized) == 100


def test_random_search_honors_stop_at_score():
    configure_model()
    optimized = run_optimizer("BootstrapFewShotWithRandomSearch", num_candidate_programs=30, stop_at_score=90)
    assert len(report_of(optimized).candidates) <= 5 and report_of(optimized).after.mean == 100


def test_copro_includes_previous_scores_in_later_proposals():
    def propose_instruction(messages):
        return quiz.build_proposal(
            messages, quiz.EFFECTIVE_INSTRUCTION if '"Rule 1.","score":50' in messages[-1]["content"] else "Rule 1."
        )

    prompt_model, model = quiz.ScriptedModel(propose=propose_instruction), configure_model()
    optimizer = declaim.COPRO(
        prompt_model=prompt_model.lm, metric=quiz.match_answer, breadth=2, depth=2, init_temperature=1.4
    )
    optimized = optimizer.compile(
        quiz.build_student(), trainset=build_rows(8), eval_kwargs={"num_threads": 2, "display_table": 0}
    )
    assert (optimized.instruction, optimized.demos, get_proposal_prompts(model)) == (quiz.EFFECTIVE_INSTRUCTION, [], [])
    assert {entry["kwargs"]["temperature"] for entry in prompt_model.lm.history} == {1.4}


def test_mipro_finds_jointly_required_instruction_and_demos():
    configure_model(
        lambda messages: "Rule 3." in messages[0]["content"] and len(messages) > 2, create_numbered_proposer()
    )
    optimized = run_optimizer(
        "MIPROv2", auto=None, num_candidates=4, num_trials=15, data_aware_proposer=False, num_threads=1
    )
    assert optimized.instruction == "Rule 3." and optimized.demos


def test_mipro_grounds_proposals_in_code_data_runs_and_tips():
    model = configure_model()
    run_optimizer("MIPROv2", quiz.TwoSteps())
    assert all(part in get_proposal_prompts(model)[-1] for part in ("def forward", "Numbers.", "good_runs", "tip"))
    model = configure_model()
    run_optimizer("MIPROv2", **{f"{aspect}_aware_proposer": False for aspect in ("program", "data", "tip", "fewshot")})
    assert all("background: {}" in text for text in get_proposal_prompts(model))


def test_mipro_supports_zero_demos_and_task_model():
    model, task = configure_model(), quiz.ScriptedModel()
    optimized = run_optimizer(
        "MIPROv2", max_bootstrapped_demos=0, max_labeled_demos=0, task_model=task.lm, minibatch=False
    )
    assert (optimized.instruction, optimized.demos, model.rollouts, get_proposal_prompts(task)) == (
        quiz.EFFECTIVE_INSTRUCTION,
        [],
        [],
        [],
    )


def propose_from_hints(messages):
    hints = sorted(set(re.findall(r"hint\d", messages[-1]["content"])))
    return quiz.build_proposal(messages, " ".join(["Mind", *hints]))


def score_with_hint(example, prediction):
    right = example.answer == prediction.answer
    return Score(right, "" if right else f"hint{int(example.question.split()[1]) % 8}")


def test_gepa_accumulates_feedback_into_instruction():
    configure_model(
        lambda messages: f"hint{quiz.get_item_number(messages[-1]) % 8}" in messages[0]["content"], propose_from_hints
    )
    assert (
        run_optimizer("GEPA", metric=score_with_hint, max_metric_calls=900).instruction
        == "Mind hint1 hint3 hint5 hint7"
    )


def test_gepa_requests_feedback_per_predictor():
    model = configure_model(lambda _: False, create_numbered_proposer())

    def score_prediction(gold, pred, trace=None, pred_name=None, pred_trace=None):
        feedback = pred_name and f"{pred_name} gave {list(pred_trace[0][2])}"
        return declaim.Prediction(score=gold.answer == pred.answer, feedback=feedback)

    run_optimizer("GEPA", quiz.TwoSteps(), metric=score_prediction)
    assert (
        "think gave ['note']" in get_proposal_prompts(model)[0]
        and "decide gave ['answer']" in get_proposal_prompts(model)[1]
    )


@pytest.mark.parametrize("max_metric_calls", [1, 30, 100])
def test_gepa_respects_max_metric_calls(max_metric_calls):
    configure_model(lambda _: False, create_numbered_proposer())
    metric_calls = []
    run_optimizer(
        "GEPA",
        metric=lambda *pair: metric_calls.append(pair) or len(metric_calls) / 1000,
        max_metric_calls=max_metric_calls,
    )
    assert 0 < len(metric_calls) <= max_metric_calls


class PartitionedProgram(declaim.Module):
    """Each step answers half of the rows."""

    def __init__(self):
        self.left, self.right = quiz.build_student(), quiz.build_student()

    def forward(self, question):
        return (self.left if int(question.split()[1]) % 4 == 1 else self.right)(question=question)


def test_gepa_merges_complementary_pareto_candidates():
    # Each rewrite fails one row that the original passes, so the original remains on the Pareto front.
    def score_prediction(example, prediction):
        return (
            prediction.answer != "even"
            if example.question not in ("item 1000", "item 1001")
            else prediction.answer == "even"
        )

    def propose_texts(candidate, reflective_dataset, components_to_update):
        assert all(
            set(case) == {"Inputs", "Generated Outputs", "Feedback"}
            for case in reflective_dataset[components_to_update[0]]
        )
        is_unmodified = quiz.EFFECTIVE_INSTRUCTION not in candidate.values()
        return dict.fromkeys(components_to_update, quiz.EFFECTIVE_INSTRUCTION) if is_unmodified else {}

    declaim.configure(
        lm=declaim.DummyLM(lambda chat: {"answer": "yes" if quiz.has_instruction_or_demo(chat) else "even"})
    )
    options = {
        "metric": score_prediction,
        "valset": build_rows(20, 1000),
        "instruction_proposer": propose_texts,
        "max_metric_calls": 900,
    }
    merged, unmerged = (
        run_optimizer("GEPA", PartitionedProgram(), use_merge=use_merge, **options) for use_merge in (True, False)
    )
    assert report_of(merged).winner.startswith("merge")
    assert merged.left.instruction == merged.right.instruction == quiz.EFFECTIVE_INSTRUCTION
    assert [unmerged.left.instruction, unmerged.right.instruction].count(quiz.EFFECTIVE_INSTRUCTION) == 1


def test_simba_adds_rules_from_contrasting_runs():
    outcomes = itertools.cycle([True, False, False, False, False])
    model = configure_model(lambda messages: quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"] or next(outcomes))
    optimized = run_optimizer("SIMBA", max_demos=0, num_candidates=4, num_threads=1)
    assert (
        optimized.instruction.startswith(f"{quiz.build_student().instruction}\n\n{quiz.EFFECTIVE_INSTRUCTION}")
        and not optimized.demos
    )
    runs = [
        json.loads(line.partition(": ")[2]) for line in get_proposal_prompts(model)[0].splitlines() if "_run: " in line
    ]
    assert [run["score"] for run in runs] == [1, 0]


def test_simba_respects_max_demos():
    model = configure_model(
        lambda messages: quiz.get_item_number(messages[-1]) % 8 <= 2 * len(quiz.get_demo_numbers(messages)),
        create_numbered_proposer(),
    )
    run_optimizer("SIMBA", max_demos=2, max_steps=6, num_candidates=4, bsize=16)
    assert max(len(quiz.get_demo_numbers(messages)) for messages in model.rollouts) == 2


@pytest.mark.parametrize("name", ["GEPA", "COPRO"])
def test_proposer_exception_skips_only_that_proposal(name):
    def propose_instruction(messages):
        if next(calls) == 0:
            raise RuntimeError("a bug in the proposer")
        return quiz.build_proposal(messages)

    calls = itertools.count()
    configure_model(propose=propose_instruction)
    optimized = run_optimizer(name)
    assert (optimized.instruction, report_of(optimized).failed_proposals) == (quiz.EFFECTIVE_INSTRUCTION, 1)


def test_gepa_stops_at_perfect_validation_score():
    model = configure_model()
    optimized = run_optimizer("GEPA", trainset=build_rows(100), max_metric_calls=5000)
    assert optimized.instruction == quiz.EFFECTIVE_INSTRUCTION and len(model.requests) < 200
