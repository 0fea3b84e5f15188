"""LabeledFewShot: labeled rows as demos."""

from dataclasses import dataclass

from declaim.optimizers.base import Optimizer
from declaim.optimizers.engine.demos import require_labeled_rows, select_labeled_demos
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import shuffle_copy
from declaim.optimizers.options import normalize_init_options


@normalize_init_options
@dataclass(eq=False, repr=False)
class LabeledFewShot(Optimizer):
    """Give each predictor training rows as demos, without calling a model.

    Args:
        k: The number of demos per predictor.
        sample: Whether to draw the rows at random. Otherwise, the first `k` are used.
    """

    k: int = 16
    sample: bool = True

    _option_minimums = {"k": 0}
    _needs_metric = False

    def _run_search(self, search: SearchState) -> None:
        require_labeled_rows(search)
        changes = {}
        for path, predictor in search.predictors.items():
            rows = shuffle_copy(search.train_rows, search.rng) if self.sample else search.train_rows
            changes[path] = {"demos": select_labeled_demos(predictor, rows, self.k)}
        search.set_best_candidate(search.original.with_changes("labelled demos", changes))
