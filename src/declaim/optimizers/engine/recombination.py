"""Recombination of demo sets: score diverse sets briefly, then combine the demos with the best estimated effects."""

from collections.abc import Hashable, Sequence
from itertools import cycle, islice
from math import ceil, fsum
from statistics import pstdev
from typing import NamedTuple

from declaim.core.example import get_row_fields
from declaim.modules.state.params import Demo
from declaim.optimizers.engine.candidate import Candidate, ParamChanges, SourcedDemo, get_source_hash
from declaim.optimizers.engine.demo_effects import ScoreObservation, estimate_demo_effects
from declaim.optimizers.engine.demos import has_input_and_output
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import serialize_fields

GENERATION_COUNT = 3  # after the initial sets
CHILDREN_FRACTION = 0.5  # the size of a later generation, relative to the first
ROWS_FRACTION = 0.1  # the share of the validation rows on which one generation is scored
MIN_ROWS = 4
EXPLORATION = 1.0  # the noise added to the effects, in standard deviations of the effects
FINALIST_COUNT = 3


class _DemoKey(NamedTuple):
    """Identifies a demo by content, so a labeled row and a run that reproduced it share one effect."""

    path: str
    content: str


def _get_rows_per_generation(row_count: int) -> int:
    return min(max(MIN_ROWS, ceil(ROWS_FRACTION * row_count)), row_count)


def estimate_recombination_cost(set_count: int, row_count: int) -> int:
    """Return the maximum number of rollouts of `DemoRecombiner.select_finalists`."""
    candidate_count = set_count + GENERATION_COUNT * ceil(CHILDREN_FRACTION * set_count)
    return candidate_count * _get_rows_per_generation(row_count)


class DemoRecombiner:
    """Improve a population of demo sets. Each generation is scored on other rows, so no set is fitted to a few rows.

    Args:
        search: The search.
        population: The initial demo sets. No recombined set has more demos than the largest of them.
        max_bootstrapped_demos: The maximum number of demos from runs, per predictor.
    """

    def __init__(self, search: SearchState, population: Sequence[Candidate], max_bootstrapped_demos: int) -> None:
        self._search = search
        self._population = list(dict.fromkeys(population))
        self._max_bootstrapped_demos = max_bootstrapped_demos
        self._demos: dict[_DemoKey, Demo] = {}
        self._keys: dict[Candidate, list[_DemoKey]] = {}
        self._observations: list[ScoreObservation] = []
        self._effects: dict[Hashable, float] = {}
        self._child_count = 0

    def select_finalists(self) -> list[Candidate]:
        """Run all generations, and return the sets with the highest predicted scores, best first."""
        search = self._search
        rows = cycle(search.validation_rows)
        row_count = _get_rows_per_generation(len(search.validation_rows))
        generation = self._population
        for _ in range(GENERATION_COUNT + 1):
            generation_rows = list(islice(rows, row_count))
            for candidate, scores in zip(generation, search.score_candidates(generation, generation_rows), strict=True):
                keys = self._register_demos(candidate)
                for row, score in zip(generation_rows, scores, strict=True):
                    self._observations.append(ScoreObservation(keys, row.content_hash, score))
            self._effects = estimate_demo_effects(self._observations)
            child_count = ceil(CHILDREN_FRACTION * len(self._population))
            generation = list(dict.fromkeys(self._create_child(EXPLORATION) for _ in range(child_count)))
        candidates = dict.fromkeys([*self._keys, self._create_child(0), *generation])
        return sorted(candidates, key=self._predict_score, reverse=True)[:FINALIST_COUNT]

    def _register_demos(self, candidate: Candidate) -> list[_DemoKey]:
        """Add the demos of `candidate` that are rendered in a prompt to the pool, and return their keys."""
        if candidate not in self._keys:
            keys = self._keys[candidate] = []
            for path, predictor in self._search.predictors.items():
                for demo in candidate.params[path].demos or ():
                    if has_input_and_output(predictor, demo):
                        fields = get_row_fields(demo)
                        names = fields.keys() & predictor.signature.fields.keys()
                        key = _DemoKey(path, serialize_fields({name: fields[name] for name in names}))
                        keys.append(key)
                        # The labeled version does not count against `max_bootstrapped_demos`.
                        if key not in self._demos or not _is_bootstrapped(demo):
                            self._demos[key] = demo
        return self._keys[candidate]

    def _predict_score(self, candidate: Candidate) -> float:
        return fsum(self._effects.get(key, 0) for key in self._register_demos(candidate))

    def _create_child(self, exploration: float) -> Candidate:
        search = self._search
        spread = exploration * pstdev([0, *self._effects.values()])
        # A sum of uniform values approximates a normal one. Only `Random.random` is stable across Python versions.
        priorities = {
            key: self._effects.get(key, 0) + spread * 2 * (sum(search.rng.random() for _ in range(3)) - 1.5)
            for key in self._demos
        }
        ranked_keys = sorted(priorities, key=priorities.__getitem__, reverse=True)
        changes: ParamChanges = {
            path: {"demos": self._select_demos(path, [self._demos[key] for key in ranked_keys if key.path == path])}
            for path in search.predictors
        }
        self._child_count += 1
        return search.original.with_changes(f"recombined demos {self._child_count}", changes)

    def _select_demos(self, path: str, ranked_demos: Sequence[Demo]) -> list[Demo]:
        """Return the first demos that respect the size limits, at most one from each training row."""
        max_count = max(len(candidate.params[path].demos or ()) for candidate in self._population)
        demos_by_source: dict[object, Demo] = {}
        bootstrapped_count = 0
        for demo in ranked_demos:
            if len(demos_by_source) == max_count:
                break
            source = get_source_hash(demo) if isinstance(demo, SourcedDemo) else id(demo)
            is_bootstrapped = _is_bootstrapped(demo)
            if source in demos_by_source or (is_bootstrapped and bootstrapped_count == self._max_bootstrapped_demos):
                continue
            demos_by_source[source] = demo
            bootstrapped_count += is_bootstrapped
        return list(demos_by_source.values())


def _is_bootstrapped(demo: Demo) -> bool:
    return get_row_fields(demo).get("augmented") is True
