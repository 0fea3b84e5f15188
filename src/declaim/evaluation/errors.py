"""Evaluation errors, and the failure thresholds that distinguish a broken run from a low score."""

import threading

from declaim.core.errors import ConfigurationError, DeclaimError

MAX_LEADING_FAILURES = 10
MAX_CONSECUTIVE_FAILURES = 50


class MetricError(ConfigurationError):
    """The metric raised an exception, or returned a value that is not a score."""


class EvaluationError(DeclaimError):
    """Too many rows failed for the score to be meaningful. `__cause__` is the error of the last failed row."""


class SavedRowError(DeclaimError):
    """The error of a row in a loaded result. Its message is the type name and the message of the original."""


def describe_error(error: BaseException) -> str:
    """Return the type name and the message of `error`."""
    if isinstance(error, SavedRowError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class FailureMonitor:
    """Abort a run when all rows, the first 10 rows or any 50 consecutive rows fail.

    Rows are consecutive by index, not by completion order, because failed rows tend to complete first.

    Args:
        total: The number of rows in the run.
        max_errors: A failure count that replaces the last two rules.
    """

    def __init__(self, total: int, max_errors: int | None = None) -> None:
        self._row_count = total
        self._max_errors = max_errors
        self._failure_count = 0
        self._range_lengths: dict[int, int] = {}  # Keyed by both endpoints of each range of failed rows.
        self._lock = threading.Lock()

    def record_failure(self, index: int, error: BaseException) -> None:
        """Record that row `index` failed with `error`, and raise `EvaluationError` if a threshold is reached."""
        with self._lock:
            self._failure_count += 1
            first_index = index - self._range_lengths.get(index - 1, 0)
            last_index = index + self._range_lengths.get(index + 1, 0)
            length = last_index - first_index + 1
            self._range_lengths[first_index] = length
            self._range_lengths[last_index] = length
            reason = self._get_abort_reason(first_index, last_index)
        if reason:
            cause = f" (caused by {describe_error(error.__cause__)})" if error.__cause__ else ""
            raise EvaluationError(f"{reason} Row {index}: {describe_error(error)}{cause}") from error

    def _get_abort_reason(self, first_index: int, last_index: int) -> str | None:
        if self._failure_count == self._row_count:
            return "Every row failed, so there is no score."
        if self._max_errors is not None:
            if self._failure_count >= self._max_errors:
                return f"{self._failure_count} rows failed (max_errors={self._max_errors})."
            return None
        threshold = MAX_LEADING_FAILURES if first_index == 0 else MAX_CONSECUTIVE_FAILURES
        if last_index - first_index + 1 >= threshold:
            return f"Rows {first_index} to {last_index} all failed, so the run stopped (max_errors= allows more)."
        return None
