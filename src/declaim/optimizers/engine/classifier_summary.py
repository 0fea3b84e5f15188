"""What a search learned about classifiers, for its report."""

from dataclasses import dataclass

from declaim.optimizers.engine.candidate import Candidate


@dataclass
class ClassifierSummary:
    """The classifier's part of a report.

    Attributes:
        model_share: The estimated fraction of rows that reach a model in the result.
        note: Which rows the classifier answers, or why there is none.
        outcome: Replaces the report's first line.
        baseline: The candidate in which classifiers answer every row.
    """

    model_share: float = 1.0
    note: str = ""
    outcome: str = ""
    baseline: Candidate | None = None
