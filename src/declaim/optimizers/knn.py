"""KNNFewShot: the training rows nearest to each call, as its demos."""

from dataclasses import KW_ONLY, dataclass

from declaim.core.atomic_write import StrPath
from declaim.evaluation.scoring import MetricFunction
from declaim.modules.knn.demos import NearestDemos
from declaim.modules.knn.similarity import EmbeddingFunction
from declaim.modules.module import Module
from declaim.optimizers.base import Optimizer
from declaim.optimizers.bootstrap import AcceptedRun, BootstrapOptimizer, DemoBootstrapper
from declaim.optimizers.engine.demos import build_demo_pool, require_labeled_rows
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.options import normalize_init_options


@normalize_init_options
@dataclass(eq=False, repr=False)
class KNNFewShot(Optimizer):
    """Give each call the `k` training rows nearest to its inputs as demos (Liu et al. 2021).

    No model is called unless `metric` or `teacher` is set. Then every row runs once, and the steps of accepted runs
    replace their rows in the pool, which provides demos for steps that have no labels.

    Args:
        k: The number of demos per call.
        trainset: The rows, if they are not passed to `compile`.
        vectorizer: An `Embedder`, or a function that maps a list of strings to one vector each. By default,
            similarity is based on shared rare words.
        metric: Decides which runs are accepted.
        metric_threshold: The minimum score of an accepted run. The default is that of `BootstrapFewShot`.
        teacher: The program whose runs become demos. By default, the student.
    """

    k: int = 4
    trainset: object = None
    vectorizer: EmbeddingFunction | None = None
    _: KW_ONLY
    metric: MetricFunction | None = None
    metric_threshold: float | None = None
    teacher: Module | None = None

    _option_minimums = {"k": 1}
    _needs_metric = False

    def _run_search(self, search: SearchState) -> None:
        runs = self._collect_runs(search) if self.metric or self.teacher else []
        if not (runs or search.budget_tracker.out_of_budget):
            require_labeled_rows(search)
        changes = {}
        for path, predictor in search.predictors.items():
            bootstrapped = {run.row.input_hash: run.demos[path] for run in runs if path in run.demos}
            if bootstrapped:
                demos = [bootstrapped.get(row.input_hash, row.example) for row in search.train_rows]
            else:
                demos = [row.example for row in search.train_rows]
            pool = build_demo_pool(predictor, demos, self.k, self.vectorizer)
            if pool:
                pool.get_index()  # A broken vectorizer must fail here, not in the first call.
                changes[path] = {"nearest": pool}
        search.set_best_candidate(search.original.with_changes(f"the nearest {self.k} demos", changes))

    def _collect_runs(self, search: SearchState) -> list[AcceptedRun]:
        options = BootstrapOptimizer(
            teacher=self.teacher, metric_threshold=self.metric_threshold, max_labeled_demos=self.k
        )
        bootstrapper = DemoBootstrapper(search, options)
        search.announce_plan(len(search.train_rows))
        with search.budget_tracker.stop_on_exhaustion():
            bootstrapper.collect_runs(search.train_rows, len(search.train_rows))
        return bootstrapper.runs

    def load[M: Module](self, program: M, path: StrPath) -> M:
        """Return a copy of `program` with saved state, whose demo pools use this optimizer's `vectorizer`.

        Args:
            program: The program to copy.
            path: The state file that `save` wrote.
        """
        copy = program.deepcopy()
        for predictor in copy.predictors():
            predictor.nearest = NearestDemos((), self.k, (), self.vectorizer)
        return copy.load(path)
