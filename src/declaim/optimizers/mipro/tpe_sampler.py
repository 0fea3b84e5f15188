"""Sample parameter combinations with Optuna's tree-structured Parzen estimator (TPE)."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from random import Random
from types import ModuleType

from declaim.core.optional_dependencies import require_extra
from declaim.optimizers.engine.training_rows import shuffle_copy

type Combination = tuple[int, ...]  # The index of one value in each dimension.

MAX_DRAWS_PER_COMBINATION = 12


def import_optuna() -> ModuleType:
    """Import Optuna, or raise an error that names the extra to install."""
    with require_extra("mipro", "MIPROv2"):
        import optuna
    return optuna


class CombinationSampler:
    """Sample combinations. The initial ones cover every value of every dimension; TPE selects the rest.

    Args:
        sizes: The number of values in each dimension.
        rng: The source of all randomness.
    """

    def __init__(self, sizes: list[int], rng: Random) -> None:
        self._optuna = import_optuna()
        self._rng = rng
        self._distributions = {
            str(index): self._optuna.distributions.CategoricalDistribution(range(size))
            for index, size in enumerate(sizes)
        }
        permutations = [[*shuffle_copy(range(1, size), rng), 0] for size in sizes]
        self._initial_combinations = [
            tuple(permutation[index % len(permutation)] for permutation in permutations)
            for index in range(max(sizes) - 1)
        ]

    def sample_combinations(self, count: int, scores: Mapping[Combination, float]) -> list[Combination]:
        """Return up to `count` combinations that are not in `scores`."""
        combinations = self._initial_combinations[:count]
        if combinations:
            del self._initial_combinations[:count]
            return combinations
        optuna = self._optuna
        with self._suppress_optuna_output():
            seed = int(self._rng.random() * 2**31)
            sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=0)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for combination, score in scores.items():
                params = dict(zip(self._distributions, combination, strict=True))
                study.add_trial(
                    optuna.trial.create_trial(params=params, distributions=self._distributions, value=score)
                )
            for _ in range(MAX_DRAWS_PER_COMBINATION * count):
                trial = study.ask(self._distributions)
                combination = tuple(trial.params[name] for name in self._distributions)
                if combination in scores or combination in combinations:
                    study.tell(trial, scores.get(combination, min(scores.values())))
                else:
                    combinations.append(combination)
                if len(combinations) == count:
                    break
        return combinations

    @contextmanager
    def _suppress_optuna_output(self) -> Iterator[None]:
        logging = self._optuna.logging
        level = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore", category=self._optuna.exceptions.ExperimentalWarning):
                yield
        finally:
            logging.set_verbosity(level)
