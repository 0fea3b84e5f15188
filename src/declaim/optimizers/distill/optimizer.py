"""`Distill`: replace most model calls with a classifier that agrees with the program, without labels."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError
from declaim.modules.classifier.encoding import ClassCodec, require_label_outputs
from declaim.modules.predict import Predict
from declaim.optimizers.base import Optimizer
from declaim.optimizers.distill.certification import validate_min_agreement
from declaim.optimizers.engine.classifier_summary import ClassifierSummary
from declaim.optimizers.engine.row_encoder import RowEncoder
from declaim.optimizers.engine.search import Rollout, SearchState
from declaim.optimizers.options import normalize_init_options

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike

EXPECTED_LABELED_FRACTION = 0.2
MIN_EXPECTED_LABELED_ROWS = 200
NO_CLASSIFIER_NOTE = "no classifier was certified"


@normalize_init_options
@dataclass(eq=False, repr=False)
class Distill(Optimizer):
    """Fit a classifier to a program's own answers, and let it answer wherever agreement can be certified.

    With 95% confidence, the result agrees with the program on at least `min_agreement` of new rows from the training
    rows' distribution. If that cannot be certified, the model answers every row, and `report_of(result)` has the cause.

    Args:
        embedder: An `Embedder`, a model name or a function. With None, the classifier uses only character n-grams.
        min_agreement: The fraction of rows on which every output must equal the program's.
    """

    _: KW_ONLY
    embedder: EmbedderLike | None = None
    min_agreement: float = 0.95

    _needs_metric = False

    @property
    def _prints_report(self) -> bool:
        return True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_min_agreement(self.min_agreement)

    def _run_search(self, search: SearchState) -> None:
        from declaim.optimizers.distill.distillation import Distiller

        if search.has_valset:
            raise ConfigurationError("Distill takes no valset: it certifies on random rows of trainset.")
        path, predictor = _get_only_predictor(search)
        teacher = _ProgramTeacher(search, path, predictor)
        row_count = len(search.train_rows)
        search.validation_rows = []  # there is no metric, so the report has no scores
        search.announce_plan(min(row_count, max(MIN_EXPECTED_LABELED_ROWS, EXPECTED_LABELED_FRACTION * row_count)))
        # Replaced below, unless the budget interrupts the distillation.
        search.classifier_summary = ClassifierSummary(
            note=NO_CLASSIFIER_NOTE, outcome="Every row goes to the model: the budget ended before certification."
        )
        search.set_best_candidate(teacher.candidate)
        distiller = Distiller(
            texts=teacher.texts,
            teacher=teacher.label_rows,
            embedder=self.embedder,
            min_agreement=self.min_agreement,
            rng=search.rng,
            display_progress=self.display_progress,
            get_remaining_rows=lambda: search.budget_tracker.remaining_rollouts,
        )
        result = distiller.distill_for_future_rows()
        search.classifier_summary = ClassifierSummary(
            result.model_share, NO_CLASSIFIER_NOTE, result.describe_outcome(self.min_agreement)
        )
        if result.classifier:
            search.classifier_summary.note = f"estimated on {result.sample_count:,} random rows"
            classifier = replace(result.classifier, constant_inputs=teacher.encoder.constant_inputs)
            changes = {path: {"classifier": classifier}}
            search.set_best_candidate(teacher.candidate.with_changes(classifier.estimator.description, changes))


def _get_only_predictor(search: SearchState) -> tuple[str, Predict[Any]]:
    predictors = search.student.program.named_predictors()
    if len(predictors) > 1:
        paths = ", ".join(path for path, _ in predictors)
        raise ConfigurationError(
            f"Distill takes a program with one predictor, and this one has {len(predictors)} ({paths}). Distill the "
            "predictor that returns labels, with rows of its inputs, and assign the result to the program."
        )
    path, predictor = predictors[0]
    require_label_outputs("Distill", predictor.signature.output_fields)
    if predictor.tool_loop:
        raise ConfigurationError("Distill cannot replace a predictor that has tools, because they would not be called.")
    return path, predictor


class _ProgramTeacher:
    """Label training rows with the outputs of the student's predictor."""

    def __init__(self, search: SearchState, path: str, predictor: Predict[Any]) -> None:
        self.encoder = RowEncoder.from_rows(predictor, search.train_rows)
        self.candidate = search.original.without_classifier(path)
        self.texts = [self.encoder.encode_row(row.inputs) for row in search.train_rows]
        self._search = search
        self._path = path
        self._codec = ClassCodec(predictor.signature.output_fields)

    def label_rows(self, indexes: list[int]) -> list[str | None]:
        """Return the class of each row, or None for a row that failed."""
        search = self._search
        results = search.run_rollouts([Rollout(self.candidate, search.train_rows[index]) for index in indexes])
        row_classes: list[str | None] = []
        for index, result in zip(indexes, results, strict=True):
            if result.error:
                row_classes.append(None)
                continue
            spans = [span for span in result.trace.named(self._path) if span.kind == "predictor"]
            if [self.encoder.encode_row(span.inputs) for span in spans] != [self.texts[index]]:
                raise ConfigurationError(
                    f"Distill needs a program that calls its predictor once, with the row's own inputs, which it did "
                    f"not do for row {index}. Distill the predictor itself, with rows of its inputs."
                )
            row_classes.append(self._codec.encode_outputs(spans[0].outputs))
        return row_classes
