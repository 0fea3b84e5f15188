"""Extract a list from a list, and optimize the program with MIPROv2."""

import dspy
from shared_setup import configure_lm, write_result

configure_lm(dspy)


class FindCities(dspy.Signature):
    """List the tokens that name a city."""

    tokens: list[str] = dspy.InputField(desc="a tokenized sentence")
    cities: list[str] = dspy.OutputField()


def has_same_cities(example, prediction, trace=None):
    return prediction.cities == example.cities


rows = [
    dspy.Example(tokens=["Day", str(index), "in", "Oslo"], cities=["Oslo"]).with_inputs("tokens") for index in range(6)
]
optimizer = dspy.MIPROv2(metric=has_same_cities, auto=None, num_candidates=2, num_threads=2)
optimized = optimizer.compile(
    dspy.ChainOfThought(FindCities), trainset=rows, num_trials=2, minibatch=False, max_bootstrapped_demos=1
)
result = dspy.Evaluate(devset=rows, metric=has_same_cities, display_progress=False)(optimized)
_, prediction, score = result.results[0]
write_result(score=result.score, cities=prediction.cities, row_score=float(score))
