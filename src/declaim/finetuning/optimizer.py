"""BootstrapFinetune: train a program's embedded models on labels or on a teacher's accepted runs."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from platformdirs import user_data_path

from declaim.adapters.adapter import Adapter
from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DataError
from declaim.evaluation.scoring import MetricAdapter, MetricFunction
from declaim.finetuning.chats import TrainingChat, write_chats
from declaim.finetuning.collection import ChatCollector, score_against_labels, split_rows
from declaim.finetuning.program_files import record_step_models, require_one_predictor_per_step
from declaim.lm.lm import LM
from declaim.lm.local.download import resolve_safetensors_directory, split_quantization
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.modules.state.params import Params
from declaim.optimizers.base import Optimizer
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, shuffle_copy
from declaim.optimizers.options import normalize_init_options, normalize_options
from declaim.runtime.settings import get_setting

LOCAL_PREFIX = "local/"
VALIDATION_FRACTION = 0.1
MIN_VALIDATION_ROWS = 5
MAX_VALIDATION_ROWS = 200


@normalize_init_options
@dataclass(eq=False, repr=False)
class BootstrapFinetune(Optimizer):
    """Train the `local/` model of each predictor on labeled rows, or on the runs of a teacher that a metric accepts.

    The result uses the trained models, as GGUF files, unless they score below the original on the validation rows.
    Without `valset`, a tenth of `trainset` is held out for that. Training needs the `finetune` extra.

    Args:
        metric: Accepts teacher runs and scores validation rows. By default, the similarity of the outputs to a row's
            labels or, if it has none, to the teacher's outputs.
        multitask: Whether predictors with the same base model share one trained model.
        train_kwargs: Arguments of `transformers.TrainingArguments`, and `use_peft`. Or a dict of those by `LM`.
        adapter: The adapter to train for, which is also set on the result. Or a dict of adapters by `LM`.
        exclude_demos: Whether to remove the predictors' demos, from the training prompts and from the result.
        teacher: The program, or a list of programs, to run on rows that lack labels for a predictor. It needs the
            student's predictor paths. By default, the student, if there is a `metric` or `teacher_settings`.
        teacher_settings: Settings that apply only to the teacher, such as `{"lm": larger_model}`.
        metric_threshold: The minimum score of an accepted run. By default, any score above 0, but not a partial
            score with an output that contradicts the row's label.
        output_directory: The directory for GGUF files and checkpoints. By default, `run_dir`, or else `models` in
            the user's data directory.
    """

    metric: MetricFunction | None = None
    multitask: bool = True
    train_kwargs: Mapping[Any, Any] | None = None
    adapter: Adapter | Mapping[LM, Adapter] | None = None
    exclude_demos: bool = False
    teacher: Module | Sequence[Module] | None = field(default=None, kw_only=True)
    teacher_settings: Mapping[str, object] | None = field(default=None, kw_only=True)
    metric_threshold: float | None = field(default=None, kw_only=True)
    output_directory: StrPath | None = field(default=None, kw_only=True)

    _needs_metric = False
    _prints_report = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.train_kwargs, Mapping | None):
            raise ConfigurationError(f"train_kwargs must be a dict, got {self.train_kwargs!r}.")

    def compile[M: Module](
        self,
        student: M,
        trainset: object = None,
        teacher: Module | Sequence[Module] | None = None,
        *,
        valset: object = None,
        **options: Any,
    ) -> M:
        """Return a frozen copy of `student` that uses the trained models. `report_of(result)` has the scores.

        Args:
            student: The program to train. It is not modified.
            trainset: The rows to train on.
            teacher: Overrides the constructor's `teacher`.
            valset: The rows on which the trained program is compared with `student`.
            **options: Override the constructor's options for this call. None keeps the constructor's value.
        """
        return super().compile(student, trainset=trainset, valset=valset, teacher=teacher, **options)

    def export_chats(self, student: Module, path: StrPath, *, trainset: object, **options: Any) -> int:
        """Write the training chats of every row as JSON Lines, and return their number. No model is trained.

        Args:
            student: The program whose prompts the chats contain. It can use any model.
            path: The file to write. Each line is `{"messages": [...]}`, and its last message is the reply.
            trainset: The rows.
            **options: Override the constructor's options for this call, such as `teacher`.
        """
        optimizer = dataclasses.replace(self, **normalize_options(self, options))
        search = optimizer.create_search(student, trainset, None)
        with search.enter_scopes():
            _, collector = optimizer._create_collector(search, list(search.predictors))
            search.announce_plan(collector.count_teacher_rollouts(search.train_rows))
            chats = collector.collect_chats(
                search.train_rows, threshold=optimizer.metric_threshold, reserved_rollouts=0
            )
            write_chats(path, [chat for predictor_chats in chats.values() for chat in predictor_chats])
        return sum(map(len, chats.values()))

    def _run_search(self, search: SearchState) -> None:
        base_lms = _find_local_lms(search)
        if not self.multitask:
            require_one_predictor_per_step(search.student.program)
        from declaim.finetuning.trainer import validate_train_kwargs

        for lm in base_lms.values():
            validate_train_kwargs(_get_option_for_lm(self.train_kwargs, lm) or {})
        # Resolved before any teacher request, so that an unsupported base model costs nothing.
        names = {lm.model.removeprefix(LOCAL_PREFIX) for lm in base_lms.values()}
        base_directories = {name: resolve_safetensors_directory(name) for name in names}
        program, collector = self._create_collector(search, list(base_lms))
        train_rows = _hold_out_validation_rows(search)
        validation_rollouts = 2 * len(search.validation_rows)
        search.announce_plan(collector.count_teacher_rollouts(train_rows) + validation_rollouts)
        if self.metric is None:
            self._label_validation_rows(search, collector)
        chats = collector.collect_chats(
            train_rows, threshold=self.metric_threshold, reserved_rollouts=validation_rollouts
        )
        # Scored before training, so that a broken metric or program fails early.
        search.score_candidates([search.original], search.validation_rows)
        self._train_predictors(program, base_lms, base_directories, chats)
        _select_best_candidate(search, Candidate(Params.of(program), "fine-tuned model", program))

    def _create_collector(self, search: SearchState, paths: Sequence[str]) -> tuple[Module, ChatCollector]:
        """Return a copy of the student with the prompts to train for, and a collector of its chats."""
        if self.metric is None:
            search.metric = MetricAdapter(score_against_labels)
        program = search.student.program.deepcopy()
        for path, predictor in program.named_predictors():
            if path in paths:
                predictor.adapter = _get_option_for_lm(self.adapter, _get_lm(predictor)) or predictor.adapter
                if self.exclude_demos:
                    predictor.demos = []
                    predictor.nearest = None
        teachers = self._get_teachers(search)
        return program, ChatCollector(search, program, paths, teachers, self.teacher_settings or {})

    def _get_teachers(self, search: SearchState) -> Sequence[Module]:
        if isinstance(self.teacher, Sequence) and not isinstance(self.teacher, str):
            return self.teacher
        if self.teacher is not None:
            return [self.teacher]
        if self.metric is None and not self.teacher_settings:
            return []  # a model learns nothing from its own unfiltered outputs
        teacher = search.student.program.deepcopy()
        if (self.teacher_settings or {}).get("lm"):
            for predictor in teacher.predictors():
                predictor.lm = None  # a predictor's own model takes precedence over settings
        return [teacher]

    def _label_validation_rows(self, search: SearchState, collector: ChatCollector) -> None:
        """Give each validation row a label for the default metric."""
        output_names = {
            name for predictor in search.student.program.predictors() for name in predictor.signature.output_fields
        }
        labeled_rows = [row for row in search.validation_rows if not output_names.isdisjoint(row.labels)]
        unlabeled_rows = [row for row in search.validation_rows if output_names.isdisjoint(row.labels)]
        if unlabeled_rows and self._get_teachers(search):
            labeled_rows += collector.label_rows(unlabeled_rows)
        if not labeled_rows:
            raise DataError(
                f"No validation row has a label for any of the outputs {', '.join(sorted(output_names))}. "
                "Add labels, a teacher= whose runs succeed, or a metric=."
            )
        search.validation_rows = labeled_rows

    def _train_predictors(
        self,
        program: Module,
        base_lms: Mapping[str, LM],
        base_directories: Mapping[str, Path],
        chats: Mapping[str, list[TrainingChat]],
    ) -> None:
        """Train a model for each group of predictors that have chats, and set it on those predictors of `program`."""
        from declaim.finetuning.trainer import TrainingJob

        paths_by_job: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path, lm in base_lms.items():
            if chats[path]:
                train_kwargs = _get_option_for_lm(self.train_kwargs, lm)
                paths_by_job[lm.model, repr(train_kwargs), "" if self.multitask else path].append(path)
        output_directory = Path(self.output_directory or self.run_dir or user_data_path("declaim") / "models")
        predictors = dict(program.named_predictors())
        trained_predictors = []
        for paths in paths_by_job.values():
            base_lm = base_lms[paths[0]]
            name = base_lm.model.removeprefix(LOCAL_PREFIX)
            job = TrainingJob(
                name=name,
                base_directory=base_directories[name],
                chats=[chat for path in paths for chat in chats[path]],
                train_kwargs=_get_option_for_lm(self.train_kwargs, base_lm) or {},
                seed=self.seed,
                quantization=split_quantization(name)[1],
                display_progress=self.display_progress,
            )
            model_path = job.get_or_train_model(output_directory.expanduser().absolute())
            for path in paths:
                predictors[path].lm = base_lms[path].copy(model=f"{LOCAL_PREFIX}{model_path}")
                trained_predictors.append(predictors[path])
        record_step_models(program, trained_predictors)


def _get_lm(predictor: Predict[Any]) -> LM | None:
    lm: LM | None = predictor.lm or get_setting("lm")
    return lm


def _get_option_for_lm(option: Any, lm: LM | None) -> Any:
    """Return the value of an option that is either one value or a dict of values by `LM`."""
    if not (isinstance(option, Mapping) and option and all(isinstance(key, LM) for key in option)):
        return option
    # The student is a copy, so its models are matched by their settings.
    return next((value for key, value in option.items() if lm and key.dump_state() == lm.dump_state()), None)


def _find_local_lms(search: SearchState) -> dict[str, LM]:
    """Return the model of each tunable predictor that has an embedded model, by path."""
    lms = {path: _get_lm(predictor) for path, predictor in search.predictors.items()}
    local_lms = {path: lm for path, lm in lms.items() if lm and lm.model.startswith(LOCAL_PREFIX)}
    if not local_lms:
        found = ", ".join(sorted({lm.model if lm else "no model" for lm in lms.values()}))
        raise ConfigurationError(
            f"BootstrapFinetune trains local/ models, but the student has: {found}. Call "
            'student.set_lm(LM("local/HuggingFaceTB/SmolLM2-135M-Instruct")), or use export_chats to train elsewhere.'
        )
    return local_lms


def _hold_out_validation_rows(search: SearchState) -> list[TrainingRow]:
    """Set the validation rows of `search`, and return the training rows, which share no input with them."""
    if not search.has_valset:
        row_count = round(VALIDATION_FRACTION * len(search.train_rows))
        row_count = min(max(row_count, MIN_VALIDATION_ROWS), MAX_VALIDATION_ROWS)
        train_rows, search.validation_rows = split_rows(shuffle_copy(search.train_rows, search.rng), row_count)
        return train_rows
    validation_hashes = {row.input_hash for row in search.validation_rows}
    train_rows = [row for row in search.train_rows if row.input_hash not in validation_hashes]
    if not train_rows:
        raise DataError("Every row of trainset is also in valset. Omit valset to hold out a part of trainset.")
    return train_rows


def _select_best_candidate(search: SearchState, trained: Candidate) -> None:
    """Make `trained` the result, unless its validation score is lower, or is equal with more failed rows."""

    def compute_rank(candidate: Candidate) -> tuple[float, int]:
        results = search.get_results(candidate)
        return fmean(result.score for result in results), -sum(result.error is not None for result in results)

    search.score_candidates([trained], search.validation_rows)
    trained_rank = compute_rank(trained)
    original_rank = compute_rank(search.original)
    if trained_rank >= original_rank:
        search.set_best_candidate(trained)
    else:
        logging.getLogger("declaim").warning(
            "The fine-tuned model did worse on validation (%.1f, against %.1f), so the original model is kept.",
            100 * trained_rank[0],
            100 * original_rank[0],
        )
