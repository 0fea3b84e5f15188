"""Random search on a simulated model whose score is the sum of its demos' hidden values."""

import json
import re

import pytest

import declaim

TRAIN_SIZE = 40


class AdditiveProvider:
    """Reply with the mean index of the demos, and record every demo set."""

    def __init__(self):
        self.demo_sets = []

    def capabilities(self):
        return declaim.Capabilities(structured_output=True, instant=True)

    def chat(self, request):
        demo_text = " ".join(message["content"] for message in request.chat[1:-1])
        indices = [int(index) for index in re.findall(r"\bq(\d+)\b", demo_text)]
        self.demo_sets.append(frozenset(indices))
        return declaim.Reply(json.dumps({"answer": str(sum(indices))}), declaim.Usage(1, 1))


def build_rows(indices):
    return [declaim.Example(question=f"q{index}", answer="0").with_inputs("question") for index in indices]


def run_search(provider, **options):
    optimizer = declaim.BootstrapFewShotWithRandomSearch(
        lambda example, prediction: int(prediction.answer) / (4 * TRAIN_SIZE), max_labeled_demos=4, **options
    )
    with declaim.context(lm=declaim.LM("simulated/additive", provider=provider)):
        program = optimizer.compile(
            declaim.Predict("question -> answer"),
            trainset=build_rows(range(TRAIN_SIZE)),
            valset=build_rows(range(100, 160)),
        )
    return program.demos


def sum_indices(demos):
    return sum(int(demo["question"][1:]) for demo in demos)


@pytest.mark.parametrize("seed", range(3))
def test_result_exceeds_every_initial_set(seed):
    provider = AdditiveProvider()
    demos = run_search(provider, max_bootstrapped_demos=0, seed=seed)
    initial_sets = list(dict.fromkeys(provider.demo_sets))[:18]
    assert frozenset().union(*initial_sets) == set(range(TRAIN_SIZE))
    assert sum_indices(demos) > max(map(sum, initial_sets))


def test_recombined_sets_respect_the_demo_limits():
    demos = run_search(AdditiveProvider(), max_bootstrapped_demos=1)
    assert len({demo["question"] for demo in demos}) == len(demos) == 4
    assert sum("augmented" in demo for demo in demos) <= 1


def test_small_budget_still_selects_demos():
    provider = AdditiveProvider()
    assert len(run_search(provider, max_bootstrapped_demos=0, budget=declaim.Budget(lm_calls=80))) == 4
    assert len(provider.demo_sets) <= 80
