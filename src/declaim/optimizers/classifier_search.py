"""The part of `optimize` that fits classifiers, and decides which rows they answer."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any

from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.encoding import find_non_label_output
from declaim.modules.classifier.fitting import fit_regression_classifier, fit_vote_classifier, resolve_duplicates
from declaim.modules.predict import Predict
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.classifier_summary import ClassifierSummary
from declaim.optimizers.engine.row_encoder import RowEncoder
from declaim.optimizers.engine.search import Rollout, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow
from declaim.optimizers.threshold_search import ThresholdSearch
from declaim.runtime.sync_bridge import run_sync

if TYPE_CHECKING:
    from declaim.embeddings.embedder import Embedder

MIN_TRAINING_TEXTS = 16
MAX_THRESHOLD_ROWS = 2_000


class _NotFittedError(Exception):
    """A predictor cannot have a classifier. The message gives the reason."""


def can_have_classifier(predictor: Predict[Any]) -> bool:
    """Return whether every output of `predictor` is a label, and it has no tools."""
    return predictor.tool_loop is None and find_non_label_output(predictor.signature.output_fields) is None


class ClassifierSearch:
    """Fit a classifier for each predictor whose outputs are labels in the rows.

    Args:
        search: The enclosing search. The original must have been scored on some validation rows.
        rows: The rows to fit on, in random order. They may include validation rows, but no held-out rows.
        embedder: Selects the regression. With None, the classifier is a vote among the nearest rows.
    """

    def __init__(self, search: SearchState, rows: Sequence[TrainingRow], embedder: Embedder | None) -> None:
        self._search = search
        self._rows = rows
        self._embedder = embedder
        self._notes: list[str] = []
        self.threshold_searches: list[ThresholdSearch] = []
        for path, predictor in search.predictors.items():
            try:
                if can_have_classifier(predictor):
                    self.threshold_searches.append(self._prepare_threshold_search(path, predictor))
                elif embedder:
                    raise _NotFittedError("it has tools, or an output that is not a Literal, an Enum or a bool")
            except _NotFittedError as error:
                self._notes.append(f"{path} has no classifier: {error}")
        if self.threshold_searches or self._notes:
            search.classifier_summary = ClassifierSummary(baseline=self._build_baseline())
            self.update_summary()

    def _prepare_threshold_search(self, path: str, predictor: Predict[Any]) -> ThresholdSearch:
        search = self._search
        encoder = RowEncoder.from_rows(predictor, self._rows)
        if not self._receives_row_inputs(path, encoder):
            raise _NotFittedError("the program does not call it with the rows' own inputs")
        classifier = self._fit_classifier(encoder)
        compared_rows = search.validation_rows if search.has_valset else self._rows[:MAX_THRESHOLD_ROWS]
        texts = {row: encoder.encode_row(row.inputs) for row in (*compared_rows, *search.held_out_rows)}
        estimates = dict(classifier.validation_estimates)
        # Estimated together, so that a hosted embedder receives one request rather than one for each rollout.
        new_texts = [text for text in texts.values() if text is not None and text not in estimates]
        for text, estimate in zip(new_texts, run_sync(classifier.estimator.estimate_texts(new_texts)), strict=True):
            if estimate:
                estimates[text] = estimate
        classifier = replace(classifier, validation_estimates=estimates, constant_inputs=encoder.constant_inputs)
        return ThresholdSearch(
            search, path, classifier, {row: estimates.get(texts[row] or "") for row in compared_rows}
        )

    def _receives_row_inputs(self, path: str, encoder: RowEncoder) -> bool:
        """Return whether the calls at `path` had their rows' inputs, so that the rows' labels apply to them."""
        search = self._search
        matches = [
            encoder.encode_row(span.inputs) == encoder.encode_row(row.inputs)
            for row, result in zip(search.validation_rows, search.get_results(search.original), strict=False)
            for span in result.trace.named(path)
            if span.kind == "predictor"
        ]
        return bool(matches) and all(matches)

    def _fit_classifier(self, encoder: RowEncoder) -> Classifier:
        classes_by_text = resolve_duplicates(encoder.encode_labeled_rows(self._rows))
        _require_training_data(list(classes_by_text.values()))
        if self._embedder is None:
            texts = list(classes_by_text)
            # Every training row that will be scored needs an estimate that excludes it.
            scored_rows = [*self._search.validation_rows, *self._rows[:MAX_THRESHOLD_ROWS]]
            scored_texts = {*texts[:MIN_TRAINING_TEXTS], *(encoder.encode_row(row.inputs) for row in scored_rows)}
            return fit_vote_classifier(texts, list(classes_by_text.values()), scored_texts)
        from declaim.modules.classifier.features import extract_features

        display_progress = self._search.options.display_progress
        features = run_sync(extract_features(list(classes_by_text), self._embedder, display_progress=display_progress))
        row_classes = [classes_by_text[text] for text in features.texts] if features else []
        _require_training_data(row_classes)
        assert features is not None
        return fit_regression_classifier(features, row_classes, self._embedder)

    def _build_baseline(self) -> Candidate | None:
        """Return the candidate in which the classifiers answer every row, if every predictor has one."""
        if len(self.threshold_searches) < len(self._search.student.program.predictors()):
            return None
        changes = {
            threshold_search.path: {"classifier": replace(threshold_search.classifier, min_similarity=-inf)}
            for threshold_search in self.threshold_searches
        }
        description = self.threshold_searches[0].classifier.estimator.description
        return self._search.original.with_changes(description, changes)

    def choose_candidate(self) -> Candidate:
        """Return the best candidate with each classifier that improves it, or that saves calls at the same score."""
        candidate = self._search.best
        with self._search.budget_tracker.stop_on_exhaustion():
            for threshold_search in self.threshold_searches:
                candidate = threshold_search.choose_candidate(candidate)
        return candidate

    def get_model_share(self, candidate: Candidate) -> float:
        """Return the highest fraction of rows that any predictor of `candidate` passes to its model."""
        if len(self.threshold_searches) < len(self._search.student.program.predictors()):
            return 1.0
        return max(self._get_model_shares(candidate).values())

    def _get_model_shares(self, candidate: Candidate) -> dict[str, float]:
        return {
            threshold_search.path: threshold_search.get_model_share(candidate.params[threshold_search.path].classifier)
            for threshold_search in self.threshold_searches
        }

    def update_summary(self) -> None:
        """Describe the best candidate in the search's `classifier_summary`."""
        search = self._search
        if search.classifier_summary is None:
            return
        notes = []
        for path, model_share in self._get_model_shares(search.best).items():
            subject = "the classifier" if len(search.predictors) == 1 else f"the classifier of {path}"
            notes.append(f"{subject} answers {1 - model_share:.1%}" if model_share < 1 else f"{subject} did not win")
        search.classifier_summary.model_share = self.get_model_share(search.best)
        search.classifier_summary.note = "; ".join([*notes, *self._notes])

    def score_baseline(self) -> None:
        """Score the no-model baseline on the rows that the report compares."""
        search = self._search
        if search.classifier_summary and search.classifier_summary.baseline:
            rollouts = [Rollout(search.classifier_summary.baseline, row) for row in search.get_report_rows()]
            with search.budget_tracker.exclude_rollouts():
                search.run_rollouts(rollouts)


def _require_training_data(row_classes: Sequence[str]) -> None:
    if len(row_classes) < MIN_TRAINING_TEXTS:
        raise _NotFittedError(
            f"it needs {MIN_TRAINING_TEXTS} distinct training rows with text and valid labels, and there are "
            f"{len(row_classes)}"
        )
    if len(set(row_classes)) == 1:
        raise _NotFittedError(f"every training row has the labels {row_classes[0]}")
