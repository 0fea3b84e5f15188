"""The base class of all optimizers: the common options and `compile`."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, cast, get_args, get_origin

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError
from declaim.core.validation import require_int
from declaim.evaluation.evaluate import prepare_examples
from declaim.evaluation.scoring import MetricAdapter
from declaim.modules.module import Module
from declaim.modules.ray_options import RayOption
from declaim.optimizers.engine.search import BEST_STATE_FILE, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow
from declaim.optimizers.options import normalize_options
from declaim.optimizers.report import REPORT_ATTRIBUTE, OptimizationReport
from declaim.runtime.budget import Budget
from declaim.runtime.callbacks import CallbackStep
from declaim.runtime.settings import get_run_defaults

# Not a `type` statement: `_get_literal_values` reads it from the dataclass fields at run time.
AutoPreset = Literal["light", "medium", "heavy"]
PRESET_CANDIDATE_COUNTS = {"light": 6, "medium": 12, "heavy": 18}
REPORT_FILE = "report.html"


@dataclass(kw_only=True, eq=False, repr=False)
class Optimizer:
    """The base class of all optimizers.

    Args:
        budget: A hard limit on all model calls of the search. When it is exhausted, the best candidate is returned.
        run_dir: A directory that stores each reply, the best state and the report. A second run resumes from it
            without repeating any request.
        seed: The seed of every random choice of the search.
        num_threads: The maximum number of concurrent rollouts. By default, 8.
        ray: Run the rollouts on a Ray cluster, as for `forward_all`.
        max_errors: The number of failed rollouts that aborts the search. By default, only a broken run aborts.
        provide_traceback: Whether to log every failed rollout with its traceback. By default, only the error of the
            first is logged.
        display_progress: Whether to print the plan and show a progress bar, on stderr.
        max_instruction_length: The maximum length, in characters, of a proposed instruction or tool description. By
            default, 4,000 more than the length of the student's.
    """

    budget: Budget | None = None
    run_dir: StrPath | None = None
    seed: int = 0
    num_threads: int | None = None
    ray: RayOption = False
    max_errors: int | None = None
    provide_traceback: bool = False
    display_progress: bool = True
    max_instruction_length: int | None = None

    needs_proposals: ClassVar[bool] = False  # Whether the search has no other source of candidates.
    _option_minimums: ClassVar[dict[str, int]] = {}  # The minimum value of each integer option of a subclass.
    _needs_metric: ClassVar[bool] = True

    def __post_init__(self) -> None:
        optional_names = {field.name for field in dataclasses.fields(self) if field.default is None}
        common_minimums = {"seed": 0, "num_threads": 1, "max_errors": 0, "max_instruction_length": 1}
        for name, minimum in (common_minimums | self._option_minimums).items():
            value = getattr(self, name)
            if value is not None or name not in optional_names:
                require_int(name, value, minimum=minimum)
        for field in dataclasses.fields(self):
            choices = _get_literal_values(field.type)
            value = getattr(self, field.name)
            if choices and value not in choices:
                raise ConfigurationError(f"{field.name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
        if not isinstance(self.budget, Budget | None):
            raise ConfigurationError(f"budget must be a Budget, such as Budget(lm_calls=400), got {self.budget!r}.")

    @property
    def _prints_report(self) -> bool:
        return False

    @property
    def name(self) -> str:
        """The name of the optimizer in messages and reports."""
        return type(self).__name__

    def compile[M: Module](self, student: M, *, trainset: object = None, valset: object = None, **options: Any) -> M:
        """Return an optimized, frozen copy of `student`. `report_of(result)` describes the search.

        Args:
            student: The program to optimize. It is not modified.
            trainset: The rows from which demos and proposals are derived.
            valset: The rows on which candidates are compared. By default, training rows.
            **options: Override the constructor's options for this call. None keeps the constructor's value.
        """
        overrides = normalize_options(self, {name: value for name, value in options.items() if value is not None})
        optimizer = dataclasses.replace(self, **get_run_defaults(self) | overrides)
        with CallbackStep("compile", self, {"student": student, "trainset": trainset, "valset": valset}) as step:
            step.output = optimizer._optimize_program(student, trainset, valset)
        return cast(M, step.output)

    def create_search(self, student: object, trainset: object, valset: object) -> SearchState:
        """Validate the arguments of `compile`, and return the initial state of a search."""
        if not isinstance(student, Module):
            hint = "Call the class first." if isinstance(student, type) else "Wrap a function in declaim.module(...)."
            raise ConfigurationError(f"{self.name} takes a module instance, got {student!r}. {hint}")
        if trainset is None:
            trainset = getattr(self, "trainset", None)
        if trainset is None:
            raise ConfigurationError(f"{self.name} needs trainset=.")
        metric = getattr(self, "metric", None)
        if metric is None:
            if self._needs_metric:
                raise ConfigurationError(f"{self.name} needs metric=.")
            metric = _accept_all
        train_rows = [TrainingRow(example) for example in prepare_examples(student, trainset, "trainset")]
        validation_rows = None
        if valset is not None:
            validation_rows = [TrainingRow(example) for example in prepare_examples(student, valset, "valset")]
        return SearchState(self, student, MetricAdapter(metric), train_rows, validation_rows)

    def _optimize_program(self, student: Module, trainset: object, valset: object) -> Module:
        search = self.create_search(student, trainset, valset)
        try:
            with search.enter_scopes():
                self._run_search(search)
        except BaseException as error:
            self._attach_best_program(search, error)
            raise
        return self._build_result(search, student)

    def _run_search(self, search: SearchState) -> None:
        """Generate candidates, and set the best one on `search`."""
        raise NotImplementedError

    def _attach_best_program(self, search: SearchState, error: BaseException) -> None:
        vars(error)["best_so_far"] = search.build_best_program()
        if self.run_dir is not None:
            path = Path(self.run_dir, BEST_STATE_FILE)
            if path.exists():
                error.add_note(f"The best program so far is in {path}. Run again with the same run_dir to resume.")

    def _build_result(self, search: SearchState, student: Module) -> Module:
        program = search.build_best_program()
        report = OptimizationReport(search)
        setattr(program, REPORT_ATTRIBUTE, report)
        previous_lineage = getattr(student, "lineage", ())
        if isinstance(previous_lineage, tuple):  # Any other value is the user's own attribute of that name.
            entry = report.lineage()
            if hasattr(student, "content_hash"):
                entry["parent"] = student.content_hash
            vars(program)["lineage"] = (*previous_lineage, entry)
        if self.run_dir is not None:
            report.save_html(Path(self.run_dir, REPORT_FILE))
        if self.display_progress and self._prints_report:
            print(report.summary(), file=sys.stderr)
        return program


def _get_literal_values(annotation: object) -> tuple[object, ...]:
    """Return the values that `Literal[...]` or `Literal[...] | None` allows, and `()` for any other annotation."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return arguments
    if arguments and get_origin(arguments[0]) is Literal:
        return (*get_args(arguments[0]), None)
    return ()


def _accept_all(example: object, prediction: object) -> bool:
    return True
