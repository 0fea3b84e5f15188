"""Reflective evolution of instructions and tool descriptions (GEPA: Agrawal et al. 2025)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import fsum
from statistics import fmean

from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.racing import race_candidates
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, iter_minibatches, shuffle_copy
from declaim.optimizers.gepa.reflection import PromptComponent, Reflector, list_components

# The Pareto front is computed on a prefix of the validation rows. The other rows are used only in the final race.
MIN_FRONT_ROWS = 24
FRONT_ROWS_FRACTION = 0.3
FINALIST_COUNT = 3
MERGE_TEST_ROWS = 5
ADMISSION_Z_SCORE = 1.0  # Lower than the default, because a child that is eliminated early can still become a parent.


@dataclass(eq=False)
class Individual:
    """A candidate in the population, with its ancestors, nearest first."""

    candidate: Candidate
    ancestors: list[Individual]
    next_component_index: int = 0  # The component that its next child rewrites, modulo the component count.
    failed_rows: list[TrainingRow] = field(default_factory=list)  # Training rows with an imperfect score, newest first.


class ReflectiveEvolution:
    """Grow a population of candidates by mutation and merging, starting from the best candidate of `search`.

    Attributes:
        nominal_rollouts: The rollout count without memoization or early elimination: the published method's cost.
        steps_without_improvement: The number of steps since the top-ranked individual last changed.
    """

    def __init__(
        self,
        search: SearchState,
        reflector: Reflector,
        *,
        minibatch_size: int = 3,
        perfect_score: float | None = 1.0,
        max_merges: int = 5,
        use_pareto_front: bool = True,
        update_all_components: bool = False,
    ) -> None:
        row_count = len(search.validation_rows)
        self.nominal_rollouts = row_count
        self.steps_without_improvement = 0
        self._search = search
        self._reflector = reflector
        self._perfect_score = perfect_score
        self._max_merges = max_merges
        self._use_pareto_front = use_pareto_front
        self._update_all_components = update_all_components
        self._components = list_components(search)
        self._population = [Individual(search.best, [])]
        self._front_rows = min(row_count, max(MIN_FRONT_ROWS, int(FRONT_ROWS_FRACTION * row_count)))
        self._minibatch_size = min(minibatch_size, len(search.train_rows))
        self._minibatches = iter_minibatches(search.train_rows, self._minibatch_size, search.rng)
        self._merged_candidates: set[Candidate] = set()

    def evolve_population(self, should_continue: Callable[[], bool], max_rollouts: float) -> None:
        """Take steps while `should_continue()`, `max_rollouts` and the budget allow, then race the top individuals."""
        search = self._search
        tracker = search.budget_tracker
        row_count = len(search.validation_rows)
        rollout_limit = tracker.rollout_count + max_rollouts
        affordable_rows = tracker.remaining_rollouts / 3 + search.count_scored_rows(search.best)
        self._front_rows = int(max(1, min(self._front_rows, affordable_rows, max_rollouts / 3)))
        search.score_candidates([search.best], search.validation_rows[: self._front_rows])
        search.set_best_candidate(search.best)
        while should_continue():
            step_cost = self._estimate_step_cost()
            if tracker.rollout_count + step_cost > rollout_limit or not tracker.check_affordable(step_cost):
                break
            leader = self._rank_population()[0]
            if self._is_perfect(self._get_front_scores(leader)):
                if self._front_rows == row_count:
                    break
                # The current rows can no longer distinguish a better child.
                self._front_rows = min(2 * self._front_rows, row_count)
                search.score_candidates([leader.candidate], search.validation_rows[: self._front_rows])
                continue
            if self._attempt_mutation():
                remaining_rollouts = min(rollout_limit - tracker.rollout_count, tracker.remaining_rollouts)
                if self._estimate_step_cost() + MERGE_TEST_ROWS <= remaining_rollouts:
                    self._attempt_merge()
            if self._rank_population()[0] is leader:
                self.steps_without_improvement += 1
            else:
                self.steps_without_improvement = 0
        finalists = [individual.candidate for individual in self._rank_population()[:FINALIST_COUNT]]
        extra_rows = (rollout_limit - tracker.rollout_count) / len({search.best, *finalists})
        max_rows = int(min(row_count, self._front_rows + extra_rows))
        race_candidates(search, finalists, max_rows=max_rows, base_rows=self._front_rows)

    def _estimate_step_cost(self) -> int:
        """Return the maximum number of rollouts needed to create a child and make it the best candidate."""
        best_rows = self._search.count_scored_rows(self._search.best)
        return 2 * self._minibatch_size + 1 + max(self._front_rows, best_rows)

    def _is_perfect(self, scores: Sequence[float]) -> bool:
        if self._perfect_score is None:
            return False
        if self._perfect_score == 1 and self._search.max_score > 1:  # The default does not fit this metric's scale.
            return False
        return min(scores) >= self._perfect_score

    def _get_front_scores(self, individual: Individual) -> list[float]:
        return self._search.get_scores(individual.candidate)[: self._front_rows]

    def _rank_population(self) -> list[Individual]:
        """Sort the population by descending number of scored rows, and then by descending total score."""

        def get_sort_key(individual: Individual) -> tuple[int, float]:
            scores = self._get_front_scores(individual)
            return -len(scores), -fsum(scores)

        return sorted(self._population, key=get_sort_key)

    def _is_in_population(self, candidate: Candidate) -> bool:
        return any(individual.candidate == candidate for individual in self._population)

    def _compute_pareto_front(self) -> dict[Individual, int]:
        """Return the non-dominated individuals, each with the number of rows on which it has the top score."""
        scores = {individual: self._get_front_scores(individual) for individual in self._rank_population()}
        leaders_by_row = []
        for index in range(self._front_rows):
            row_scores = {individual: values[index] for individual, values in scores.items() if index < len(values)}
            top_score = max(row_scores.values())
            leaders_by_row.append({individual for individual, score in row_scores.items() if score == top_score})
        # Starting from the lowest rank, remove each individual that is not the only leader of any row.
        for individual in reversed(scores):
            if {individual} not in leaders_by_row:
                leaders_by_row = [leaders - {individual} for leaders in leaders_by_row]
        row_counts = {individual: sum(individual in leaders for leaders in leaders_by_row) for individual in scores}
        return {individual: count for individual, count in row_counts.items() if count}

    def _select_parent(self) -> Individual:
        if not self._use_pareto_front:
            return self._rank_population()[0]
        front = self._compute_pareto_front()
        return self._search.rng.choices(list(front), list(front.values()))[0]

    def _attempt_mutation(self) -> bool:
        """Rewrite a parent's text from one minibatch. Return whether the child joined the population."""
        search = self._search
        parent = self._select_parent()
        batch = next(self._minibatches)
        (parent_scores,) = search.score_candidates([parent.candidate], batch)
        self.nominal_rollouts += len(batch)
        if self._is_perfect(parent_scores):
            return False
        components = self._components
        if not self._update_all_components:
            components = [components[parent.next_component_index % len(components)]]
        parent.next_component_index += 1
        case_rows = self._select_case_rows(parent, batch, parent_scores)
        texts = self._reflector.propose_texts(parent.candidate, components, case_rows)
        child = _replace_texts(parent.candidate, f"reflection {len(self._population)}", texts)
        self.nominal_rollouts += len(batch)
        if self._is_in_population(child):
            return False
        (child_scores,) = search.score_candidates([child], batch)
        if fsum(child_scores) <= fsum(parent_scores):
            return False
        self._add_individual(Individual(child, [parent, *parent.ancestors], parent.next_component_index))
        return True

    def _select_case_rows(self, parent: Individual, batch: list[TrainingRow], scores: list[float]) -> list[TrainingRow]:
        """Return `batch`, with its perfect rows replaced by rows that `parent` failed earlier, which cost nothing."""
        failed_rows = [row for row, score in zip(batch, scores, strict=True) if not self._is_perfect([score])]
        parent.failed_rows = list(dict.fromkeys([*failed_rows, *parent.failed_rows]))[: len(batch)]
        return list(dict.fromkeys([*parent.failed_rows, *batch]))[: len(batch)]

    def _add_individual(self, individual: Individual) -> None:
        self.nominal_rollouts += len(self._search.validation_rows)
        leader = self._rank_population()[0]
        race_candidates(
            self._search,
            [leader.candidate, individual.candidate],
            max_rows=self._front_rows,
            base_rows=self._front_rows,
            z_score=ADMISSION_Z_SCORE,
        )
        self._population.append(individual)

    def _attempt_merge(self) -> None:
        """Merge two individuals on the front that improved different components of a common ancestor."""
        if len(self._merged_candidates) >= self._max_merges:
            return
        pairs = list(combinations(self._compute_pareto_front(), 2))  # The front is in rank order.
        for first, second in shuffle_copy(pairs, self._search.rng):
            child = self._create_crossover(first, second)
            if child is None or child in self._merged_candidates or self._is_in_population(child):
                continue
            self._merged_candidates.add(child)
            if self._matches_both_parents(child, first, second):
                ancestors = [first, second, *first.ancestors, *second.ancestors]
                self._add_individual(Individual(child, ancestors, first.next_component_index))
            return

    def _matches_both_parents(self, child: Candidate, first: Individual, second: Individual) -> bool:
        """Return whether `child` scores at least as high as both parents, preferring rows on which they differ."""
        search = self._search
        first_scores = self._get_front_scores(first)
        second_scores = self._get_front_scores(second)
        indices = shuffle_copy(range(min(len(first_scores), len(second_scores))), search.rng)
        indices.sort(key=lambda index: first_scores[index] == second_scores[index])
        rows = [search.validation_rows[index] for index in indices[:MERGE_TEST_ROWS]]
        self.nominal_rollouts += len(rows)
        child_scores, *parent_scores = search.score_candidates([child, first.candidate, second.candidate], rows)
        return bool(rows) and fmean(child_scores) >= max(map(fmean, parent_scores))

    def _create_crossover(self, better: Individual, other: Individual) -> Candidate | None:
        """Take from `other` each component that `better` has not changed since their nearest common ancestor."""
        ancestor = next((ancestor for ancestor in better.ancestors if ancestor in other.ancestors), None)
        if ancestor is None or better in other.ancestors or other in better.ancestors:
            return None
        texts = {
            component: component.get_text(other.candidate)
            for component in self._components
            if component.get_text(better.candidate) == component.get_text(ancestor.candidate)
        }
        return _replace_texts(better.candidate, f"merge {len(self._population)}", texts)


def _replace_texts(candidate: Candidate, label: str, texts: Mapping[PromptComponent, str]) -> Candidate:
    for component, text in texts.items():
        if text == component.get_text(candidate):
            continue
        changes: dict[str, object] = {"instruction": text}
        if component.tool:
            descriptions = candidate.params[component.path].tool_descriptions or {}
            changes = {"tool_descriptions": {**descriptions, component.tool.name: text}}
        candidate = candidate.with_changes(label, {component.path: changes})
    return candidate
